//! The receiver's pointers: what can be read, and when to give slots back.

use super::{Exchange, Routes, Shape, Wire};
use crate::Result;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct ReceiveCore {
    /// The next slot to read, and the position of slot zero in this lap.
    pub(crate) index: u64,
    lap: u64,
    /// The index at which the published slots end, as last worked out.
    readable_end: u64,
    /// The head at which it is next pushed.
    due: u64,
    release_every: u64,
    slots: u64,
    ended: bool,
    pub(crate) exchange: Exchange,
}

impl ReceiveCore {
    pub(crate) fn new(shape: Shape, routes: Routes) -> Self {
        // With all read, the slots not yet given back must leave room for the longest message.
        let release_every = shape.release_every.min(shape.slots - shape.longest + 1);
        Self {
            index: shape.start % shape.slots,
            lap: shape.start - shape.start % shape.slots,
            readable_end: shape.start % shape.slots,
            due: shape.start + release_every,
            release_every,
            slots: shape.slots,
            ended: false,
            exchange: Exchange::new(routes, shape.start, shape.slots),
        }
    }

    #[inline]
    pub(crate) fn head(&self) -> u64 {
        self.lap + self.index
    }

    /// Adjacent slots from `index` that are known to be published.
    #[inline]
    pub(crate) fn readable(&self) -> u64 {
        self.readable_end - self.index
    }

    /// Disowns all that the peer has published.
    pub(crate) fn discard(&mut self) {
        (self.exchange.peer, self.readable_end) = (self.head(), self.index);
    }

    /// Gives up `count` readable slots. If this returns `true`, call [`push`](Self::push).
    #[inline]
    pub(crate) fn release(&mut self, count: u64) -> bool {
        self.index += count;
        self.head() >= self.due
    }

    /// Makes the head known.
    pub(crate) fn push(&mut self, wire: &mut impl Wire) -> Result<()> {
        self.exchange.wanted = self.head();
        self.due = self.head() + self.release_every;
        if !self.drive(wire)? {
            self.exchange.poll(wire)?;
            self.drive(wire)?;
        }
        Ok(())
    }

    fn drive(&mut self, wire: &mut impl Wire) -> Result<bool> {
        Ok(self.exchange.clear_backlog(wire)? && self.exchange.send(wire)?)
    }

    /// The slots from the head to the end of the array, which is what padding takes.
    pub(crate) fn rest_of_lap(&self) -> u64 {
        self.slots - self.index
    }

    /// Works out what is readable from what is known.
    #[inline]
    pub(crate) fn find_readable(&mut self) -> bool {
        if self.index == self.slots {
            (self.lap, self.index) = (self.lap + self.slots, 0);
        }
        let local_tail = self.exchange.peer;
        self.readable_end = (local_tail - self.lap).min(self.slots);
        self.readable() > 0
    }

    /// Tries to find a message, or after [`end`](Self::end) to deliver the farewell, without
    /// waiting. Unless `thorough`, shared memory skips its events.
    #[inline(always)]
    pub(crate) fn attempt(&mut self, thorough: bool, wire: &mut impl Wire) -> Result<bool> {
        if !self.ended {
            self.exchange.look(wire)?;
            if self.find_readable() || (self.exchange.is_direct() && !thorough) {
                return Ok(self.readable() > 0);
            }
        }
        self.attempt_harder(wire)
    }

    #[inline(never)]
    fn attempt_harder(&mut self, wire: &mut impl Wire) -> Result<bool> {
        self.exchange.poll(wire)?;
        self.drive(wire)?;
        Ok(if self.ended { self.exchange.farewell_delivered(wire) } else { self.find_readable() })
    }

    /// With the wire armed: whether an attempt must fail until an event comes.
    pub(crate) fn may_sleep(&mut self, wire: &mut impl Wire) -> Result<bool> {
        if self.attempt(true, wire)? {
            return Ok(false);
        }
        if !self.ended {
            self.exchange.prepare_to_sleep(wire)?;
        }
        Ok(self.ended || !self.find_readable())
    }

    /// Takes the end marker at the head.
    pub(crate) fn end(&mut self) {
        self.release(1);
        (self.ended, self.readable_end) = (true, self.index);
        self.exchange.wanted = self.head();
        self.exchange.begin_farewell();
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended
    }
}
