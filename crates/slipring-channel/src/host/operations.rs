//! Asking a process's contexts on an operator's behalf.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use slipring_fabric::lock;

use super::directory::Directory;
use super::mailbox::{Mail, Mailbox};
use crate::error::Result;
use crate::operator::{
    self, Change, Command, ContextReport, ContextRequest, FilterRule, Outcome, Refusals, Report,
    STALLED_BEATS, calls, counters, meters,
};

/// How long a context has to answer.
const PATIENCE: Duration = Duration::from_secs(1);

/// Gives each context a request. Returns the answers by context, and those that have work and gave none.
fn ask<T>(
    contexts: &[Arc<Mailbox>],
    request: impl Fn(Sender<(u64, T)>) -> ContextRequest,
) -> (BTreeMap<u64, T>, BTreeSet<u64>) {
    let ((sender, receiver), deadline) = (mpsc::channel(), Instant::now() + PATIENCE);
    let mut awaited = BTreeSet::from_iter(
        contexts.iter().filter(|mailbox| mailbox.has_work()).map(|mailbox| mailbox.id),
    );
    contexts.iter().for_each(|mailbox| mailbox.replace(Mail::Control(request(sender.clone()))));
    let mut answers = BTreeMap::new();
    drop(sender);
    while !awaited.is_empty() && Instant::now() < deadline {
        if let Ok((id, answer)) = receiver.recv_timeout(PATIENCE / 20) {
            answers.insert(id, answer);
            awaited.remove(&id);
        }
        awaited.retain(|id| contexts.iter().any(|mailbox| mailbox.id == *id && mailbox.has_work()));
    }
    answers.extend(receiver.try_iter());
    (answers, awaited)
}

impl Directory {
    pub(crate) fn report(&self) -> Report {
        let mailboxes = self.contexts();
        let (mut answers, stalled) = ask(&mailboxes, ContextRequest::Report);
        let contexts = Vec::from_iter(mailboxes.iter().map(|mailbox| {
            answers.remove(&mailbox.id).unwrap_or_else(|| {
                let published = lock(&mailbox.published);
                let seconds = stalled
                    .contains(&mailbox.id)
                    .then(|| mailbox.unpolled_beats.load(Relaxed).max(2) - 1);
                ContextReport {
                    stalled_seconds: seconds,
                    ..ContextReport::new(published.aged_summary(), &published.tuning, Vec::new())
                }
            })
        }));
        let now = Instant::now();
        let ports = BTreeSet::from_iter(contexts.iter().flat_map(|context| &context.summary.ports));
        let report = Report {
            pid: std::process::id(),
            program: std::fs::read_to_string("/proc/self/comm")
                .unwrap_or_default()
                .trim_end()
                .into(),
            findings: Vec::new(),
            counters: ports
                .into_iter()
                .map(|port| (port.clone(), counters::read(Path::new("/sys"), port)))
                .collect(),
            contexts,
            failed: self.failures.reports(now),
            methods: calls::report(),
            full_connections: calls::FULL_CONNECTIONS.get(),
            refusals: Refusals::all().into_iter().filter(|refusals| refusals.count > 0).collect(),
            filter: self
                .overrides
                .rules(now)
                .into_iter()
                .map(|(rule, end)| FilterRule { lasts: end - now, ..rule })
                .collect(),
        };
        Report { findings: operator::find(&report), ..report }
    }

    pub(crate) fn steer(&self, command: &Command) -> Result<Outcome> {
        let now = Instant::now();
        match command {
            Command::Set(settings) => self.set(settings)?,
            Command::Filter(rule) => self.overrides.add_rule(*rule, now)?,
            Command::ClearFilter => self.overrides.clear_rules(),
            Command::HoldOnTcp(..) => {}
        }
        let mut contexts = self.contexts();
        // A move is not for channels that connect later.
        contexts.retain(|mailbox| mailbox.has_work() || !matches!(command, Command::HoldOnTcp(..)));
        let (answers, stalled) = ask(&contexts, |sender| match *command {
            Command::HoldOnTcp(selector, held) => ContextRequest::Hold(selector, held, sender),
            _ => ContextRequest::Reload(sender),
        });
        let mut outcome = Outcome { stalled_contexts: stalled.len(), ..Outcome::default() };
        for Outcome { channels, refusals, .. } in answers.into_values() {
            outcome.channels += channels;
            outcome.refusals.extend(refusals);
        }
        tracing::warn!(?command, "an operator has changed this process");
        Ok(outcome)
    }

    fn set(&self, settings: &[(String, String)]) -> Result<()> {
        let parsed =
            settings.iter().map(|(name, text)| Ok((name.clone(), Change::parse(name, text)?)));
        for (name, change) in parsed.collect::<Result<Vec<_>>>()? {
            change.apply_to_process();
            self.overrides.set(name, change);
            for mailbox in self.contexts() {
                let tuning = &mut lock(&mailbox.published).tuning;
                *tuning = change.applied_to(*tuning);
            }
        }
        Ok(())
    }

    pub(crate) fn publish_metrics(&self) {
        let contexts = self.contexts();
        let summaries =
            Vec::from_iter(contexts.iter().map(|mailbox| lock(&mailbox.published).aged_summary()));
        let stalled =
            contexts.iter().filter(|mailbox| mailbox.unpolled_beats.load(Relaxed) > STALLED_BEATS);
        meters::publish(&summaries, stalled.count());
    }
}
