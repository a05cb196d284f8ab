//! The sender's half of selective retransmission.

use crate::config::MAX_WINDOW;
use crate::ring::Ring;

/// Tracks which numbers of one flow are unconfirmed, and which of those must be sent again.
///
/// A number is *outstanding* from when it is issued until it is confirmed. Calls ignore every other
/// number, so a peer's reports can be passed on unchecked. Nothing is allocated after `new`.
///
/// ```
/// use slipring_reorder::Scoreboard;
///
/// let mut board = Scoreboard::new(0, 3);
/// assert!(std::iter::from_fn(|| board.issue()).eq([0, 1, 2]));
///
/// board.confirm(1);
/// board.lose_all(); // a timeout
/// assert!(std::iter::from_fn(|| board.next_lost()).eq([0, 2]));
///
/// board.confirm(0);
/// assert_eq!(board.oldest(), 2);
/// assert_eq!(board.issue(), Some(3));
/// ```
#[derive(Debug, Clone)]
pub struct Scoreboard {
    oldest: u32,
    next: u32,
    window: u32,
    /// Set only in `oldest..next`, as is `lost`, and never in both.
    confirmed: Ring,
    lost: Ring,
    lost_count: u32,
    /// Nothing below this is lost. It is in `oldest..=next`.
    search_from: u32,
}

impl Scoreboard {
    /// Issues from `first` on, and below `oldest + window`. A window over 2²⁴ is taken as 2²⁴.
    pub fn new(first: u32, window: u32) -> Self {
        let window = window.min(MAX_WINDOW);
        Self {
            oldest: first,
            next: first,
            window,
            confirmed: Ring::new(window),
            lost: Ring::new(window),
            lost_count: 0,
            search_from: first,
        }
    }

    /// Takes the next number, or returns `None` if the window is full.
    #[inline]
    pub fn issue(&mut self) -> Option<u32> {
        let number = self.next;
        (self.span() < self.window).then(|| {
            self.next = number.wrapping_add(1);
            number
        })
    }

    /// The first number that is not confirmed, or the next to be issued if all are.
    #[inline]
    pub fn oldest(&self) -> u32 {
        self.oldest
    }

    /// How much of the window is taken: from [`oldest`](Self::oldest) to the next number to be
    /// issued. It is 0 when all are confirmed.
    #[inline]
    pub fn span(&self) -> u32 {
        self.distance(self.next)
    }

    /// Notes that the receiver has `number`.
    #[inline]
    pub fn confirm(&mut self, number: u32) {
        if self.distance(number) >= self.span() {
            return;
        }
        if self.lost_count > 0 {
            self.lost_count -= self.lost.take(number, 1) as u32;
        }
        if number != self.oldest {
            return self.confirmed.put(number, 1);
        }
        let oldest = self.confirmed.take_run(number.wrapping_add(1));
        if self.distance(self.search_from) < self.distance(oldest) {
            self.search_from = oldest;
        }
        self.oldest = oldest;
    }

    /// Notes that the receiver has every number below `expected`. A report that is old, or that
    /// covers numbers not yet issued, is ignored.
    #[inline]
    pub fn confirm_below(&mut self, expected: u32) {
        while (1..=self.span()).contains(&self.distance(expected)) {
            self.confirm(self.oldest);
        }
    }

    /// Notes that `number` must be sent again, if it is outstanding.
    pub fn lose(&mut self, number: u32) {
        if self.distance(number) < self.span() && !self.confirmed.contains(number) {
            self.lost_count += u32::from(self.lost.insert(number));
            if self.distance(number) < self.distance(self.search_from) {
                self.search_from = number;
            }
        }
    }

    /// Notes that every outstanding number must be sent again, as after a timeout.
    pub fn lose_all(&mut self) {
        for distance in 0..self.span() {
            self.lose(self.oldest.wrapping_add(distance));
        }
    }

    /// Takes the lowest number that must be sent again. It stays outstanding, and can be lost anew.
    /// With nothing lost, this costs one comparison.
    #[inline]
    pub fn next_lost(&mut self) -> Option<u32> {
        self.lost_count = self.lost_count.checked_sub(1)?;
        self.search_from = self.lost.first_from(self.search_from);
        self.lost.take(self.search_from, 1);
        Some(self.search_from)
    }

    #[inline]
    fn distance(&self, number: u32) -> u32 {
        number.wrapping_sub(self.oldest)
    }
}
