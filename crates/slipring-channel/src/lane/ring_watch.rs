use slipring_fabric::Memory;

/// Shows whether the peer of a shared-memory lane has published anything. It needs no lock and writes nothing that
/// another thread reads, so a poller can look at many channels that tasks are using.
#[derive(Debug)]
pub struct RingWatch {
    memory: Memory,
    /// Where the word lies that changes with all that the peer publishes.
    offset: usize,
    seen: u64,
}

impl RingWatch {
    pub(super) fn new(memory: Memory, offset: usize) -> Self {
        Self { seen: memory.observe(offset), memory, offset }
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
