//! Standing in for an event loop that has stopped, as a kernel goes on for a blocked process.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use super::Os;
use super::housekeeper::Order;
use crate::Result;

/// What a stand-in should do next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StandIn {
    /// The owner runs, so nothing is needed.
    NotNeeded,
    /// Call again at once.
    PollAgain,
    /// Call again when the descriptor is readable.
    WaitForFd,
}

/// Something that its owner's event loop polls, and that another thread can poll instead.
pub trait Watched: Send + Sync {
    /// Whether the owner has run since the last call. It is asked once a second.
    fn has_run(&self) -> bool;

    /// Does the owner's work, unless the owner has run since it was last asked. It must not block.
    fn stand_in(&self) -> StandIn;

    /// Takes the last turns of a process that is exiting: see [`Context::wind_down`](crate::Context::wind_down).
    fn wind_down(&self) -> ExitProgress {
        ExitProgress { may_sleep: true, may_exit: true, is_done: true }
    }
}

/// How far the channels of a context have come in closing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExitProgress {
    /// There is nothing to do until its descriptor is readable.
    pub may_sleep: bool,
    /// Nothing would be lost if the process exited now.
    pub may_exit: bool,
    /// Every channel has said goodbye, or failed.
    pub is_done: bool,
}

/// Has the process's housekeeper watch something until this is dropped.
///
/// A process that is exiting waits for that drop. So it must come after the drop of any context that was watched.
#[derive(Debug)]
pub struct Watchdog {
    os: Weak<Os>,
    owner: slipring_fabric::Owner,
    alive: Option<Arc<()>>,
}

impl Watchdog {
    /// Watches `watched`, whose descriptor is `fd`.
    pub fn new(watched: Weak<dyn Watched>, fd: Arc<OwnedFd>) -> Result<Self> {
        let (os, alive) = (Os::current()?, Arc::new(()));
        os.housekeeper().order(Order::Watch { watched, fd, alive: Arc::downgrade(&alive) });
        Ok(Self {
            os: Arc::downgrade(&os),
            owner: slipring_fabric::Owner::current(),
            alive: Some(alive),
        })
    }

    /// Whether the process could start no thread, so that its listeners work only while some context is polled.
    pub fn is_threadless(&self) -> bool {
        self.os.upgrade().is_some_and(|os| !os.housekeeper().has_thread())
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.alive = None;
        if let Some(os) = self.os.upgrade().filter(|_| self.owner.is_current()) {
            os.housekeeper().wake();
        }
    }
}
