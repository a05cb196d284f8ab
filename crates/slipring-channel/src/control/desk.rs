//! Asking a process's contexts, and keeping what outlives them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::settings::{self, Change};
use super::{
    ChannelReport, Command, ContextReport, FilterRule, Outcome, Report, Selector, Summary,
};
use super::{counters, findings, meters};
use crate::host::{Directory, HEARTBEAT, Mail, Mailbox, lock};
use crate::{Result, Tuning};

/// How long a context has to answer.
const PATIENCE: Duration = Duration::from_secs(1);
const MAX_FAILED: usize = 32;
const MAX_RULES: usize = 16;
/// A context that has missed this many heartbeats counts as stalled in the metrics.
const STALLED_BEATS: u32 = 3;

/// What a context is asked.
#[derive(Debug)]
pub(crate) enum Order {
    Report(Sender<(u64, ContextReport)>),
    /// To take its settings from its post, and the filter from the desk.
    Obey(Sender<(u64, Outcome)>),
    Hold(Selector, bool, Sender<(u64, Outcome)>),
}

impl Order {
    /// Whether nothing is lost if `old` is never carried out.
    pub(crate) fn supersedes(&self, old: &Self) -> bool {
        match (self, old) {
            (Self::Hold(new, ..), Self::Hold(old, ..)) => new == old,
            (Self::Obey(_), Self::Obey(_)) | (_, Self::Report(_)) => true,
            _ => false,
        }
    }
}

/// What a context leaves where it can be seen without being polled.
#[derive(Debug, Default)]
pub(crate) struct Post {
    pub(crate) tuning: Tuning,
    pub(crate) summary: Summary,
    pub(crate) summarized_at: Option<Instant>,
}

impl Post {
    /// Its summary as of now.
    fn aged_summary(&self) -> Summary {
        let (age, mut summary) = (
            self.summarized_at.map(|time| time.elapsed()).unwrap_or_default(),
            self.summary.clone(),
        );
        summary.last_poll_gap.iter_mut().for_each(|gap| gap.seconds_ago += age.as_secs_f64());
        if age > STALLED_BEATS * HEARTBEAT {
            summary.waiting_for_cap = 0;
        }
        summary
    }
}

#[derive(Debug, Default)]
pub(crate) struct Desk {
    changes: Mutex<BTreeMap<String, Change>>,
    /// Each with its end.
    rules: Mutex<Vec<(FilterRule, Instant)>>,
    /// Each with when it was made.
    failed: Mutex<VecDeque<(ChannelReport, Instant)>>,
}

impl Desk {
    /// `tuning` with what an operator has set.
    pub(crate) fn overrule(&self, tuning: Tuning) -> Tuning {
        lock(&self.changes).values().fold(tuning, |tuning, change| change.applied_to(tuning))
    }

    pub(crate) fn rules(&self, now: Instant) -> Vec<(FilterRule, Instant)> {
        let mut rules = lock(&self.rules);
        rules.retain(|(_, end)| *end > now);
        rules.clone()
    }

    pub(crate) fn remember(&self, channel: ChannelReport) {
        let mut failed = lock(&self.failed);
        if failed.len() == MAX_FAILED {
            failed.pop_front();
        }
        failed.push_back((channel, Instant::now()));
    }
}

impl ContextReport {
    pub(crate) fn new(summary: Summary, tuning: &Tuning, channels: Vec<ChannelReport>) -> Self {
        Self { stalled_seconds: None, summary, settings: settings::describe(tuning), channels }
    }
}

/// Gives each context an order. Returns the answers by context, and those that have work and gave none.
fn ask<T>(
    contexts: &[Arc<Mailbox>],
    order: impl Fn(Sender<(u64, T)>) -> Order,
) -> (BTreeMap<u64, T>, BTreeSet<u64>) {
    let ((sender, receiver), deadline) = (mpsc::channel(), Instant::now() + PATIENCE);
    let mut awaited = BTreeSet::from_iter(
        contexts.iter().filter(|mailbox| mailbox.has_work()).map(|mailbox| mailbox.id),
    );
    contexts.iter().for_each(|mailbox| mailbox.replace(Mail::Control(order(sender.clone()))));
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
        let (mut answers, stalled) = ask(&mailboxes, Order::Report);
        let contexts = Vec::from_iter(mailboxes.iter().map(|mailbox| {
            answers.remove(&mailbox.id).unwrap_or_else(|| {
                let post = lock(&mailbox.post);
                let seconds = stalled
                    .contains(&mailbox.id)
                    .then(|| mailbox.unpolled_beats.load(Relaxed).max(2) - 1);
                ContextReport {
                    stalled_seconds: seconds,
                    ..ContextReport::new(post.aged_summary(), &post.tuning, Vec::new())
                }
            })
        }));
        let now = Instant::now();
        let failed = lock(&self.desk.failed).clone().into_iter().map(|(mut channel, made)| {
            channel
                .log
                .iter_mut()
                .for_each(|entry| entry.seconds_ago += (now - made).as_secs_f64());
            channel
        });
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
            failed: failed.collect(),
            filter: self
                .desk
                .rules(now)
                .into_iter()
                .map(|(rule, end)| FilterRule { lasts: end - now, ..rule })
                .collect(),
        };
        Report { findings: findings::find(&report), ..report }
    }

    pub(crate) fn steer(&self, command: &Command) -> Result<Outcome> {
        let now = Instant::now();
        match command {
            Command::Set(settings) => self.set(settings)?,
            Command::Filter(rule) if self.desk.rules(now).len() < MAX_RULES => {
                rule.check()?;
                lock(&self.desk.rules).push((*rule, now + rule.lasts));
            }
            Command::Filter(_) => {
                return Err(slipring_fabric::Error::Invalid(
                    "the filter has 16 rules already; clear it",
                )
                .into());
            }
            Command::ClearFilter => lock(&self.desk.rules).clear(),
            Command::HoldOnTcp(..) => {}
        }
        let mut contexts = self.contexts();
        // A move is not for channels that connect later.
        contexts.retain(|mailbox| mailbox.has_work() || !matches!(command, Command::HoldOnTcp(..)));
        let (answers, stalled) = ask(&contexts, |sender| match *command {
            Command::HoldOnTcp(selector, held) => Order::Hold(selector, held, sender),
            _ => Order::Obey(sender),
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
            lock(&self.desk.changes).insert(name, change);
            for mailbox in self.contexts() {
                let tuning = &mut lock(&mailbox.post).tuning;
                *tuning = change.applied_to(*tuning);
            }
        }
        Ok(())
    }

    pub(crate) fn publish_metrics(&self) {
        let contexts = self.contexts();
        let summaries =
            Vec::from_iter(contexts.iter().map(|mailbox| lock(&mailbox.post).aged_summary()));
        let stalled =
            contexts.iter().filter(|mailbox| mailbox.unpolled_beats.load(Relaxed) > STALLED_BEATS);
        meters::publish(&summaries, stalled.count());
    }
}
