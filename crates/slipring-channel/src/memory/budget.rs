//! What all the contexts of a process hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// A process's counts, in bytes.
#[derive(Debug, Clone, Default)]
pub(crate) struct Meters {
    mapped: Arc<AtomicUsize>,
    locked: Arc<AtomicUsize>,
}

/// Bytes that are counted until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    meter: Arc<AtomicUsize>,
    bytes: usize,
}

impl Charge {
    fn within(meter: &Arc<AtomicUsize>, bytes: usize, limit: usize) -> Option<Self> {
        let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= limit);
        meter.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Self { meter: meter.clone(), bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.meter.fetch_sub(self.bytes, Relaxed);
    }
}

/// How much memory is wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// A lane cannot exist without it.
    Essential,
    /// It only adds speed, so it leaves a quarter of the budget for new lanes.
    Speed,
}

#[derive(Debug, Clone)]
pub(crate) struct Budget {
    meters: Meters,
    mapped_limit: usize,
    pub(crate) locked_limit: usize,
}

impl Budget {
    pub(crate) fn new(meters: Meters, bytes: usize, memlock: Option<usize>) -> Self {
        // The rest of the limit is for the adapter's own queues.
        let lockable = memlock.map_or(usize::MAX, |limit| limit / 4 * 3);
        Self { meters, mapped_limit: bytes, locked_limit: bytes.min(lockable) }
    }

    /// This process's limit on locked memory, if one binds it.
    pub(crate) fn memlock() -> Option<usize> {
        let exempt =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        getrlimit(Resource::Memlock).current.filter(|_| !exempt)?.try_into().ok()
    }

    /// The largest region that a cache should grow to.
    pub(crate) fn region_bytes(&self) -> usize {
        (self.locked_limit / 16).clamp(32 << 10, 4 << 20)
    }

    pub(crate) fn lock(&self, bytes: usize, need: Need) -> Option<Charge> {
        let reserve = if need == Need::Speed { self.locked_limit / 4 } else { 0 };
        Charge::within(&self.meters.locked, bytes, self.locked_limit - reserve)
    }

    /// Counts memory that we can do without.
    pub(crate) fn map(&self, bytes: usize) -> Option<Charge> {
        Charge::within(&self.meters.mapped, bytes, self.mapped_limit)
    }

    /// Counts memory that a window has already promised.
    pub(crate) fn map_anyway(&self, bytes: usize) -> Charge {
        self.meters.mapped.fetch_add(bytes, Relaxed);
        Charge { meter: self.meters.mapped.clone(), bytes }
    }

    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        self.meters.mapped.load(Relaxed) > self.mapped_limit
    }
}
