//! The memory that is registered on one rail.
//!
//! Its own cache is registered as it grows, and the peer can write it, as it can those parts of its other rails' caches
//! that this one READs into. Regions of the cache for messages to that peer are registered when a lane first sends from
//! them, and it can only read them. The context's common cache is never registered. The user's stores are registered
//! with no right for the peer, and outside the budget.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use slipring_fabric::{Access, Domain, Error, Local, ProtectionDomainId, Region, Remote, Result};
use slipring_link::AnyProvider;

use crate::memory::{Block, Budget, Charge, Need, PeerAccess, Pool, Slab};
use crate::region::Store;

#[derive(Debug)]
struct Entry {
    /// It also keeps the slab's address, which is the entry's key, from being used again.
    slab: Weak<Slab>,
    region: Region,
    _charge: Charge,
}

#[derive(Debug)]
pub(super) struct Registry {
    protection_domain: ProtectionDomainId,
    pool: Pool,
    budget: Budget,
    entries: BTreeMap<usize, Entry>,
    /// A refusal is remembered until the next trim.
    stores: BTreeMap<u64, (Weak<Store>, Result<Region, String>)>,
    /// The adapter has refused memory since the last trim, so only what is essential is tried.
    refused: bool,
}

fn key(slab: &Arc<Slab>) -> usize {
    Arc::as_ptr(slab).addr()
}

impl Registry {
    pub(super) fn new(protection_domain: ProtectionDomainId, budget: &Budget) -> Self {
        Self {
            protection_domain,
            pool: Pool::for_one_peer(budget.clone(), PeerAccess::Write),
            budget: budget.clone(),
            entries: BTreeMap::new(),
            stores: BTreeMap::new(),
            refused: false,
        }
    }

    fn charge(&self, bytes: usize, need: Need) -> Option<Charge> {
        let pinned = bytes.next_multiple_of(rustix::param::page_size());
        self.budget.lock(pinned, need).filter(|_| need == Need::Essential || !self.refused)
    }

    fn register(
        &mut self,
        domain: &mut Domain<AnyProvider>,
        slab: &Arc<Slab>,
        charge: Charge,
    ) -> Result<()> {
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, domain.capabilities().remote_reads);
        access.set(Access::REMOTE_WRITE, slab.peer_access == PeerAccess::Write);
        let region = domain
            .register_in(self.protection_domain, slab.memory.clone(), access)
            .inspect_err(|_| self.refused = true)?;
        self.entries
            .insert(key(slab), Entry { slab: Arc::downgrade(slab), region, _charge: charge });
        Ok(())
    }

    /// A block of its own cache. `None` means that the budget is spent.
    pub(super) fn take(
        &mut self,
        domain: &mut Domain<AnyProvider>,
        len: usize,
        need: Need,
    ) -> Result<Option<Block>> {
        if let Some(block) = self.pool.take_cached(len) {
            return Ok(Some(block));
        }
        let mut failure = None;
        for bytes in [self.pool.next_region_bytes(len), Pool::least_region_bytes(len)] {
            let Some(charge) = self.charge(bytes, need) else { continue };
            let slab = self.pool.map(len, bytes)?;
            match self.register(domain, &slab, charge) {
                Ok(()) => return Ok(Some(self.pool.add(len, slab))),
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(None), Err)
    }

    pub(super) fn spent(&self, need: Need) -> Error {
        Error::Unavailable(format!(
            "the budget of {} bytes of registered memory is spent; raise the memlock limit \
             (`ulimit -l`) or memory_budget",
            self.budget.locked_limit(need)
        ))
    }

    /// Registers a block of the peer's cache, if it is not yet and the budget allows. Any other is refused.
    pub(super) fn expose(&mut self, domain: &mut Domain<AnyProvider>, block: &Block) -> bool {
        let slab = block.slab();
        slab.peer_access == PeerAccess::Read
            && (self.entries.contains_key(&key(slab)) || self.admit(domain, slab, Need::Speed))
    }

    /// Whether the adapter can write a block. One of another rail's cache is registered here too, if the budget allows.
    pub(super) fn reach(&mut self, domain: &mut Domain<AnyProvider>, block: &Block) -> bool {
        let slab = block.slab();
        slab.peer_access == PeerAccess::Write
            && (self.entries.contains_key(&key(slab)) || self.admit(domain, slab, Need::Spare))
    }

    fn admit(&mut self, domain: &mut Domain<AnyProvider>, slab: &Arc<Slab>, need: Need) -> bool {
        let fits = slab.memory.len() <= domain.capabilities().max_region_bytes;
        let charge = fits.then(|| self.charge(slab.memory.len(), need)).flatten();
        charge.is_some_and(|charge| self.register(domain, slab, charge).is_ok())
    }

    pub(super) fn store(
        &mut self,
        domain: &mut Domain<AnyProvider>,
        store: &Arc<Store>,
    ) -> Result<&Region, &str> {
        if !self.stores.contains_key(&store.id) {
            // Buffers that are used once must not pile up, pinned, until the next trim.
            self.forget_dropped_stores(domain);
            let windows = domain.capabilities().memory_windows && !store.is_on_device();
            let access = Access::LOCAL_WRITE | if windows { Access::BIND } else { Access::empty() };
            let region = domain
                .register_in(self.protection_domain, store.memory.clone(), access)
                .map_err(|error| error.to_string());
            self.stores.insert(store.id, (Arc::downgrade(store), region));
        }
        self.stores[&store.id].1.as_ref().map_err(String::as_str)
    }

    fn forget_dropped_stores(&mut self, domain: &mut Domain<AnyProvider>) {
        self.stores.retain(|_, (store, region)| {
            store.strong_count() > 0
                || region.as_ref().is_ok_and(|region| domain.deregister(region).is_err())
        });
    }

    /// Bytes of a registered block, as this adapter and as its peers name them.
    pub(super) fn name(&self, block: &Block, offset: usize, len: usize) -> (Local, Remote) {
        let (region, offset) =
            (&self.entries[&key(block.slab())].region, block.locate(offset, len));
        (region.local(offset, len), region.remote().at(offset))
    }

    /// Shrinks its cache, and deregisters the regions that either cache has let go.
    pub(super) fn trim(&mut self, domain: &mut Domain<AnyProvider>) {
        self.pool.trim();
        self.entries.retain(|_, entry| {
            entry.slab.strong_count() > 0 || domain.deregister(&entry.region).is_err()
        });
        self.forget_dropped_stores(domain);
        self.stores.retain(|_, (_, region)| region.is_ok());
        self.refused = false;
    }

    /// The size of its cache, and of all that is registered.
    pub(super) fn bytes(&self) -> (usize, usize) {
        let stores = self.stores.values().filter_map(|(_, region)| region.as_ref().ok());
        let regions = self.entries.values().map(|entry| &entry.region).chain(stores);
        (self.pool.bytes(), regions.map(|region| region.memory().len()).sum())
    }
}
