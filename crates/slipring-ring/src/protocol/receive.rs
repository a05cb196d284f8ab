//! Gives the receiver's core the sender's tail, and sends its head back.

use slipring_ring_core::ReceiveCore;

use super::{Exchange, Routes, Shape, Wire};
use crate::Result;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct ReceiveDriver {
    pub(crate) core: ReceiveCore,
    pub(crate) exchange: Exchange,
    ended: bool,
}

impl ReceiveDriver {
    pub(crate) fn new(shape: Shape, routes: Routes) -> Self {
        let exchange = Exchange::new(routes, shape.start, shape.slots);
        Self { core: ReceiveCore::new(shape), exchange, ended: false }
    }

    /// Disowns all that the peer has published.
    pub(crate) fn discard(&mut self) {
        self.exchange.peer = self.core.head();
        self.core.discard();
    }

    /// Makes the head known.
    pub(crate) fn push(&mut self, wire: &mut impl Wire) -> Result<()> {
        self.exchange.wanted = self.core.push();
        if !self.drive(wire)? {
            self.exchange.poll(wire)?;
            self.drive(wire)?;
        }
        Ok(())
    }

    fn drive(&mut self, wire: &mut impl Wire) -> Result<bool> {
        Ok(self.exchange.clear_backlog(wire)? && self.exchange.send(wire)?)
    }

    /// Works out from what is known whether anything is readable.
    #[inline]
    pub(crate) fn find_readable(&mut self) -> bool {
        self.core.set_tail(self.exchange.peer).expect("the exchange has checked the tail");
        self.core.find_readable() > 0
    }

    /// Tries to find a message, or after [`end`](Self::end) to deliver the farewell, without
    /// waiting. Unless `thorough`, shared memory skips its events.
    #[inline(always)]
    pub(crate) fn attempt(&mut self, thorough: bool, wire: &mut impl Wire) -> Result<bool> {
        if !self.ended {
            self.exchange.look(wire)?;
            if self.find_readable() || (self.exchange.is_direct() && !thorough) {
                return Ok(self.core.readable() > 0);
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
        self.core.release(1);
        self.core.discard();
        self.ended = true;
        self.exchange.wanted = self.core.push();
        self.exchange.begin_farewell();
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended
    }
}
