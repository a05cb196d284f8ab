//! The table that an adapter checks every access against.

use std::collections::BTreeMap;

use slipring_fabric::{Access, Error, Local, Memory, RegionId, Remote, Result, View};

#[derive(Debug)]
struct Entry {
    memory: Memory,
    access: Access,
    key: u32,
}

/// Regions by name and by key. A peer addresses a region from zero, so no pointer is revealed.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    regions: BTreeMap<RegionId, Entry>,
    by_key: BTreeMap<u32, RegionId>,
}

impl Keys {
    /// Registers `memory` under the first free key from `key` on.
    pub(crate) fn insert(
        &mut self,
        memory: &Memory,
        mut access: Access,
        mut key: u32,
    ) -> Result<(RegionId, Remote)> {
        if access.writes() && !memory.is_writable() {
            return Err(Error::Invalid("read-only memory cannot be registered for writing"));
        }
        access.set(Access::LOCAL_WRITE, access.writes());
        while key == 0 || self.by_key.contains_key(&key) {
            key = key.wrapping_add(1);
        }
        let id = RegionId::fresh();
        self.regions.insert(id, Entry { memory: memory.clone(), access, key });
        self.by_key.insert(key, id);
        Ok((id, Remote { key, address: 0 }))
    }

    pub(crate) fn remove(&mut self, region: RegionId) -> Result<()> {
        let entry = self.regions.remove(&region);
        self.by_key.remove(&entry.ok_or(Error::Invalid("the region is not registered"))?.key);
        Ok(())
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
    pub(crate) fn atomic(&self, at: Remote, update: impl FnOnce(u64) -> u64) -> Option<u64> {
        let local = self.resolve(at, 8, Access::REMOTE_ATOMIC)?;
        let memory = self.memory(local, Access::REMOTE_ATOMIC)?;
        local.offset.is_multiple_of(8).then(|| {
            let old = memory.observe(local.offset);
            memory.publish(local.offset, update(old));
            old
        })
    }
}

/// Splits the first `len` bytes, or all if there are fewer, off `local`.
pub(crate) fn take_front(local: &mut Local, len: usize) -> Local {
    let front = Local { len: len.min(local.len), ..*local };
    local.offset += front.len;
    local.len -= front.len;
    front
}
