//! Whether spinning pays.

/// The longest pause is 2⁸ − 1 waits, which makes a spin that never pays cost under 1 µs a wait.
const MAX_LOSSES: u8 = 9;

/// Each spin that finds nothing doubles the number of waits that go without one.
#[derive(Debug, Default)]
pub(crate) struct Luck {
    losses: u8,
    skips: u8,
    /// Spins in a row that have paid quickly.
    pub(super) streak: u8,
}

impl Luck {
    /// Whether to spin for this wait.
    pub(super) fn dares(&mut self) -> bool {
        let dares = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        dares
    }

    /// Has the next wait go without a spin, since other tasks are about to run.
    pub(crate) fn skip_next(&mut self) {
        self.skips = self.skips.max(1);
    }

    pub(super) fn note(&mut self, won: bool) {
        self.streak = if won { self.streak.saturating_add(1) } else { 0 };
        if won {
            self.losses = self.losses.saturating_sub(1);
        } else {
            self.losses = MAX_LOSSES.min(self.losses + 1);
            self.skips = ((1_u16 << (self.losses - 1)) - 1) as u8;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spins(luck: &mut Luck, waits: usize, wins: impl Fn(usize) -> bool) -> usize {
        (0..waits).filter(|&wait| luck.dares().then(|| luck.note(wins(wait))).is_some()).count()
    }

    #[test]
    fn spinning_stops_when_it_never_pays_and_comes_back_when_it_does() {
        let mut luck = Luck::default();
        assert_eq!(spins(&mut luck, 1000, |wait| wait % 2 == 0), 1000);
        assert!(spins(&mut luck, 2560, |_| false) < 20);
        assert!(spins(&mut luck, 1000, |_| true) >= 1000 - 255);
    }
}
