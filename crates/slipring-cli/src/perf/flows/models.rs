//! When the near end sends, and what it times. These models wait for replies, or for room.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

use super::crowd::Crowd;
use crate::perf::rounds::{Length, Round};

/// The record of a round on the measured connections.
#[derive(Debug)]
pub(super) struct Score {
    pub(super) connections: usize,
    pub(super) length: Length,
    pub(super) started: Instant,
    /// Round trips or bursts that have begun.
    pub(super) begun: u64,
    pub(super) messages: u64,
    pub(super) trips: Histogram<u64>,
}

impl Score {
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
    fn advance(&mut self, score: &mut Score, crowd: &mut Crowd) -> Step;

    /// Connection `index` has checked `count` replies, and is about to write.
    fn handle_replies(&mut self, score: &mut Score, _: &mut Crowd, _index: usize, count: u64) {
        score.messages += count;
    }

    /// Connection `index` has sent `count` messages.
    fn handle_sent(&mut self, _: &mut Score, _index: usize, _count: u64) {}
}

/// Every connection sends as fast as it can.
#[derive(Debug, Default)]
pub(super) struct Bulk {
    is_running: bool,
}

impl Model for Bulk {
    fn advance(&mut self, score: &mut Score, crowd: &mut Crowd) -> Step {
        if !std::mem::replace(&mut self.is_running, true) {
            let connections = score.connections as u64;
            for index in 0..connections {
                let share = match score.length {
                    Length::Messages(count) => (count + index) / connections,
                    Length::Seconds(_) => u64::MAX,
                };
                crowd.start(index as usize, share);
            }
        }
        let is_over = match score.length {
            Length::Messages(count) => score.messages == count,
            Length::Seconds(seconds) => {
                score.messages > 0 && score.started.elapsed().as_secs_f64() >= seconds
            }
        };
        if is_over { Step::Break(()) } else { Step::Continue(None) }
    }

    fn handle_sent(&mut self, score: &mut Score, _: usize, count: u64) {
        score.messages += count;
    }
}

/// Every connection keeps one message under way.
#[derive(Debug, Default)]
pub(super) struct PingPong {
    asked: Vec<Instant>,
}

impl Model for PingPong {
    fn advance(&mut self, score: &mut Score, crowd: &mut Crowd) -> Step {
        if self.asked.is_empty() {
            self.asked = vec![score.started; score.connections];
            for index in 0..score.connections {
                if score.begin(score.started) {
                    crowd.start(index, 1);
                }
            }
        }
        if score.messages == score.begun { Step::Break(()) } else { Step::Continue(None) }
    }

    fn handle_replies(&mut self, score: &mut Score, crowd: &mut Crowd, index: usize, count: u64) {
        let now = Instant::now();
        score.record(now - std::mem::replace(&mut self.asked[index], now));
        score.messages += count;
        if score.begin(now) {
            crowd.owe(index, 1);
        }
    }
}

/// Every connection is asked at once, and a burst is complete when the last reply has been checked.
#[derive(Debug)]
pub(super) struct Incast {
    /// Replies to each request.
    burst: u64,
    asked: Option<Instant>,
}

impl Incast {
    pub(super) fn new(burst: u64) -> Self {
        Self { burst, asked: None }
    }
}

impl Model for Incast {
    fn advance(&mut self, score: &mut Score, crowd: &mut Crowd) -> Step {
        if score.messages == score.begun * self.burst * score.connections as u64 {
            let now = Instant::now();
            if let Some(asked) = self.asked.replace(now) {
                score.record(now - asked);
            }
            if !score.begin(now) {
                return Step::Break(());
            }
            (0..score.connections).for_each(|index| crowd.start(index, 1));
        }
        Step::Continue(None)
    }
}
