//! Bytes that peers and adapters may be using.

use std::ops::{Bound, RangeBounds};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use slipring_fabric::Memory;

use super::{Region, Store};
use crate::{Result, View};

/// Bytes of a [`Region`] that others may be changing, so it gives copies and views but no slices.
///
/// Clones and [slices](Self::slice) share the region, and so do the grants and requests that use them.
/// Its methods panic on a range that is out of bounds.
#[derive(Debug, Clone)]
pub struct Shared {
    region: Arc<Region>,
    /// Within the store.
    offset: usize,
    len: usize,
}

impl Shared {
    pub(super) fn new(region: Region) -> Self {
        Self { offset: region.offset, len: region.len, region: region.into() }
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
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        assert!(start <= end && end <= self.len, "{start}..{end} is outside {} bytes", self.len);
        Self { region: self.region.clone(), offset: self.offset + start, len: end - start }
    }

    /// The bytes, for reading.
    ///
    /// # Panics
    /// If they are a dma-buf's.
    pub fn view(&self) -> View<'_> {
        self.memory().view(self.offset, self.len)
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    /// If this is a dma-buf.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(
            self.view().get(offset, bytes.len()).is_some(),
            "the range is outside {} bytes",
            self.len
        );
        self.memory().write(self.offset + offset, bytes);
    }

    fn memory(&self) -> &Memory {
        assert!(!self.region.store.is_on_device(), "only an adapter can reach a dma-buf");
        &self.region.store.memory
    }

    /// Whether this is all that is left: no clone, slice, grant or request. Only then is it safe to reuse.
    pub fn is_unique(&self) -> bool {
        let unique = Arc::strong_count(&self.region) == 1;
        // What the last other holder did comes before what the caller does next.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        unique
    }

    /// The whole region, if this [is unique](Self::is_unique) and no dma-buf.
    pub fn try_into_region(self) -> Result<Region, Self> {
        if self.region.store.is_on_device() {
            return Err(self);
        }
        let Self { region, offset, len } = self;
        Arc::try_unwrap(region).map_err(|region| Self { region, offset, len })
    }

    /// Its store, and where it starts there.
    pub(crate) fn place(&self) -> (&Arc<Store>, usize) {
        (&self.region.store, self.offset)
    }
}
