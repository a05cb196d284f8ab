//! The task that polls a shard for those who wait on it.
//!
//! After traffic it polls in short slices, and between two it lets the runtime run all else and look at its
//! timers and sockets. When that stops paying it arms the context and sleeps.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slipring_channel::runtime::SpinPolicy;
use tokio::io::unix::AsyncFd;

use super::shard::{DriverState, Locked, Shard, ShardTaskGuard};

/// The longest that another task waits for a driver that finds nothing.
const SLICE: Duration = Duration::from_micros(10);
/// A yield that takes this long has let another thread run.
const CONTENDED: Duration = Duration::from_micros(5);
/// A worker that wakes this many tasks at a time never sleeps, so it yields after each `TURN`. Otherwise the many connections of
/// another worker would wait for the end of its time slice.
const MANY_TASKS: usize = 8;
const TURN: Duration = Duration::from_micros(200);
/// A yield this slow has gone to a thread that never yields back.
const SLOW_YIELD: Duration = Duration::from_millis(1);
const TURN_AFTER_SLOW_YIELD: Duration = Duration::from_millis(50);

/// `input` is the context's descriptor. It ends when the shard stops.
pub(super) async fn run(service: ShardTaskGuard, input: AsyncFd<Arc<OwnedFd>>) -> io::Result<()> {
    let (shard, mut driver) = (&service.0, Driver::default());
    loop {
        if driver.step(shard)? == DriverState::Polling {
            tokio::task::yield_now().await;
            continue;
        }
        tokio::select! {
            biased;
            ready = input.readable() => {
                ready?.clear_ready();
                driver.has_input = true;
            }
            () = shard.driver_is_wanted() => {}
        }
    }
}

#[derive(Debug, Default)]
struct Driver {
    policy: SpinPolicy,
    spinning_since: Option<Instant>,
    /// When it last woke a task.
    woke_at: Option<Instant>,
    /// The descriptor has turned readable since its last step.
    has_input: bool,
    /// It has just woken tasks, so others may be ready to run.
    has_woken: bool,
    /// How many they were.
    woken_count: usize,
    /// In its last step a lane had news that no task was waiting for.
    saw_unawaited_news: bool,
    /// Another thread wants this core, and may well be the peer.
    core_is_contended: bool,
    /// When it should next yield, even if it is busy.
    turn_ends_at: Option<Instant>,
}

impl Driver {
    /// Polls, and decides what to do next.
    fn step(&mut self, shard: &Shard) -> io::Result<DriverState> {
        if std::mem::take(&mut self.woken_count) >= MANY_TASKS
            && self.turn_ends_at < Some(Instant::now())
        {
            self.yield_thread();
        }
        let Some(mut locked) = shard.try_lock() else {
            std::thread::yield_now();
            return Ok(DriverState::Polling);
        };
        let (requests, started, limit) = (locked.begin_step()?, Instant::now(), shard.spin_limit());
        if std::mem::take(&mut self.has_input) {
            locked.context()?.expect_input();
        }
        let was_spinning = self.spinning_since.is_some();
        let is_in_time = self.spinning_since.is_some_and(|since| started - since < limit);
        let others_are_ready = std::mem::take(&mut self.has_woken) || requests.was_used;
        let mut has_news = locked.poll()?;
        if is_in_time && !others_are_ready && !self.core_is_contended {
            while !(has_news
                || locked.has_woken()
                || shard.is_contended()
                || started.elapsed() >= SLICE)
            {
                has_news = locked.poll()?;
            }
        }

        // Tasks that take their own news before they would wait for it need nobody to spin for them.
        let is_unawaited = has_news && !locked.has_woken() && !locked.is_awaited();
        let is_unawaited_again =
            std::mem::replace(&mut self.saw_unawaited_news, is_unawaited) && is_unawaited;
        let is_needless = is_unawaited_again || is_in_time && locked.lone_task_is_running();
        let may_spin = locked.polls_lanes() || shard.may_spin_for_sockets();
        if locked.has_woken() {
            if was_spinning {
                self.policy.record(is_in_time);
            }
            self.has_woken = true;
            self.woken_count = locked.woken_count();
            let is_sparse =
                self.woke_at.replace(started).is_none_or(|time| started - time > 2 * limit);
            self.start_spin(may_spin && (was_spinning || !is_sparse), limit, started);
            // The tasks go first, so that their answers can carry the acknowledgements. While several run, more news comes.
            if locked.note_woken(is_sparse) && locked.polls_lanes() || locked.has_delayed_acks() {
                return Ok(locked.keep_polling());
            }
        } else if is_in_time && !is_needless {
            return Ok(self.spin_on(
                locked,
                requests.wants_spin.then_some(started),
                others_are_ready || has_news,
            ));
        } else {
            if self.spinning_since.take().is_some() && !is_needless {
                self.policy.record(false);
            }
            if requests.wants_spin {
                self.start_spin(may_spin, limit, started);
            }
        }
        if self.spinning_since.is_some() {
            Ok(locked.keep_polling())
        } else {
            locked.stop_polling(requests.was_used)
        }
    }

    /// Lets another thread have this core, if one wants it.
    fn yield_thread(&mut self) {
        let before = Instant::now();
        std::thread::yield_now();
        let took = before.elapsed();
        self.core_is_contended = took >= CONTENDED;
        self.turn_ends_at =
            Some(before + took + if took < SLOW_YIELD { TURN } else { TURN_AFTER_SLOW_YIELD });
    }

    fn start_spin(&mut self, could_pay: bool, limit: Duration, now: Instant) {
        let may_spin = could_pay && !limit.is_zero();
        self.spinning_since = (may_spin && self.policy.should_spin()).then_some(now);
    }

    /// Goes on with a spin, which counts from `renewed_at` if that is given.
    fn spin_on(
        &mut self,
        mut locked: Locked<'_>,
        renewed_at: Option<Instant>,
        is_busy: bool,
    ) -> DriverState {
        self.spinning_since = renewed_at.or(self.spinning_since);
        let driver_state = locked.keep_polling();
        drop(locked);
        if !is_busy {
            self.yield_thread();
        }
        driver_state
    }
}
