//! What a connection says about itself, to its user and to operators.

use std::time::Instant;

use slipring_link::Transport;
use slipring_proto::connection::{Holds, LaneKind, Route};

use super::Connection;
use crate::error::Error;
use crate::operator::{ChannelReport, meters};
use crate::resources::{Counts, Resources};
use crate::status::{Lane, Status};

impl Connection {
    fn transport(&self) -> Option<Transport> {
        Some(match self.protocol.router().reported()? {
            LaneKind::Socket => Transport::Tcp,
            LaneKind::Shm => Transport::Shm,
            LaneKind::Verbs => self.history.verbs_transport?,
        })
    }

    /// Why RDMA failed, if it is alive and without it.
    fn rdma_failure(&self) -> Option<&str> {
        let is_without =
            !self.protocol.lifecycle().has_ended() && self.protocol.router().fast_lane().is_none();
        self.paths().filter(|_| is_without)?.first_cause()
    }

    fn has_fallen_back(&self) -> bool {
        let router = self.protocol.router();
        self.rdma_failure().is_some()
            && !(router.route() == Route::Socket && router.holds().by_choice())
    }

    /// Why each better transport is not in use.
    fn reason(&self) -> String {
        let handshake = Some(self.identity.reason.clone()).filter(|reason| !reason.is_empty());
        let verbs = self.rdma_failure().map(|cause| format!("verbs: {cause}"));
        let held = match self.protocol.router().holds() {
            Holds { here: true, .. } => Some("it is held on TCP"),
            Holds { by_peer: true, .. } => Some("the peer holds it on TCP"),
            Holds { for_paused_peer: true, .. } => {
                Some("shm: the peer does not run, and only its kernel takes data")
            }
            _ => None,
        };
        Vec::from_iter([handshake, verbs, held.map(Into::into)].into_iter().flatten()).join("; ")
    }

    fn resent_bytes(&self) -> u64 {
        let in_stripes = self.paths().map_or(0, |paths| paths.resent_bytes());
        self.protocol.resent_bytes() + self.history.dropped_bytes() + in_stripes
    }

    fn paths_down(&self) -> usize {
        self.paths().map_or(0, |paths| paths.count_down())
    }

    /// Logs that it has come to work on its transport, or moved there.
    pub(super) fn note_transport(&mut self, verb: &str) {
        let (transport, reason) = (self.transport(), self.reason());
        let name = transport.map_or("no transport".into(), |transport| transport.to_string());
        self.note(if reason.is_empty() {
            format!("{verb} {name}")
        } else {
            format!("{verb} {name} ({reason})")
        });
        if self.has_fallen_back() && transport.is_some() && !self.protocol.role().is_companion {
            meters::FALLBACKS.add(1);
        }
    }

    /// Logs its end, and has the process remember a bad one.
    pub(super) fn note_end(&mut self, resources: &Resources) {
        let Err(cause) = self.check_alive() else { return };
        self.note(format!("ended: {cause}"));
        self.meter();
        let is_orderly = matches!(cause, Error::Finished | Error::PeerClosed | Error::GivenUp(_));
        if !is_orderly && !self.protocol.role().is_companion {
            let has_lost_peer =
                matches!(cause, Error::PeerGone | Error::PeerSilent(_) | Error::PeerRestarted);
            meters::LOST_PEERS.add(has_lost_peer.into());
            resources.host.directory().failures.remember(self.describe(resources, 0));
        }
    }

    /// Adds the bytes that it has moved since the last call to the metrics.
    pub(crate) fn meter(&mut self) {
        let (sent, received) =
            (self.protocol.outbox().acks().landed.get(), self.protocol.inbox().landed());
        self.history.meter([sent, received, self.resent_bytes()]);
    }

    fn sender_waits(&self) -> bool {
        self.protocol.waits_for_room() && self.protocol.lifecycle().is_open()
    }

    /// Notes whether a sender waits for room. It is called about once a second, and a wait that spans two calls counts as a block.
    pub(crate) fn sample_sender(&mut self, now: Instant) {
        let waits = self.sender_waits();
        self.history.blocked_since = self.history.blocked_since.or(Some(now)).filter(|_| waits);
    }

    /// Whether its sender has only just been found waiting, so that it must be sampled again.
    pub(crate) fn may_become_blocked(&self, now: Instant) -> bool {
        self.history.blocked_since.is_some() && self.blocked_seconds(now).is_none()
    }

    fn blocked_seconds(&self, now: Instant) -> Option<u64> {
        let since = self.history.blocked_since.filter(|_| self.sender_waits())?;
        Some((now - since).as_secs()).filter(|&seconds| seconds > 0)
    }

    /// What it adds to the census. Its channel has lent `lent_bytes`.
    pub(crate) fn counts(&self, now: Instant, lent_bytes: usize) -> Option<Counts> {
        (!self.protocol.lifecycle().has_ended()).then(|| Counts {
            transport: self.transport(),
            has_fallen_back: self.has_fallen_back(),
            paths_down: self.paths_down(),
            is_blocked: self.blocked_seconds(now).is_some(),
            lent_bytes,
        })
    }

    pub(crate) fn status(&self, resources: &Resources) -> Status {
        let (outbox, router, paths) =
            (self.protocol.outbox(), self.protocol.router(), self.paths());
        let (lane, route) = match (router.reported(), paths.and_then(|paths| paths.route())) {
            (Some(LaneKind::Socket), _) => (Some(Lane::Socket), "the handshake's socket"),
            (Some(LaneKind::Shm), _) => (Some(Lane::Ring), "sealed memfd"),
            (Some(LaneKind::Verbs), Some(route))
                if paths.is_some_and(|paths| paths.has_borrowed_ring()) =>
            {
                (Some(Lane::Ring), route)
            }
            (Some(LaneKind::Verbs), Some(route)) => (Some(Lane::SendReceive), route),
            _ => (None, ""),
        };
        let (sent, acknowledged) = outbox.counts();
        Status {
            transport: self.transport(),
            lane,
            reason: self.reason(),
            route: route.into(),
            local_addr: self.identity.local_addr,
            peer_addr: self.identity.peer_addr,
            paths: paths.map(|paths| paths.statuses(&resources.rdma.ports)).unwrap_or_default(),
            resent_bytes: self.resent_bytes(),
            moves: router.moves(),
            sent: sent + self.writer.unsealed_messages(),
            acknowledged,
            unacknowledged_bytes: outbox.unacknowledged_bytes(),
            unread_bytes: self.protocol.inbox().unread_bytes(),
            peer_silent_for: self.peer_silent_for(resources),
            peer_answers_pings: self.identity.answers_pings,
            error: self.check_alive().err(),
        }
    }

    pub(crate) fn describe(&self, resources: &Resources, lent_bytes: u64) -> ChannelReport {
        let status = self.status(resources);
        let lane = status.lane.map(|lane| match lane {
            Lane::Ring => "ring",
            Lane::SendReceive => "send",
            Lane::Socket => "socket",
        });
        ChannelReport {
            id: self.identity.serial,
            local_addr: status.local_addr,
            peer_addr: status.peer_addr,
            transport: status.transport.map(|transport| transport.to_string()),
            lane: lane.map(Into::into),
            reason: status.reason,
            fallen_back: self.has_fallen_back(),
            paths: status.paths,
            paths_down: self.paths_down(),
            peer_silent_seconds: status.peer_silent_for.map(|time| time.as_secs()),
            // A ring can be full while the peer's window is not.
            window_bytes: if self.sender_waits() { 0 } else { self.protocol.outbox().credit() },
            blocked_seconds: self.blocked_seconds(resources.now),
            lent_bytes,
            unacknowledged_bytes: status.unacknowledged_bytes,
            unread_bytes: status.unread_bytes,
            sent_messages: status.sent,
            sent_bytes: self.protocol.outbox().acks().landed.get(),
            received_bytes: self.protocol.inbox().landed(),
            resent_bytes: status.resent_bytes,
            moves: status.moves,
            filtered: self.history.filtered(),
            error: status.error.map(|error| error.to_string()),
            log: self.history.entries(resources.now),
        }
    }
}
