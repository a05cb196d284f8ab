//! What a process keeps for operators, and what it asks its contexts on their behalf.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::mpsc::Sender;
use std::time::Instant;

use slipring_fabric::lock;
use slipring_proto::connection::HEARTBEAT;

use super::command::{FilterRule, Outcome, Selector};
use super::report::{ChannelReport, ContextReport, Summary};
use super::settings::{self, Change};
use crate::config::Tuning;
use crate::error::Result;

const MAX_FAILURES: usize = 32;
const MAX_RULES: usize = 16;
/// A context that has missed this many heartbeats counts as stalled in the metrics.
pub(crate) const STALLED_BEATS: u32 = 3;

/// What a context is asked. Each answer bears the context's id.
#[derive(Debug)]
pub(crate) enum ContextRequest {
    Report(Sender<(u64, ContextReport)>),
    /// To take its settings from what it has [published](Published), and the filter from the [`Overrides`].
    Reload(Sender<(u64, Outcome)>),
    Hold(Selector, bool, Sender<(u64, Outcome)>),
}

impl ContextRequest {
    /// Whether nothing is lost if `old` is never carried out.
    pub(crate) fn supersedes(&self, old: &Self) -> bool {
        match (self, old) {
            (Self::Hold(new, ..), Self::Hold(old, ..)) => new == old,
            (Self::Reload(_), Self::Reload(_)) | (_, Self::Report(_)) => true,
            _ => false,
        }
    }
}

/// What a context leaves where it can be seen without being polled.
#[derive(Debug, Default)]
pub(crate) struct Published {
    pub(crate) tuning: Tuning,
    pub(crate) summary: Summary,
    pub(crate) summarized_at: Option<Instant>,
}

impl Published {
    /// Its summary as of now.
    pub(crate) fn aged_summary(&self) -> Summary {
        let (age, mut summary) = (
            self.summarized_at.map(|time| time.elapsed()).unwrap_or_default(),
            self.summary.clone(),
        );
        if let Some(gap) = &mut summary.last_poll_gap {
            gap.seconds_ago += age.as_secs_f64();
        }
        if age > STALLED_BEATS * HEARTBEAT {
            summary.waiting_for_cap = 0;
        }
        summary
    }
}

impl ContextReport {
    pub(crate) fn new(summary: Summary, tuning: &Tuning, channels: Vec<ChannelReport>) -> Self {
        Self { stalled_seconds: None, summary, settings: settings::describe(tuning), channels }
    }
}

/// What operators have set. It holds for contexts that are made later too.
#[derive(Debug, Default)]
pub(crate) struct Overrides {
    changes: Mutex<BTreeMap<String, Change>>,
    /// Each with its end.
    rules: Mutex<Vec<(FilterRule, Instant)>>,
}

impl Overrides {
    pub(crate) fn set(&self, name: String, change: Change) {
        lock(&self.changes).insert(name, change);
    }

    pub(crate) fn apply_to(&self, tuning: Tuning) -> Tuning {
        lock(&self.changes).values().fold(tuning, |tuning, change| change.applied_to(tuning))
    }

    /// The filter's rules that have not ended.
    pub(crate) fn rules(&self, now: Instant) -> Vec<(FilterRule, Instant)> {
        let mut rules = lock(&self.rules);
        rules.retain(|(_, end)| *end > now);
        rules.clone()
    }

    pub(crate) fn add_rule(&self, rule: FilterRule, now: Instant) -> Result<()> {
        if self.rules(now).len() >= MAX_RULES {
            return Err(slipring_fabric::Error::Invalid(
                "the filter has 16 rules already; clear it",
            )
            .into());
        }
        rule.check()?;
        lock(&self.rules).push((rule, now + rule.lasts));
        Ok(())
    }

    pub(crate) fn clear_rules(&self) {
        lock(&self.rules).clear();
    }
}

/// The latest channels that ended badly, each with when it did.
#[derive(Debug, Default)]
pub(crate) struct Failures(Mutex<VecDeque<(ChannelReport, Instant)>>);

impl Failures {
    pub(crate) fn remember(&self, channel: ChannelReport) {
        let mut failures = lock(&self.0);
        if failures.len() == MAX_FAILURES {
            failures.pop_front();
        }
        failures.push_back((channel, Instant::now()));
    }

    /// Their reports as of `now`.
    pub(crate) fn reports(&self, now: Instant) -> Vec<ChannelReport> {
        let aged = lock(&self.0).clone().into_iter().map(|(mut channel, ended_at)| {
            channel
                .log
                .iter_mut()
                .for_each(|entry| entry.seconds_ago += (now - ended_at).as_secs_f64());
            channel
        });
        aged.collect()
    }
}
