//! How far a peer may send, and the memory that is set aside for that.
//!
//! A limit that the peer has been told cannot be taken back. So all but the first [`BASE_BYTES`] of what it may yet
//! send is charged to the process's budget before it is told. The window opens as the peer uses it, and closes
//! again when it does not.

use crate::memory::{Budget, Overdraft, Reservation};

/// What a peer may always have on its way.
const BASE_BYTES: u64 = 256 << 10;
/// The window opens by this factor, once the peer has sent that part of it.
const GROWTH: u64 = 4;
/// A reader that waits gets a message of this length whatever the budget, so that ordinary traffic never stops.
const ORDINARY_BYTES: u64 = (1 << 20) + 4096;

/// Room for one message that the window is too small for.
#[derive(Debug)]
struct LongMessage {
    end: u64,
    /// Until the message has a block, which the budget counts by itself.
    reservation: Option<Reservation>,
    _overdraft: Option<Overdraft>,
}

#[derive(Debug)]
pub(crate) struct Window {
    /// How far the limit may lie beyond what has landed.
    ahead: u64,
    reservation: Reservation,
    /// What had landed when it was last resized.
    resized_at: u64,
    long: Option<Box<LongMessage>>,
}

impl Default for Window {
    fn default() -> Self {
        Self { ahead: BASE_BYTES, reservation: Reservation::default(), resized_at: 0, long: None }
    }
}

impl Window {
    #[inline]
    pub(super) fn ahead(&self) -> u64 {
        self.ahead
    }

    /// Opens further, to at most `most`, if the peer has used much of it and the budget allows.
    #[inline]
    pub(super) fn grow(&mut self, landed: u64, most: u64, budget: &Budget) {
        if self.ahead < most && landed - self.resized_at >= self.ahead / GROWTH {
            let wanted = most.min(self.ahead * GROWTH);
            let granted = self.reservation.raise((wanted - BASE_BYTES) as usize, budget);
            self.ahead = wanted.min(BASE_BYTES + granted as u64);
            self.resized_at = landed;
        }
    }

    /// Closes by a step if the peer has used little of it since the last call. The peer has been told `limit`.
    pub(super) fn review(&mut self, landed: u64, limit: u64) {
        if landed - self.resized_at < self.ahead / GROWTH {
            self.ahead = BASE_BYTES.max(self.ahead / GROWTH);
        }
        self.resized_at = landed;
        let owed = self.ahead.max(limit.saturating_sub(landed));
        self.reservation.lower((owed - BASE_BYTES) as usize);
    }

    /// Sets memory aside for a message from `start` to `end`. Returns whether there was any.
    ///
    /// If `awaited`, its reader has nothing else to read, and would wait for ever for a message that is longer than
    /// the budget. So two such messages at a time in the process may overdraw it.
    pub(super) fn admit_long(
        &mut self,
        start: u64,
        end: u64,
        awaited: bool,
        budget: &Budget,
    ) -> bool {
        let reservation = Reservation::whole((end - start) as usize, budget);
        let mut overdraft = None;
        if reservation.is_none() {
            if !awaited {
                return false;
            }
            if end - start > ORDINARY_BYTES {
                self.long = None;
                overdraft = budget.overdraw();
                if overdraft.is_none() {
                    return false;
                }
            }
        }
        self.long = Some(Box::new(LongMessage { end, reservation, _overdraft: overdraft }));
        true
    }

    /// Notes that the stream has a place up to `placed`.
    pub(super) fn note_placed(&mut self, placed: u64) {
        if let Some(long) = self.long.as_mut().filter(|long| long.end <= placed) {
            long.reservation = None;
        }
    }

    #[inline]
    pub(super) fn note_read(&mut self, read: u64) {
        self.long.take_if(|long| long.end <= read);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Meters;

    const MIB: u64 = 1 << 20;

    fn budget(bytes: u64) -> Budget {
        Budget::new(Meters::default(), bytes as usize, None)
    }

    fn busy(budget: &Budget) -> Window {
        let mut window = Window::default();
        (1..10).for_each(|step| window.grow(step * 4 * MIB, 4 * MIB, budget));
        window
    }

    #[test]
    fn windows_together_promise_at_most_half_the_budget_and_give_it_back() {
        let budget = budget(256 * MIB);
        let windows = Vec::from_iter((0..1000).map(|_| busy(&budget)));
        assert_eq!(windows[0].ahead, 4 * MIB);
        assert!(windows.iter().map(|window| window.ahead - BASE_BYTES).sum::<u64>() <= 128 * MIB);
        for mut window in windows {
            (0..3).for_each(|_| window.review(36 * MIB, 36 * MIB));
            assert_eq!(window.ahead, BASE_BYTES);
            std::mem::forget(window);
        }
        assert!(budget.map(256 << 20).is_some());
    }

    #[test]
    fn two_awaited_messages_at_a_time_may_be_longer_than_the_budget() {
        let (budget, [mut first, mut stalled, mut second]) =
            (budget(MIB), <[Window; 3]>::default());
        assert!(!first.admit_long(0, 64 * MIB, false, &budget));
        assert!(stalled.admit_long(0, 64 * MIB, true, &budget));
        assert!(first.admit_long(0, 64 * MIB, true, &budget));
        assert!(!second.admit_long(0, 64 * MIB, true, &budget));
        first.note_read(64 * MIB);
        assert!(second.admit_long(0, 64 * MIB, true, &budget));
    }
}
