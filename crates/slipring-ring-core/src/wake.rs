//! How an end sleeps without missing a pointer.

/// One end's requests to be woken, and the peer's that it has answered.
///
/// An end that wants to sleep stores a [`request`](Self::request), and then loads the peer's
/// pointer. An end that has stored a pointer then loads the peer's request, and gives it to
/// [`answer`](Self::answer). With a full fence between each store and its load, at least one of
/// them sees the other's store. So either the sleeper stays awake or it is woken.
///
/// A request is an odd number that differs from the last, so each costs at most one wake-up.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct WakeRequests {
    ours: u32,
    answered: u32,
}

impl WakeRequests {
    /// The word that asks the peer to wake us, once, when it next stores a pointer.
    #[inline]
    pub fn request(&mut self) -> u64 {
        self.ours = self.ours.wrapping_add(1) | 1;
        self.ours.into()
    }

    /// The word that takes the request back. Storing it only spares the peer a wake-up.
    #[inline]
    pub fn withdraw(&mut self) -> u64 {
        self.ours = (self.ours | 1).wrapping_add(1);
        self.ours.into()
    }

    /// Whether the peer, whose word this is, must be woken now.
    #[inline]
    pub fn answer(&mut self, word: u64) -> bool {
        let request = word as u32;
        request % 2 == 1 && std::mem::replace(&mut self.answered, request) != request
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_is_answered_once_unless_it_is_withdrawn() {
        let mut sleeper = WakeRequests { ours: u32::MAX - 6, answered: 0 };
        let mut waker = WakeRequests::default();
        assert!(!waker.answer(0), "zeroed memory asks for nothing");
        for round in 0..8 {
            let request = sleeper.request();
            assert!(waker.answer(request) && !waker.answer(request));
            if round % 2 == 0 {
                sleeper.request();
                assert!(!waker.answer(sleeper.withdraw()));
            }
        }
    }
}
