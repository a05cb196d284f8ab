//! When the near end sends, and what it times. These models wait for replies, or for room.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

use super::flow_set::FlowSet;
use crate::perf::rounds::{Length, Round};

/// The record of a round on the measured connections.
#[derive(Debug)]
pub(super) struct Measurements {
    pub(super) connections: usize,
    pub(super) length: Length,
    pub(super) started: Instant,
    /// Round trips or bursts that have begun.
    pub(super) begun: u64,
    pub(super) messages: u64,
    pub(super) trips: Histogram<u64>,
}

impl Measurements {
    pub(super) fn start(connections: usize, length: Length) -> Result<Self> {
        let trips = Round::histogram()?;
        Ok(Self { connections, length, started: Instant::now(), begun: 0, messages: 0, trips })
    }

    /// Counts one more as begun, unless the round is over.
    fn begin(&mut self, now: Instant) -> bool {
        let more = match self.length {
            Length::Messages(count) => self.begun < count,
            Length::Seconds(seconds) => {
                self.begun == 0 || (now - self.started).as_secs_f64() < seconds
            }
        };
        self.begun += u64::from(more);
        more
    }

    pub(super) fn record(&mut self, trip: Duration) {
        self.trips.saturating_record(trip.as_nanos() as u64);
    }
}

/// Whether a round goes on, and if so how long it may wait for an event.
pub(super) type Step = ControlFlow<(), Option<Duration>>;

/// One round of traffic.
pub(super) trait Model {
    /// Starts what is due. It is called before each pass over the connections that want a turn.
    fn advance(&mut self, measurements: &mut Measurements, set: &mut FlowSet) -> Step;

    /// Connection `index` has checked `count` replies, and is about to write.
    fn handle_replies(
        &mut self,
        measurements: &mut Measurements,
        _: &mut FlowSet,
        _index: usize,
        count: u64,
    ) {
        measurements.messages += count;
    }

    /// Connection `index` has sent `count` messages.
    fn handle_sent(&mut self, _: &mut Measurements, _index: usize, _count: u64) {}
}

/// Every connection sends as fast as it can.
#[derive(Debug, Default)]
pub(super) struct Bulk {
    is_running: bool,
}

impl Model for Bulk {
    fn advance(&mut self, measurements: &mut Measurements, set: &mut FlowSet) -> Step {
        if !std::mem::replace(&mut self.is_running, true) {
            let connections = measurements.connections as u64;
            for index in 0..connections {
                let reservation = match measurements.length {
                    Length::Messages(count) => (count + index) / connections,
                    Length::Seconds(_) => u64::MAX,
                };
                set.start(index as usize, reservation);
            }
        }
        let is_over = match measurements.length {
            Length::Messages(count) => measurements.messages == count,
            Length::Seconds(seconds) => {
                measurements.messages > 0 && measurements.started.elapsed().as_secs_f64() >= seconds
            }
        };
        if is_over { Step::Break(()) } else { Step::Continue(None) }
    }

    fn handle_sent(&mut self, measurements: &mut Measurements, _: usize, count: u64) {
        measurements.messages += count;
    }
}

/// Every connection keeps one message under way.
#[derive(Debug, Default)]
pub(super) struct PingPong {
    job_connection: Vec<Instant>,
}

impl Model for PingPong {
    fn advance(&mut self, measurements: &mut Measurements, set: &mut FlowSet) -> Step {
        if self.job_connection.is_empty() {
            self.job_connection = vec![measurements.started; measurements.connections];
            for index in 0..measurements.connections {
                if measurements.begin(measurements.started) {
                    set.start(index, 1);
                }
            }
        }
        if measurements.messages == measurements.begun {
            Step::Break(())
        } else {
            Step::Continue(None)
        }
    }

    fn handle_replies(
        &mut self,
        measurements: &mut Measurements,
        set: &mut FlowSet,
        index: usize,
        count: u64,
    ) {
        let now = Instant::now();
        measurements.record(now - std::mem::replace(&mut self.job_connection[index], now));
        measurements.messages += count;
        if measurements.begin(now) {
            set.enqueue(index, 1);
        }
    }
}

/// Every connection is asked at once, and a burst is complete when the last reply has been checked.
#[derive(Debug)]
pub(super) struct Incast {
    /// Replies to each request.
    burst: u64,
    job_connection: Option<Instant>,
}

impl Incast {
    pub(super) fn new(burst: u64) -> Self {
        Self { burst, job_connection: None }
    }
}

impl Model for Incast {
    fn advance(&mut self, measurements: &mut Measurements, set: &mut FlowSet) -> Step {
        if measurements.messages
            == measurements.begun * self.burst * measurements.connections as u64
        {
            let now = Instant::now();
            if let Some(job_connection) = self.job_connection.replace(now) {
                measurements.record(now - job_connection);
            }
            if !measurements.begin(now) {
                return Step::Break(());
            }
            (0..measurements.connections).for_each(|index| set.start(index, 1));
        }
        Step::Continue(None)
    }
}
