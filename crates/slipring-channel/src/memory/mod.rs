//! The memory cache, and the protocol's types as they are with its blocks.

mod block;
mod cache;
mod pool;

pub(crate) use block::{Block, PeerAccess, Slab};
pub(crate) use cache::Cache;
pub(crate) use pool::{Pool, SharedPool};
pub use slipring_proto::memory::{Budget, Charge};
pub(crate) use slipring_proto::memory::{CHUNK_BYTES, LONGEST_IN_CHUNK, Meters, Need};

pub(crate) type Chunk = slipring_proto::memory::Chunk<Block>;
pub(crate) type Inbox = slipring_proto::stream::Inbox<Block>;
pub(crate) type Outbox = slipring_proto::stream::Outbox<Block>;
pub(crate) type LaneQueue = slipring_proto::stripe::LaneQueue<Block>;
pub(crate) type Reassembler = slipring_proto::stripe::Reassembler<Block>;
pub(crate) type Scheduler = slipring_proto::stripe::Scheduler<Block>;
pub(crate) type Protocol = slipring_proto::connection::Connection<Block>;
