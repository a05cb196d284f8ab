//! A channel's remote memory, and the hidden second connection that carries its messages.
//!
//! That *companion* has its own streams and its own fast lane, so those messages never wait behind the user's. It borrows
//! the channel's socket, so it needs no listener and is resumed with the channel. On each socket the client offers it, and
//! the server accepts. A server that wants one asks for that offer.
//!
//! On shared memory each end passes its memory before it first speaks. A limit can deny either end a step of that, so
//! the client's companion ends by saying whether it has the server's. If not, both do without.

use std::time::Instant;

use slipring_fabric::{Memory, Placement};
use slipring_proto::wire::frame::Frame;

use super::remote_io::CompanionIo;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::event::Channel;
use crate::lane::{Doorbell, FIRST_BYTES, FileKind, ShmLane};
use crate::remote::{MAX_MESSAGE_BYTES, RemoteMemory};
use crate::resources::Resources;

#[derive(Debug)]
pub(super) struct Companion {
    pub(super) connection: Connection,
    pub(super) memory: RemoteMemory,
    /// A client's ring, until it has the server's.
    offered_ring: Option<Memory>,
    /// A server's lane, until the client has said that it has one too.
    unconfirmed_lane: Option<ShmLane>,
    /// Something has happened that the remote memory has not yet acted on.
    pub(super) should_run: bool,
    runs_at: Option<Instant>,
}

fn share_ring(channel: Channel, resources: &Resources) -> slipring_fabric::Result<Memory> {
    let (memory, file) = Memory::shared(FIRST_BYTES, Placement::default())?;
    let doorbell = resources.doorbells.of(channel);
    Doorbell::pass_file(
        doorbell.as_ref(),
        FileKind::CompanionRing,
        std::os::fd::AsFd::as_fd(&file),
    )?;
    Ok(memory)
}

/// Makes a lane of the peer's ring and `ours`. A server has none yet.
fn make_lane(
    channel: Channel,
    ours: Option<Memory>,
    resources: &mut Resources,
) -> slipring_fabric::Result<ShmLane> {
    let theirs = Memory::attach(
        resources.doorbells.take_file(channel, FileKind::CompanionRing)?,
        FIRST_BYTES,
    )?;
    Ok(ShmLane::new(ours.map_or_else(|| share_ring(channel, resources), Ok)?, theirs))
}

/// Does without shared memory that could not be had, unless that is required.
fn unless_denied<T>(
    result: slipring_fabric::Result<T>,
    main: &mut Connection,
) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if main.protocol().router().tcp_allowed() => {
            main.note(format!("remote memory goes over TCP: {error}"));
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

impl Companion {
    pub(super) fn new(main: &mut Connection, resources: &mut Resources) -> Result<Self> {
        let (channel, incarnation) = (main.identity().channel, resources.host.random()?);
        let checkpoint = resources.checkpoint_for(main.identity().peer_addr)?;
        let offers_ring = main.has_shm_ring() && main.protocol().role().is_client;
        let offered_ring =
            if offers_ring { unless_denied(share_ring(channel, resources), main)? } else { None };
        Ok(Self {
            connection: main.make_companion(MAX_MESSAGE_BYTES, resources),
            memory: RemoteMemory::new(channel, incarnation, checkpoint),
            offered_ring,
            unconfirmed_lane: None,
            should_run: true,
            runs_at: None,
        })
    }

    /// Starts to use the socket of `main`, now that the peer has offered or accepted a companion there.
    pub(super) fn join_socket(
        &mut self,
        main: &mut Connection,
        resources: &mut Resources,
    ) -> Result<()> {
        if !main.lend_socket(&mut self.connection) {
            return Ok(());
        }
        let channel = main.identity().channel;
        if main.protocol().role().is_client {
            if let Some(ours) = self.offered_ring.take()
                && let Some(lane) = unless_denied(make_lane(channel, Some(ours), resources), main)?
            {
                self.connection.take_ring(lane, resources);
            }
            let has_ring = self.connection.has_shm_ring();
            self.connection.protocol_mut().open_borrowed_socket(Some(has_ring));
            return Ok(());
        }
        let is_new = !self.connection.protocol().lifecycle().is_connected()
            && self.unconfirmed_lane.is_none();
        if is_new && main.has_shm_ring() {
            self.unconfirmed_lane = unless_denied(make_lane(channel, None, resources), main)?;
        }
        main.protocol_mut().send_frame(Frame::Companion(true));
        if self.unconfirmed_lane.is_none() {
            self.connection.protocol_mut().open_borrowed_socket(None);
        }
        Ok(())
    }

    /// Takes a client's word on whether its companion has shared memory.
    pub(super) fn confirm_lane(
        &mut self,
        client_has_ring: bool,
        resources: &Resources,
    ) -> Result<()> {
        let Some(lane) = self.unconfirmed_lane.take() else { return Ok(()) };
        if client_has_ring {
            self.connection.take_ring(lane, resources);
        } else if !self.connection.protocol().router().tcp_allowed() {
            return Err(Error::Transport("shm: the peer could not map our memory".into()));
        }
        self.connection.protocol_mut().open_borrowed_socket(None);
        Ok(())
    }

    /// Has the remote memory do all that it can. An error is one that the channel must share.
    pub(super) fn run(&mut self, main: &Connection, resources: &mut Resources) -> Result<()> {
        self.should_run = false;
        if self.memory.has_ended() {
            self.memory.wind_down(resources);
            return Ok(());
        }
        self.memory.set_closing(main.protocol().lifecycle().is_closing());
        let io = &mut CompanionIo { connection: &mut self.connection, runs_at: &mut self.runs_at };
        let Err(cause) = self.memory.run(io, resources) else { return Ok(()) };
        self.end(cause.clone(), resources);
        // The channel learns of the peer's leaving by itself, after the peer's last messages.
        let peer_has_left =
            matches!(cause, Error::PeerGone | Error::PeerClosed | Error::Aborted(_));
        if peer_has_left { Ok(()) } else { Err(cause) }
    }

    /// Takes the peer's last messages, and then ends the connection and the remote memory.
    pub(super) fn end(&mut self, cause: Error, resources: &mut Resources) {
        if self.memory.has_ended() {
            return;
        }
        self.connection.drain_ring();
        if !matches!(cause, Error::Protocol(_)) {
            let io =
                &mut CompanionIo { connection: &mut self.connection, runs_at: &mut self.runs_at };
            let _ = self.memory.receive(io, resources);
        }
        self.connection.protocol_mut().end(cause.clone().into());
        while let Some(action) = self.connection.protocol_mut().poll_action() {
            self.connection.perform(&action, resources);
        }
        self.memory.end(cause, resources);
        (self.offered_ring, self.unconfirmed_lane, self.runs_at) = (None, None, None);
    }

    /// Whether a closing channel must wait for messages that the peer does not yet have.
    pub(super) fn is_delivering(&self) -> bool {
        let protocol = self.connection.protocol();
        let has_some = self.memory.has_unsent()
            || self.connection.has_unsealed()
            || protocol.outbox().unacknowledged_bytes() > 0;
        has_some && protocol.lifecycle().is_connected() && !self.memory.has_ended()
    }

    /// Whether it may have actions, news or a new timer.
    #[inline]
    pub(super) fn needs_attention(&self) -> bool {
        let connection = &self.connection;
        connection.needs_attention()
            || connection.protocol().has_events()
            || connection.paths().is_some()
            || self.runs_at.is_some()
    }

    pub(super) fn poll_timeout(&mut self, now: Instant) -> Option<Instant> {
        [self.connection.poll_timeout(now), self.runs_at].into_iter().flatten().min()
    }

    pub(super) fn handle_timeout(&mut self, resources: &mut Resources) {
        self.connection.handle_timeout(resources);
        self.should_run |= self.runs_at.take_if(|time| *time <= resources.now).is_some();
    }
}
