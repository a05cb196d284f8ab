//! Keeping handlers that compute from holding up their connection, and their thread.

use std::task::Context;
use std::time::{Duration, Instant};

use tokio::task::coop;

/// One call in this many is timed. Reading the clock costs a tenth of a short call.
const TIMED_ONE_IN: u32 = 7;
/// After a call that takes this long without waiting, the next ones get tasks of their own.
const SLOW: Duration = Duration::from_micros(20);
const SPAWNS_AFTER_SLOW: u32 = 256;
/// Time in handlers costs one unit of tokio's cooperative budget for each of these.
const BUDGET_UNIT: Duration = Duration::from_micros(4);

#[derive(Debug, Default)]
pub(super) struct Pacer {
    /// Calls until the next that is timed.
    untimed: u32,
    /// Those get their own tasks.
    spawning: bool,
    /// The first reading of the clock since this was cleared.
    pub(super) first_reading: Option<Instant>,
}

impl Pacer {
    /// Whether the next call is to be timed. A sampled one is, if it would run in place anyway.
    #[inline]
    pub(super) fn should_time(&self, is_sampled: bool) -> bool {
        self.untimed == 0 || is_sampled && !self.spawning
    }

    /// Starts a call. `start` is told whether to poll it in place. `timed` is present if the call
    /// [should be timed](Self::should_time), and is told how long that took.
    #[inline]
    pub(super) fn run<T>(
        &mut self,
        cx: &mut Context<'_>,
        timed: Option<impl FnOnce(Duration)>,
        start: impl FnOnce(&mut Context<'_>, bool) -> T,
    ) -> T {
        let timed = timed.map(|tell| (tell, Instant::now()));
        let result = start(cx, timed.is_some() || !self.spawning);
        match timed {
            Some((tell, started)) => {
                let time = started.elapsed();
                self.first_reading.get_or_insert(started);
                self.note(time, cx);
                tell(time);
            }
            None => self.untimed -= 1,
        }
        result
    }

    fn note(&mut self, time: Duration, cx: &mut Context<'_>) {
        // It stands for the calls since the last that was timed.
        let calls = TIMED_ONE_IN - self.untimed;
        self.spawning = time >= SLOW;
        self.untimed = if self.spawning { SPAWNS_AFTER_SLOW } else { TIMED_ONE_IN - 1 };
        for _ in 0..(time.min(SLOW) * calls).as_nanos() / BUDGET_UNIT.as_nanos() {
            let _ = coop::poll_proceed(cx).map(|unit| unit.made_progress());
        }
    }
}
