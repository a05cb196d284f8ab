//! How a channel's requests are posted, and what has come of that.

use slipring_fabric::Error;
use slipring_proto::remote::MAX_QUEUE_PAIRS;

use crate::Result;

/// How our requests on one channel are posted. The defaults are RDMAbox's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Posting {
    pub(super) merging: bool,
    pub(super) chaining: bool,
    window_bytes: Option<usize>,
    pub(super) register_bytes: usize,
    queue_pairs: Option<usize>,
}

impl Default for Posting {
    fn default() -> Self {
        Self {
            merging: true,
            chaining: true,
            window_bytes: None,
            register_bytes: 928 << 10,
            queue_pairs: None,
        }
    }
}

impl Posting {
    /// Joins waiting requests that are adjacent in the peer's memory into one work request. Default on.
    pub fn merging(self, merging: bool) -> Self {
        Self { merging, ..self }
    }

    /// Posts all that wait for a queue pair behind one doorbell. Default on.
    pub fn chaining(self, chaining: bool) -> Self {
        Self { chaining, ..self }
    }

    /// Holds requests back while this many bytes are in flight, unless an [`Admission`](super::Admission) decides. By default that is 7 MiB, or three times
    /// what the rails carry in a round trip.
    pub fn window_bytes(self, window_bytes: usize) -> Self {
        Self { window_bytes: Some(window_bytes), ..self }
    }

    /// Registers memory that is not a pool's if it is at least this long, and otherwise copies it. Default 928 KiB.
    pub fn register_bytes(self, register_bytes: usize) -> Self {
        Self { register_bytes, ..self }
    }

    /// Spreads requests over this many queue pairs, from 1 to 8. By default they are 4, or one for each rail.
    pub fn queue_pairs(self, queue_pairs: usize) -> Self {
        Self { queue_pairs: Some(queue_pairs), ..self }
    }

    /// The limit on bytes in flight, on rails that carry `bdp_bytes` in a round trip.
    pub(super) fn window_for(&self, bdp_bytes: usize) -> usize {
        self.window_bytes.unwrap_or((3 * bdp_bytes).max(7 << 20))
    }

    /// How many queue pairs to use on so many `paths`.
    pub(super) fn queue_pairs_for(&self, paths: usize) -> usize {
        self.queue_pairs.unwrap_or(paths.clamp(4, MAX_QUEUE_PAIRS))
    }

    pub(super) fn check(&self) -> Result<()> {
        Ok(Error::check_range("queue_pairs", self.queue_pairs_for(1), 1..=MAX_QUEUE_PAIRS)?)
    }
}

/// The state of one end's remote memory on a channel. All but the first three fields are about its own requests.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Its grants that hold memory.
    pub grants: usize,
    /// Their bytes.
    pub lent_bytes: u64,
    /// The bytes of those that are being revoked.
    pub revoking_bytes: u64,
    /// Requests ever submitted.
    pub requests: u64,
    /// Reads, writes and atomics ever posted to an adapter.
    pub work_requests: u64,
    /// The calls that posted them.
    pub doorbells: u64,
    /// Bytes that adapters have moved in place.
    pub registered_bytes: u64,
    /// Bytes that adapters have moved, with a copy at this end.
    pub copied_bytes: u64,
    /// Bytes that were read with one copy, through a mapping of what was lent from a [mappable](super::Pool::mappable) pool.
    pub mapped_bytes: u64,
    /// Bytes that travelled in messages.
    pub message_bytes: u64,
    /// Bytes under way.
    pub in_flight_bytes: usize,
    /// The memory of abandoned requests, which is held until nothing can touch it.
    pub quarantined_bytes: usize,
    /// Queue pairs that work.
    pub queue_pairs: usize,
    /// For people: the latest cause for a request to take a slower path than its transport has.
    pub reason: String,
}
