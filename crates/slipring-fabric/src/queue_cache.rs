//! Queue pairs that were closed cleanly, kept for later connections of the same protection domain.

use crate::{Depths, ProtectionDomainId};

/// Resetting or destroying a queue pair takes a driver milliseconds, so the cache does neither. It returns those that it drops.
#[derive(Debug)]
pub struct QueueCache<Q> {
    /// The oldest is first.
    entries: Vec<(ProtectionDomainId, Depths, Q)>,
    capacity: usize,
}

impl<Q> QueueCache<Q> {
    /// An empty cache for `capacity` queue pairs.
    pub fn new(capacity: usize) -> Self {
        Self { entries: Vec::new(), capacity }
    }

    /// How many it holds.
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// Takes the oldest that fits, since packets meant for its last connection have had longest to die out.
    pub fn take(&mut self, owner: ProtectionDomainId, depths: Depths) -> Option<Q> {
        let index = self.entries.iter().position(|entry| (entry.0, entry.1) == (owner, depths))?;
        Some(self.entries.remove(index).2)
    }

    /// Whether [`put`](Self::put) would keep a queue pair of `owner`.
    pub fn wants(&self, owner: ProtectionDomainId) -> bool {
        self.entries.len() < self.capacity || self.entries.iter().any(|entry| entry.0 != owner)
    }

    /// Keeps `queue`, if need be in place of the oldest of another protection domain. Returns that one, or `queue`
    /// itself if there is no room.
    pub fn put(&mut self, owner: ProtectionDomainId, depths: Depths, queue: Q) -> Option<Q> {
        if !self.wants(owner) {
            return Some(queue);
        }
        self.entries.push((owner, depths, queue));
        let foreign = self.entries.iter().position(|entry| entry.0 != owner);
        let evicted = foreign.filter(|_| self.entries.len() > self.capacity)?;
        Some(self.entries.remove(evicted).2)
    }

    /// Takes all those of one protection domain.
    pub fn take_all_of(&mut self, owner: ProtectionDomainId) -> Vec<Q> {
        self.entries.extract_if(.., |entry| entry.0 == owner).map(|entry| entry.2).collect()
    }

    /// Takes all, and keeps none from now on. It is for a driver that reports a reset as done, and then refuses the queue pair,
    /// as irdma does.
    pub fn turn_off(&mut self) -> Vec<Q> {
        self.capacity = 0;
        self.entries.drain(..).map(|entry| entry.2).collect()
    }
}
