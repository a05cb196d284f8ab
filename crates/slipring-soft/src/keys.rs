//! The table that an adapter checks every access against.

use std::collections::BTreeMap;

use slipring_fabric::{
    Access, Error, Local, Memory, ProtectionDomainId, QueueId, RegionId, Remote, Result, View,
};

#[derive(Debug)]
struct Entry {
    protection_domain: ProtectionDomainId,
    memory: Memory,
    access: Access,
    key: u32,
}

/// Part of a region, for the peer of one queue pair.
#[derive(Debug)]
struct Window {
    queue: QueueId,
    range: Local,
    /// None, until its binding has been carried out.
    access: Access,
}

/// Regions by name and by key. A peer addresses a region from zero, so no pointer is revealed.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    regions: BTreeMap<RegionId, Entry>,
    by_key: BTreeMap<u32, RegionId>,
    windows: BTreeMap<u32, Window>,
}

impl Keys {
    /// Registers `memory` under the first free key from `key` on.
    pub(crate) fn insert(
        &mut self,
        protection_domain: ProtectionDomainId,
        memory: &Memory,
        mut access: Access,
        key: u32,
    ) -> Result<(RegionId, Remote)> {
        if access.writes() && !memory.is_writable() {
            return Err(Error::Invalid("read-only memory cannot be registered for writing"));
        }
        access.set(Access::LOCAL_WRITE, access.writes());
        let (id, key) = (RegionId::fresh(), self.free_key(key));
        self.regions.insert(id, Entry { protection_domain, memory: memory.clone(), access, key });
        self.by_key.insert(key, id);
        Ok((id, Remote { key, address: 0 }))
    }

    fn free_key(&self, mut key: u32) -> u32 {
        while key == 0 || self.by_key.contains_key(&key) || self.windows.contains_key(&key) {
            key = key.wrapping_add(1);
        }
        key
    }

    /// Takes the lowest free key for a window that is not yet open.
    pub(crate) fn reserve_window(&mut self, queue: QueueId, range: Local) -> Remote {
        let key = self.free_key(1);
        self.windows.insert(key, Window { queue, range, access: Access::empty() });
        Remote { key, address: range.offset as u64 }
    }

    /// Opens a window, or with `None` frees its key.
    pub(crate) fn set_window(&mut self, key: u32, access: Option<Access>) {
        match (access, self.windows.get_mut(&key)) {
            (Some(access), Some(window)) => window.access = access,
            _ => _ = self.windows.remove(&key),
        }
    }

    pub(crate) fn free_windows(&mut self, queue: QueueId) {
        self.windows.retain(|_, window| window.queue != queue);
    }

    pub(crate) fn has_window_on(&self, region: RegionId) -> bool {
        self.windows.values().any(|window| window.range.region == region)
    }

    /// Like [`resolve`](Self::resolve), for a request on `queue`, which may name a window, and reaches only regions of
    /// the queue pair's protection domain.
    pub(crate) fn resolve_on(
        &self,
        (queue, protection_domain): (QueueId, ProtectionDomainId),
        at: Remote,
        len: usize,
        need: Access,
    ) -> Option<Local> {
        let Some(window) = self.windows.get(&at.key) else {
            return self
                .resolve(at, len, need)
                .filter(|&local| !self.is_foreign(local, protection_domain));
        };
        let local = Local { offset: at.address.try_into().ok()?, len, ..window.range };
        let skipped = local.offset.checked_sub(window.range.offset)?;
        let inside = skipped.checked_add(len).is_some_and(|end| end <= window.range.len);
        (inside && window.queue == queue && window.access.contains(need)).then_some(local)
    }

    pub(crate) fn remove(&mut self, region: RegionId) -> Result<()> {
        let entry = self.regions.remove(&region);
        self.by_key.remove(&entry.ok_or(Error::Invalid("the region is not registered"))?.key);
        Ok(())
    }

    pub(crate) fn remove_all_in(&mut self, protection_domain: ProtectionDomainId) {
        self.regions.retain(|_, entry| entry.protection_domain != protection_domain);
        self.by_key.retain(|_, region| self.regions.contains_key(region));
    }

    pub(crate) fn protection_domain_of(&self, local: Local) -> Option<ProtectionDomainId> {
        Some(self.regions.get(&local.region)?.protection_domain)
    }

    /// Whether `local` is registered in another protection domain than this one.
    pub(crate) fn is_foreign(&self, local: Local, protection_domain: ProtectionDomainId) -> bool {
        self.protection_domain_of(local).is_some_and(|owner| owner != protection_domain)
    }

    pub(crate) fn memories(&self) -> impl Iterator<Item = &Memory> {
        self.regions.values().map(|entry| &entry.memory)
    }

    /// The region of `local`, if it is registered, holds that range and has the rights `need`.
    pub(crate) fn memory(&self, local: Local, need: Access) -> Option<&Memory> {
        let entry = self.regions.get(&local.region)?;
        (entry.access.contains(need) && entry.memory.contains(local.offset, local.len))
            .then_some(&entry.memory)
    }

    pub(crate) fn view(&self, local: Local) -> Option<View<'_>> {
        Some(self.memory(local, Access::empty())?.view(local.offset, local.len))
    }

    /// Checks a buffer that local work names.
    pub(crate) fn check(&self, local: Option<Local>, written: bool) -> Result<()> {
        let need = if written { Access::LOCAL_WRITE } else { Access::empty() };
        match local.is_none_or(|local| self.memory(local, need).is_some()) {
            true => Ok(()),
            false => Err(Error::Invalid("the local range is not registered with those rights")),
        }
    }

    /// The bytes that a peer's request names, if it has the rights `need` to them.
    pub(crate) fn resolve(&self, at: Remote, len: usize, need: Access) -> Option<Local> {
        let region = *self.by_key.get(&at.key)?;
        let local = Local { region, offset: at.address.try_into().ok()?, len };
        self.memory(local, need).map(|_| local)
    }

    /// Replaces the word at `at` for a peer, and returns what it held.
    pub(crate) fn atomic(&self, at: Remote, update: impl Fn(u64) -> u64) -> Option<u64> {
        let local = self.resolve(at, 8, Access::REMOTE_ATOMIC)?;
        let memory = self.memory(local, Access::REMOTE_ATOMIC)?;
        memory
            .pointer_to(local.offset, 8)
            .addr()
            .is_multiple_of(8)
            .then(|| memory.update(local.offset, update))
    }
}

/// Splits the first `len` bytes, or all if there are fewer, off `local`.
pub(crate) fn take_front(local: &mut Local, len: usize) -> Local {
    let front = Local { len: len.min(local.len), ..*local };
    local.offset += front.len;
    local.len -= front.len;
    front
}
