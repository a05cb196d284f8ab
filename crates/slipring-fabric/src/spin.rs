//! Whether spinning pays.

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
}

impl SpinPolicy {
    /// Whether to spin for this wait. If so, [`record`](Self::record) how it went.
    #[inline]
    pub fn should_spin(&mut self) -> bool {
        let spins = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        spins
    }

    /// Has the next wait go without a spin, as when other work is known to be ready.
    pub fn skip_next(&mut self) {
        self.skips = self.skips.max(1);
    }

    /// Whether a spin that has run out should go on once more, since all the latest have paid.
    pub fn take_streak(&mut self) -> bool {
        std::mem::take(&mut self.wins_in_a_row) >= STREAK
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
}
