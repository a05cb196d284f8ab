//! A send delay that follows congestion.
//!
//! The time that a request takes beyond the least ever seen is time in queues. If each sender waits that long between
//! batches, then together they send about as fast as the queue drains, however many they are.

use std::time::Duration;

/// Queueing that is no sign of congestion.
const SLACK: Duration = Duration::from_micros(8);
const LONGEST: Duration = Duration::from_micros(200);
/// The least delay is measured anew after this many samples, since a route can change.
const EPOCH: u32 = 4096;

#[derive(Debug, Default)]
pub(crate) struct Pacer {
    /// The least in this epoch and in the one before.
    least: [Option<Duration>; 2],
    samples: u32,
    queueing: Duration,
}

impl Pacer {
    pub(crate) fn delay(&self) -> Duration {
        self.queueing.saturating_sub(SLACK)
    }

    pub(crate) fn handle_completion(&mut self, took: Duration) {
        self.samples = (self.samples + 1) % EPOCH;
        if self.samples == 0 {
            self.least = [None, self.least[0]];
        }
        self.least[0] = Some(self.least[0].map_or(took, |least| least.min(took)));
        let queued = took - self.least.into_iter().flatten().min().unwrap_or(took);
        // A resend takes far longer than any queue, and must not silence the sender.
        self.queueing = (self.queueing * 7 + queued.min(LONGEST + SLACK)) / 8;
    }
}
