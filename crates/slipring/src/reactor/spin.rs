//! How long a task spins in place before it waits.

use std::time::{Duration, Instant};

use slipring_channel::runtime::SpinPolicy;

use super::shard::Shard;

/// A task spins in place for about as long as being woken by the driver would take. Nothing else runs on its
/// thread meanwhile.
const SPIN: Duration = Duration::from_micros(4);
/// After a run of quick answers it sits out one slow one, as from a peer that yields to its runtime.
const SPIN_IN_STREAK: Duration = Duration::from_micros(20);
/// A multi-thread runtime's `block_on` has a thread to itself, and waking that is slow. It spins for as long as
/// the settings allow, up to this.
const SPIN_OFF_WORKER: Duration = Duration::from_micros(200);

/// The time that a task has for spinning in place.
pub(super) struct SpinBudget<'a> {
    shard: &'a Shard,
    /// Set at the first reading of the clock, so that a short wait never pays for one.
    ends_at: Option<Instant>,
    has_begun: bool,
    /// It lets other threads run between two looks.
    yields: bool,
}

impl<'a> SpinBudget<'a> {
    /// One for this wait, if spinning has been paying and would hold no other task up.
    #[inline]
    pub(super) fn new(
        shard: &'a Shard,
        is_for_socket: bool,
        policy: &mut SpinPolicy,
    ) -> Option<Self> {
        let suits_worker = !shard.is_busy() && (!is_for_socket || shard.may_spin_for_sockets());
        let may_spin =
            !shard.spin_limit().is_zero() && (suits_worker || shard.caller_is_off_worker());
        (may_spin && policy.should_spin()).then_some(Self {
            shard,
            ends_at: None,
            has_begun: false,
            yields: false,
        })
    }

    /// Like [`has_time`](Self::has_time), but the first call reads no clock.
    #[inline]
    pub(super) fn may_repeat(&mut self, policy: &mut SpinPolicy) -> bool {
        !std::mem::replace(&mut self.has_begun, true) || self.has_time(policy)
    }

    /// Whether there is time for another look.
    pub(super) fn has_time(&mut self, policy: &mut SpinPolicy) -> bool {
        if self.yields {
            // The peer may need this core.
            std::thread::yield_now();
        }
        let (now, limit) = (Instant::now(), self.shard.spin_limit());
        let ends_at = self.ends_at.get_or_insert(now + SPIN.min(limit));
        if now < *ends_at {
            return true;
        } else if policy.take_streak() {
            *ends_at += SPIN_IN_STREAK.min(limit);
        } else if !self.yields && self.shard.caller_is_off_worker() {
            (*ends_at, self.yields) = (now + SPIN_OFF_WORKER.min(limit), true);
        }
        now < *ends_at
    }
}
