//! Sending by a timetable, whatever the replies do.
//!
//! Message `k` is due `k / rate` seconds after the start, on connection `k % connections`. Its trip is
//! timed from then, so a stall counts against every message that it holds up, sent or not.

use std::time::Duration;

use super::flow_set::FlowSet;
use super::models::{Measurements, Model, Step};
use crate::perf::report::Pace;
use crate::perf::rounds::Length;

/// Polling for this long before a message is due keeps the kernel's timer slack out of its trip.
const WAKE_EARLY: Duration = Duration::from_micros(200);
/// The most messages that fall due between two passes, so that replies are read however late we are.
const MAX_STARTS: u64 = 16_384;
/// A rate is kept if the run reaches this part of it.
const KEPT: f64 = 0.95;

#[derive(Debug)]
pub(super) struct OpenLoop {
    rate: u64,
    planned: u64,
    /// When a run of a given duration abandons what it has not sent.
    give_up: Option<Duration>,
    may_spin: bool,
    /// For each connection, in this round.
    sent: Vec<u64>,
    answered: Vec<u64>,
    all_sent: u64,
    has_given_up: bool,
    max_lag: Duration,
}

impl OpenLoop {
    pub(super) fn new(rate: u64, connections: usize, length: Length, may_spin: bool) -> Self {
        let (planned, give_up) = match length {
            Length::Messages(count) => (count, None),
            Length::Seconds(seconds) => (
                ((rate as f64 * seconds).round() as u64).max(1),
                Some(Duration::from_secs_f64(2.0 * seconds + 1.0)),
            ),
        };
        Self {
            rate,
            planned,
            give_up,
            may_spin,
            sent: vec![0; connections],
            answered: vec![0; connections],
            all_sent: 0,
            has_given_up: false,
            max_lag: Duration::ZERO,
        }
    }

    fn due(&self, message: u64) -> Duration {
        let nanoseconds = message % self.rate * 1_000_000_000 / self.rate;
        Duration::new(message / self.rate, nanoseconds as u32)
    }

    /// When the `nth` message of connection `index` is due.
    fn due_on(&self, index: usize, nth: u64) -> Duration {
        self.due(nth * self.sent.len() as u64 + index as u64)
    }

    /// How long the timetable is. The last message has its whole interval, like the others.
    pub(super) fn duration(&self) -> Duration {
        self.due(self.planned)
    }

    pub(super) fn pace(&self, elapsed: Duration) -> Pace {
        let unsent = self.planned - self.all_sent;
        Pace {
            rate: self.rate,
            kept: unsent == 0 && self.duration().as_secs_f64() >= KEPT * elapsed.as_secs_f64(),
            unsent,
            max_lag_ns: self.max_lag.as_nanos() as u64,
        }
    }
}

impl Model for OpenLoop {
    fn advance(&mut self, measurements: &mut Measurements, set: &mut FlowSet) -> Step {
        let now = measurements.started.elapsed();
        let is_late = self.all_sent > 0 && self.give_up.is_some_and(|limit| now > limit);
        if is_late && !std::mem::replace(&mut self.has_given_up, true) {
            (0..measurements.connections).for_each(|index| set.stop(index));
        }
        if self.has_given_up || self.all_sent == self.planned {
            let is_over = measurements.messages == self.all_sent;
            return if is_over { Step::Break(()) } else { Step::Continue(None) };
        }
        let end = self.planned.min(measurements.begun + MAX_STARTS);
        while measurements.begun < end && self.due(measurements.begun) <= now {
            set.start((measurements.begun % measurements.connections as u64) as usize, 1);
            measurements.begun += 1;
        }
        let early = if self.may_spin { WAKE_EARLY } else { Duration::ZERO };
        let next = (measurements.begun < self.planned).then(|| self.due(measurements.begun));
        Step::Continue(next.map(|next| next.saturating_sub(now + early)))
    }

    fn handle_replies(
        &mut self,
        measurements: &mut Measurements,
        _: &mut FlowSet,
        index: usize,
        count: u64,
    ) {
        let (now, first) = (measurements.started.elapsed(), self.answered[index]);
        for nth in first..first + count {
            measurements.record(now.saturating_sub(self.due_on(index, nth)));
        }
        self.answered[index] += count;
        measurements.messages += count;
    }

    fn handle_sent(&mut self, measurements: &mut Measurements, index: usize, count: u64) {
        let lag =
            measurements.started.elapsed().saturating_sub(self.due_on(index, self.sent[index]));
        self.max_lag = self.max_lag.max(lag);
        self.sent[index] += count;
        self.all_sent += count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_take_turns_in_a_timetable_that_does_not_drift() {
        let model = OpenLoop::new(3, 2, Length::Seconds(1000.0), true);
        assert_eq!(model.due_on(1, 0), Duration::from_nanos(333_333_333));
        assert_eq!(model.due_on(1, 1), Duration::from_secs(1));
        assert_eq!(model.duration(), Duration::from_secs(1000));
    }

    #[test]
    fn rate_is_kept_only_if_all_was_sent_nearly_in_time() {
        let mut model = OpenLoop::new(100, 1, Length::Messages(100), true);
        assert!(!model.pace(Duration::from_secs(1)).kept);
        model.all_sent = 100;
        assert!(model.pace(Duration::from_millis(1050)).kept);
        assert!(!model.pace(Duration::from_millis(1060)).kept);
    }
}
