//! Regions cut into equal blocks, which find their own way back.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;
use slipring_fabric::{Memory, View};

use slipring_proto::memory::Charge;

/// What an adapter may let a peer do with a region.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PeerAccess {
    /// It holds the bytes of several peers.
    None,
    /// It only ever holds messages for that peer.
    Read,
    /// It only ever holds that peer's bytes, and never a message that the user fills.
    Write,
}

/// One region. Any thread can take its blocks and give them back, with no lock.
#[derive(Debug)]
pub(crate) struct Slab {
    pub(crate) memory: Memory,
    pub(crate) peer_access: PeerAccess,
    block_bytes: usize,
    /// A bit for each block that nobody holds.
    free: Box<[AtomicU64]>,
    /// How many clones each block has. Connections that have a block each then write no common cache line.
    holders: Box<[CachePadded<AtomicU32>]>,
    /// A block has been taken since its pool last asked.
    was_used: AtomicBool,
    _charge: Option<Charge>,
}

impl Slab {
    pub(super) fn new(
        memory: Memory,
        block_bytes: usize,
        charge: Option<Charge>,
        peer_access: PeerAccess,
    ) -> Arc<Self> {
        let count = memory.len() / block_bytes;
        let bits = |first: usize| AtomicU64::new(u64::MAX >> (64 - (count - first).min(64)));
        Arc::new(Self {
            memory,
            peer_access,
            block_bytes,
            free: (0..count).step_by(64).map(bits).collect(),
            holders: (0..count).map(|_| CachePadded::default()).collect(),
            was_used: AtomicBool::new(false),
            _charge: charge,
        })
    }

    pub(super) fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// Whether a block has been taken since the last call.
    pub(super) fn take_use(&self) -> bool {
        self.was_used.swap(false, Relaxed)
    }

    /// The lowest free block, which is the likeliest to be in the processor's cache.
    pub(super) fn take(self: &Arc<Self>) -> Option<Block> {
        let index = self.free.iter().enumerate().find_map(|(word, free)| {
            let without_lowest = |bits: u64| (bits != 0).then(|| bits & (bits - 1));
            let before = free.fetch_update(Acquire, Relaxed, without_lowest).ok()?;
            Some(word * 64 + before.trailing_zeros() as usize)
        })?;
        self.was_used.store(true, Relaxed);
        self.holders[index].store(1, Relaxed);
        Some(Block {
            slab: ManuallyDrop::new(self.clone()),
            index,
            start: index * self.block_bytes,
        })
    }
}

/// Bytes of a slab. They are given out again when the last clone is gone.
///
/// Offsets count from the block's start, and one that is out of bounds panics.
#[derive(Debug)]
pub(crate) struct Block {
    /// All clones share one count of the slab, which the last of them gives back.
    slab: ManuallyDrop<Arc<Slab>>,
    index: usize,
    start: usize,
}

impl Block {
    /// All of `memory`, which belongs to no pool.
    pub(crate) fn whole(memory: Memory, charge: Option<Charge>) -> Self {
        let len = memory.len();
        Slab::new(memory, len, charge, PeerAccess::None)
            .take()
            .expect("a new slab has a free block")
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.slab.block_bytes
    }

    pub(crate) fn slab(&self) -> &Arc<Slab> {
        &self.slab
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.slab, &other.slab) && self.index == other.index
    }

    pub(crate) fn is_unique(&self) -> bool {
        self.slab.holders[self.index].load(Acquire) == 1
    }

    /// Where `len` bytes at `offset` lie in the slab.
    #[inline]
    pub(crate) fn locate(&self, offset: usize, len: usize) -> usize {
        assert!(offset <= self.len() && len <= self.len() - offset, "range outside the block");
        self.start + offset
    }

    #[inline]
    pub(crate) fn view(&self, offset: usize, len: usize) -> View<'_> {
        self.slab.memory.view(self.locate(offset, len), len)
    }

    #[inline]
    pub(crate) fn pointer_to(&self, offset: usize, len: usize) -> *mut u8 {
        self.slab.memory.pointer_to(self.locate(offset, len), len)
    }

    #[inline]
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        self.slab.memory.write(self.locate(offset, bytes.len()), bytes);
    }

    pub(crate) fn write_view(&self, offset: usize, bytes: View<'_>) {
        self.slab.memory.write_view(self.locate(offset, bytes.len()), bytes);
    }

    /// Stores aligned words, in little-endian order.
    #[inline(always)]
    pub(crate) fn write_words<const N: usize>(&self, offset: usize, words: [u64; N]) {
        let (memory, start) = (&self.slab.memory, self.locate(offset, 8 * N));
        words
            .into_iter()
            .enumerate()
            .for_each(|(index, word)| memory.publish(start + 8 * index, word.to_le()));
    }

    #[inline]
    pub(crate) fn all(&self) -> View<'_> {
        self.slab.memory.view(self.start, self.len())
    }
}

impl slipring_proto::memory::Block for Block {
    #[inline]
    fn capacity(&self) -> usize {
        self.len()
    }

    #[inline]
    fn is(&self, other: &Self) -> bool {
        self.is(other)
    }

    #[inline]
    fn is_unique(&self) -> bool {
        self.is_unique()
    }

    #[inline]
    fn read_u32(&self, offset: usize) -> u32 {
        u32::from_le(self.view(offset, 4).read(0).expect("the view is as long as a word"))
    }

    #[inline]
    fn write(&self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes);
    }

    fn copy_from(&self, offset: usize, source: &Self, source_offset: usize, len: usize) {
        self.write_view(offset, source.view(source_offset, len));
    }
}

impl Clone for Block {
    fn clone(&self) -> Self {
        // As with an `Arc`, forgotten clones must not wrap the count round.
        if self.slab.holders[self.index].fetch_add(1, Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
        // SAFETY: the copy is counted among the holders, so the slab's count is not given back while it exists.
        Self { slab: unsafe { std::ptr::read(&self.slab) }, ..*self }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.slab.holders[self.index].fetch_sub(1, AcqRel) == 1 {
            // SAFETY: this was the last holder of the count that `Slab::take` added, and the field is not used again.
            let slab = unsafe { ManuallyDrop::take(&mut self.slab) };
            slab.free[self.index / 64].fetch_or(1 << (self.index % 64), Release);
        }
    }
}
