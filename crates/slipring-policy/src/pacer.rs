//! A send delay that follows congestion.
//!
//! While a queue is busy, a sender's completions come as far apart as the port takes to serve all that arrived between
//! its posts. If every sender leaves that much time between batches, together they just fill the port. So the delay
//! follows the spacing of completions, a little above it while the queue is long and below it while it is short.

use std::time::{Duration, Instant};

// Times here are in µs. These were chosen on `cord gather`, from the middle of the range that worked.
/// The queueing to aim at, beside one delay. That share makes a sender with a longer delay give way less, which evens them out.
const TARGET: f64 = 16.0;
/// Queueing beyond that is worked off over this many batches.
const DRAIN_BATCHES: f64 = 32.0;
const GAIN: f64 = 0.25;
/// The longest delay. Queueing beyond this is taken for a resend.
const LONGEST: f64 = 200.0;
/// The least time for a request is measured anew after this many, since a route can change.
const EPOCH: u32 = 4096;

#[derive(Debug, Default)]
pub(crate) struct Pacer {
    delay: f64,
    /// The delay of the latest batch, which is what completions show the effect of.
    used: f64,
    /// The latest completion, and how long its request took.
    last: Option<(Instant, f64)>,
    /// The least that one has taken, in this epoch and in the one before.
    least: [Option<f64>; 2],
    samples: u32,
}

fn microseconds(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64() * 1e6
}

impl Pacer {
    pub(crate) fn delay(&mut self) -> Duration {
        self.used = self.delay;
        Duration::from_secs_f64(self.delay / 1e6)
    }

    fn queueing(&mut self, took: f64) -> f64 {
        self.samples = (self.samples + 1) % EPOCH;
        if self.samples == 0 {
            self.least = [None, self.least[0]];
        }
        self.least[0] = Some(took.min(self.least[0].unwrap_or(took)));
        took - self.least.into_iter().flatten().fold(took, f64::min)
    }

    pub(crate) fn handle_completion(&mut self, posted: Instant, polled: Instant) {
        let took = microseconds(posted, polled);
        let queued = self.queueing(took);
        if queued > LONGEST {
            (self.last, self.delay) = (None, self.delay.max(1.25 * self.used + 1.0).min(LONGEST));
        } else if let Some((then, took_then)) = self.last.replace((polled, took)) {
            // A pause of the sender's own spaces completions too, but makes none take longer.
            let spacing = microseconds(then, polled).min(self.used + (took - took_then).max(0.0));
            let wanted = spacing + (queued - TARGET - self.used) / DRAIN_BATCHES;
            self.delay = (self.delay + GAIN * (wanted - self.delay)).clamp(0.0, LONGEST);
        }
    }
}
