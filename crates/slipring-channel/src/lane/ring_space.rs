//! The sending end of a lane's ring: the ring's core, in bytes, with a head that follows acknowledgements.
//!
//! A lane's receiver pushes no head of its own. It acknowledges positions in the stream, which can travel on any lane,
//! and the sender remembers the tail behind each part to turn those into the head.

use std::collections::VecDeque;

use slipring_proto::wire::Acks;
use slipring_ring_core::{SendCore, Shape};

/// Each part starts on a 64-byte cache line. Only the sender writes the ring, so longer lines need no padding.
pub(super) const SLOT_BYTES: usize = 64;

/// The slots that `len` bytes take.
#[inline]
pub(super) fn slots_for(len: usize) -> u64 {
    len.div_ceil(SLOT_BYTES) as u64
}

/// What must be acknowledged before a part's slots are free.
#[derive(Debug, Clone, Copy)]
pub(super) struct Release {
    /// Where the part ends in the stream.
    pub(super) position: u64,
    /// The receiver's application reads it in place, so it must have been read and not only have landed.
    pub(super) in_place: bool,
    /// How many of the lane's stripes must have been taken. Another lane can deliver the same bytes first.
    pub(super) stripes: u64,
}

impl Release {
    #[inline]
    fn has_come(&self, acks: Acks, stripes: u64) -> bool {
        let acknowledged = if self.in_place { acks.released } else { acks.landed };
        self.stripes <= stripes && self.position <= acknowledged.get()
    }
}

#[derive(Debug)]
pub(super) struct RingSpace {
    core: SendCore,
    /// The offset of slot zero.
    base: usize,
    /// Each part in the ring, with the tail behind it.
    parts: VecDeque<(Release, u64)>,
}

impl RingSpace {
    pub(super) fn new(base: usize, shape: Shape) -> Self {
        Self { core: SendCore::new(shape), base, parts: VecDeque::new() }
    }

    #[inline]
    pub(super) fn core(&self) -> &SendCore {
        &self.core
    }

    /// The offset of the slot at the tail. That slot is always free, so a marker can always be written.
    #[inline]
    pub(super) fn tail_offset(&self) -> usize {
        self.base + self.core.index() as usize * SLOT_BYTES
    }

    pub(super) fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// Whether the ring, once it is empty, has room for `len` bytes wherever its tail is.
    pub(super) fn can_hold(&self, len: usize) -> bool {
        slots_for(len) < self.core.shape().slots / 2
    }

    /// The offset and length of contiguous room for at least `len` bytes.
    #[inline]
    pub(super) fn room(&mut self, len: usize) -> Option<(usize, usize)> {
        // One slot more keeps the next tail free.
        let count = slots_for(len) + 1;
        let (offset, slots) = if self.core.find_room() >= count {
            (self.tail_offset(), self.core.room())
        } else {
            (self.base, self.core.room_after_wrap(count).filter(|&room| room >= count)?)
        };
        Some((offset, (slots - 1) as usize * SLOT_BYTES))
    }

    /// Like [`room`](Self::room), at the start of the ring, if at most two parts are unreleased.
    #[inline]
    pub(super) fn room_at_start(&self, len: usize) -> Option<(usize, usize)> {
        let slots = self
            .core
            .room_at_start()
            .filter(|&slots| slots > slots_for(len) && self.parts.len() <= 2)?;
        Some((self.base, (slots - 1) as usize * SLOT_BYTES))
    }

    /// Takes `len` bytes of the room at `offset`, and any padding before them.
    #[inline]
    pub(super) fn commit(&mut self, offset: usize, len: usize) {
        if offset != self.tail_offset() {
            self.core.wrap();
        }
        self.core.commit(slots_for(len));
    }

    /// Says when what was last committed will be free again.
    #[inline]
    pub(super) fn keep_until(&mut self, release: Release) {
        self.parts.push_back((release, self.core.tail()));
    }

    /// The tail, which the caller must show the receiver.
    #[inline]
    pub(super) fn flush(&mut self) -> u64 {
        self.core.flush()
    }

    /// Moves the head past what the peer has finished with. It has taken so many `stripes`.
    #[inline]
    pub(super) fn reclaim(&mut self, acks: Acks, stripes: u64) {
        while let Some(&(release, tail)) = self.parts.front()
            && release.has_come(acks, stripes)
            && self.core.set_head(tail).is_ok()
        {
            self.parts.pop_front();
        }
    }

    pub(super) fn shrink(&mut self) {
        self.parts.shrink_to(4);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_of_a_stripe_that_another_lane_has_delivered_stays_until_its_own_write_has_landed() {
        let mut space = RingSpace::new(0, Shape::new(64));
        let acks = Acks { landed: 99.into(), released: 99.into(), ..Acks::default() };
        space.commit(0, 96);
        space.keep_until(Release { position: 96, in_place: true, stripes: 1 });
        space.flush();
        space.reclaim(acks, 0);
        assert!(!space.is_empty());
        space.reclaim(acks, 1);
        assert!(space.is_empty());
    }
}
