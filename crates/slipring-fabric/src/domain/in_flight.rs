//! What one side of a queue pair has in flight.

use std::collections::VecDeque;

use crate::RegionId;

/// One request or receive that the provider holds.
#[derive(Debug, Clone, Copy)]
pub(super) struct Entry {
    pub(super) token: u64,
    pub(super) region: Option<RegionId>,
    /// The caller asked to hear of its success.
    pub(super) reported: bool,
}

/// Entries in posting order, which is also the order in which they complete.
#[derive(Debug)]
pub(super) struct InFlight {
    entries: VecDeque<Entry>,
    depth: usize,
    /// The sequence number of the oldest entry.
    oldest: u64,
}

impl InFlight {
    pub(super) fn new(depth: usize) -> Self {
        Self { entries: VecDeque::with_capacity(depth), depth, oldest: 0 }
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn room(&self) -> usize {
        self.depth - self.len()
    }

    pub(super) fn next_sequence(&self) -> u64 {
        self.oldest + self.len() as u64
    }

    pub(super) fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    /// Removes the entries up to `sequence`, the last of which is that one. A sequence number that
    /// is not in flight removes nothing.
    pub(super) fn retire_through(&mut self, sequence: u64) -> impl Iterator<Item = Entry> {
        let in_flight = (self.oldest..self.next_sequence()).contains(&sequence);
        let count = if in_flight { sequence - self.oldest + 1 } else { 0 };
        self.oldest += count;
        self.entries.drain(..count as usize)
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry> {
        self.entries.into_iter()
    }
}
