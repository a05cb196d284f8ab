//! Memory that is registered once and used in parts.

use std::sync::Arc;

use slipring_fabric::{Memory, Placement};

use super::{Region, Space, Store, lock};
use crate::Result;

const HUGE: Placement = Placement { huge_pages: true, numa_node: None };

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Private,
    Mappable,
    Foreign,
}

/// Memory to [take](Self::take) regions from. Clones share it, on any thread.
///
/// Each context that uses it on an adapter registers it once, whole. That counts against the memlock limit, but
/// not against the memory budget. Where it cannot be registered, its bytes are copied instead.
#[derive(Debug, Clone)]
pub struct Pool(Arc<Store>);

impl Pool {
    /// Reserves `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self::over(Memory::placed(len, HUGE)?, Origin::Private))
    }

    /// Like [`new`](Self::new), for memory that peers on this host read again and again.
    ///
    /// Once a peer has read more of a lent mebibyte than that holds, it maps a copy, and from then on reads at the
    /// speed of `memcpy` with no help from us. The copy has only bytes of that grant, and follows every change until
    /// the grant is revoked. Such copies take up to half of the memory budget.
    pub fn mappable(len: usize) -> Result<Self> {
        Ok(Self::over(Memory::placed(len, HUGE)?, Origin::Mappable))
    }

    /// Uses another allocator's bytes. `owner` is dropped after the pool and its regions, and otherwise as in
    /// [`Region::from_owner`]. What they hold is not kept.
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + 'static) -> Result<Self> {
        Ok(Self::over(Memory::from_owner(owner)?, Origin::Foreign))
    }

    fn over(memory: Memory, origin: Origin) -> Self {
        let zeroed = origin != Origin::Foreign;
        let space = Space::new(memory.pointer_to(0, 0).addr(), memory.len(), zeroed);
        Self(Store::new(memory, origin == Origin::Mappable, Some(space)))
    }

    /// `len` zeros at a multiple of 64 bytes, or `None` if no gap is that long. Where cache lines have 128 bytes,
    /// neighbours can share one unless all lengths are multiples of that.
    ///
    /// Bytes that have been used before are cleared here. To spare that, keep a region and use it again.
    pub fn take(&self, len: usize) -> Option<Region> {
        let (offset, used_bytes) = lock(self.0.space.as_ref()?).take(len)?;
        let mut region = Region { store: self.0.clone(), offset, len };
        region[..used_bytes].fill(0);
        Some(region)
    }

    /// The bytes that no region, request or grant holds.
    pub fn available(&self) -> usize {
        self.0.space.as_ref().map_or(0, |space| lock(space).available())
    }
}
