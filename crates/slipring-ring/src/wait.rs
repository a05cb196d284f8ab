//! Waiting: spin for a while, then sleep, and notice a dead peer either way.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};
use slipring_fabric::{OwningProcess, SpinPolicy};
use slipring_link::Link;

use crate::{Config, Error, Result};

/// Quick attempts between two looks at the clock, so that a short wait never pays for one.
const SPINS_PER_CLOCK: u32 = 64;

/// An end that stands still and does not sleep asks the kernel about its peer this often.
const INSPECT_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// What both kinds of end keep about waiting and failing.
#[derive(Debug)]
pub(crate) struct Waiter {
    pub(crate) owner: OwningProcess,
    /// The first cause of failure. Once it is set the link is closed.
    pub(crate) fault: Option<Error>,
    spin: Duration,
    spin_policy: SpinPolicy,
    pub(crate) timeout: Option<Duration>,
    next_inspection: Timespec,
    position_then: u64,
}

impl Waiter {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            owner: OwningProcess::current(),
            fault: None,
            spin: config.spin,
            spin_policy: SpinPolicy::default(),
            timeout: config.timeout,
            next_inspection: Timespec::default(),
            position_then: u64::MAX,
        }
    }

    /// Records the first cause, closes the link, and returns that cause.
    pub(crate) fn close(&mut self, link: &mut Link, mut error: Error) -> Error {
        // An adapter that stopped answering is better explained by its owner having left.
        if matches!(error, Error::Fabric(slipring_fabric::Error::Broken(_)))
            && matches!(link.inspect().map_err(Error::from), Err(Error::PeerGone))
        {
            error = Error::PeerGone;
        }
        link.close();
        self.fault.get_or_insert(error).clone()
    }

    /// Inspects the link, unless that was done lately or `position` has moved since. So a ring in
    /// motion makes no system call.
    pub(crate) fn inspect_if_still(&mut self, link: &mut Link, position: u64) -> Result<()> {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        if now >= self.next_inspection {
            self.next_inspection = now + INSPECT_EVERY;
            if std::mem::replace(&mut self.position_then, position) == position {
                link.inspect()?;
            }
        }
        Ok(())
    }
}

/// An end with something to wait for.
pub(crate) trait Wait {
    fn parts(&mut self) -> (&mut Waiter, &Link);

    /// Tries once. A thorough try also handles events, and may inspect the link.
    fn attempt(&mut self, thorough: bool) -> Result<bool>;

    /// Arms the descriptor. Returns `false` if there is no need to sleep.
    fn prepare_sleep(&mut self) -> Result<bool>;

    /// Tries once, or with `block` until it succeeds.
    #[inline]
    fn wait(&mut self, block: bool) -> Result<()> {
        if self.attempt(!block)? {
            Ok(())
        } else if block {
            self.spin_then_sleep()
        } else {
            Err(Error::WouldBlock)
        }
    }

    fn spin_then_sleep(&mut self) -> Result<()> {
        let waiter = self.parts().0;
        let (spin, timeout) = (waiter.spin_policy.time_for(waiter.spin), waiter.timeout);
        let mut started = None;
        let mut spins = if spin.is_zero() { 0 } else { SPINS_PER_CLOCK };
        'waiting: loop {
            for _ in 0..spins {
                std::hint::spin_loop();
                if self.attempt(false)? {
                    break 'waiting;
                }
            }
            if self.attempt(true)? {
                break;
            }
            let now = Instant::now();
            let started = *started.get_or_insert(now);
            let deadline = timeout.and_then(|timeout| started.checked_add(timeout));
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Err(Error::TimedOut);
            }
            if now - started >= spin {
                spins = 0;
                if self.prepare_sleep()? {
                    self.parts().1.sleep(deadline)?;
                }
            }
        }
        let waiter = self.parts().0;
        match started {
            _ if spins > 0 => waiter.spin_policy.record(true),
            Some(started) => {
                waiter.spin_policy.record_sleep(!spin.is_zero(), started.elapsed(), waiter.spin)
            }
            None => {}
        }
        Ok(())
    }
}
