//! The memory that is registered on one rail.
//!
//! Its own cache is registered as it grows, and the peer can write it, as it can those parts of its other rails' caches
//! that this one READs into. Regions of the cache for messages to that peer are registered when a lane first sends from
//! them, and it can only read them. The context's common cache is never registered. The user's stores are registered
//! with no right for the peer, and outside the budget.
//!
//! Another thread does the registering. So each use of memory first asks for its [`Registration`].

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::{Arc, Weak};

use slipring_fabric::{
    Access, Domain, Error, Local, Memory, NewRegion, ProtectionDomainId, Region, Remote, Result,
};
use slipring_link::AnyProvider;

use super::adapter::{AdapterId, RailId};
use super::slow_calls::{Call, Receipt, RegionKey, Removal, SlowCalls};
use crate::Channel;
use crate::memory::{Block, Budget, Charge, Need, PeerAccess, Pool, Slab};
use crate::region::Store;

/// Whether an adapter can use some memory.
#[derive(Debug)]
pub(crate) enum Registration<T = ()> {
    Done(T),
    /// Another thread is registering it.
    Pending,
    Refused(Error),
}

impl<T> Registration<T> {
    pub(crate) fn map<U>(self, change: impl FnOnce(T) -> U) -> Registration<U> {
        match self {
            Self::Done(value) => Registration::Done(change(value)),
            Self::Pending => Registration::Pending,
            Self::Refused(error) => Registration::Refused(error),
        }
    }
}

const NOT_FOR_THIS_PEER: Error = Error::Invalid("the memory may hold another peer's bytes");
const NOT_AFFORDABLE: Error =
    Error::Invalid("the budget or the adapter has no room for the memory");

/// The rail that a registry belongs to, as it makes its calls there.
#[derive(Debug)]
pub(super) struct Caller<'a> {
    pub(super) rail: RailId,
    pub(super) adapter: AdapterId,
    pub(super) domain: &'a mut Domain<AnyProvider>,
    pub(super) calls: &'a mut SlowCalls,
}

#[derive(Debug)]
struct Entry {
    /// What the memory belongs to, unless it is a grant. It also keeps a slab's address from being used again.
    holder: Option<Weak<dyn Any + Send + Sync>>,
    /// A refusal of memory that is still in use is remembered until the next trim.
    state: Registration<Region>,
    charge: Option<Charge>,
    /// A grant was revoked before its registration was done, and this channel waits for it to be undone.
    withdraw_when_done: Option<(Channel, Receipt)>,
}

impl Entry {
    fn new(holder: Option<Weak<dyn Any + Send + Sync>>, charge: Option<Charge>) -> Self {
        Self { holder, state: Registration::Pending, charge, withdraw_when_done: None }
    }

    fn state(&self) -> Registration<&Region> {
        match &self.state {
            Registration::Done(region) => Registration::Done(region),
            Registration::Pending => Registration::Pending,
            Registration::Refused(error) => Registration::Refused(error.clone()),
        }
    }
}

#[derive(Debug)]
pub(super) struct Registry {
    protection_domain: ProtectionDomainId,
    pool: Pool,
    budget: Budget,
    entries: BTreeMap<RegionKey, Entry>,
    /// The adapter has refused a region of a cache since the last trim, so only what is essential is tried, a block at a time.
    only_essentials: bool,
    /// It has refused even that, for this reason.
    essential_refusal: Option<Error>,
}

fn key(slab: &Arc<Slab>) -> RegionKey {
    RegionKey::Slab(Arc::as_ptr(slab).addr())
}

impl Registry {
    pub(super) fn new(protection_domain: ProtectionDomainId, budget: &Budget) -> Self {
        Self {
            protection_domain,
            pool: Pool::for_one_peer(budget.clone(), PeerAccess::Write),
            budget: budget.clone(),
            entries: BTreeMap::new(),
            only_essentials: false,
            essential_refusal: None,
        }
    }

    fn charge(&self, bytes: usize, need: Need) -> Option<Charge> {
        let pinned = bytes.next_multiple_of(rustix::param::page_size());
        self.budget.lock(pinned, need).filter(|_| need == Need::Essential || !self.only_essentials)
    }

    fn begin(
        &mut self,
        caller: &mut Caller<'_>,
        key: RegionKey,
        mut entry: Entry,
        memory: Memory,
        access: Access,
    ) {
        match caller.domain.begin_register(self.protection_domain, memory, access) {
            Ok(new) => caller.calls.begin(caller.adapter, Call::Register(caller.rail, key, new)),
            Err(error) => (entry.state, entry.charge) = (Registration::Refused(error), None),
        }
        self.entries.insert(key, entry);
    }

    fn begin_slab(&mut self, caller: &mut Caller<'_>, slab: &Arc<Slab>, charge: Charge) {
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, caller.domain.capabilities().remote_reads);
        access.set(Access::REMOTE_WRITE, slab.peer_access == PeerAccess::Write);
        let entry = Entry::new(Some(Arc::<Slab>::downgrade(slab)), Some(charge));
        self.begin(caller, key(slab), entry, slab.memory.clone(), access);
    }

    /// Takes the result of a registration from another thread. Returns the channel that has withdrawn it meanwhile, if one has.
    pub(super) fn finish(
        &mut self,
        caller: &mut Caller<'_>,
        key: RegionKey,
        new: NewRegion,
    ) -> Option<Channel> {
        let entry = self.entries.get_mut(&key).expect("an entry stays while it is pending");
        match caller.domain.finish_register(new) {
            Ok(region) => entry.state = Registration::Done(region),
            Err(error) => {
                if let Some(slab) = entry
                    .holder
                    .as_ref()
                    .and_then(|holder| holder.upgrade()?.downcast::<Slab>().ok())
                {
                    self.only_essentials = true;
                    if self.pool.discard(&slab) && slab.memory.len() <= rustix::param::page_size() {
                        self.essential_refusal = Some(error.clone());
                    }
                }
                (entry.state, entry.charge) = (Registration::Refused(error), None);
            }
        }
        let (channel, receipt) = entry.withdraw_when_done.take()?;
        self.withdraw(caller, key, (channel, receipt));
        Some(channel)
    }

    /// A block of its own cache, which may not be registered yet. `None` means that the budget is spent.
    pub(super) fn take(
        &mut self,
        caller: &mut Caller<'_>,
        len: usize,
        need: Need,
    ) -> Result<Option<Block>> {
        if let Some(block) = self.pool.take_cached(len) {
            return Ok(Some(block));
        } else if let Some(error) = &self.essential_refusal {
            return Err(error.clone());
        }
        let (least, longest) =
            (Pool::least_region_bytes(len), caller.domain.capabilities().max_region_bytes);
        let usual = Some(self.pool.next_region_bytes(len))
            .filter(|&bytes| bytes <= longest && !self.only_essentials);
        for bytes in usual.into_iter().chain([least]) {
            let Some(charge) = self.charge(bytes, need) else { continue };
            let slab = self.pool.map(len, bytes)?;
            self.begin_slab(caller, &slab, charge);
            if let Registration::Refused(error) = &self.entries[&key(&slab)].state {
                return Err(error.clone());
            }
            return Ok(Some(self.pool.add(len, slab)));
        }
        Ok(None)
    }

    pub(super) fn spent(&self, need: Need) -> Error {
        Error::Unavailable(format!(
            "the budget of {} bytes of registered memory is spent; raise the memlock limit \
             (`ulimit -l`) or memory_budget",
            self.budget.locked_limit(need)
        ))
    }

    /// Registers a block's region, if it is not yet and the budget allows. That must be one that gives the peer `access`.
    #[inline]
    pub(super) fn block(
        &mut self,
        caller: &mut Caller<'_>,
        block: &Block,
        access: PeerAccess,
        need: Need,
    ) -> Registration {
        let slab = block.slab();
        if slab.peer_access != access {
            return Registration::Refused(NOT_FOR_THIS_PEER);
        } else if let Some(entry) = self.entries.get(&key(slab)) {
            return entry.state().map(drop);
        }
        let fits = slab.memory.len() <= caller.domain.capabilities().max_region_bytes;
        let Some(charge) = fits.then(|| self.charge(slab.memory.len(), need)).flatten() else {
            return Registration::Refused(NOT_AFFORDABLE);
        };
        self.begin_slab(caller, slab, charge);
        self.entries[&key(slab)].state().map(drop)
    }

    /// Registers a store of the user's, if it is not yet.
    pub(super) fn store(
        &mut self,
        caller: &mut Caller<'_>,
        store: &Arc<Store>,
    ) -> Registration<&Region> {
        let key = RegionKey::Store(store.id);
        if !self.entries.contains_key(&key) {
            // Buffers that are used once must not pile up, pinned, until the next trim.
            self.deregister_unused(caller, RegionKey::Store(0)..=RegionKey::Store(u64::MAX));
            let windows = caller.domain.capabilities().memory_windows && !store.is_on_device();
            let mut access = Access::empty();
            access.set(Access::LOCAL_WRITE, store.memory.is_writable());
            access.set(Access::BIND, windows);
            let entry = Entry::new(Some(Arc::<Store>::downgrade(store)), None);
            self.begin(caller, key, entry, store.memory.clone(), access);
        }
        self.entries[&key].state()
    }

    /// Registers a grant by itself, if it is not yet. It stays so until it is [withdrawn](Self::withdraw).
    pub(super) fn grant(
        &mut self,
        caller: &mut Caller<'_>,
        key: RegionKey,
        memory: Memory,
        access: Access,
    ) -> Registration<&Region> {
        if !self.entries.contains_key(&key) {
            self.begin(caller, key, Entry::new(None, None), memory, access);
        }
        self.entries[&key].state()
    }

    /// Deregisters a grant. The receipt is signed once no peer can reach it.
    pub(super) fn withdraw(
        &mut self,
        caller: &mut Caller<'_>,
        key: RegionKey,
        waiter: (Channel, Receipt),
    ) {
        if let Some(entry @ Entry { state: Registration::Pending, .. }) = self.entries.get_mut(&key)
        {
            return entry.withdraw_when_done = Some(waiter);
        }
        let Some(Entry { state: Registration::Done(region), .. }) = self.entries.remove(&key)
        else {
            return waiter.1.sign(Ok(()));
        };
        match caller.domain.begin_deregister(&region) {
            Ok(teardown) => {
                let mut removal = Removal::new(teardown, ());
                removal.waiter = Some(waiter);
                caller.calls.begin(caller.adapter, Call::Remove(removal));
            }
            Err(error) => waiter.1.sign(Err(error)),
        }
    }

    /// Deregisters the slabs and stores among `keys` that nobody holds any more.
    fn deregister_unused(&mut self, caller: &mut Caller<'_>, keys: impl RangeBounds<RegionKey>) {
        let remove = |_: &RegionKey, entry: &mut Entry| match &entry.state {
            _ if entry.holder.as_ref().is_none_or(|holder| holder.strong_count() > 0) => false,
            Registration::Done(region) => {
                let Ok(teardown) = caller.domain.begin_deregister(region) else { return false };
                caller.calls.begin(
                    caller.adapter,
                    Call::Remove(Removal::new(teardown, entry.charge.take())),
                );
                true
            }
            Registration::Pending => false,
            Registration::Refused(_) => true,
        };
        self.entries.extract_if(keys, remove).for_each(drop);
    }

    /// Bytes of a registered block, as this adapter and as its peers name them.
    #[inline]
    pub(super) fn name(&self, block: &Block, offset: usize, len: usize) -> (Local, Remote) {
        let Registration::Done(region) = &self.entries[&key(block.slab())].state else {
            panic!("a block is named before it is registered")
        };
        let offset = block.locate(offset, len);
        (region.local(offset, len), region.remote().at(offset))
    }

    /// Shrinks its cache, and deregisters the regions that either cache has let go.
    pub(super) fn trim(&mut self, caller: &mut Caller<'_>) {
        self.pool.trim();
        self.deregister_unused(caller, ..);
        self.entries.retain(|_, entry| !matches!(entry.state, Registration::Refused(_)));
        (self.only_essentials, self.essential_refusal) = (false, None);
    }

    /// The size of its cache, and of all that is registered other than grants.
    pub(super) fn bytes(&self) -> (usize, usize) {
        let registered = self.entries.values().map(|entry| match &entry.state {
            Registration::Done(region) if entry.holder.is_some() => region.memory().len(),
            _ => 0,
        });
        (self.pool.bytes(), registered.sum())
    }
}
