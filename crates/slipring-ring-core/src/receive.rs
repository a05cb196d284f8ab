//! The receiver's pointers: what can be read, and when to give slots back.

use crate::{BadPointer, Shape};

/// The receiving end of a ring.
///
/// Give it the sender's tail, read slots from [`index`](Self::index), and
/// [`release`](Self::release) them. The head goes back lazily, when that asks for it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ReceiveCore {
    /// The next slot to read, and the position of slot zero in this lap.
    index: u64,
    lap: u64,
    /// The index at which the published slots end, as last worked out.
    readable_end: u64,
    /// The sender's tail, as far as we know.
    local_tail: u64,
    /// The head at which it is next pushed.
    due: u64,
    release_every: u64,
    slots: u64,
}

impl ReceiveCore {
    /// The receiver of an empty ring.
    pub fn new(shape: Shape) -> Self {
        // With all read, the slots not yet given back must leave room for the longest message.
        let release_every = shape.release_every.min(shape.slots - shape.longest + 1);
        let index = shape.start % shape.slots;
        Self {
            index,
            lap: shape.start - index,
            readable_end: index,
            local_tail: shape.start,
            due: shape.start + release_every,
            release_every,
            slots: shape.slots,
        }
    }

    /// The next slot to read.
    #[inline]
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The position behind the last slot that was released.
    #[inline]
    pub fn head(&self) -> u64 {
        self.lap + self.index
    }

    /// How many slots go back at a time: γ.
    #[inline]
    pub fn release_every(&self) -> u64 {
        self.release_every
    }

    /// The furthest that the sender's tail can be.
    #[inline]
    pub fn tail_limit(&self) -> u64 {
        self.head() + self.slots
    }

    /// Takes the sender's tail, which may be anything that the peer wrote.
    #[inline]
    pub fn set_tail(&mut self, tail: u64) -> Result<(), BadPointer> {
        if !(self.local_tail..=self.tail_limit()).contains(&tail) {
            return Err(BadPointer);
        }
        self.local_tail = tail;
        Ok(())
    }

    /// Works out how many adjacent slots from [`index`](Self::index) are published.
    #[inline]
    pub fn find_readable(&mut self) -> u64 {
        if self.index == self.slots {
            (self.lap, self.index) = (self.lap + self.slots, 0);
        }
        self.readable_end = (self.local_tail - self.lap).min(self.slots);
        self.readable()
    }

    /// What is left of the slots that were last found readable.
    #[inline]
    pub fn readable(&self) -> u64 {
        self.readable_end - self.index
    }

    /// The slots that padding at the head takes, if padding can be there.
    #[inline]
    pub fn padding(&self) -> Option<u64> {
        (self.index > 0 && self.readable_end == self.slots).then(|| self.readable())
    }

    /// Disowns all that the peer has published and we have not released.
    pub fn discard(&mut self) {
        (self.local_tail, self.readable_end) = (self.head(), self.index);
    }

    /// Gives up `count` readable slots. If this returns `true`, call [`push`](Self::push).
    #[inline]
    pub fn release(&mut self, count: u64) -> bool {
        self.index += count;
        self.head() >= self.due
    }

    /// The head, which the caller must make known to the sender.
    #[inline]
    pub fn push(&mut self) -> u64 {
        self.due = self.head() + self.release_every;
        self.head()
    }
}
