//! The counters from which the paper's cost is computed.

/// What a [`Reorderer`](crate::Reorderer) has done since it was made, and what it holds now.
///
/// Each number is counted in one of `direct`, `cache_accesses` and `pool_accesses`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Numbers that touched no bitmap: in order with nothing held, old, or refused.
    pub direct: u64,
    /// Numbers that were handled in a cache.
    pub cache_accesses: u64,
    /// Numbers that were handled in the pool.
    pub pool_accesses: u64,
    /// The blocks from the head of the list to the last that each pool access needed, inclusive.
    /// They are counted even where a shortcut to the list's tail was taken.
    pub pool_blocks_walked: u64,
    /// Times that bitmaps moved into a cache, out of it, or both at once.
    pub swaps: u64,
    /// The blocks in the longer of each swap's two transfers.
    pub swap_blocks: u64,
    /// Numbers that went through a gather queue.
    pub gathered: u64,
    /// Numbers that were refused.
    pub refused: u64,
    /// The pool's blocks that flows hold now.
    pub blocks_in_use: usize,
    /// The reorderer's size with all that it allocated. It never changes.
    pub memory_bytes: usize,
}
