//! The task that looks in on a shard by the clock, while its driver is not asleep.
//!
//! It polls when the driver does not: because that stands by, or because a task has blocked the worker whose
//! queue it is in. No task depends on it otherwise. It also retires a shard that nobody uses.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::unix::AsyncFd;

use super::shard::{Pace, Service};
use super::watch_fd;

pub(super) const LOOK_IN: Duration = Duration::from_millis(1);
/// A context with no channels is kept this long, with its caches, for the next connection.
const RETIRE_AFTER: Duration = Duration::from_secs(2);

/// Our own, so that streams need no timers of the runtime and ignore a paused clock.
#[derive(Debug)]
pub(super) struct Timer(AsyncFd<Arc<OwnedFd>>);

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        watch_fd(timer.into()).map(Self)
    }

    /// Has it turn readable once, after `time`.
    pub(super) fn set(&self, time: Duration) {
        let setting = Itimerspec {
            it_interval: Default::default(),
            it_value: time.try_into().unwrap_or_default(),
        };
        // It fails only for a bad descriptor or time.
        let _ = timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &setting);
    }
}

/// What `work` gives within `limit`, by our own timer.
pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = T>,
) -> io::Result<Option<T>> {
    let timer = Timer::new()?;
    timer.set(limit.max(Duration::from_nanos(1)));
    tokio::select! {
        biased;
        value = work => Ok(Some(value)),
        expired = timer.0.readable() => expired.map(|_| None),
    }
}

pub(super) async fn keep(Service(shard): &Service) -> io::Result<()> {
    loop {
        shard.timer.0.readable().await?.clear_ready();
        let Some(mut locked) = shard.try_lock() else {
            shard.timer.set(LOOK_IN);
            continue;
        };
        locked.note_run()?;
        if locked.state.pace != Pace::Asleep {
            if !std::mem::take(&mut locked.state.driven) {
                locked.take_events()?;
            }
            if locked.state.pace == Pace::StandingBy && !std::mem::take(&mut locked.state.used) {
                locked.rouse();
            }
            shard.timer.set(LOOK_IN);
            continue;
        }
        locked.state.kept = false;
        if locked.context()?.usage().channels > 0 {
            continue;
        }
        // Not from the last waking, or whoever asks for reports would keep it alive.
        let vacant_for = locked.state.vacant_since.get_or_insert_with(Instant::now).elapsed();
        let is_due = vacant_for >= RETIRE_AFTER;
        // Under the lock, so that it cannot replace a sooner time.
        shard.timer.set(if is_due { RETIRE_AFTER } else { RETIRE_AFTER - vacant_for });
        drop(locked);
        if is_due && shard.pool.retire(shard) {
            return Ok(());
        }
    }
}
