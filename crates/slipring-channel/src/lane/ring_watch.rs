use slipring_fabric::{Memory, prefetch};

use super::ring_space::SLOT_BYTES;

/// One poll takes the news of this many rings, so that they are still in the processor's cache when their readers run.
pub(crate) const NEWS_PER_POLL: usize = 32;

/// Shows whether the peer of a shared-memory lane has published anything. It needs no lock and writes nothing that
/// another thread reads, so a poller can look at many channels that tasks are using.
#[derive(Debug)]
pub struct RingWatch {
    memory: Memory,
    /// Where the word lies that changes with all that the peer publishes.
    offset: usize,
    seen: u64,
    /// The address at which the next message was to begin when this was made.
    next_message: usize,
}

impl RingWatch {
    pub(super) fn new(memory: Memory, offset: usize, next_message: *const u8) -> Self {
        Self { seen: memory.observe(offset), memory, offset, next_message: next_message.addr() }
    }

    /// Fetches a short message beside the word that announces it, and not after that. Call it before each look for one message.
    #[inline]
    pub fn prefetch(&self) {
        prefetch_message(std::ptr::without_provenance(self.next_message));
    }

    /// Whether the peer has published since the last call, or since this was made.
    #[inline]
    pub fn take_change(&mut self) -> bool {
        let word = self.memory.observe(self.offset);
        let has_changed = word != self.seen;
        if has_changed {
            self.seen = word;
        }
        has_changed
    }

    /// Has the next look find a change, since some of the last one has not been read.
    #[inline]
    pub(crate) fn repeat_change(&mut self) {
        self.seen = self.seen.wrapping_sub(1);
    }
}

/// Starts to bring in both cache lines of a short message.
#[inline]
pub(super) fn prefetch_message(start: *const u8) {
    prefetch(start);
    prefetch(start.wrapping_add(SLOT_BYTES));
}
