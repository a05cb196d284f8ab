//! Having the housekeeper watch an event loop.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use super::housekeeper::Order;
use super::os::Os;
use super::watched::Watched;
use crate::error::Result;

/// Has the process's housekeeper watch something until this is dropped.
///
/// A process that is exiting waits for that drop. So it must come after the drop of any context that was watched.
#[derive(Debug)]
pub struct Watchdog {
    os: Weak<Os>,
    owner: slipring_fabric::OwningProcess,
    alive: Option<Arc<()>>,
}

impl Watchdog {
    /// Watches `watched`, whose descriptor is `fd`.
    pub fn new(watched: Weak<dyn Watched>, fd: Arc<OwnedFd>) -> Result<Self> {
        let (os, alive) = (Os::current()?, Arc::new(()));
        os.housekeeper().order(Order::Watch { watched, fd, alive: Arc::downgrade(&alive) });
        Ok(Self {
            os: Arc::downgrade(&os),
            owner: slipring_fabric::OwningProcess::current(),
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
