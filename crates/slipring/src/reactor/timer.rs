//! A timer of our own, so that streams need no timers of the runtime and ignore a paused clock.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Has the current runtime say when `fd` turns readable.
#[allow(
    deprecated,
    reason = "that is for descriptors that can be closed behind its back, and this one is owned"
)]
pub(crate) fn watch_fd(fd: Arc<OwnedFd>) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    AsyncFd::with_interest(fd, Interest::READABLE)
}

#[derive(Debug)]
pub(super) struct Timer(AsyncFd<Arc<OwnedFd>>);

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        watch_fd(timer.into()).map(Self)
    }

    /// Has it expire once, after `time`.
    pub(super) fn set(&self, time: Duration) {
        // Zero would stop it.
        let it_value = time.max(Duration::from_nanos(1)).try_into().unwrap_or_default();
        let setting = Itimerspec { it_interval: Default::default(), it_value };
        // It fails only for a bad descriptor or time.
        let _ = timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &setting);
    }

    pub(super) async fn expired(&self) -> io::Result<()> {
        self.0.readable().await.map(|mut ready| ready.clear_ready())
    }
}

/// What `work` gives within `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = T>,
) -> io::Result<Option<T>> {
    let timer = Timer::new()?;
    timer.set(limit);
    tokio::select! {
        biased;
        value = work => Ok(Some(value)),
        expired = timer.expired() => expired.map(|()| None),
    }
}
