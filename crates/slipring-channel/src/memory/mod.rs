//! The memory cache, and the budget that bounds it.

mod block;
mod budget;
mod pool;

pub(crate) use block::{Block, Slab};
pub(crate) use budget::{Budget, Charge, Meters, Need};
pub(crate) use pool::{CHUNK_BYTES, Chunk, Pool};
