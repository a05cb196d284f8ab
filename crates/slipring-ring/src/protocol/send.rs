//! The sender's pointers: when to transmit, when to publish, and how much room there is.

use super::{Exchange, Op, Routes, Shape, Wire};
use crate::Result;

/// Something that a sender may have to wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Goal {
    /// This many adjacent free slots.
    Room(u64),
    /// All that is committed will arrive with no further call.
    Flush,
    /// The receiver has read the end marker.
    Farewell,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct SendCore {
    // A message changes only `index`: every store competes with the payload's for the store buffer.
    /// The next slot to fill, and the position of slot zero in this lap.
    pub(crate) index: u64,
    lap: u64,
    /// The index at which the free slots end, as last worked out.
    room_end: u64,
    /// The tail at which α or β is next reached.
    due: u64,
    /// Slots before this have been handed to the wire.
    pub(crate) esc_tail: u64,
    /// Where `esc_tail` should be. It lags while the send queue is full.
    transmit_to: u64,
    /// The `tail` when α was last reached, and when that last led to publishing.
    pub(crate) synced_tail: u64,
    publish_to: u64,
    /// Where the latest padding starts. Only its first slot is worth transmitting.
    pad: Option<u64>,
    shape: Shape,
    pub(crate) exchange: Exchange,
}

impl SendCore {
    pub(crate) fn new(mut shape: Shape, routes: Routes) -> Self {
        let (start, exchange) = (shape.start, Exchange::new(routes, shape.start, 0));
        if exchange.is_direct() {
            // The slots are already where the receiver reads them.
            shape.transmit_every = shape.publish_every;
        }
        Self {
            index: start % shape.slots,
            lap: start - start % shape.slots,
            room_end: start % shape.slots,
            due: start + shape.transmit_every,
            esc_tail: start,
            transmit_to: start,
            synced_tail: start,
            publish_to: start,
            pad: None,
            shape,
            exchange,
        }
    }

    #[inline]
    pub(crate) fn tail(&self) -> u64 {
        self.lap + self.index
    }

    /// Adjacent slots from `index` that are known to be free.
    #[inline]
    pub(crate) fn room(&self) -> u64 {
        self.room_end - self.index
    }

    /// Makes the next message take the slow path.
    pub(crate) fn forget_room(&mut self) {
        self.room_end = self.index;
    }

    /// Takes `count` slots of the room. If this returns `true`, call [`advance`](Self::advance).
    #[inline]
    pub(crate) fn commit(&mut self, count: u64) -> bool {
        self.index += count;
        self.tail() >= self.due
    }

    /// Transmits at β, and publishes at α unless the last tail is still on the wire.
    pub(crate) fn advance(&mut self, wire: &mut impl Wire) -> Result<()> {
        if self.tail() - self.synced_tail >= self.shape.publish_every {
            self.synced_tail = self.tail();
            if self.link_is_busy() {
                self.exchange.poll(wire)?;
            }
            if !self.link_is_busy() {
                self.publish_to = self.tail();
            }
        }
        self.transmit_all();
        if !self.drive(wire)? {
            self.exchange.poll(wire)?;
            self.drive(wire)?;
        }
        Ok(())
    }

    fn link_is_busy(&self) -> bool {
        self.shape.elastic && self.settled() != self.publish_to
    }

    /// Slots before this are no longer any adapter's to read.
    fn settled(&self) -> u64 {
        if self.exchange.is_direct() { self.exchange.queued } else { self.exchange.settled }
    }

    #[inline]
    fn transmit_all(&mut self) {
        self.transmit_to = self.tail();
        let publish_at = self.synced_tail + self.shape.publish_every;
        self.due = publish_at.min(self.tail() + self.shape.transmit_every);
    }

    /// Publishes everything, whatever the thresholds. Returns whether all of it is on its way.
    #[inline]
    pub(crate) fn flush(&mut self, wire: &mut impl Wire) -> Result<bool> {
        (self.synced_tail, self.publish_to) = (self.tail(), self.tail());
        self.transmit_all();
        Ok(self.drive(wire)? && !wire.has_unsent())
    }

    /// Hands the wire what is due. Returns whether all of it is posted.
    #[inline]
    fn drive(&mut self, wire: &mut impl Wire) -> Result<bool> {
        if !self.exchange.clear_backlog(wire)? {
            return Ok(false);
        }
        // A batch that crosses the end of the array goes as two.
        while self.esc_tail < self.transmit_to {
            let index = self.esc_tail % self.shape.slots;
            let end = self.transmit_to.min(self.esc_tail + self.shape.slots - index);
            let pad = self.pad.filter(|pad| (self.esc_tail..end).contains(pad));
            wire.queue(Op::Slots { index, count: pad.map_or(end, |pad| pad + 1) - self.esc_tail });
            self.esc_tail = end;
        }
        self.exchange.wanted = self.publish_to;
        self.exchange.send(wire)
    }

    /// Works out the room. A message never crosses the end of the array, so this pads if it must.
    fn find_room(&mut self, count: u64, wire: &mut impl Wire) -> bool {
        let local_head = self.exchange.peer;
        let mut free = local_head.min(self.settled()) + self.shape.slots - self.tail();
        let mut to_end = self.shape.slots - self.index;
        if to_end < count && to_end <= free {
            if to_end > 0 {
                wire.queue(Op::Pad { index: self.index });
                self.pad = Some(self.tail());
            }
            (self.lap, self.index) = (self.lap + self.shape.slots, 0);
            (free, to_end) = (free - to_end, self.shape.slots);
        }
        self.room_end = self.index + free.min(to_end);
        self.room() >= count
    }

    /// Tries for `goal` without waiting. Unless `thorough`, shared memory skips its events.
    #[inline]
    pub(crate) fn attempt(
        &mut self,
        goal: Goal,
        thorough: bool,
        wire: &mut impl Wire,
    ) -> Result<bool> {
        let reached = match goal {
            Goal::Room(count) => {
                self.find_room(count, wire) || {
                    self.exchange.look(wire)?;
                    self.find_room(count, wire)
                }
            }
            Goal::Flush => self.flush(wire)?,
            Goal::Farewell => self.is_finished(),
        };
        if reached { Ok(true) } else { self.attempt_harder(goal, thorough, wire) }
    }

    fn attempt_harder(&mut self, goal: Goal, thorough: bool, wire: &mut impl Wire) -> Result<bool> {
        if thorough || !self.exchange.is_direct() || goal == Goal::Flush {
            self.exchange.poll(wire)?;
        }
        if self.has_reached(goal, wire) {
            return Ok(true);
        }
        // The receiver can free only what it has been shown.
        let flushed = self.flush(wire)?;
        if let Goal::Room(_) = goal {
            self.exchange.pull(wire)?;
        }
        Ok(flushed && goal == Goal::Flush)
    }

    fn has_reached(&mut self, goal: Goal, wire: &mut impl Wire) -> bool {
        match goal {
            Goal::Room(count) => self.find_room(count, wire),
            Goal::Flush => false,
            Goal::Farewell => self.is_finished(),
        }
    }

    /// With the wire armed: whether `goal` is out of reach until an event comes.
    pub(crate) fn may_sleep(&mut self, goal: Goal, wire: &mut impl Wire) -> Result<bool> {
        if self.attempt(goal, true, wire)? {
            return Ok(false);
        }
        let head = self.exchange.peer;
        if let Goal::Room(_) = goal {
            self.exchange.prepare_to_sleep(wire)?;
        }
        Ok(self.exchange.peer == head)
    }

    /// Whether the receiver has said that it read the end marker.
    pub(crate) fn is_finished(&self) -> bool {
        self.exchange.peer_finished && self.exchange.queued == self.tail()
    }
}
