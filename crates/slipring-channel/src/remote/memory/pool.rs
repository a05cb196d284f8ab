//! Memory that is registered once and used in parts.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use slipring_fabric::{Memory, Placement};

use super::{Region, Space, Store};
use crate::Result;
use crate::host::lock;

const HUGE: Placement = Placement { huge_pages: true, numa_node: None };

/// Memory to [take](Self::take) regions from. Clones share it, on any thread.
///
/// Each context that uses it on an adapter registers it once, whole. That counts against the memlock limit, but
/// not against the memory budget. Where it cannot be registered, its bytes are copied instead.
#[derive(Debug, Clone)]
pub struct Pool(Arc<Store>);

impl Pool {
    /// Reserves `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self::over(Memory::placed(len, HUGE)?, None))
    }

    /// Reserves `len` bytes that peers on this host map, which saves a copy in every transfer.
    ///
    /// A mapping cannot be taken back, and covers the whole pool. So a peer that has been granted a part for
    /// reading, or been written to from a part, **could read all of it for good** by going round this library.
    /// It can never write it.
    pub fn mappable(len: usize) -> Result<Self> {
        let (memory, file) = Memory::shared(len, HUGE)?;
        Ok(Self::over(memory, Some(file)))
    }

    /// Uses another allocator's bytes. `owner` is dropped after the pool and its regions, and otherwise as in
    /// [`Region::from_owner`].
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + 'static) -> Result<Self> {
        Ok(Self::over(Memory::from_owner(owner)?, None))
    }

    fn over(memory: Memory, file: Option<OwnedFd>) -> Self {
        let space = Space::new(memory.pointer_to(0, 0).addr(), memory.len());
        Self(Store::new(memory, file, Some(space)))
    }

    /// `len` bytes that start a cache line, or `None` if no gap is that long. They hold what was last there.
    pub fn take(&self, len: usize) -> Option<Region> {
        let offset = lock(self.0.space.as_ref()?).take(len)?;
        Some(Region { store: self.0.clone(), offset, len })
    }

    /// The bytes that no region, request or grant holds.
    pub fn available(&self) -> usize {
        self.0.space.as_ref().map_or(0, |space| lock(space).available())
    }
}
