//! What a context holds once for each process at the other end of its channels.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::{Duration, Instant};

use slipring_fabric::lock;
use slotmap::{SecondaryMap, SlotMap};

use crate::event::Channel;
use crate::memory::{Budget, PeerAccess, Pool, SharedPool};
use slipring_proto::Backoff;
use slipring_proto::connection::HEARTBEAT;

/// A peer counts as silent once it has missed this much of its heartbeats. One can be late by chance.
const SILENT_AFTER: Duration = HEARTBEAT.saturating_mul(2);

/// Between attempts on a further port that has never worked, since it may well have no partner.
const SEEK: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));
/// How long other channels leave such a port to the one that is trying it.
const SEEK_TURN: Duration = Duration::from_secs(3);

slotmap::new_key_type! {
    pub(crate) struct PeerId;
}

#[derive(Debug, Default)]
pub(crate) struct Peer {
    pairing: u128,
    channels: BTreeSet<Channel>,
    /// Something has come from it since the last tick.
    heard: bool,
    silence: Duration,
    /// One of its queue pairs has failed, so the others may have too.
    suspect: bool,
    /// Which channel was last probed, and how long ago.
    probed: (Channel, Duration),
    /// The cache for messages that it may READ.
    pool: Option<SharedPool>,
    /// Our further ports that have never reached it, and when one of its channels may try each again.
    unreachable_ports: BTreeMap<usize, (Backoff, Instant)>,
}

impl Peer {
    pub(crate) fn channels(&self) -> Vec<Channel> {
        self.channels.iter().copied().collect()
    }

    /// Memory that only ever holds messages for this peer.
    pub(crate) fn pool(&mut self, budget: &Budget) -> SharedPool {
        self.pool
            .get_or_insert_with(|| Pool::for_one_peer(budget.clone(), PeerAccess::Read).shared())
            .clone()
    }

    fn cache_bytes(&self) -> usize {
        self.pool.as_ref().map_or(0, |pool| lock(pool).bytes())
    }

    /// When a port of ours that has never reached it may be tried again.
    pub(crate) fn next_try_of(&self, port: usize) -> Option<Instant> {
        self.unreachable_ports.get(&port).map(|(_, time)| *time)
    }

    /// Notes that one channel tries a port for all.
    pub(crate) fn note_trying(&mut self, port: usize, now: Instant) {
        if let Some((_, time)) = self.unreachable_ports.get_mut(&port) {
            *time = (now + SEEK_TURN).max(*time);
        }
    }

    pub(crate) fn note_unreachable(
        &mut self,
        port: usize,
        now: Instant,
        random: &mut fastrand::Rng,
    ) {
        let (backoff, time) = self.unreachable_ports.entry(port).or_insert((SEEK, now));
        *time = now + backoff.fail(random);
    }

    pub(crate) fn note_reached(&mut self, port: usize) {
        self.unreachable_ports.remove(&port);
    }

    fn is_spent(&self) -> bool {
        self.channels.is_empty() && self.cache_bytes() == 0
    }

    pub(crate) fn note_failed_queue_pair(&mut self) {
        self.suspect = true;
    }

    /// For how long its process has said nothing, if that is longer than chance explains.
    pub(crate) fn silent_for(&self) -> Option<Duration> {
        (self.silence >= SILENT_AFTER && !self.heard).then_some(self.silence)
    }

    /// Counts time for which this process has been running. Returns whether the peer has just fallen silent.
    pub(crate) fn tick(&mut self, elapsed: Duration) -> bool {
        let was_silent = self.silent_for().is_some();
        if std::mem::take(&mut self.heard) {
            self.silence = Duration::ZERO;
        } else {
            self.silence += elapsed;
        }
        self.probed.1 += elapsed;
        !was_silent && self.silent_for().is_some()
    }

    /// The channels whose queue pairs should be probed now. They share a path, so while all is well one stands for all.
    /// That keeps the cost from growing with channels.
    pub(crate) fn take_probes(&mut self, keepalive: Duration) -> Vec<Channel> {
        if std::mem::take(&mut self.suspect) {
            return self.channels();
        } else if self.probed.1 < keepalive {
            return Vec::new();
        }
        let later = self.channels.range((Bound::Excluded(self.probed.0), Bound::Unbounded));
        let next = later.chain(&self.channels).next().copied().unwrap_or_default();
        self.probed = (next, Duration::ZERO);
        vec![next]
    }
}

/// A context's peers. Each lasts while it has a channel, or a cache that its next could use.
#[derive(Debug, Default)]
pub(crate) struct Peers {
    peers: SlotMap<PeerId, Peer>,
    /// See [`slipring_link::AdmittedSocket::pairing`].
    by_pairing: BTreeMap<u128, PeerId>,
    pairings: SecondaryMap<Channel, u128>,
}

impl Peers {
    pub(crate) fn get(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.peers.get_mut(id)
    }

    /// Notes that something has come from a peer.
    #[inline]
    pub(crate) fn note_heard(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.heard = true;
        }
    }

    /// Those that have a channel.
    pub(crate) fn ids(&self) -> Vec<PeerId> {
        self.peers.iter().filter(|(_, peer)| !peer.channels.is_empty()).map(|(id, _)| id).collect()
    }

    pub(crate) fn pairing_of(&self, channel: Channel) -> Option<u128> {
        self.pairings.get(channel).copied()
    }

    pub(crate) fn cache_bytes(&self) -> usize {
        self.peers.values().map(Peer::cache_bytes).sum()
    }

    /// Shrinks their caches, and forgets those of which nothing is left.
    pub(crate) fn trim(&mut self) {
        self.peers.retain(|_, peer| {
            peer.pool.iter().for_each(|pool| lock(pool).trim());
            if peer.is_spent() {
                self.by_pairing.remove(&peer.pairing);
            }
            !peer.is_spent()
        });
    }

    pub(crate) fn join(&mut self, pairing: u128, channel: Channel) -> PeerId {
        let new = || self.peers.insert(Peer { pairing, ..Peer::default() });
        let id = *self.by_pairing.entry(pairing).or_insert_with(new);
        self.peers[id].channels.insert(channel);
        self.pairings.insert(channel, pairing);
        self.note_heard(id);
        id
    }

    pub(crate) fn leave(&mut self, id: PeerId, channel: Channel) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        peer.channels.remove(&channel);
        self.pairings.remove(channel);
        if peer.is_spent() {
            self.by_pairing.remove(&peer.pairing);
            self.peers.remove(id);
        }
    }
}
