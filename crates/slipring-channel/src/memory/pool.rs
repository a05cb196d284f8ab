//! A cache of regions that grows and shrinks. Each lies between guard pages.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use rustix::param::page_size;
use slipring_fabric::{Memory, Result};

use slipring_proto::memory::{Budget, CHUNK_BYTES};

use super::block::{Block, PeerAccess, Slab};

const LEAST_BLOCK_BYTES: usize = 4 << 10;
/// A class's first region, unless one block is larger.
const FIRST_REGION_BYTES: usize = 32 << 10;
/// A pool that the channels of a context take from, each through its own [`Cache`](super::Cache).
pub(crate) type SharedPool = Arc<Mutex<Pool>>;

/// The regions of one block size.
#[derive(Debug, Default)]
struct Class {
    slabs: Vec<Arc<Slab>>,
    /// The one that last had a block.
    latest: usize,
}

#[derive(Debug)]
pub(crate) struct Pool {
    classes: BTreeMap<usize, Class>,
    budget: Budget,
    peer_access: PeerAccess,
    /// Regions that the budget could not afford. Each goes with its one block, and is not kept for a second use.
    unaffordable: Vec<Weak<Slab>>,
}

/// Four sizes to each doubling, so that no more than a fifth of a block is wasted.
pub(super) fn class_of(len: usize) -> usize {
    len.max(1).next_multiple_of(LEAST_BLOCK_BYTES.max(len.next_power_of_two() / 8))
}

impl Pool {
    pub(crate) fn new(budget: Budget) -> Self {
        Self::for_one_peer(budget, PeerAccess::None)
    }

    /// One whose blocks are only ever used for one peer.
    pub(crate) fn for_one_peer(budget: Budget, peer_access: PeerAccess) -> Self {
        Self { classes: BTreeMap::new(), budget, peer_access, unaffordable: Vec::new() }
    }

    pub(crate) fn shared(self) -> SharedPool {
        Arc::new(Mutex::new(self))
    }

    /// A block of at least `len` bytes.
    pub(crate) fn take(&mut self, len: usize) -> Result<Block> {
        if let Some(block) = self.take_cached(len) {
            return Ok(block);
        }
        let slab = self.map(len, self.next_region_bytes(len))?;

        if len > CHUNK_BYTES && self.budget.is_spent() {
            self.unaffordable.push(Arc::downgrade(&slab));
            return Ok(slab.take().expect("a new slab has a free block"));
        }
        Ok(self.add(len, slab))
    }

    pub(crate) fn take_cached(&mut self, len: usize) -> Option<Block> {
        let class = self.classes.get_mut(&class_of(len))?;
        let mut order = std::iter::once(class.latest).chain(0..class.slabs.len());
        let (index, block) =
            order.find_map(|index| Some((index, class.slabs.get(index)?.take()?)))?;
        class.latest = index;
        Some(block)
    }

    /// The size of the region that would next serve `len`. It doubles the class.
    pub(crate) fn next_region_bytes(&self, len: usize) -> usize {
        let slabs = self.classes.get(&class_of(len)).into_iter().flat_map(|class| &class.slabs);
        let held: usize = slabs.map(|slab| slab.memory.len()).sum();
        let bytes = held.clamp(FIRST_REGION_BYTES, self.budget.region_bytes());
        (bytes.max(page_size()) / class_of(len)).max(1) * class_of(len)
    }

    /// The size of a region with one block for `len`.
    pub(crate) fn least_region_bytes(len: usize) -> usize {
        class_of(len)
    }

    /// A region of `bytes`, with blocks for `len`. It is not yet in the pool.
    pub(crate) fn map(&self, len: usize, bytes: usize) -> Result<Arc<Slab>> {
        let charge = Some(self.budget.map_anyway(bytes.next_multiple_of(page_size())));
        let memory = if !self.budget.lends || self.peer_access == PeerAccess::None {
            Memory::guarded(bytes)
        } else if self.peer_access == PeerAccess::Write {
            Memory::lendable(bytes)
        } else {
            // The user fills these as slices. Where a limit denies us a file, lanes copy from private memory.
            Memory::lendable_read_only(bytes).or_else(|_| Memory::guarded(bytes))
        };
        Ok(Slab::new(memory?, class_of(len), charge, self.peer_access))
    }

    /// Keeps a new region, and gives its first block.
    pub(crate) fn add(&mut self, len: usize, slab: Arc<Slab>) -> Block {
        let (class, block) = (self.classes.entry(class_of(len)).or_default(), slab.take());
        class.latest = class.slabs.len();
        class.slabs.push(slab);
        block.expect("a new slab has a free block")
    }

    /// Gives out no more blocks of a region. Returns whether it was one of its own.
    pub(crate) fn discard(&mut self, slab: &Arc<Slab>) -> bool {
        let Some(class) = self.classes.get_mut(&slab.block_bytes()) else { return false };
        class.slabs.extract_if(.., |own| Arc::ptr_eq(own, slab)).count() > 0
    }

    /// Unmaps the regions that nobody holds, or has taken from since the last call.
    pub(crate) fn trim(&mut self) {
        self.unaffordable.retain(|slab| slab.strong_count() > 0);
        self.classes.retain(|_, class| {
            class.slabs.retain(|slab| slab.take_use() || Arc::strong_count(slab) > 1);
            class.latest = 0;
            !class.slabs.is_empty()
        });
    }

    pub(crate) fn bytes(&self) -> usize {
        self.classes
            .values()
            .flat_map(|class| &class.slabs)
            .map(|slab| slab.memory.len())
            .chain(self.unaffordable.iter().filter_map(Weak::upgrade).map(|slab| slab.memory.len()))
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Meters;

    fn pool() -> Pool {
        Pool::new(Budget::new(Meters::default(), 1 << 30, None))
    }

    #[test]
    fn regions_grow_to_four_mebibytes_and_go_when_unused() {
        let mut pool = pool();
        let mut blocks: Vec<Block> = (0..4096).map(|_| pool.take(4096).unwrap()).collect();
        let sizes: Vec<usize> = blocks.iter().map(|block| block.slab().memory.len()).collect();
        let first_bytes = page_size().max(32 << 10);
        assert_eq!((sizes[0], sizes[4095], pool.bytes()), (first_bytes, 4 << 20, 16 << 20));
        blocks.truncate(1);
        pool.trim();
        assert_eq!(pool.bytes(), 16 << 20, "a region in recent use stays");
        pool.trim();
        assert_eq!(pool.bytes(), first_bytes);
    }

    #[test]
    fn region_is_charged_for_whole_pages() {
        let budget = Budget::new(Meters::default(), 2 * page_size(), None);
        let _region = Pool::new(budget.clone()).map(100, Pool::least_region_bytes(100)).unwrap();
        assert!(budget.map(page_size() + 1).is_none() && budget.map(page_size()).is_some());
    }

    #[test]
    fn block_is_given_again_only_after_its_last_clone() {
        let mut pool = pool();
        let first = pool.take(100).unwrap();
        let (address, clone) = (first.pointer_to(0, 1), first.clone());
        drop(first);
        assert_ne!(pool.take(100).unwrap().pointer_to(0, 1), address);
        drop(clone);
        assert_eq!(pool.take(100).unwrap().pointer_to(0, 1), address);
    }

    #[test]
    fn region_goes_with_the_last_clone_of_its_last_block() {
        let first = pool().take(100).unwrap();
        let (slab, clones) = (Arc::downgrade(first.slab()), [first.clone(), first.clone()]);
        drop(first);
        clones[1].write(0, b"still here");
        assert_eq!(slab.strong_count(), 1, "clones write no count that other blocks share");
        drop(clones);
        assert_eq!(slab.strong_count(), 0);
    }

    #[test]
    fn broker_can_write_only_regions_that_peers_can() {
        for (access, for_peers) in [(PeerAccess::Read, false), (PeerAccess::Write, true)] {
            let mut pool = pool();
            (pool.budget.lends, pool.peer_access) = (true, access);
            let block = pool.take(100).unwrap();
            let (file, offset) = block.slab().memory.as_loan().unwrap();
            assert_eq!(Memory::borrowed(file, offset, 100).unwrap().is_writable(), for_peers);
        }
    }

    #[test]
    fn class_holds_its_length_with_little_waste() {
        for len in [0, 1, 4096, 4097, 65_544, (1 << 20) + 8, (1 << 31) + 8] {
            assert!((len..=len + LEAST_BLOCK_BYTES.max(len / 4)).contains(&class_of(len)), "{len}");
            assert_eq!(class_of(class_of(len)), class_of(len));
        }
    }
}
