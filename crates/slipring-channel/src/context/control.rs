//! A context's part in being seen and steered.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Context, Core};
use crate::control::{
    self, ContextReport, Order, Outcome, PollGap, Selector, Summary, Warnings, meters,
};
use crate::host::{HEARTBEAT, lock};
use crate::{Channel, Result, Usage};

/// Pauses of the poll loop.
#[derive(Debug, Default)]
pub(super) struct Gaps {
    count: u64,
    /// The latest one's length and end.
    last: Option<(Duration, Instant)>,
    /// Since when another thread has been polling for an owner that is blocked.
    stalled_since: Option<Instant>,
}

impl Gaps {
    pub(super) fn is_stalled(&self) -> bool {
        self.stalled_since.is_some()
    }
}

impl Core {
    pub(super) fn handle_order(&mut self, order: Order) {
        let id = self.hub.mailbox.id;
        // The asker may have stopped waiting.
        match order {
            Order::Report(answer) => _ = answer.send((id, self.report())),
            Order::Obey(answer) => _ = answer.send((id, self.obey())),
            Order::Hold(selector, held, answer) => {
                _ = answer.send((id, self.hold_selected(selector, held)))
            }
        }
    }

    fn report(&mut self) -> ContextReport {
        self.hub.now = self.hub.host.now();
        let principals = self.channels.values().filter(|connection| !connection.is_companion());
        let channels = principals.map(|connection| connection.describe(&self.hub)).collect();
        let mut report = ContextReport::new(self.summarize(), &self.hub.config.tuning, channels);
        let stalled = self.gaps.stalled_since.map(|since| self.hub.now - since + HEARTBEAT);
        report.stalled_seconds =
            stalled.filter(|&time| time >= 2 * HEARTBEAT).map(|time| time.as_secs() as _);
        report
    }

    fn obey(&mut self) -> Outcome {
        let (hub, mut outcome) = (&mut self.hub, Outcome::default());
        hub.retune(|tuning| tuning);
        hub.rules = hub.host.directory().desk.rules(hub.now);
        for connection in self.channels.values_mut() {
            outcome.channels +=
                usize::from(connection.take_rules(hub) && !connection.is_companion());
        }
        outcome
    }

    fn hold_selected(&mut self, selector: Selector, held: bool) -> Outcome {
        let selected = self
            .channels
            .iter()
            .filter_map(|(channel, connection)| Some((channel, connection.serial_if(selector)?)));
        let mut outcome = Outcome::default();
        for (channel, serial) in Vec::from_iter(selected) {
            match self.hold_on_tcp(channel, held) {
                Ok(()) => outcome.channels += 1,
                Err(error) => outcome.refusals.push(format!("channel {serial}: {error}")),
            }
        }
        outcome
    }

    pub(super) fn hold_on_tcp(&mut self, channel: Channel, held: bool) -> Result<()> {
        self.channels[channel].hold_on_tcp(held, &mut self.hub)?;
        let companion = self.links.get(channel).map(|link| link.companion()).unwrap_or_default();
        self.visit(companion, |companion, hub| companion.hold_on_tcp(held, hub));
        Ok(())
    }

    fn summarize(&mut self) -> Summary {
        let (
            Usage {
                queue_pairs, cached_queue_pairs, cache_bytes, locked_bytes, outstanding, ..
            },
            hub,
        ) = (self.shared_usage(), &self.hub);
        let ports = BTreeSet::from_iter(
            hub.rails.adapters.values().map(|adapter| hub.ports.name(adapter.site.port)),
        );
        let mut summary = Summary {
            ports: ports.into_iter().map(Into::into).collect(),
            queue_pairs,
            cached_queue_pairs,
            cache_bytes,
            locked_bytes,
            short_of_memory: hub.budget.is_nearly_spent(),
            outstanding,
            waiting_for_cap: hub.throttles.longest_line(),
            poll_gaps: self.gaps.count,
            last_poll_gap: self.gaps.last.map(|(gap, end)| PollGap {
                seconds: gap.as_secs_f64(),
                seconds_ago: (hub.now - end).as_secs_f64(),
            }),
            ..Summary::default()
        };
        let mut transports = Vec::new();
        self.channels
            .values_mut()
            .for_each(|connection| connection.count_in(&mut summary, &mut transports));
        summary.transports.extend(
            transports.into_iter().map(|(transport, count)| (transport.to_string(), count)),
        );
        summary
    }

    /// Leaves a summary for the metrics, and for those who ask while this context is not polled.
    pub(super) fn post_summary(&mut self) {
        let summary = self.summarize();
        let mut post = lock(&self.hub.mailbox.post);
        (post.summary, post.summarized_at) = (summary, Some(Instant::now()));
    }

    #[cold]
    pub(super) fn note_poll_gap(&mut self, gap: Duration) {
        static WARNINGS: Warnings = Warnings::new();
        (self.gaps.count, self.gaps.last) = (self.gaps.count + 1, Some((gap, self.hub.now)));
        meters::POLL_GAPS.add(1);
        if let Some(suppressed) = WARNINGS.admit() {
            tracing::warn!(target: "slipring::trace", ?gap, suppressed, "a context with channels was not polled");
        }
    }

    /// Does something that is not for one message and should be quick, and reports it if it is not.
    pub(super) fn section(&mut self, name: &'static str, work: impl FnOnce(&mut Self)) {
        static WARNINGS: Warnings = Warnings::new();
        let started = self.hub.host.now();
        work(self);
        let took = self.hub.host.now() - started;
        if took > control::slow_threshold()
            && let Some(suppressed) = WARNINGS.admit()
        {
            tracing::warn!(target: "slipring::trace", section = name, ?took, suppressed, "a slow section held up a context");
        }
    }
}

impl Context {
    /// Says whether another thread is polling it for an owner that is blocked, so that operators still learn of that.
    #[inline]
    #[doc(hidden)]
    pub fn note_stalled(&mut self, stalled: bool) {
        let Ok(core) = self.core_mut() else { return };
        if stalled {
            core.gaps.stalled_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = core.gaps.stalled_since.take()
            && since.elapsed() > control::poll_gap()
        {
            core.note_poll_gap(since.elapsed());
        }
    }

    /// Describes it and its channels, as `slipring stat` does.
    pub fn report(&mut self) -> Result<ContextReport> {
        self.core_mut().map(Core::report)
    }
}
