//! Bytes that peers and adapters may be using.

use std::ops::{Bound, Range, RangeBounds};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use slipring_fabric::Memory;

use super::mirror::{Blocks, Mirror};
use super::{Region, Store};
use crate::{Result, View};

/// Bytes of a [`Region`] that others may be changing, so it gives copies and views but no slices.
///
/// Clones and [slices](Self::slice) share the region, and so do the grants and requests that use them.
/// Its methods panic on a range that is out of bounds.
#[derive(Debug, Clone)]
pub struct Shared {
    whole: Arc<Whole>,
    /// Within the store.
    offset: usize,
    len: usize,
}

#[derive(Debug)]
struct Whole {
    region: Region,
    /// Further regions of the same store, if it is behind [`Pages`](super::Pages).
    more: Vec<Region>,
    blocks: Blocks,
}

/// A mirror that follows its bytes until this is dropped.
#[derive(Debug)]
pub(crate) struct Mirrored {
    bytes: Shared,
    mirror: Arc<Mirror>,
}

impl Drop for Mirrored {
    fn drop(&mut self) {
        self.bytes.whole.blocks.remove(self.bytes.offset, &self.mirror);
    }
}

/// Panics unless `range` lies within `len` bytes.
pub(super) fn bounded(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    assert!(start <= end && end <= len, "{start}..{end} is outside {len} bytes");
    start..end
}

impl Shared {
    pub(super) fn new(region: Region) -> Self {
        Self::spanning(region, Vec::new())
    }

    /// Reaches from the lowest of some regions of one store to the highest. Only their own bytes may be used.
    pub(super) fn spanning(region: Region, more: Vec<Region>) -> Self {
        let (mut offset, mut end) = (region.offset, region.offset + region.len);
        for other in &more {
            (offset, end) = (offset.min(other.offset), end.max(other.offset + other.len));
        }
        let (len, blocks) = (end - offset, Blocks::new(offset, end - offset));
        Self { whole: Whole { region, more, blocks }.into(), offset, len }
    }

    /// `len` bytes at `offset` of a dma-buf, such as a GPU's memory. **This is unverified on hardware.**
    ///
    /// Only an RDMA adapter reaches them, so requests fail as [`Unreachable`](crate::remote::Refusal::Unreachable)
    /// on any other path. Making a write visible to the GPU's own work is up to the owner.
    pub fn dma_buf(file: OwnedFd, offset: u64, len: usize) -> Result<Self> {
        Ok(Self::new(Region::whole(Memory::dma_buf(file, offset, len)?, len)))
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of the bytes.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let range = bounded(range, self.len);
        Self { whole: self.whole.clone(), offset: self.offset + range.start, len: range.len() }
    }

    /// The bytes, for reading.
    ///
    /// # Panics
    /// If they are a dma-buf's.
    pub fn view(&self) -> View<'_> {
        self.memory().view(self.offset, self.len)
    }

    /// Copies `bytes` to `offset`. Writers in this process take turns, for each mebibyte of the region.
    ///
    /// # Panics
    /// If this is a dma-buf.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(
            self.view().get(offset, bytes.len()).is_some(),
            "the range is outside {} bytes",
            self.len
        );
        let (memory, start) = (self.memory(), self.offset + offset);
        self.whole.blocks.change(memory, start..start + bytes.len(), |part| {
            memory.write(part.start, &bytes[part.start - start..part.end - start]);
        });
    }

    /// Like [`write`](Self::write), for a range that has been checked.
    pub(crate) fn write_view(&self, offset: usize, bytes: View<'_>) {
        let (memory, start) = (self.memory(), self.offset + offset);
        self.whole.blocks.change(memory, start..start + bytes.len(), |part| {
            let bytes = bytes.get(part.start - start, part.len()).expect("it is a part of them");
            memory.write_view(part.start, bytes);
        });
    }

    /// Atomically changes the aligned word at `offset`, which has been checked. Returns what it held.
    pub(crate) fn update(&self, offset: usize, change: impl Fn(u64) -> u64) -> u64 {
        let (memory, start, mut previous) = (self.memory(), self.offset + offset, 0);
        self.whole.blocks.change(memory, start..start + 8, |part| {
            // In another allocator's memory, which has no mirrors, a word can lie in two blocks.
            if part.start == start {
                previous = memory.update(start, &change);
            }
        });
        previous
    }

    pub(crate) fn can_be_mirrored(&self) -> bool {
        self.whole.region.store.mappable && !self.whole.blocks.is_exposed()
    }

    /// Those of its bytes that share a block with the one at `offset`.
    pub(crate) fn block_around(&self, offset: usize) -> Range<usize> {
        let block = self.whole.blocks.around(self.offset + offset);
        block.start.saturating_sub(self.offset)..self.len.min(block.end - self.offset)
    }

    /// Has `mirror` follow these bytes, which lie in one block, unless an adapter may write them.
    pub(crate) fn mirror_in(self, mirror: Mirror) -> Option<Mirrored> {
        let mirror = Arc::new(mirror);
        let follows = self.whole.blocks.add(self.memory(), self.offset, &mirror);
        follows.then(|| Mirrored { bytes: self, mirror })
    }

    /// Must be called before an adapter can write any of the region.
    pub(crate) fn expose_to_adapter(&self) {
        self.whole.blocks.expose();
    }

    fn memory(&self) -> &Memory {
        assert!(!self.whole.region.store.is_on_device(), "only an adapter can reach a dma-buf");
        &self.whole.region.store.memory
    }

    /// Whether this is all that is left: no clone, slice, grant or request. Only then is it safe to reuse.
    pub fn is_unique(&self) -> bool {
        let unique = Arc::strong_count(&self.whole) == 1;
        // What the last other holder did comes before what the caller does next.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        unique
    }

    /// The whole region, if this [is unique](Self::is_unique) and no dma-buf.
    pub fn try_into_region(self) -> Result<Region, Self> {
        if !self.whole.more.is_empty() {
            return Err(self);
        }
        self.try_into_regions().map(|(region, _)| region)
    }

    /// The first region and the others, if this is unique and they can be slices.
    pub(super) fn try_into_regions(self) -> Result<(Region, Vec<Region>), Self> {
        let store = &self.whole.region.store;
        if store.is_on_device() || !store.memory.is_writable() {
            return Err(self);
        }
        let Self { whole, offset, len } = self;
        match Arc::try_unwrap(whole) {
            Ok(whole) => Ok((whole.region, whole.more)),
            Err(whole) => Err(Self { whole, offset, len }),
        }
    }

    /// Its store, and where it starts there.
    pub(crate) fn place(&self) -> (&Arc<Store>, usize) {
        (&self.whole.region.store, self.offset)
    }
}
