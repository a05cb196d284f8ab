//! What a context holds once for each process at the other end of its channels.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

use crate::Channel;
use crate::host::HEARTBEAT;
use crate::protocol::Backoff;

/// A peer counts as silent once it has missed this much of its heartbeats. One can be late by chance.
const SILENT_AFTER: Duration = HEARTBEAT.saturating_mul(2);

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
    /// Our further ports that have never reached it, and when one of its channels may try each again.
    pub(crate) barren: BTreeMap<usize, (Backoff, Instant)>,
}

impl Peer {
    pub(crate) fn channels(&self) -> Vec<Channel> {
        self.channels.iter().copied().collect()
    }

    #[inline]
    pub(crate) fn note_heard(&mut self) {
        self.heard = true;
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

/// A context's peers. Each lasts while it has a channel.
#[derive(Debug, Default)]
pub(crate) struct Peers {
    peers: SlotMap<PeerId, Peer>,
    /// See [`slipring_link::Standby::pairing`].
    by_pairing: BTreeMap<u128, PeerId>,
}

impl Peers {
    pub(crate) fn get(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.peers.get_mut(id)
    }

    pub(crate) fn ids(&self) -> Vec<PeerId> {
        self.peers.keys().collect()
    }

    pub(crate) fn join(&mut self, pairing: u128, channel: Channel) -> PeerId {
        let new = || self.peers.insert(Peer { pairing, ..Peer::default() });
        let id = *self.by_pairing.entry(pairing).or_insert_with(new);
        self.peers[id].channels.insert(channel);
        self.peers[id].note_heard();
        id
    }

    pub(crate) fn leave(&mut self, id: PeerId, channel: Channel) {
        let Some(peer) = self.peers.get_mut(id) else { return };
        peer.channels.remove(&channel);
        if peer.channels.is_empty() {
            self.by_pairing.remove(&peer.pairing);
            self.peers.remove(id);
        }
    }
}
