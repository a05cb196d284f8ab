use std::time::Duration;

use slipring_fabric::Error;

use crate::Result;
use crate::layout::{self, Plan};

/// The settings of one end of a ring.
///
/// The sender's settings decide the ring's size and batching; a receiver's are ignored for those.
/// What is left unset is chosen to suit the transport. Values are checked when the ring is made.
#[derive(Debug, Clone)]
#[must_use]
pub struct Config {
    typical_bytes: Option<usize>,
    slots: Option<usize>,
    slot_bytes: Option<usize>,
    max_message_bytes: Option<usize>,
    publish_every: Option<usize>,
    transmit_every: Option<usize>,
    release_every: Option<usize>,
    elastic: bool,
    pub(crate) tail_by_completion: bool,
    pub(crate) head_by_pull: bool,
    pub(crate) spin: Duration,
    pub(crate) timeout: Option<Duration>,
    pub(crate) huge_pages: bool,
    pub(crate) numa_node: Option<u32>,
    memory_limit: Option<usize>,
    /// Where the pointers start. Only tests choose.
    pub(crate) start: Option<u32>,
}

impl Default for Config {
    /// 4,096 slots of 64 bytes, for messages of up to about 128 KiB.
    fn default() -> Self {
        Self {
            typical_bytes: None,
            slots: None,
            slot_bytes: None,
            max_message_bytes: None,
            publish_every: None,
            transmit_every: None,
            release_every: None,
            elastic: true,
            tail_by_completion: false,
            head_by_pull: false,
            spin: Self::DEFAULT_SPIN,
            timeout: None,
            huge_pages: true,
            numa_node: None,
            memory_limit: None,
            start: None,
        }
    }
}

impl Config {
    /// How long an end spins by default: several times what a sleep and a wake-up cost.
    pub const DEFAULT_SPIN: Duration = Duration::from_micros(200);

    /// A ring in which a message of `bytes` takes one slot, with enough slots to stream them.
    pub fn for_messages(bytes: usize) -> Self {
        Self { typical_bytes: Some(bytes), ..Self::default() }
    }

    /// Sets the number of slots, from 2 to 2²². All are usable.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// Sets the size of a slot: a multiple of 8, and best of 64.
    ///
    /// A message starts a slot and takes as many as it needs. Except on shared memory, it needs 8
    /// bytes more than its length.
    pub fn slot_bytes(self, bytes: usize) -> Self {
        Self { slot_bytes: Some(bytes), ..self }
    }

    /// Sets the longest message, up to 1 GiB. The default is what fits half the ring. Unless
    /// [`slots`](Self::slots) is set, the ring grows to hold two such messages.
    pub fn max_message_bytes(self, bytes: usize) -> Self {
        Self { max_message_bytes: Some(bytes), ..self }
    }

    /// Makes messages readable after this many slots (the paper's α).
    pub fn publish_every(self, slots: usize) -> Self {
        Self { publish_every: Some(slots), ..self }
    }

    /// Transmits after this many slots, ahead of publishing them (β, at most α).
    pub fn transmit_every(self, slots: usize) -> Self {
        Self { transmit_every: Some(slots), ..self }
    }

    /// Has the receiver give back slots after this many (γ). It does so sooner where the longest
    /// message could otherwise never fit.
    pub fn release_every(self, slots: usize) -> Self {
        Self { release_every: Some(slots), ..self }
    }

    /// Whether a batch keeps growing while the last one's tail is still on the wire. Default on.
    pub fn elastic(self, elastic: bool) -> Self {
        Self { elastic, ..self }
    }

    /// Sends the tail as a completion instead of a second WRITE. Either end can ask. Devices
    /// without ordered placement always do so, and shared memory has no use for it.
    pub fn tail_by_completion(self, tail_by_completion: bool) -> Self {
        Self { tail_by_completion, ..self }
    }

    /// Has the sender READ the head instead of being sent it. Either end can ask. It has no
    /// effect on shared memory or without ordered placement.
    pub fn head_by_pull(self, head_by_pull: bool) -> Self {
        Self { head_by_pull, ..self }
    }

    /// Sets how long this end spins before it sleeps. [`Duration::MAX`] never sleeps.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// Fails a call that has waited this long with [`TimedOut`](crate::Error::TimedOut). By default
    /// a call waits for as long as the peer lives.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Whether a ring of 2 MiB or more tries huge pages. Default on.
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        Self { huge_pages, ..self }
    }

    /// Puts this end's slots on a NUMA node. With the feature `numa`, which this needs, the default
    /// is the adapter's node.
    pub fn numa_node(self, node: u32) -> Self {
        Self { numa_node: Some(node), ..self }
    }

    /// Refuses a ring whose slots take more bytes than this. By default a receiver accepts 64 MiB, or
    /// the ring that its own settings describe if that is larger.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The largest ring to agree to.
    pub(crate) fn limit(&self, direct: bool) -> usize {
        let own = || self.plan(direct).map_or(0, |plan| plan.slots * plan.slot_bytes);
        self.memory_limit.unwrap_or_else(|| own().max(64 << 20))
    }

    /// Fills in what is unset. `direct` says whether the receiver maps the sender's slots.
    pub(crate) fn plan(&self, direct: bool) -> Result<Plan> {
        let header = layout::header_bytes(direct);
        let asked =
            [("message size", self.typical_bytes), ("max_message_bytes", self.max_message_bytes)];
        for (name, bytes) in asked {
            Error::check_range(name, bytes.unwrap_or(0), 0..=layout::MAX_MESSAGE_BYTES)?;
        }
        let typical = self.typical_bytes.map_or(64, |bytes| (bytes + header).max(1));
        let slot_bytes = self.slot_bytes.unwrap_or(typical.next_multiple_of(64));
        let per_slot = |bytes: usize| bytes.div_ceil(slot_bytes.max(1));
        let slots = self.slots.unwrap_or_else(|| {
            // In shared memory 512-byte messages ran twice as fast with 4,096 slots as with 512. On a
            // network the ring is locked memory, which is scarce.
            let wanted = if direct { 4096 } else { 512 };
            let ring_bytes = slot_bytes.saturating_mul(wanted).clamp(256 << 10, 2 << 20);
            let longest = self.max_message_bytes.map_or(0, |bytes| bytes + header).max(typical);
            (ring_bytes / slot_bytes.max(1)).max(4 * per_slot(typical)).max(2 * per_slot(longest))
        });
        let half = (slots / 2).saturating_mul(slot_bytes).saturating_sub(header);

        let quarter = (slots / 4).max(1);
        // Publishing in shared memory costs a fence and a cache miss, and on a network a packet.
        let batch = if direct { per_slot(64 << 10).min(quarter) } else { quarter };
        let publish_every =
            self.publish_every.unwrap_or(batch.max(self.transmit_every.unwrap_or(0)).min(slots));
        let plan = Plan {
            slots,
            slot_bytes,
            max_message_bytes: self
                .max_message_bytes
                .unwrap_or(half.min(layout::MAX_MESSAGE_BYTES)),
            publish_every,
            transmit_every: self.transmit_every.unwrap_or(publish_every.div_ceil(2)),
            release_every: self.release_every.unwrap_or(batch),
            elastic: self.elastic,
            // Every ring crosses the wrap of its 32-bit pointers in its first lap.
            start: self.start.unwrap_or(u32::MAX - (u32::MAX as usize % slots.max(1)) as u32),
        };
        plan.check(direct, self.memory_limit.unwrap_or(usize::MAX))?;
        Ok(plan)
    }
}
