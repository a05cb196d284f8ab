//! What a connection's two threads share: its protection domains, and the queue pairs that are being made in them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use slab::Slab;
use slipring_fabric::setup::{MakeQueue, Prepared};
use slipring_fabric::{Depths, Error, ProtectionDomainId, Result};

use super::quota::{ENTRY_BYTES, Quota, Share};

const NO_DRAFT: Error = Error::Invalid("there is no such queue pair at that stage");

enum Stage {
    Unconnected(Prepared),
    /// The thread that connects it has it.
    Connecting,
    Connected(Prepared, IpAddr),
    /// Its protection domain has been removed. Its number stays taken until the tenant discards it.
    Destroyed,
}

/// A queue pair that its provider does not have yet.
struct Draft {
    protection_domain: ProtectionDomainId,
    stage: Stage,
    depths: Depths,
    shares: [Share; 2],
}

struct Protection {
    id: ProtectionDomainId,
    maker: Arc<dyn MakeQueue>,
    /// The first protection domain has none, since it is paid for with the connection.
    shares: Option<[Share; 2]>,
}

pub(super) struct Drafts {
    drafts: Slab<Draft>,
    /// By the tenant's numbers for them.
    protection_domains: BTreeMap<u64, Protection>,
    /// Of the first protection domain.
    shared_receive_depth: usize,
}

impl Drafts {
    pub(super) fn new(maker: Arc<dyn MakeQueue>, shared_receive_depth: usize) -> Self {
        let first = Protection { id: ProtectionDomainId::FIRST, maker, shares: None };
        let protection_domains = [(first.id.number(), first)].into();
        Self { drafts: Slab::new(), protection_domains, shared_receive_depth }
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
    ) -> Result<[Share; 2]> {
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
        shares: [Share; 2],
    ) {
        self.protection_domains.insert(number, Protection { id, maker, shares: Some(shares) });
    }

    /// Forgets an added protection domain and destroys its drafts. The caller keeps its shares until it is gone.
    pub(super) fn remove_protection_domain(
        &mut self,
        number: u64,
    ) -> Result<(ProtectionDomainId, Option<[Share; 2]>)> {
        if number == ProtectionDomainId::FIRST.number() {
            return Err(Error::Invalid("the first protection domain cannot be removed"));
        }
        let removed = self.protection_domains.remove(&number).ok_or(ProtectionDomainId::UNKNOWN)?;
        for (_, draft) in &mut self.drafts {
            if draft.protection_domain == removed.id {
                draft.stage = Stage::Destroyed;
            }
        }
        Ok((removed.id, removed.shares))
    }

    /// Keeps a new queue pair, unless its protection domain was removed while it was made. Returns its number.
    pub(super) fn insert(
        &mut self,
        (number, protection_domain): (u64, ProtectionDomainId),
        queue: Prepared,
        depths: Depths,
        shares: [Share; 2],
    ) -> Result<usize> {
        if self.protection_domain(number)? != protection_domain {
            return Err(ProtectionDomainId::UNKNOWN);
        }
        Ok(self.drafts.insert(Draft {
            protection_domain,
            stage: Stage::Unconnected(queue),
            depths,
            shares,
        }))
    }

    pub(super) fn discard(&mut self, number: usize) -> Result<()> {
        self.drafts.try_remove(number).map(drop).ok_or(NO_DRAFT)
    }

    /// Gives out a queue pair to be connected. If this fails, the draft must be discarded.
    pub(super) fn begin_connecting(&mut self, number: usize) -> Result<Prepared> {
        let draft = self.drafts.get_mut(number).ok_or(NO_DRAFT)?;
        match std::mem::replace(&mut draft.stage, Stage::Connecting) {
            Stage::Unconnected(queue) => Ok(queue),
            _ => Err(NO_DRAFT),
        }
    }

    pub(super) fn finish_connecting(
        &mut self,
        number: usize,
        queue: Prepared,
        peer: IpAddr,
    ) -> Result<()> {
        match self.drafts.get_mut(number) {
            Some(Draft { stage: stage @ Stage::Connecting, .. }) => {
                *stage = Stage::Connected(queue, peer);
                Ok(())
            }
            _ => Err(NO_DRAFT),
        }
    }

    /// Takes a connected queue pair out, with its peer, its depths and its shares.
    pub(super) fn take_connected(
        &mut self,
        number: usize,
    ) -> Result<(Prepared, IpAddr, Depths, [Share; 2])> {
        let is_connected = self
            .drafts
            .get(number)
            .is_some_and(|draft| matches!(draft.stage, Stage::Connected(..)));
        match is_connected.then(|| self.drafts.remove(number)) {
            Some(Draft { stage: Stage::Connected(queue, peer), depths, shares, .. }) => {
                Ok((queue, peer, depths, shares))
            }
            _ => Err(NO_DRAFT),
        }
    }
}
