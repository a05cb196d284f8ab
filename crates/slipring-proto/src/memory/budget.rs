//! What all the contexts of a process hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A process's counts, in bytes.
#[derive(Debug, Clone, Default)]
pub struct Meters {
    mapped: Arc<AtomicUsize>,
    /// The part of `mapped` that windows have only promised.
    promised: Arc<AtomicUsize>,
    overdrafts: Arc<AtomicUsize>,
    locked: Arc<AtomicUsize>,
    /// The highest limit on `locked` that a context has had.
    most_locked: Arc<AtomicUsize>,
}

/// Bytes that are counted until this is dropped.
#[derive(Debug)]
pub struct Charge {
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

/// Memory that a window lets its peer fill. It counts as used until this is dropped.
#[derive(Debug, Default)]
pub(crate) struct Reservation {
    /// Its counts among what is promised, and among all that is used.
    charges: Option<[Charge; 2]>,
}

impl Reservation {
    /// Promises may take half the budget. Each takes at most this part of what is left, so that some always is.
    const SHARE: usize = 16;

    fn bytes(&self) -> usize {
        self.charges.as_ref().map_or(0, |[promised, _]| promised.bytes)
    }

    /// One of `bytes`, if the budget has room for all of it.
    pub(crate) fn whole(bytes: usize, budget: &Budget) -> Option<Self> {
        let promised = Charge::within(&budget.meters.promised, bytes, budget.mapped_limit / 2)?;
        Some(Self { charges: Some([promised, budget.map(bytes)?]) })
    }

    /// Grows towards `bytes`, as far as the budget allows. Returns its new size.
    pub(crate) fn raise(&mut self, bytes: usize, budget: &Budget) -> usize {
        let (meters, limit) = (&budget.meters, budget.mapped_limit);
        let unpromised = (limit / 2).saturating_sub(meters.promised.load(Relaxed));
        let left = unpromised.min(limit.saturating_sub(meters.mapped.load(Relaxed)));
        let more = bytes.min(left / Self::SHARE).saturating_sub(self.bytes());
        let empty = |meter: &Arc<AtomicUsize>| Charge { meter: meter.clone(), bytes: 0 };
        for charge in
            self.charges.get_or_insert_with(|| [&meters.promised, &meters.mapped].map(empty))
        {
            charge.meter.fetch_add(more, Relaxed);
            charge.bytes += more;
        }
        self.bytes()
    }

    /// Shrinks to at most `bytes`.
    pub(crate) fn lower(&mut self, bytes: usize) {
        let less = self.bytes().saturating_sub(bytes);
        for charge in self.charges.iter_mut().flatten() {
            charge.meter.fetch_sub(less, Relaxed);
            charge.bytes -= less;
        }
    }
}

/// A permit to take one message beyond the budget. A process has two, so that no one connection can hold the others up.
#[derive(Debug)]
pub(crate) struct Overdraft {
    _count: Charge,
}

/// How much memory is wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// A lane cannot exist without it.
    Essential,
    /// It only adds speed, so it leaves a quarter of the budget for new lanes.
    Speed,
    /// It is for a further rail, so it leaves half.
    Spare,
}

/// One context's limits on what its whole process holds.
#[derive(Debug, Clone)]
pub struct Budget {
    meters: Meters,
    mapped_limit: usize,
    locked_limit: usize,
    /// The caches must be memory that a broker can register.
    pub lends: bool,
}

impl Budget {
    /// A budget of `bytes`, in a process that has these counts and may lock `memlock` bytes.
    pub fn new(meters: Meters, bytes: usize, memlock: Option<usize>) -> Self {
        // The rest of the limit is for the adapter's own queues.
        let lockable = memlock.map_or(usize::MAX, |limit| limit / 4 * 3);
        let locked_limit = bytes.min(lockable);
        meters.most_locked.fetch_max(locked_limit, Relaxed);
        Self { meters, mapped_limit: bytes, locked_limit, lends: false }
    }

    /// What the process may hold.
    pub fn limit(&self) -> usize {
        self.mapped_limit
    }

    /// The largest region that a cache should grow to.
    pub fn region_bytes(&self) -> usize {
        (self.locked_limit / 16).clamp(32 << 10, 4 << 20)
    }

    /// What is essential may use the process's largest budget. Otherwise one context, well within its
    /// own, could keep another with a smaller one from connecting at all.
    pub fn locked_limit(&self, need: Need) -> usize {
        match need {
            Need::Essential => self.meters.most_locked.load(Relaxed),
            Need::Speed => self.locked_limit - self.locked_limit / 4,
            Need::Spare => self.locked_limit / 2,
        }
    }

    /// Counts memory that is to be registered, if there is room for it.
    pub fn lock(&self, bytes: usize, need: Need) -> Option<Charge> {
        Charge::within(&self.meters.locked, bytes, self.locked_limit(need))
    }

    /// Counts memory that we can do without.
    pub fn map(&self, bytes: usize) -> Option<Charge> {
        Charge::within(&self.meters.mapped, bytes, self.mapped_limit)
    }

    /// Counts memory that a window has already promised.
    pub fn map_anyway(&self, bytes: usize) -> Charge {
        self.meters.mapped.fetch_add(bytes, Relaxed);
        Charge { meter: self.meters.mapped.clone(), bytes }
    }

    pub(crate) fn overdraw(&self) -> Option<Overdraft> {
        Charge::within(&self.meters.overdrafts, 1, 2).map(|count| Overdraft { _count: count })
    }

    /// Whether less than an eighth is left.
    pub fn is_nearly_spent(&self) -> bool {
        self.meters.mapped.load(Relaxed) > self.mapped_limit - self.mapped_limit / 8
    }

    /// Whether the process holds more than it may.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.meters.mapped.load(Relaxed) > self.mapped_limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_with_a_small_budget_can_make_a_lane_beside_one_with_a_large_budget() {
        let meters = Meters::default();
        let small = Budget::new(meters.clone(), 1 << 20, None);
        assert!(small.lock(2 << 20, Need::Essential).is_none());
        let large = Budget::new(meters, 64 << 20, None);
        let _rings = large.lock(48 << 20, Need::Speed).unwrap();
        assert!(small.lock(4096, Need::Speed).is_none());
        assert!(small.lock(4096, Need::Essential).is_some());
        assert!(small.lock(17 << 20, Need::Essential).is_none());
    }
}
