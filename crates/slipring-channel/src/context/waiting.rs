//! Waiting: poll until empty, poll on for a while to catch the next burst, then arm and sleep.

use std::time::{Duration, Instant};

use super::Core;
use crate::{Error, Polling, Result};

/// Looks at rings between two whole turns. They take about a microsecond.
const WATCHES: usize = 32;

impl Core {
    /// Asks every lane to make the descriptor readable. Returns `false` if there is work already.
    pub(super) fn arm(&mut self) -> Result<bool> {
        self.flush();
        self.pay_acks();
        self.cool(false);
        for index in 0..self.hub.rails.adapters.len() {
            if let Some((id, adapter)) =
                self.hub.rails.adapters.iter_mut().nth(index).filter(|(_, adapter)| !adapter.failed)
                && let Err(error) = adapter.domain.arm()
            {
                self.fail_adapter(id, &error);
            }
        }
        // What completed just before arming wakes nobody.
        let quiet = self.hub.hot.is_empty()
            && !self.poll_lanes()
            && self.hub.dirty.is_empty()
            && self.hub.errands.is_empty()
            && !self.hub.doorbells.have_rung();
        self.set_alarm()?;
        self.clock.hurry(true);
        Ok(quiet)
    }

    /// Spins on the polled rings alone, which notices a message sooner than whole turns would. Returns
    /// whether one had news.
    #[inline]
    pub(super) fn watch_hot(&mut self) -> bool {
        let Some(spins) = WATCHES.checked_div(self.hub.hot.len()) else { return false };
        if self.clock.count_turns(1)
            || self.clock.sockets_are_hot()
            || !self.hub.rails.adapters.is_empty()
        {
            return false;
        }
        for _ in 0..spins {
            if self.poll_hot() {
                self.clock.worked = true;
                return true;
            }
            std::hint::spin_loop();
        }
        self.clock.count_turns(WATCHES as u32 / 2);
        false
    }

    /// Repeats `attempt` until it does not block, for as long as the user's timeout allows.
    #[inline]
    pub(super) fn block<T>(&mut self, attempt: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        self.block_for(self.hub.config.tuning.timeout, attempt)
    }

    #[inline(never)]
    pub(super) fn block_for<T>(
        &mut self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let deadline = timeout.and_then(|timeout| self.hub.host.now().checked_add(timeout));
        let spin = match self.hub.config.tuning.polling {
            Polling::Event => Duration::ZERO,
            Polling::Adaptive(spin) => spin,
            Polling::Busy => Duration::MAX,
        };
        // The clock is read only now and then, so a short wait never pays for it.
        let (mut quiet_since, mut readings) = (None, self.clock.readings);
        let (mut armed, mut expired) = (false, false);
        loop {
            match attempt(self) {
                Err(Error::WouldBlock) if !expired => {}
                Err(Error::WouldBlock) => return Err(Error::TimedOut),
                result => return result,
            }
            self.flush();
            if !armed && !spin.is_zero() && self.watch_hot() {
                quiet_since = None;
                continue;
            }
            // The attempt has seen all that arming brought in, but may itself have had something to say.
            let woken_for_work =
                std::mem::take(&mut armed) && self.hub.hot.is_empty() && self.sleep(deadline)?;
            // A heartbeat or a timer starts no new spin.
            if self.turn()? || woken_for_work {
                quiet_since = None;
            } else if spin.is_zero() || readings != self.clock.readings {
                let quiet = self.hub.now - *quiet_since.get_or_insert(self.hub.now);
                armed = quiet >= spin && !self.clock.is_virtual() && self.arm()?;
                // Otherwise the kernel's thread may wait for the scheduler's next tick.
                if !armed
                    && self
                        .hub
                        .rails
                        .adapters
                        .values()
                        .any(|adapter| adapter.domain.capabilities().needs_cpu)
                {
                    std::thread::yield_now();
                }
            }
            readings = self.clock.readings;
            expired = deadline.is_some_and(|deadline| self.hub.now >= deadline)
                || self.clock.is_virtual();
        }
    }

    /// Returns whether it was woken for real work.
    fn sleep(&mut self, deadline: Option<Instant>) -> Result<bool> {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(self.hub.host.now()));
        let worked = self.look(left.and_then(|left| left.try_into().ok()))?;
        self.clock.hurry(false);
        Ok(worked)
    }
}
