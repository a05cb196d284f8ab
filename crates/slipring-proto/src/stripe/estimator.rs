//! How fast a lane drains, and so when it would finish one more piece of work.
//!
//! A piece's time from being queued to being confirmed, and the bytes that were then queued, give a rate. On a full
//! lane that is the drain rate. On a long one that is not yet full it is less, but grows with the queue. Giving each
//! piece to the lane that would finish it first thus makes all lanes take equally long, which fills each that is
//! worth using and keeps reordering short.

use std::time::{Duration, Instant};

/// An idle lane is tried again only while the others hold this much, so that no lone message waits for it.
const BACKLOG_BYTES: u64 = 128 << 10;
/// And after this many of its own times, so that even a very slow one holds the others up only briefly.
const STALE_AFTER: f64 = 16.0;
/// A time can be long only because the peer was not polling.
const ALWAYS_STALE: f64 = 2.0;

/// When a piece was queued, and the bytes that were then queued with it.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    at: Instant,
    queued: u64,
    alone: bool,
}

/// Averages of recent pieces. Times are in seconds.
#[derive(Debug, Clone, Copy)]
struct Reading {
    at: Instant,
    bytes: f64,
    time: f64,
    /// The time with nothing ahead.
    latency: f64,
}

impl Reading {
    fn is_stale(&self, now: Instant) -> bool {
        (now - self.at).as_secs_f64() > ALWAYS_STALE.min(STALE_AFTER * self.time)
    }

    fn time_for(&self, bytes: u64) -> f64 {
        self.time * bytes as f64 / self.bytes
    }
}

/// What is known of one lane's speed, and how much it holds.
#[derive(Debug, Default)]
pub struct RateEstimator {
    queued: u64,
    reading: Option<Reading>,
}

impl RateEstimator {
    /// The bytes that the lane holds.
    pub fn queued(&self) -> u64 {
        self.queued
    }

    /// The lane's latest rate, or zero if it has not been measured.
    pub fn bytes_per_second(&self) -> f64 {
        self.reading.map_or(0.0, |reading| reading.bytes / reading.time)
    }

    /// Counts a piece as given to the lane. Hand the result to [`measure`](Self::measure) when it is confirmed.
    pub fn load(&mut self, len: usize, now: Instant) -> Sample {
        self.queued += len as u64;
        Sample { at: now, queued: self.queued, alone: self.queued == len as u64 }
    }

    /// Counts a piece as no longer the lane's.
    pub fn unload(&mut self, len: usize) {
        self.queued -= len as u64;
    }

    /// Learns from a piece that has been confirmed. Of several at once, only the last was not kept waiting.
    pub fn measure(&mut self, sample: Sample, now: Instant) {
        let (bytes, time) =
            (sample.queued.max(1) as f64, (now - sample.at).as_secs_f64().max(1e-9));
        let old = self.reading.unwrap_or(Reading { at: now, bytes, time, latency: time });
        let weight = if old.is_stale(sample.at) { 1.0 } else { 0.25 };
        let mix = |old: f64, new: f64| old + weight * (new - old);
        let drifted =
            if sample.alone { mix(old.latency, time.min(2.0 * old.latency)) } else { old.latency };
        let (bytes, latency) = (mix(old.bytes, bytes), drifted.min(time));
        self.reading = Some(Reading { at: now, bytes, time: mix(old.time, time), latency });
    }

    /// The seconds until `len` more bytes would be confirmed, while all lanes together hold `backlog`. A lane that
    /// needs to be measured gets one piece first, and more only when there is no other.
    pub fn finish(&self, len: usize, backlog: u64, now: Instant) -> f64 {
        match self.reading {
            None => 1e6 * self.queued as f64,
            Some(reading)
                if self.queued == 0 && backlog >= BACKLOG_BYTES && reading.is_stale(now) =>
            {
                0.0
            }
            Some(reading) => reading.time_for(self.queued + len as u64).max(reading.latency),
        }
    }

    /// Whether it holds so much more than it has been measured with that the rest should wait for a new reading.
    pub fn is_beyond_its_reading(&self) -> bool {
        self.queued >= BACKLOG_BYTES + self.reading.map_or(0, |reading| 2 * reading.bytes as u64)
    }

    /// How long it may take to confirm the next `bytes`, if it has been measured.
    pub fn patience(&self, bytes: u64) -> Option<Duration> {
        let seconds = |reading: Reading| reading.latency + reading.time_for(bytes.min(self.queued));
        Duration::try_from_secs_f64(self.reading.map(seconds)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    fn measured(len: usize, time: Duration, start: Instant) -> RateEstimator {
        let mut estimator = RateEstimator::default();
        let sample = estimator.load(len, start);
        estimator.unload(len);
        estimator.measure(sample, start + time);
        estimator
    }

    #[test]
    fn short_message_takes_the_near_lane_until_that_has_a_queue() {
        let start = Instant::now();
        let (mut near, far) =
            (measured(1000, MILLISECOND, start), measured(32_000, 32 * MILLISECOND, start));
        assert!(near.finish(10, 0, start) < far.finish(10, 0, start));
        near.load(40_000, start);
        assert!(near.finish(10, 40_000, start) > far.finish(10, 40_000, start));
    }

    #[test]
    fn lane_with_a_bad_reading_is_tried_again_under_backlog_and_then_believed() {
        let start = Instant::now();
        let (mut estimator, later) =
            (measured(1000, 60_000 * MILLISECOND, start), start + 63_000 * MILLISECOND);
        assert_eq!([0, 1 << 20].map(|backlog| estimator.finish(1000, backlog, later)), [60.0, 0.0]);
        let sample = estimator.load(1000, later);
        estimator.measure(sample, later + MILLISECOND);
        assert_eq!(estimator.bytes_per_second().round(), 1e6);
    }
}
