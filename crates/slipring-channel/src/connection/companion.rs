//! A channel's companion: a second, hidden channel to the same peer, for messages about remote memory.
//!
//! It has its own streams and its own fast lane, but shares its principal's socket, where its frames bear a
//! tag. So it needs no listener, and is resumed with its principal. On each socket the client offers it, and
//! the server accepts. A server that wants one asks for that offer.
//!
//! On shared memory each end passes its memory before it first speaks. A limit can deny either end a step of that, so
//! the client's companion ends by saying whether it has the server's. If not, both do without.

use std::os::fd::AsFd;
use std::time::Instant;

use slipring_fabric::{Memory, Placement};

use super::Connection;
use crate::hub::{Errand, Hub};
use crate::lane::{FIRST_BYTES, FileKind, ShmLane};
use crate::remote::{AdapterUse, MAX_MESSAGE_BYTES};
use crate::{Channel, Error, Result};
use slipring_proto::wire::frame::Frame;

/// What a connection is to another.
#[derive(Debug, Default)]
pub(super) struct Kin {
    pub(super) has_companion: bool,
    /// It does not say goodbye until its companion's messages have arrived.
    pub(super) awaits_companion: bool,
    /// Present if it is a companion.
    pub(super) principal: Option<Channel>,
    /// A client's memory, until it has the server's.
    offered: Option<Memory>,
    /// A server's lane, until the client has said that it has one too.
    unconfirmed: Option<Box<ShmLane>>,
    pub(super) stir_at: Option<Instant>,
}

impl Connection {
    /// Makes its companion, which will be called `id`.
    pub(crate) fn make_companion(&mut self, id: Channel, hub: &mut Hub) -> Result<Self> {
        let mut companion = Self::new(id, MAX_MESSAGE_BYTES);
        companion.serial = self.serial;

        (companion.kin.principal, companion.tie) = (Some(self.id), self.tie.for_companion());
        (companion.tcp_allowed, companion.held[0]) = (self.tcp_allowed, self.held[0]);
        companion.upgrade = self.upgrade.as_ref().map(|_| Box::default());

        self.kin.has_companion = true;
        if self.shm.is_some() && self.tie.is_client {
            let shared = self.share_first_ring(hub);
            companion.kin.offered = self.unless_denied(shared, hub)?;
        }
        companion.peer = hub.peers.join(self.tie.pairing, id);
        Ok(companion)
    }

    fn share_first_ring(&self, hub: &Hub) -> slipring_fabric::Result<Memory> {
        let (memory, file) = Memory::shared(FIRST_BYTES, Placement::default())?;
        hub.doorbells.pass_file(self.id, FileKind::CompanionRing, file.as_fd()).map(|()| memory)
    }

    /// Makes the companion's lane, from the peer's memory and `ours`. A server has none yet.
    fn make_companions_lane(
        &self,
        ours: Option<Memory>,
        hub: &mut Hub,
    ) -> slipring_fabric::Result<ShmLane> {
        let theirs = Memory::attach(
            hub.doorbells.take_file(self.id, FileKind::CompanionRing)?,
            FIRST_BYTES,
        )?;
        Ok(ShmLane::new(ours.map_or_else(|| self.share_first_ring(hub), Ok)?, theirs))
    }

    /// Does without a companion's shared memory that could not be had, unless that is required.
    fn unless_denied<T>(
        &mut self,
        result: slipring_fabric::Result<T>,
        hub: &Hub,
    ) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(error) if self.tcp_allowed => {
                self.note(format!("remote memory goes over TCP: {error}"), hub);
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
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
        companion.socket = Some(socket.for_companion());
        companion.inbox.repeat_acks();
        let is_new =
            self.shm.is_some() && !companion.life.announced && companion.kin.unconfirmed.is_none();
        if self.tie.is_client {
            if let Some(ours) = companion.kin.offered.take() {
                let made = self.make_companions_lane(Some(ours), hub);
                companion.shm = self.unless_denied(made, hub)?;
            }
            companion
                .socket
                .iter_mut()
                .for_each(|socket| _ = socket.say(Frame::Companion(companion.shm.is_some())));
            companion.heat(hub);
            companion.use_socket(hub);
            return Ok(());
        }
        if is_new {
            let made = self.make_companions_lane(None, hub);
            companion.kin.unconfirmed = self.unless_denied(made, hub)?.map(Box::new);
        }
        self.say(Frame::Companion(true), hub);
        if companion.kin.unconfirmed.is_none() {
            companion.use_socket(hub);
        }
        Ok(())
    }

    /// Takes a client's word on whether its companion has shared memory.
    pub(super) fn settle_companion(&mut self, has_shm: bool, hub: &mut Hub) -> Result<()> {
        let Some(lane) = self.kin.unconfirmed.take() else { return Ok(()) };
        if has_shm {
            self.shm = Some(*lane);
            self.heat(hub);
        } else if !self.tcp_allowed {
            return Err(Error::Transport("shm: the peer could not map our memory".into()));
        }
        self.use_socket(hub);
        Ok(())
    }

    /// Goes on sending, now that its principal's socket may have room.
    pub(crate) fn follow_room(&mut self, hub: &mut Hub) {
        self.mark_dirty(hub);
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
