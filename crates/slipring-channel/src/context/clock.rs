//! When a poll loop reads the clock, asks its epoll set and does its periodic work. Each costs more than a turn that finds
//! nothing, so none is done in every turn.

use std::time::{Duration, Instant};

use rustix::time::{
    ClockId, Itimerspec, TimerfdTimerFlags, Timespec, clock_gettime, timerfd_settime,
};
use slipring_fabric::lock;

use crate::error::{Error, Result};
use crate::host::Alarm;

/// Turns between two readings of the precise clock.
const TURNS_PER_READING: u32 = 32;
/// For this long after a socket was used, every turn asks the epoll set.
const SOCKETS_STAY_BUSY: Duration = Duration::from_millis(1);

/// Something that is done every so often.
#[derive(Debug, Clone, Copy)]
pub(super) struct Period {
    last: Instant,
}

impl Period {
    pub(super) fn starting(now: Instant) -> Self {
        Self { last: now }
    }

    pub(super) fn elapsed(self, now: Instant) -> Duration {
        now - self.last
    }

    pub(super) fn end(self, length: Duration) -> Instant {
        self.last + length
    }

    /// Starts the next if this one has lasted `length`, and then returns how long it was.
    pub(super) fn take(&mut self, now: Instant, length: Duration) -> Option<Duration> {
        (now >= self.last + length).then(|| now - std::mem::replace(&mut self.last, now))
    }
}

#[derive(Debug)]
pub(super) struct Clock {
    alarm: Alarm,
    alarm_at: Option<Instant>,
    turns: u32,
    coarse: Timespec,
    readings: u64,
    /// The next turn must ask the epoll set.
    must_ask: bool,
    asked: Period,
    sockets_busy_until: Option<Instant>,
}

impl Clock {
    pub(super) fn new(alarm: Alarm, now: Instant) -> Self {
        Self {
            alarm,
            alarm_at: None,
            turns: 0,
            coarse: Timespec::default(),
            readings: 0,
            must_ask: true,
            asked: Period::starting(now),
            sockets_busy_until: None,
        }
    }

    #[inline]
    pub(super) fn is_virtual(&self) -> bool {
        matches!(self.alarm, Alarm::Virtual(_))
    }

    /// How often the clock has been read, so that a waiter can tell when the time is fresh.
    #[inline]
    pub(super) fn readings(&self) -> u64 {
        self.readings
    }

    /// Counts as many turns as take about the time that has passed. Returns whether the clock should be read.
    #[inline]
    pub(super) fn count_turns(&mut self, count: u32) -> bool {
        self.turns += count;
        self.turns >= TURNS_PER_READING
    }

    /// Counts a turn, and returns whether it should read the clock. The coarse clock is cheap, and catches a caller that
    /// polls seldom.
    #[inline]
    pub(super) fn begin_turn(&mut self) -> bool {
        let coarse = clock_gettime(ClockId::MonotonicCoarse);
        let has_ticked = std::mem::replace(&mut self.coarse, coarse) != coarse;
        self.count_turns(1) || has_ticked || self.is_virtual()
    }

    /// Notes a reading. The epoll set is asked if that has not been done for `interval`.
    pub(super) fn note_reading(
        &mut self,
        now: Instant,
        sockets_were_used: bool,
        interval: Duration,
    ) {
        (self.turns, self.readings) = (0, self.readings + 1);
        if sockets_were_used {
            self.sockets_busy_until = Some(now + SOCKETS_STAY_BUSY);
        }
        self.sockets_busy_until.take_if(|time| *time <= now);
        self.must_ask |= self.asked.take(now, interval).is_some() || self.is_virtual();
    }

    #[inline]
    pub(super) fn sockets_are_busy(&self) -> bool {
        self.sockets_busy_until.is_some()
    }

    /// Whether this turn should ask the epoll set.
    #[inline]
    pub(super) fn should_ask(&mut self) -> bool {
        std::mem::take(&mut self.must_ask) || self.sockets_are_busy()
    }

    /// Has the next turn read the clock, and with `asks` also ask the epoll set.
    pub(super) fn hurry(&mut self, asks: bool) {
        self.turns = TURNS_PER_READING;
        self.must_ask |= asks;
    }

    /// Has the context's descriptor turn readable at `time`.
    pub(super) fn set_alarm(&mut self, time: Option<Instant>, now: Instant) -> Result<()> {
        // One that rings too early does no harm, and costs less than setting it again and again.
        let is_early_enough = match (self.alarm_at, time) {
            (Some(set), Some(time)) => now < set && set <= time,
            (set, time) => set == time,
        };
        match &self.alarm {
            Alarm::Virtual(alarm) => *lock(alarm) = time,
            Alarm::Timer(_) if is_early_enough => {}
            Alarm::Timer(timer) => {
                self.alarm_at = time;
                // Zero stops the timer. Setting it either way clears an earlier expiry.
                let left = time
                    .map(|time| time.saturating_duration_since(now).max(Duration::from_nanos(1)));
                let it_value = left.and_then(|left| left.try_into().ok()).unwrap_or_default();
                let setting = Itimerspec { it_interval: Timespec::default(), it_value };
                timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting)
                    .map_err(|e| Error::os("set a timer", e))?;
            }
        }
        Ok(())
    }
}
