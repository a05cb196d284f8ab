//! The lanes that a connection has now, and what the protocol may ask about them.

use std::sync::Arc;
use std::time::Instant;

use slipring_link::SparePipe;
use slipring_proto::connection::{self as proto, Role, Route, TcpState};
use slipring_proto::wire::Acks;

use super::identity::Identity;
use super::paths::Paths;
use super::ring::Ring;
use crate::event::Channel;
use crate::host::Host;
use crate::lane::SocketLane;
use crate::resources::Resources;

#[derive(Debug)]
pub(super) struct Lanes {
    /// Absent while it is being dialed or replaced.
    pub(super) socket: Option<SocketLane>,
    pub(super) ring: Option<Ring>,
    /// Absent if there will never be a queue pair.
    pub(super) paths: Option<Box<Paths>>,
    pub(super) host: Arc<dyn Host>,
    is_simulated: bool,
    /// Whoever sends then polls for the answer, which therefore needs no doorbell.
    pub(super) disarms_on_send: bool,
}

impl Lanes {
    pub(super) fn new(host: Arc<dyn Host>) -> Self {
        Self {
            socket: None,
            ring: None,
            paths: None,
            is_simulated: host.is_simulated(),
            host,
            disarms_on_send: true,
        }
    }

    /// The time, if it is a simulation's.
    #[inline]
    pub(super) fn virtual_time(&self) -> Option<Instant> {
        self.is_simulated.then(|| self.host.now())
    }

    #[inline]
    pub(super) fn status(&self) -> LaneStatus<'_> {
        LaneStatus { lanes: self, peer_is_silent: false, is_filtered: false }
    }

    /// Whether the peer writes to a ring, which only our reader empties.
    pub(super) fn peer_writes_to_ring(&self) -> bool {
        self.ring.is_some() || self.paths.as_ref().is_some_and(|paths| paths.any_lends_ring())
    }

    /// Gives back what is not needed while nothing moves. Returns whether that was all.
    pub(super) fn shrink(&mut self, acks: Acks) -> bool {
        if let Some(socket) = &mut self.socket {
            socket.shrink();
        }
        self.ring.as_mut().is_none_or(|ring| ring.lane.shrink(acks))
    }

    pub(super) fn close_socket(&mut self, channel: Channel, resources: &Resources) {
        let Some(mut socket) = self.socket.take() else { return };
        if !socket.is_borrowed() {
            resources.poller.unwatch(&socket);
        } else if let Some(wanted) = socket.stop_waiting() {
            // That fails only if the socket's owner has closed it too.
            let _ = resources.poller.watch_socket(&socket, channel, wanted);
        }
    }

    /// Closes them all, after both ends' goodbyes if `clean`. The queue pairs must have been destroyed.
    pub(super) fn close(
        &mut self,
        identity: &Identity,
        role: Role,
        clean: bool,
        resources: &mut Resources,
    ) {
        self.paths = None;
        self.close_socket(identity.channel, resources);
        let ring = self.ring.take();
        if role.is_companion {
            return;
        }
        if let Some(ring) = ring {
            let (ours, written_bytes, theirs) = ring.lane.close();
            if !clean {
                // Other channels may share the doorbell, so its closing could not tell the peer.
                resources
                    .doorbells
                    .of(identity.channel)
                    .iter()
                    .for_each(|doorbell| _ = doorbell.ring());
            } else if let Some(name) = identity.pipe_name
                && let Some(socket) = resources.doorbells.take_reusable(identity.channel)
            {
                let dialed = identity.peer_addr.filter(|_| role.is_client);
                SparePipe::keep(
                    name,
                    identity.pairing,
                    dialed,
                    (socket, ours, theirs),
                    written_bytes,
                );
            }
            resources.doorbells.remove(identity.channel);
        }
        resources.peers.leave(identity.peer, identity.channel);
    }
}

/// A connection's lanes, as its protocol sees them.
#[derive(Debug)]
pub(super) struct LaneStatus<'a> {
    lanes: &'a Lanes,
    peer_is_silent: bool,
    is_filtered: bool,
}

impl LaneStatus<'_> {
    pub(super) fn with_silent_peer(self, peer_is_silent: bool) -> Self {
        Self { peer_is_silent, ..self }
    }

    pub(super) fn with_filter(self, is_filtered: bool) -> Self {
        Self { is_filtered, ..self }
    }
}

impl proto::Lanes for LaneStatus<'_> {
    fn tcp_state(&self) -> Option<TcpState> {
        self.lanes.socket.as_ref().map(|socket| self.lanes.host.tcp_state(socket.writer()))
    }

    fn is_congested(&self, route: Route) -> bool {
        let paths = self.lanes.paths.as_ref();
        match route {
            Route::Socket => self.lanes.socket.as_ref().is_none_or(SocketLane::is_congested),
            Route::Fast => paths.is_some_and(|paths| paths.is_backlogged()),
            Route::Striped => {
                paths.is_some_and(|paths| paths.is_backlogged() || paths.has_unsent_stripes())
            }
        }
    }

    fn queue_pairs_have_delivered(&self) -> bool {
        self.lanes.paths.as_ref().is_none_or(|paths| paths.have_delivered())
    }

    #[inline]
    fn queue_pair_waits_for_ring(&self) -> bool {
        self.lanes.paths.as_ref().is_some_and(|paths| paths.any_waits_for_ring())
    }

    fn may_be_holding_back(&self) -> bool {
        let adapters_are_busy = self.lanes.paths.as_ref().is_some_and(|paths| paths.is_working());
        self.is_filtered || adapters_are_busy && !self.peer_is_silent
    }
}
