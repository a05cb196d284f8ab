//! A channel's companion: a second, hidden channel to the same peer, for messages about remote memory.
//!
//! It has its own streams and its own fast lane, but shares its principal's socket, where its frames bear a
//! tag. So it needs no listener, and is resumed with its principal. On each socket the client offers it, and
//! the server accepts. A server that wants one asks for that offer.

use std::time::Instant;

use slipring_soft::shm::{HalfPipe, Socket};

use super::Connection;
use crate::hub::{Errand, Hub, Source};
use crate::lane::ShmLane;
use crate::protocol::frame::Frame;
use crate::remote::MAX_MESSAGE_BYTES;
use crate::{Channel, Error, Result};

/// What a connection is to another.
#[derive(Debug, Default)]
pub(super) struct Kin {
    pub(super) has_companion: bool,
    /// It does not say goodbye until its companion's messages have arrived.
    pub(super) awaits_companion: bool,
    /// Present if it is a companion.
    pub(super) principal: Option<Channel>,
    /// Present from a client's offer on shared memory until it is accepted.
    pipe: Option<Box<HalfPipe>>,
    pub(super) stir_at: Option<Instant>,
}

/// Whether a companion's peer can be reached through an adapter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AdapterUse {
    Working,
    Down,
    Unwanted,
}

impl Connection {
    /// Makes its companion, which will be called `id`.
    pub(crate) fn make_companion(&mut self, id: Channel, hub: &mut Hub) -> Result<Self> {
        let proposal = self
            .shm
            .as_mut()
            .filter(|_| self.tie.is_client)
            .map(|lane| HalfPipe::propose(lane.socket()));
        let mut companion = Self::new(id, MAX_MESSAGE_BYTES);
        companion.serial = self.serial;
        companion.kin.pipe = proposal.transpose()?.map(Box::new);
        (companion.kin.principal, companion.tie) = (Some(self.id), self.tie.for_companion());
        (companion.tcp_allowed, companion.held[0]) = (self.tcp_allowed, self.held[0]);
        companion.upgrade = self.upgrade.as_ref().map(|_| Box::default());
        companion.peer = hub.peers.join(self.tie.pairing, id);
        self.kin.has_companion = true;
        Ok(companion)
    }

    /// Offers the companion, or asks for that.
    pub(crate) fn call_for_companion(&mut self, hub: &mut Hub) {
        if self.kin.has_companion {
            self.say(Frame::Companion(self.tie.is_client), hub);
        }
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.life.closing
    }

    pub(crate) fn is_client(&self) -> bool {
        self.tie.is_client
    }

    /// Lets `companion` use the socket, now that the peer has offered or accepted it there.
    pub(crate) fn seat_companion(&mut self, companion: &mut Self, hub: &mut Hub) -> Result<()> {
        let Some(socket) = self
            .socket
            .as_ref()
            .filter(|_| companion.socket.is_none() && companion.life.fate.is_none())
        else {
            return Ok(());
        };
        let socket = socket.for_companion()?;
        if let Some(lane) = self.shm.as_mut().filter(|_| companion.shm.is_none()) {
            let half = companion
                .kin
                .pipe
                .take()
                .map_or_else(|| HalfPipe::accept(lane.socket()), |half| Ok(*half))?;
            hub.watch(
                &*companion.shm.insert(ShmLane::new(half.finish()?)),
                Source::Doorbell(companion.id),
            )?;
            companion.heat(hub);
            // Taking the file has emptied the doorbell.
            self.heat(hub);
        }
        if !self.tie.is_client {
            self.say(Frame::Companion(true), hub);
        }
        companion.socket = Some(socket);
        companion.inbox.repeat_acks();
        companion.use_socket(hub);
        Ok(())
    }

    /// Takes whole frames that its principal has read for it.
    pub(crate) fn take_relayed(&mut self, frames: &[u8], hub: &mut Hub) {
        let taken = self.take_frames(frames, hub);
        self.note_input(hub);
        self.mark_dirty(hub);
        if let Err(error) = taken {
            self.fail(error, hub);
        }
    }

    /// Follows its principal, whose socket has broken.
    pub(crate) fn follow_socket(&mut self, hub: &mut Hub) {
        if self.socket.is_some() {
            self.drop_socket(hub);
        }
    }

    pub(crate) fn is_companion(&self) -> bool {
        self.kin.principal.is_some()
    }

    /// Has its principal's link run at `time`, or earlier.
    pub(crate) fn stir_at(&mut self, time: Instant, hub: &mut Hub) {
        self.kin.stir_at = Some(time);
        self.schedule(time, hub);
    }

    /// Has a link run, if it has one or is its companion.
    pub(super) fn stir(&self, hub: &mut Hub) {
        let channel = self.kin.principal.or(self.kin.has_companion.then_some(self.id));
        hub.errands.extend(channel.map(|channel| (channel, Errand::Run)));
    }

    /// Notes that its link runs, so that every later event calls for that again.
    pub(crate) fn forget_all(&mut self) {
        self.marks.events = 0;
    }

    /// Lets a closing channel leave once `companion` has delivered everything. Some of that may be `unsent`.
    pub(crate) fn follow_companion(
        &mut self,
        companion: Option<&mut Self>,
        unsent: bool,
        hub: &mut Hub,
    ) {
        let busy = self.kin.awaits_companion
            && companion.is_some_and(|companion| {
                companion.reports_acks = true;
                companion.life.announced
                    && (unsent
                        || companion.outbox.unacknowledged_bytes() > 0
                        || companion.draft.messages() > 0)
            });
        if !busy && std::mem::take(&mut self.kin.awaits_companion) {
            self.mark_dirty(hub);
        }
    }

    /// Fails with [`Error::WouldBlock`] while it connects, and with the cause once it has ended.
    pub(crate) fn check_connected(&self) -> Result<()> {
        self.check_alive()?;
        self.life.announced.then_some(()).ok_or(Error::WouldBlock)
    }

    pub(crate) fn shm_socket(&mut self) -> Option<&mut Socket> {
        self.shm.as_mut().map(ShmLane::socket)
    }

    pub(crate) fn adapter_use(&self) -> AdapterUse {
        if self.upgrade.is_none() || self.tcp_allowed && self.held != [false; 2] {
            AdapterUse::Unwanted
        } else if self.has_fast_lane() {
            AdapterUse::Working
        } else {
            AdapterUse::Down
        }
    }
}
