//! The sender's account of a ring. Space comes back by position, so a ring has no head of its own.

use std::collections::VecDeque;

use super::Acks;

/// Parts start on a cache line. One line always stays free, for a marker and so that a full ring
/// differs from an empty one.
const LINE: usize = 64;

#[derive(Debug, Clone, Copy)]
struct Mark {
    /// Where a part ends, in the stream and in the ring.
    position: u64,
    offset: usize,
    /// The receiver's application reads it in place.
    held: bool,
}

#[derive(Debug)]
pub(crate) struct RingSpace {
    start: usize,
    end: usize,
    head: usize,
    tail: usize,
    marks: VecDeque<Mark>,
}

impl RingSpace {
    /// A ring between two offsets, which are multiples of a line and more than one apart.
    pub(crate) fn new(start: usize, end: usize) -> Self {
        Self { start, end, head: start, tail: start, marks: VecDeque::new() }
    }

    /// Where the next part goes unless it must wrap.
    #[inline]
    pub(crate) fn tail(&self) -> usize {
        self.tail
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    /// The offset and length of contiguous room for at least `len` bytes.
    #[inline]
    pub(crate) fn room(&self, len: usize) -> Option<(usize, usize)> {
        let up_to = |from: usize, to: usize| {
            Some((from, (to - from).saturating_sub(LINE))).filter(|room| room.1 >= len)
        };
        if self.tail < self.head {
            return up_to(self.tail, self.head);
        }
        up_to(self.tail, self.end).or_else(|| up_to(self.start, self.head))
    }

    /// Takes `len` bytes of the room at `offset`, for a part that ends at `position`.
    #[inline]
    pub(crate) fn fill(&mut self, offset: usize, len: usize, position: u64, held: bool) {
        self.tail = (offset + len).next_multiple_of(LINE);
        self.marks.push_back(Mark { position, offset: self.tail, held });
    }

    #[inline]
    pub(crate) fn reclaim(&mut self, acks: Acks) {
        let done = |mark: &mut Mark| {
            mark.position <= if mark.held { acks.released } else { acks.landed }.get()
        };
        while let Some(mark) = self.marks.pop_front_if(done) {
            self.head = mark.offset;
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.marks.shrink_to(4);
    }
}
