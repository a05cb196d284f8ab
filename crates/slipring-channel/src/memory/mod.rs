//! The memory cache, and the budget that bounds it.

mod block;
mod budget;
mod pool;

pub(crate) use block::{Block, PeerAccess, Slab};
pub use budget::{Budget, Charge};
pub(crate) use budget::{Meters, Need, Overdraft, Reservation};
pub(crate) use pool::{CHUNK_BYTES, Chunk, Pool};
