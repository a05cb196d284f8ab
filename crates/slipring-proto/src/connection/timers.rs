//! A connection's timers.
//!
//! Most are started by a step that has no time at hand, since reading a clock would cost more than the step. Those run
//! from the next call of [`TimerTable::next`].

use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy)]
pub(super) enum Timer {
    /// The end of the time for connecting, for lingering, or for the peer's goodbye.
    Deadline,
    /// The client's next try for a new socket.
    Redial,
    /// The end of the time for getting a new socket.
    Resume,
    /// When the fast lanes next stand in for the heartbeats of a missing socket.
    Heartbeat,
    /// The next look for stuck work and idle memory.
    Review,
    /// The next look at bytes that someone waits for.
    Delivery,
    /// When a long message of the peer's is next offered to a budget that is spent.
    Budget,
}

#[derive(Debug, Clone, Copy, Default)]
enum Expiry {
    #[default]
    Never,
    After(Duration),
    At(Instant),
}

#[derive(Debug, Default)]
pub(super) struct TimerTable {
    expiries: [Expiry; Timer::Budget as usize + 1],
    has_changed: bool,
}

impl TimerTable {
    /// Has a timer expire after `delay`, whether or not it is running.
    pub(super) fn restart(&mut self, timer: Timer, delay: Duration) {
        self.expiries[timer as usize] = Expiry::After(delay);
        self.has_changed = true;
    }

    /// Has a timer expire after `delay`, unless it is running.
    #[inline]
    pub(super) fn start(&mut self, timer: Timer, delay: Duration) {
        if !self.is_running(timer) {
            self.restart(timer, delay);
        }
    }

    pub(super) fn stop(&mut self, timer: Timer) {
        self.expiries[timer as usize] = Expiry::Never;
    }

    #[inline]
    pub(super) fn is_running(&self, timer: Timer) -> bool {
        !matches!(self.expiries[timer as usize], Expiry::Never)
    }

    pub(super) fn postpone(&mut self, timer: Timer, delay: Duration) {
        if let Expiry::At(time) = &mut self.expiries[timer as usize] {
            *time += delay;
        }
    }

    /// Stops a timer if it has expired, and returns whether it had.
    pub(super) fn take_expired(&mut self, timer: Timer, now: Instant) -> bool {
        let has_expired = matches!(self.expiries[timer as usize], Expiry::At(time) if time <= now);
        if has_expired {
            self.stop(timer);
        }
        has_expired
    }

    /// Whether a timer has been started since the last call of [`next`](Self::next).
    #[inline]
    pub(super) fn has_changed(&self) -> bool {
        self.has_changed
    }

    /// When the next timer expires.
    pub(super) fn next(&mut self, now: Instant) -> Option<Instant> {
        self.has_changed = false;
        let times = self.expiries.iter_mut().filter_map(|expiry| {
            if let Expiry::After(delay) = *expiry {
                *expiry = now.checked_add(delay).map_or(Expiry::Never, Expiry::At);
            }
            if let Expiry::At(time) = *expiry { Some(time) } else { None }
        });
        times.min()
    }
}
