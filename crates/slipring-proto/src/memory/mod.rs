//! What the state machines need of memory, and the budget that bounds how much a peer can make them hold.
//!
//! They decide where bytes go, but the memory is the caller's. It may be registered with an adapter or shared with a peer.

mod block;
mod budget;
mod chunk;
#[cfg(any(test, feature = "testing"))]
mod heap;

pub use block::{Block, Pool};
pub use budget::{Budget, Charge, Meters, Need};
pub(crate) use budget::{Overdraft, Reservation};
pub(crate) use chunk::needs_own_block;
pub use chunk::{CHUNK_BYTES, Chunk, LONGEST_IN_CHUNK};
#[cfg(any(test, feature = "testing"))]
pub use heap::{HeapBlock, HeapPool};
