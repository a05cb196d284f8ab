//! What a connection's two threads share: its protection domains, and the queue pairs that are being made in them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use slab::Slab;
use slipring_fabric::setup::{MakeQueue, Prepared};
use slipring_fabric::{Depths, Error, ProtectionDomainId, Result};

use super::quota::{ENTRY_BYTES, Permit, Quota};

const NO_QUEUE: Error = Error::Invalid("there is no such queue pair at that stage");

enum Stage {
    Unconnected(Prepared),
    /// The thread that connects it has it.
    Connecting,
    Connected(Prepared, IpAddr),
    /// Its protection domain has been removed. Its number stays taken until the tenant discards it.
    Destroyed,
}

/// A queue pair that its provider does not have yet.
struct PendingQueue {
    protection_domain: ProtectionDomainId,
    stage: Stage,
    depths: Depths,
    permits: [Permit; 2],
}

struct ProtectionDomain {
    id: ProtectionDomainId,
    maker: Arc<dyn MakeQueue>,
    /// The first protection domain has none, since it is paid for with the connection.
    permits: Option<[Permit; 2]>,
}

pub(super) struct PendingQueues {
    queues: Slab<PendingQueue>,
    /// By the tenant's numbers for them.
    protection_domains: BTreeMap<u64, ProtectionDomain>,
    /// Of the first protection domain.
    shared_receive_depth: usize,
}

impl PendingQueues {
    pub(super) fn new(maker: Arc<dyn MakeQueue>, shared_receive_depth: usize) -> Self {
        let first = ProtectionDomain { id: ProtectionDomainId::FIRST, maker, permits: None };
        let protection_domains = [(first.id.number(), first)].into();
        Self { queues: Slab::new(), protection_domains, shared_receive_depth }
    }

    pub(super) fn protection_domain(&self, number: u64) -> Result<ProtectionDomainId> {
        Ok(self.protection_domains.get(&number).ok_or(ProtectionDomainId::UNKNOWN)?.id)
    }

    pub(super) fn maker(&self, number: u64) -> Result<(ProtectionDomainId, Arc<dyn MakeQueue>)> {
        let found = self.protection_domains.get(&number).ok_or(ProtectionDomainId::UNKNOWN)?;
        Ok((found.id, found.maker.clone()))
    }

    /// Checks that `number` is free, and takes what one more protection domain costs.
    pub(super) fn reserve_protection_domain(
        &self,
        number: u64,
        quota: &Quota,
    ) -> Result<[Permit; 2]> {
        if self.protection_domains.contains_key(&number) {
            return Err(Error::Invalid("a protection domain has that number already"));
        }
        let depth = self.shared_receive_depth.min(ProtectionDomainId::MAX_SHARED_RECEIVES);
        Ok([quota.protection_domains.take(1)?, quota.bytes.take(depth * ENTRY_BYTES)?])
    }

    pub(super) fn add_protection_domain(
        &mut self,
        number: u64,
        id: ProtectionDomainId,
        maker: Arc<dyn MakeQueue>,
        permits: [Permit; 2],
    ) {
        self.protection_domains
            .insert(number, ProtectionDomain { id, maker, permits: Some(permits) });
    }

    /// Forgets an added protection domain and destroys its pending queue pairs. The caller keeps its permits until it is gone.
    pub(super) fn remove_protection_domain(
        &mut self,
        number: u64,
    ) -> Result<(ProtectionDomainId, Option<[Permit; 2]>)> {
        if number == ProtectionDomainId::FIRST.number() {
            return Err(Error::Invalid("the first protection domain cannot be removed"));
        }
        let removed = self.protection_domains.remove(&number).ok_or(ProtectionDomainId::UNKNOWN)?;
        for (_, pending) in &mut self.queues {
            if pending.protection_domain == removed.id {
                pending.stage = Stage::Destroyed;
            }
        }
        Ok((removed.id, removed.permits))
    }

    /// Keeps a new queue pair, unless its protection domain was removed while it was made. Returns its number.
    pub(super) fn insert(
        &mut self,
        (number, protection_domain): (u64, ProtectionDomainId),
        queue: Prepared,
        depths: Depths,
        permits: [Permit; 2],
    ) -> Result<usize> {
        if self.protection_domain(number)? != protection_domain {
            return Err(ProtectionDomainId::UNKNOWN);
        }
        Ok(self.queues.insert(PendingQueue {
            protection_domain,
            stage: Stage::Unconnected(queue),
            depths,
            permits,
        }))
    }

    pub(super) fn discard(&mut self, number: usize) -> Result<()> {
        self.queues.try_remove(number).map(drop).ok_or(NO_QUEUE)
    }

    /// Gives out a queue pair to be connected. If this fails, the queue pair must be discarded.
    pub(super) fn begin_connecting(&mut self, number: usize) -> Result<Prepared> {
        let pending = self.queues.get_mut(number).ok_or(NO_QUEUE)?;
        match std::mem::replace(&mut pending.stage, Stage::Connecting) {
            Stage::Unconnected(queue) => Ok(queue),
            _ => Err(NO_QUEUE),
        }
    }

    pub(super) fn finish_connecting(
        &mut self,
        number: usize,
        queue: Prepared,
        peer: IpAddr,
    ) -> Result<()> {
        match self.queues.get_mut(number) {
            Some(PendingQueue { stage: stage @ Stage::Connecting, .. }) => {
                *stage = Stage::Connected(queue, peer);
                Ok(())
            }
            _ => Err(NO_QUEUE),
        }
    }

    /// Takes a connected queue pair out, with its peer, its depths and its permits.
    pub(super) fn take_connected(
        &mut self,
        number: usize,
    ) -> Result<(Prepared, IpAddr, Depths, [Permit; 2])> {
        let is_connected = self
            .queues
            .get(number)
            .is_some_and(|pending| matches!(pending.stage, Stage::Connected(..)));
        match is_connected.then(|| self.queues.remove(number)) {
            Some(PendingQueue {
                stage: Stage::Connected(queue, peer), depths, permits, ..
            }) => Ok((queue, peer, depths, permits)),
            _ => Err(NO_QUEUE),
        }
    }
}
