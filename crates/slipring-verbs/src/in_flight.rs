//! Keeping a region alive while the adapter may use it (the crate's ownership rule 2).
//!
//! A work queue's [`InFlight`] holds the regions. It shares a [`SlotTable`] of atomics with the
//! completion queues, which mark slots as finished, so posting and polling can run on different
//! threads with no lock. A `wr_id` is the table's serial number, a use count and a slot, never a
//! pointer, so a completion that outlives its queue or its turn matches nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::MemoryRegion;

const SLOT_BITS: u32 = 20;
const USE_BITS: u32 = 6;
pub(crate) const MAX_DEPTH: usize = 1 << SLOT_BITS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A completion also covers the unsignaled slots before it.
    Send,
    /// Every slot gets its own completion, in order.
    Receive,
    /// Every slot gets its own completion, in any order.
    SharedReceive,
}

#[derive(Debug, Default)]
struct Slot {
    token: AtomicU64,
    /// The `wr_id` of the work in it, or zero.
    busy: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct SlotTable {
    pub(crate) serial: u64,
    pub(crate) kind: Kind,
    slots: Box<[Slot]>,
    /// For a send queue, the slot after the last completed one. Only its one poller uses this.
    oldest: AtomicUsize,
    closed: AtomicBool,
}

impl SlotTable {
    pub(crate) fn serial_of(wr_id: u64) -> u64 {
        wr_id >> (SLOT_BITS + USE_BITS)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Frees the slot of `wr_id`, and returns its token.
    pub(crate) fn finish(&self, wr_id: u64) -> Option<u64> {
        let index = wr_id as usize % MAX_DEPTH;
        let slot = self.slots.get(index).filter(|slot| slot.busy.load(Acquire) == wr_id)?;
        let token = slot.token.load(Relaxed);
        if self.kind == Kind::Send {
            let mut covered = self.oldest.swap(self.after(index), Relaxed);
            while covered != index {
                self.slots[covered].busy.store(0, Release);
                covered = self.after(covered);
            }
        }
        slot.busy.store(0, Release);
        Some(token)
    }

    fn after(&self, index: usize) -> usize {
        if index + 1 == self.slots.len() { 0 } else { index + 1 }
    }
}

#[derive(Debug)]
pub(crate) struct InFlight {
    table: Arc<SlotTable>,
    regions: Box<[Option<MemoryRegion>]>,
    uses: Box<[u8]>,
    /// The slot to fill next.
    next: usize,
    /// In an ordered queue, how many slots before `next` are not yet released.
    held: usize,
    /// In an ordered queue, how many slots have ever been released.
    released: u64,
}

impl InFlight {
    pub(crate) fn new(kind: Kind, depth: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let table = SlotTable {
            serial: SERIAL.fetch_add(1, Relaxed),
            kind,
            slots: (0..depth).map(|_| Slot::default()).collect(),
            oldest: AtomicUsize::new(0),
            closed: AtomicBool::new(false),
        };
        let (regions, uses) = (vec![None; depth].into(), vec![0; depth].into());
        Self { table: Arc::new(table), regions, uses, next: 0, held: 0, released: 0 }
    }

    pub(crate) fn table(&self) -> &Arc<SlotTable> {
        &self.table
    }

    pub(crate) fn depth(&self) -> usize {
        self.regions.len()
    }

    /// In an ordered queue, how many slots have ever been released, and how many taken.
    pub(crate) fn counts(&self) -> (u64, u64) {
        (self.released, self.released + self.held as u64)
    }

    fn is_busy(&self, index: usize) -> bool {
        self.table.slots[index].busy.load(Acquire) != 0
    }

    /// Takes a slot, and returns its `wr_id`. `None` means that the queue is full.
    pub(crate) fn begin(&mut self, token: u64, region: Option<&MemoryRegion>) -> Option<u64> {
        if self.table.kind == Kind::SharedReceive {
            let mut slots = (self.next..self.depth()).chain(0..self.next);
            self.next = slots.find(|&index| !self.is_busy(index))?;
        } else {
            self.release_finished();
            if self.held == self.depth() {
                return None;
            }
            self.held += 1;
        }
        let index = self.next;
        self.next = self.table.after(index);
        self.regions[index] = region.cloned();
        self.table.slots[index].token.store(token, Relaxed);
        self.uses[index] = (self.uses[index] + 1) % (1 << USE_BITS);
        let turn = self.table.serial << USE_BITS | u64::from(self.uses[index]);
        let wr_id = turn << SLOT_BITS | index as u64;
        // Release also keeps the poster's earlier loads ahead of its request. A ring returns slots on that.
        self.table.slots[index].busy.store(wr_id, Release);
        Some(wr_id)
    }

    /// Gives back the newest slot, which the device never accepted.
    pub(crate) fn cancel_last(&mut self) {
        self.next = self.next.checked_sub(1).unwrap_or(self.depth() - 1);
        self.held = self.held.saturating_sub(1);
        self.regions[self.next] = None;
        self.table.slots[self.next].busy.store(0, Release);
    }

    /// Lets go of the regions of completed work.
    pub(crate) fn release_finished(&mut self) {
        if self.table.kind == Kind::SharedReceive {
            for index in 0..self.depth() {
                if !self.is_busy(index) {
                    self.regions[index] = None;
                }
            }
        }
        while self.held > 0 {
            let oldest = self.next.checked_sub(self.held);
            let oldest = oldest.unwrap_or_else(|| self.next + self.depth() - self.held);
            if self.is_busy(oldest) {
                break;
            }
            self.regions[oldest] = None;
            (self.held, self.released) = (self.held - 1, self.released + 1);
        }
    }

    /// Ends `InFlight`: later completions are ignored, and the caller holds the regions.
    pub(crate) fn close(&mut self) -> Vec<MemoryRegion> {
        self.table.closed.store(true, Relaxed);
        self.regions.iter_mut().filter_map(Option::take).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_completion_frees_the_unsignaled_slots_before_it() {
        let mut in_flight = InFlight::new(Kind::Send, 3);
        for lap in 0..4 {
            let ids = [1, 2, 3].map(|token| in_flight.begin(token, None).unwrap());
            assert_eq!(in_flight.begin(4, None), None, "lap {lap}");
            assert_eq!(in_flight.table().finish(ids[1]), Some(2));
            assert_eq!(in_flight.table().finish(ids[0]), None);
            let last = in_flight.begin(5, None).unwrap();
            assert_eq!(in_flight.table().finish(last), Some(5));
        }
    }

    #[test]
    fn shared_receives_finish_in_any_order() {
        let mut in_flight = InFlight::new(Kind::SharedReceive, 2);
        let ids = [1, 2].map(|token| in_flight.begin(token, None).unwrap());
        assert_eq!(in_flight.table().finish(ids[1]), Some(2));
        assert!(in_flight.begin(3, None).is_some());
        assert_eq!(
            in_flight.table().finish(ids[1]),
            None,
            "a late completion is not the new work's"
        );
        assert_eq!(in_flight.begin(4, None), None);
    }

    #[test]
    fn cancelled_slot_is_used_again() {
        let mut in_flight = InFlight::new(Kind::Send, 1);
        in_flight.begin(1, None);
        in_flight.cancel_last();
        let second = in_flight.begin(2, None).unwrap();
        assert_eq!(in_flight.table().finish(second), Some(2));
    }
}
