//! A limit's time, in slots that processes take in turn.
//!
//! A slot is worth what the rate allows in that time. All that a group shares is the time at which its next free
//! slot starts. A process holds one slot at most, so processes that all want more get the same, and one that dies takes
//! one slot with it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use crate::lock;

/// Times here are nanoseconds of the monotonic clock.
pub(crate) const SLOT: u64 = 5_000_000;
/// No honest queue is this long, since it takes 2,000 processes.
const LONGEST_QUEUE: u64 = 2000 * SLOT;
/// A holder needs the lock for two system calls. If that is not enough it is not running, and is not waited for.
const LOCK_TRIES: usize = 16;

#[derive(Debug, Clone)]
pub(crate) enum Slots {
    /// Within this process.
    Private(Arc<Mutex<u64>>),
    /// It is read and not mapped, since anyone could shorten it.
    Shared(Arc<File>),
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
            Self::Shared(file) => {
                let locked = (0..LOCK_TRIES).any(|_| file.try_lock().is_ok());
                let mut word = [0; 8];
                let next = file.read_exact_at(&mut word, 0).map(|()| u64::from_le_bytes(word));
                let start =
                    next.ok().filter(|&next| next <= now + LONGEST_QUEUE).unwrap_or(0).max(floor);
                let written = file.write_all_at(&(start + SLOT).to_le_bytes(), 0);
                if locked {
                    let _ = file.unlock();
                }
                // With a full disk, each process still keeps to the limit by itself.
                if written.is_ok() { start } else { now + SLOT }
            }
        }
    }
}
