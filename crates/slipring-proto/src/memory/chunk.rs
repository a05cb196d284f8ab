//! Packing short segments into shared blocks.

use super::block::{Block, Pool};
use crate::Result;

/// The largest block that short segments share.
pub const CHUNK_BYTES: usize = 64 << 10;
/// Segments up to this long share a chunk. Longer ones would leave too much of it empty.
pub const LONGEST_IN_CHUNK: usize = CHUNK_BYTES / 4 + 64;

/// Whether a segment gets a block of its own. One that is `fetched` by a READ then needs no copy.
pub(crate) fn needs_own_block(len: usize, fetched: bool) -> bool {
    len > if fetched { 2 << 10 } else { LONGEST_IN_CHUNK }
}

/// A block that is filled from the front. Each is twice as large as the last, up to [`CHUNK_BYTES`].
#[derive(Debug)]
pub struct Chunk<B> {
    block: Option<B>,
    used: usize,
}

impl<B> Default for Chunk<B> {
    fn default() -> Self {
        Self { block: None, used: 0 }
    }
}

impl<B: Block> Chunk<B> {
    /// A block, and an offset with at least `len` free bytes behind it.
    pub fn room(&mut self, len: usize, pool: &mut impl Pool<B>) -> Result<(&B, usize)> {
        // Requests and replies then stay in the same few cache lines.
        if self.block.as_ref().is_some_and(B::is_unique) {
            self.used = 0;
        }
        let block = match self.block.take() {
            Some(block) if block.capacity() - self.used >= len => block,
            old => {
                let doubled = old.map_or(0, |block| 2 * block.capacity());
                self.used = 0;
                pool.allocate(doubled.max(len).next_power_of_two().min(CHUNK_BYTES))?
            }
        };
        Ok((self.block.insert(block), self.used))
    }

    /// Counts `len` bytes as used, if `block` is the chunk.
    pub fn fill(&mut self, block: &B, len: usize) {
        if self.block.as_ref().is_some_and(|chunk| chunk.is(block)) {
            self.used += len;
        }
    }
}
