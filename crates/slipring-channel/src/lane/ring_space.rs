//! The sender's account of a ring. Space comes back by position, so a ring has no head of its own.

use std::collections::VecDeque;

use slipring_proto::wire::Acks;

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
    /// How many of the lane's stripes must have been taken. Another lane can deliver the same bytes first.
    taken: u64,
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
        self.marks.push_back(Mark { position, offset: self.tail, held, taken: 0 });
    }

    /// Keeps the latest part's room until this many stripes have been taken.
    pub(crate) fn keep_until(&mut self, taken: u64) {
        self.marks.back_mut().into_iter().for_each(|mark| mark.taken = taken);
    }

    #[inline]
    pub(crate) fn reclaim(&mut self, acks: Acks) {
        self.reclaim_stripes(acks, u64::MAX);
    }

    #[inline]
    pub(crate) fn reclaim_stripes(&mut self, acks: Acks, taken: u64) {
        let done = |mark: &mut Mark| {
            mark.taken <= taken
                && mark.position <= if mark.held { acks.released } else { acks.landed }.get()
        };
        while let Some(mark) = self.marks.pop_front_if(done) {
            self.head = mark.offset;
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.marks.shrink_to(4);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_of_a_stripe_that_another_lane_has_delivered_stays_until_its_own_write_has_landed() {
        let (mut space, acks) = (
            RingSpace::new(0, 4096),
            Acks { landed: 99.into(), released: 99.into(), ..Acks::default() },
        );
        space.fill(0, 96, 96, true);
        space.keep_until(1);
        space.reclaim_stripes(acks, 0);
        assert!(!space.is_empty());
        space.reclaim_stripes(acks, 1);
        assert!(space.is_empty());
    }
}
