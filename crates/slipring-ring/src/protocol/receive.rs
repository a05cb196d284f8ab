//! The receiver's pointers: what can be read, and when to give slots back.

use super::{Exchange, Routes, Shape, Wire};
use crate::Result;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct ReceiveCore {
    /// The next slot to read, as a position and as an index.
    pub(crate) head: u64,
    pub(crate) index: u64,
    /// Adjacent published slots from there, as last worked out.
    pub(crate) readable: u64,
    /// The `head` at which it is next pushed.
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
            head: shape.start,
            index: shape.start % shape.slots,
            readable: 0,
            due: shape.start + release_every,
            release_every,
            slots: shape.slots,
            ended: false,
            exchange: Exchange::new(routes, shape.start, shape.slots),
        }
    }

    /// Gives up `count` readable slots. If this returns `true`, call [`push`](Self::push).
    #[inline]
    pub(crate) fn release(&mut self, count: u64) -> bool {
        self.head += count;
        self.index += count;
        self.readable -= count;
        self.head >= self.due
    }

    /// Makes the head known.
    pub(crate) fn push(&mut self, wire: &mut impl Wire) -> Result<()> {
        self.exchange.wanted = self.head;
        self.due = self.head + self.release_every;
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
            self.index = 0;
        }
        let local_tail = self.exchange.peer;
        self.readable = (local_tail - self.head).min(self.rest_of_lap());
        self.readable > 0
    }

    /// Tries to find a message, or after [`end`](Self::end) to deliver the farewell, without
    /// waiting. Unless `thorough`, shared memory skips its events.
    #[inline]
    pub(crate) fn attempt(&mut self, thorough: bool, wire: &mut impl Wire) -> Result<bool> {
        if !self.ended {
            self.exchange.look(wire)?;
            if self.find_readable() || (self.exchange.is_direct() && !thorough) {
                return Ok(self.readable > 0);
            }
        }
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
        (self.ended, self.readable) = (true, 0);
        self.exchange.wanted = self.head;
        self.exchange.begin_farewell();
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended
    }
}
