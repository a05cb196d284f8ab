//! The sender's pointers: how much room there is, when to transmit and when to publish.

use crate::{BadPointer, Shape};

/// The sending end of a ring.
///
/// Find room, fill slots from [`index`](Self::index), and [`commit`](Self::commit) them. Then
/// [`advance`](Self::advance) or [`flush`](Self::flush) gives the tail to show the receiver.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SendCore {
    // A message changes only `index`: every store competes with the payload's for the store buffer.
    /// The next slot to fill, and the position of slot zero in this lap.
    index: u64,
    lap: u64,
    /// The index at which the free slots end, as last worked out.
    room_end: u64,
    /// The tail at which α or β is next reached.
    due: u64,
    /// The receiver's head, as far as we know.
    local_head: u64,
    /// The tail when α was last reached, and when that last led to publishing.
    synced_tail: u64,
    published: u64,
    shape: Shape,
}

impl SendCore {
    /// The sender of an empty ring.
    pub fn new(shape: Shape) -> Self {
        let (start, index) = (shape.start, shape.start % shape.slots);
        Self {
            index,
            lap: start - index,
            room_end: index,
            due: start + shape.transmit_every,
            local_head: start,
            synced_tail: start,
            published: start,
            shape,
        }
    }

    /// The ring's dimensions.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The next slot to fill.
    #[inline]
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The position behind the last slot that was committed.
    #[inline]
    pub fn tail(&self) -> u64 {
        self.lap + self.index
    }

    /// The position up to which the receiver may be told to read.
    #[inline]
    pub fn published(&self) -> u64 {
        self.published
    }

    /// Frees the slots before `head`, which may be anything that the peer wrote.
    #[inline]
    pub fn set_head(&mut self, head: u64) -> Result<(), BadPointer> {
        if !(self.local_head..=self.published).contains(&head) {
            return Err(BadPointer);
        }
        self.local_head = head;
        Ok(())
    }

    #[inline]
    fn free(&self) -> u64 {
        self.local_head + self.shape.slots - self.tail()
    }

    #[inline]
    fn rest_of_lap(&self) -> u64 {
        self.shape.slots - self.index
    }

    /// Works out how many adjacent slots from [`index`](Self::index) are free.
    #[inline]
    pub fn find_room(&mut self) -> u64 {
        if self.rest_of_lap() == 0 {
            self.wrap();
        }
        self.room_end = self.index + self.free().min(self.rest_of_lap());
        self.room()
    }

    /// What is left of the room that was last found.
    #[inline]
    pub fn room(&self) -> u64 {
        self.room_end - self.index
    }

    /// Makes [`room`](Self::room) zero until it is next worked out.
    pub fn forget_room(&mut self) {
        self.room_end = self.index;
    }

    /// If `count` slots would cross the end of the array and the padding is free, the room that a
    /// [`wrap`](Self::wrap) would give.
    #[inline]
    pub fn room_after_wrap(&self, count: u64) -> Option<u64> {
        if self.rest_of_lap() < count { self.room_at_start() } else { None }
    }

    /// If the rest of the array is free, the room that a [`wrap`](Self::wrap) would give now.
    #[inline]
    pub fn room_at_start(&self) -> Option<u64> {
        self.free().checked_sub(self.rest_of_lap())
    }

    /// Commits the rest of the array as padding, which must be free.
    #[inline]
    pub fn wrap(&mut self) {
        (self.lap, self.index, self.room_end) = (self.lap + self.shape.slots, 0, 0);
    }

    /// Takes `count` slots of the room. Returns whether α or β has been reached.
    #[inline]
    pub fn commit(&mut self, count: u64) -> bool {
        self.index += count;
        self.tail() >= self.due
    }

    /// Whether α has been reached.
    #[inline]
    pub fn batch_is_full(&self) -> bool {
        self.tail() - self.synced_tail >= self.shape.publish_every
    }

    /// Whether the elastic threshold holds the next tail back, given the last that is off the wire.
    #[inline]
    pub fn link_is_busy(&self, settled: u64) -> bool {
        self.shape.elastic && settled != self.published
    }

    /// Publishes at α, unless the last tail is still on the wire, and returns what is published.
    /// The caller transmits all that is committed.
    #[inline]
    pub fn advance(&mut self, settled: u64) -> u64 {
        if self.batch_is_full() {
            self.synced_tail = self.tail();
            if !self.link_is_busy(settled) {
                self.published = self.tail();
            }
        }
        self.plan_next_batch();
        self.published
    }

    /// Publishes everything, whatever the thresholds, and returns the tail.
    #[inline]
    pub fn flush(&mut self) -> u64 {
        (self.synced_tail, self.published) = (self.tail(), self.tail());
        self.plan_next_batch();
        self.published
    }

    #[inline]
    fn plan_next_batch(&mut self) {
        let publish_at = self.synced_tail + self.shape.publish_every;
        self.due = publish_at.min(self.tail() + self.shape.transmit_every);
    }
}
