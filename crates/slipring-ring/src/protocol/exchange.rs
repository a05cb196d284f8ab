//! How two ends tell each other their pointers, and wake each other. Both run this same logic.
//!
//! # Waking
//!
//! A WRITE wakes nobody, and "I am asleep" can cross a pointer on the wire just before its sender
//! goes quiet. So the sleeper WRITEs a request and then READs the peer's exposed pointer, while the
//! peer exposes each pointer and then looks for a request. One of them must see the other. If the
//! peer sees the request, it sends a notice. If the sleeper sees a pointer that has yet to land, it
//! READs again instead of sleeping for good. In shared memory the WRITE and READ are a store and a load.
//!
//! # Credit
//!
//! A notice consumes a receive, and reports how many notices its sender has taken. The last credit is
//! kept for such a report, so two ends cannot both run out.

use slipring_ring_core::WakeRequests;

use super::word::{could_be_torn, open, seal};
use super::{Event, Op, Route, Wire};
use crate::{Error, Result};

/// A notice holds a pointer, this flag, and in its top byte the count of notices taken.
const FINISHED: u32 = 1 << 23;

/// How one end is connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Routes {
    pub(crate) outgoing: Route,
    pub(crate) incoming: Route,
    /// Each end carries out the other's work as it polls, and is woken by all of it.
    pub(crate) polled: bool,
    /// The receives that each end keeps posted: from 4 to 128.
    pub(crate) window: u8,
}

/// Our request to be woken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Request {
    Absent,
    /// It is written, but may have crossed a pointer.
    Unconfirmed,
    /// A READ is on its way behind it.
    Confirming,
    /// Any later pointer brings a notice.
    Standing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Farewell {
    NotYet,
    Owed,
    Sent,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Exchange {
    pub(super) routes: Routes,
    /// The peer's pointer, as far as we know.
    pub(crate) peer: u64,
    /// How far the peer may be ahead of `queued`: a lap if it sends, nothing if it receives.
    peer_lead: u64,
    /// Our pointer: as it should be known, as handed to the wire, as exposed, and as completed.
    pub(super) wanted: u64,
    pub(crate) queued: u64,
    exposed: u64,
    pub(super) settled: u64,
    /// Notices, modulo 256.
    sent: u8,
    acknowledged: u8,
    taken: u8,
    reported: u8,
    requests: WakeRequests,
    /// The notice that answers the peer's last request is still to be sent.
    wake_owed: bool,
    request: Request,
    fetching: bool,
    farewell: Farewell,
    pub(super) peer_finished: bool,
}

impl Exchange {
    pub(super) fn new(routes: Routes, start: u64, peer_lead: u64) -> Self {
        Self {
            routes,
            peer: start,
            peer_lead,
            wanted: start,
            queued: start,
            exposed: start,
            settled: start,
            sent: 0,
            acknowledged: 0,
            taken: 0,
            reported: 0,
            requests: WakeRequests::default(),
            wake_owed: false,
            request: Request::Absent,
            fetching: false,
            farewell: Farewell::NotYet,
            peer_finished: false,
        }
    }

    #[inline]
    pub(crate) fn is_direct(&self) -> bool {
        self.routes.incoming == Route::Direct
    }

    /// Takes the peer's pointer from memory, if it comes that way.
    #[inline(always)]
    pub(crate) fn look(&mut self, wire: &impl Wire) -> Result<()> {
        if matches!(self.routes.incoming, Route::Direct | Route::Write) {
            self.handle_word(wire.peer_word())?;
        }
        Ok(())
    }

    /// Returns whether the word was whole.
    #[inline(always)]
    fn handle_word(&mut self, word: u64) -> Result<bool> {
        match open(word) {
            Some(counter) => {
                self.advance_peer(counter.wrapping_sub(self.peer as u32)).map(|()| true)
            }
            None if !self.is_direct() && could_be_torn(word, self.peer, self.bound()) => Ok(false),
            None => Err(Error::Corrupt("its pointer fails its check")),
        }
    }

    #[inline]
    fn bound(&self) -> u64 {
        self.queued + self.peer_lead
    }

    #[inline(always)]
    fn advance_peer(&mut self, slots: u32) -> Result<()> {
        let pointer = self.peer + u64::from(slots);
        if pointer > self.bound() {
            return Err(Error::Corrupt("its pointer is outside the ring"));
        }
        self.peer = pointer;
        Ok(())
    }

    /// Handles every waiting event, and then looks at memory.
    pub(crate) fn poll(&mut self, wire: &mut impl Wire) -> Result<()> {
        while let Some(event) = wire.next_event()? {
            match event {
                Event::Notice(value) => self.handle_notice(value)?,
                Event::Fetched(word) => self.handle_fetched(word, wire)?,
                Event::Settled(pointer) => self.settled = pointer,
            }
        }
        self.look(wire)
    }

    fn handle_notice(&mut self, value: u32) -> Result<()> {
        let acknowledged = (value >> 24) as u8;
        self.taken = self.taken.wrapping_add(1);
        if self.taken.wrapping_sub(self.reported) > self.routes.window
            || self.sent.wrapping_sub(acknowledged) > self.sent.wrapping_sub(self.acknowledged)
        {
            return Err(Error::Corrupt("it miscounted its notices"));
        }
        self.acknowledged = acknowledged;
        self.peer_finished |= value & FINISHED != 0;
        self.request = Request::Absent;
        // On other routes a notice can lie unread for laps, so its pointer means nothing.
        if self.routes.incoming == Route::Notice {
            self.advance_peer(value.wrapping_sub(self.peer as u32) % FINISHED)?;
        }
        Ok(())
    }

    fn handle_fetched(&mut self, word: u64, wire: &impl Wire) -> Result<()> {
        self.fetching = false;
        let caught_up = if self.routes.incoming == Route::Pull {
            self.handle_word(word)?
        } else {
            self.look(wire)?;
            open(word).is_some_and(|exposed| exposed.wrapping_sub(self.peer as u32) as i32 <= 0)
        };
        if self.request == Request::Confirming {
            self.request = if caught_up { Request::Standing } else { Request::Unconfirmed };
        }
        Ok(())
    }

    /// Posts what an earlier call left queued. Until this returns `true`, queue nothing more.
    #[inline]
    pub(super) fn clear_backlog(&mut self, wire: &mut impl Wire) -> Result<bool> {
        if wire.is_backlogged() { self.submit(wire) } else { Ok(true) }
    }

    /// Sends `wanted` and any notice that is owed. Returns whether all of it is posted.
    #[inline(always)]
    pub(super) fn send(&mut self, wire: &mut impl Wire) -> Result<bool> {
        if self.wanted != self.queued {
            // The sender needs to know when its slots are its own again.
            let settles = (self.peer_lead == 0).then_some(self.wanted);
            match self.routes.outgoing {
                Route::Direct | Route::Pull => self.queued = self.wanted,
                Route::Write => {
                    self.queued = self.wanted;
                    wire.queue(Op::Pointer { word: seal(self.queued), settles });
                }
                Route::Notice if self.credit() > 1 => {
                    self.queued = self.wanted;
                    wire.queue(Op::Notice { value: self.next_notice(), settles });
                }
                Route::Notice => {}
            }
        }
        if !self.submit(wire)? {
            return Ok(false);
        }
        let owed = self.wake_owed || self.farewell == Farewell::Owed;
        let report = self.taken.wrapping_sub(self.reported) >= self.routes.window / 2;
        if (owed || report) && !self.send_notice(owed, report, wire)? {
            return Ok(false);
        }
        Ok(self.wanted == self.queued)
    }

    #[cold]
    fn send_notice(&mut self, owed: bool, report: bool, wire: &mut impl Wire) -> Result<bool> {
        if self.credit() <= u8::from(!report) {
            return Ok(!owed);
        }
        let value = self.next_notice();
        if self.farewell == Farewell::Owed {
            self.farewell = Farewell::Sent;
            wire.queue(Op::Farewell { value: value | FINISHED, settles: self.wanted });
        } else {
            wire.queue(Op::Notice { value, settles: None });
        }
        wire.submit()
    }

    /// Posts the queue, and then exposes the pointer in it.
    #[inline(always)]
    fn submit(&mut self, wire: &mut impl Wire) -> Result<bool> {
        if !wire.submit()? {
            return Ok(false);
        }
        if self.exposed != self.queued && self.routes.outgoing != Route::Notice {
            self.exposed = self.queued;
            // A request that is still torn has its READ behind it, which will see this pointer.
            if let Some(request) = open(wire.expose(seal(self.exposed))) {
                self.wake_owed |= self.requests.answer(request.into());
            }
        }
        Ok(true)
    }

    fn credit(&self) -> u8 {
        self.routes.window - self.sent.wrapping_sub(self.acknowledged)
    }

    fn next_notice(&mut self) -> u32 {
        (self.sent, self.reported, self.wake_owed) = (self.sent.wrapping_add(1), self.taken, false);
        (u32::from(self.taken) << 24) | (self.queued as u32 % FINISHED)
    }

    /// Asks for the peer's pointer, if it has to be pulled and may have moved.
    pub(super) fn pull(&mut self, wire: &mut impl Wire) -> Result<()> {
        if self.routes.incoming == Route::Pull
            && self.request != Request::Standing
            && !wire.is_backlogged()
        {
            self.queue_fetch(wire);
            self.submit(wire)?;
        }
        Ok(())
    }

    fn queue_fetch(&mut self, wire: &mut impl Wire) {
        if !std::mem::replace(&mut self.fetching, true) {
            if self.request == Request::Unconfirmed {
                self.request = Request::Confirming;
            }
            wire.queue(Op::Fetch);
        }
    }

    /// Sees to it that an event will follow any move of the peer's pointer that `peer` does not show
    /// when this returns. It takes no event, so an armed descriptor stays true.
    pub(crate) fn prepare_to_sleep(&mut self, wire: &mut impl Wire) -> Result<()> {
        let incoming = self.routes.incoming;
        let heard = incoming == Route::Notice || (incoming == Route::Write && self.routes.polled);
        // What holds up a backlog is a completion or a timer, and either ends the sleep.
        if heard || (wire.is_backlogged() && !self.is_direct()) {
            return Ok(());
        }
        if self.request == Request::Absent {
            self.request = if self.is_direct() { Request::Standing } else { Request::Unconfirmed };
            wire.queue(Op::Request { word: seal(self.requests.request()) });
        }
        if self.request == Request::Unconfirmed {
            self.queue_fetch(wire);
        }
        self.submit(wire)?;
        self.look(wire)
    }

    /// Starts to tell the peer that the end marker has been read.
    pub(super) fn begin_farewell(&mut self) {
        self.farewell = Farewell::Owed;
    }

    /// Whether the farewell will arrive even if this end now goes.
    pub(super) fn farewell_delivered(&self, wire: &impl Wire) -> bool {
        let handed_over = self.routes.polled && !wire.is_backlogged() && !wire.has_unsent();
        self.farewell == Farewell::Sent && (handed_over || self.settled == self.wanted)
    }
}
