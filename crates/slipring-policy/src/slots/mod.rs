//! A limit's time, in slots that processes take in turn.
//!
//! A slot is worth what the rate allows in that time. All that a group shares is the time at which its next free
//! slot starts. A process holds one slot at most, so processes that all want more get the same, and one that dies takes
//! one slot with it.

mod shared;

use std::sync::{Arc, Mutex};

pub(crate) use shared::{Location, SharedSlots};

use crate::lock;

/// Times here are nanoseconds of the monotonic clock.
pub(crate) const SLOT: u64 = 5_000_000;

#[derive(Debug, Clone)]
pub(crate) enum Slots {
    /// Within this process.
    Private(Arc<Mutex<u64>>),
    Shared(Arc<SharedSlots>),
}

impl Default for Slots {
    fn default() -> Self {
        Self::Private(Arc::default())
    }
}

impl Slots {
    /// Takes the next slot that does not start before `floor`, and returns its start.
    pub(crate) fn take(&self, now: u64, floor: u64) -> u64 {
        match self {
            Self::Private(next) => {
                let mut next = lock(next);
                // A new one has saved nothing up, so a tenant gains nothing by connecting again.
                *next = if *next == 0 { now } else { floor.max(*next) } + SLOT;
                *next - SLOT
            }
            Self::Shared(slots) => slots.take(now, floor),
        }
    }
}
