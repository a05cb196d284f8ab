use std::fmt::Debug;

use crate::Result;

/// A counted handle to contiguous bytes, which are free again when its last clone is dropped.
///
/// A peer or an adapter may change the bytes at any time, so they are only ever copied. A range that is out of bounds is
/// a mistake of ours, and panics.
pub trait Block: Clone + Debug {
    /// The number of bytes.
    fn capacity(&self) -> usize;

    /// Whether both are handles to the same bytes.
    fn is(&self, other: &Self) -> bool;

    /// Whether this is the only handle to its bytes.
    fn is_unique(&self) -> bool;

    /// The little-endian word at `offset`.
    fn read_u32(&self, offset: usize) -> u32;

    /// Copies `bytes` to `offset`.
    fn write(&self, offset: usize, bytes: &[u8]);

    /// Copies `len` bytes from `source_offset` of `source` to `offset`.
    fn copy_from(&self, offset: usize, source: &Self, source_offset: usize, len: usize);

    /// Whether it has `len` bytes at `offset`.
    #[inline]
    fn contains(&self, offset: usize, len: usize) -> bool {
        offset <= self.capacity() && len <= self.capacity() - offset
    }
}

/// Where blocks come from.
pub trait Pool<B> {
    /// A block of at least `len` bytes, whose contents are unknown.
    fn allocate(&mut self, len: usize) -> Result<B>;
}
