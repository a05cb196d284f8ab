use std::time::Duration;

/// Waits that double, each shortened at random so that peers do not retry in step.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    least: Duration,
    most: Duration,
    /// How many it has counted.
    pub failures: u32,
}

impl Backoff {
    /// One whose waits grow from `least` to `most`.
    pub const fn new(least: Duration, most: Duration) -> Self {
        Self { least, most, failures: 0 }
    }

    /// Counts a failure, and says how long to wait.
    pub fn fail(&mut self, random: &mut fastrand::Rng) -> Duration {
        let full = self.most.min(self.least * (1 << self.failures.min(16)));
        self.failures = self.failures.saturating_add(1);
        full.mul_f64(0.5 + random.f64() / 2.0)
    }
}
