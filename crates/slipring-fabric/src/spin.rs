//! Whether spinning pays.

use std::time::Duration;

/// The longest pause is 2⁸ − 1 waits, which makes a spin of 200 µs that never pays cost under 1 µs a wait.
const MAX_LOSSES: u8 = 9;
/// So many wins in a row show a peer that answers at once as a rule.
const STREAK: u8 = 8;

/// Decides whether a wait begins by spinning. Every layer that can spin has one of these for each waiter.
///
/// Each spin that finds nothing doubles the number of waits that go without one. So a slow peer, sparse traffic and a crowded
/// host all lead to sleeping at once, and an occasional spin notices when that has changed.
#[derive(Debug, Default)]
pub struct SpinPolicy {
    losses: u8,
    skips: u8,
    wins_in_a_row: u8,
    /// The logarithm of the limit under which those were counted.
    magnitude: u8,
}

impl SpinPolicy {
    /// Whether to spin for this wait. If so, [`record`](Self::record) how it went.
    #[inline]
    pub fn should_spin(&mut self) -> bool {
        let spins = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        spins
    }

    /// For how long to spin in this wait, if the settings allow `limit`. One with no limit is never cut.
    #[inline]
    pub fn time_for(&mut self, limit: Duration) -> Duration {
        // Spins that were lost under quite another limit say nothing about this one.
        let magnitude = limit.as_nanos().checked_ilog2().unwrap_or(0) as u8;
        if magnitude != self.magnitude {
            *self = Self { magnitude, ..Self::default() };
        }
        if limit == Duration::MAX || self.should_spin() { limit } else { Duration::ZERO }
    }

    /// Has the next wait go without a spin, as when other work is known to be ready.
    pub fn skip_next(&mut self) {
        self.skips = self.skips.max(1);
    }

    /// Whether a spin that has run out should go on once more, since all the latest have paid.
    pub fn take_streak(&mut self) -> bool {
        std::mem::take(&mut self.wins_in_a_row) >= STREAK
    }

    /// Notes a wait that has ended in sleep, and how long it was. One far beyond the `limit` shows only that traffic is sparse,
    /// so the next goes without a spin, but a burst is spun for as soon as it shows.
    pub fn record_sleep(&mut self, has_spun: bool, waited: Duration, limit: Duration) {
        if waited / 2 > limit {
            self.skip_next();
        } else if has_spun {
            self.record(false);
        }
    }

    /// Notes whether a spin found what it waited for.
    #[inline]
    pub fn record(&mut self, has_paid: bool) {
        if has_paid {
            (self.losses, self.wins_in_a_row) =
                (self.losses.saturating_sub(1), self.wins_in_a_row.saturating_add(1));
        } else {
            (self.losses, self.wins_in_a_row) = (MAX_LOSSES.min(self.losses + 1), 0);
            self.skips = ((1_u16 << (self.losses - 1)) - 1) as u8;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spins(policy: &mut SpinPolicy, waits: usize, wins: impl Fn(usize) -> bool) -> usize {
        (0..waits)
            .filter(|&wait| policy.should_spin().then(|| policy.record(wins(wait))).is_some())
            .count()
    }

    #[test]
    fn spinning_stops_when_it_never_pays_and_comes_back_when_it_does() {
        let mut policy = SpinPolicy::default();
        assert_eq!(spins(&mut policy, 1000, |wait| wait % 2 == 0), 1000);
        assert!(spins(&mut policy, 2560, |_| false) < 20);
        assert!(spins(&mut policy, 1000, |_| true) >= 1000 - 255);
    }

    #[test]
    fn new_limit_is_tried_at_once_however_the_old_one_fared() {
        let (mut policy, [short, long]) =
            (SpinPolicy::default(), [1, 1000].map(Duration::from_millis));
        assert_eq!(policy.time_for(short), short);
        (0..MAX_LOSSES).for_each(|_| policy.record(false));
        assert_eq!(policy.time_for(short), Duration::ZERO);
        assert_eq!(policy.time_for(long), long);
    }

    #[test]
    fn sparse_traffic_is_never_spun_for_and_a_burst_is_at_its_second_wait() {
        let (mut policy, limit) = (SpinPolicy::default(), Duration::from_micros(200));
        let mut sleep = |waited| {
            let has_spun = policy.should_spin();
            policy.record_sleep(has_spun, waited, limit);
            has_spun
        };
        assert_eq!((0..1000).filter(|_| sleep(10 * limit)).count(), 1);
        assert_eq!([(); 2].map(|()| sleep(limit / 10)), [false, true]);
    }
}
