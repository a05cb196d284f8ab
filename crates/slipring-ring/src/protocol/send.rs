//! Hands the wire the slots and the tail of the sender's core, and gives it the receiver's head.

use slipring_ring_core::SendCore;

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
pub(crate) struct SendDriver {
    pub(crate) core: SendCore,
    pub(crate) exchange: Exchange,
    /// Slots before this have been handed to the wire.
    pub(super) esc_tail: u64,
    /// Where `esc_tail` should be. It lags while the send queue is full.
    transmit_to: u64,
    /// Where the latest padding starts. Only its first slot is worth transmitting.
    pad: Option<u64>,
}

impl SendDriver {
    pub(crate) fn new(mut shape: Shape, routes: Routes) -> Self {
        let (start, exchange) = (shape.start, Exchange::new(routes, shape.start, 0));
        if exchange.is_direct() {
            // The slots are already where the receiver reads them.
            shape.transmit_every = shape.publish_every;
        }
        Self {
            core: SendCore::new(shape),
            exchange,
            esc_tail: start,
            transmit_to: start,
            pad: None,
        }
    }

    /// Transmits and publishes what is due, after a commit that asked for it.
    pub(crate) fn advance(&mut self, wire: &mut impl Wire) -> Result<()> {
        if self.core.batch_is_full() && self.core.link_is_busy(self.settled()) {
            self.exchange.poll(wire)?;
        }
        self.core.advance(self.settled());
        self.transmit_to = self.core.tail();
        if !self.drive(wire)? {
            self.exchange.poll(wire)?;
            self.drive(wire)?;
        }
        Ok(())
    }

    /// Slots before this are no longer any adapter's to read.
    fn settled(&self) -> u64 {
        if self.exchange.is_direct() { self.exchange.queued } else { self.exchange.settled }
    }

    /// Publishes everything, whatever the thresholds. Returns whether all of it is on its way.
    #[inline]
    pub(crate) fn flush(&mut self, wire: &mut impl Wire) -> Result<bool> {
        self.transmit_to = self.core.flush();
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
            let index = self.esc_tail % self.core.shape().slots;
            let end = self.transmit_to.min(self.esc_tail + self.core.shape().slots - index);
            let pad = self.pad.filter(|pad| (self.esc_tail..end).contains(pad));
            wire.queue(Op::Slots { index, count: pad.map_or(end, |pad| pad + 1) - self.esc_tail });
            self.esc_tail = end;
        }
        self.exchange.wanted = self.core.published();
        self.exchange.send(wire)
    }

    /// Looks for `count` adjacent slots. It pads as soon as it can, since a message may need the whole array.
    fn find_room(&mut self, count: u64, wire: &mut impl Wire) -> bool {
        let head = self.exchange.peer.min(self.settled());
        self.core.set_head(head).expect("the exchange has checked the head");
        if self.core.find_room() < count && self.core.room_after_wrap(count).is_some() {
            wire.queue(Op::Pad { index: self.core.index() });
            self.pad = Some(self.core.tail());
            self.core.wrap();
            self.core.find_room();
        }
        self.core.room() >= count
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
        self.exchange.peer_finished && self.exchange.queued == self.core.tail()
    }
}
