//! What a context gets from its process: a clock, adapters, and someone to do whatever can block.

mod directory;
mod exit;
mod housekeeper;
mod mailbox;
mod os;
mod task;
mod watchdog;
mod workers;

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use directory::{Directory, HEARTBEAT};
pub(crate) use mailbox::{Guest, Mail, Mailbox};
pub(crate) use os::Os;
use slipring_link::{AnyProvider, Call, Options, QueueMaker, Sizes};
pub use watchdog::{ExitProgress, StandIn, Watchdog, Watched};

use crate::context::Core;
use crate::lane::Survey;
use crate::lane::{TcpState, Wire};
use crate::memory::Meters;
use crate::{Channel, Result};

/// Work that may block. It is called again soon until it returns `true`.
pub(crate) type Job = Box<dyn FnMut() -> bool + Send>;

/// Whether anything waits for a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Needed,
    /// It is for a channel that works without it, perhaps on a dead rail, where it can block for a second.
    Spare,
}

/// It listens until this is dropped.
pub(crate) type Listening = Box<dyn Debug + Send>;

/// A request to reach a listener. The result goes to `mailbox`.
#[derive(Debug)]
pub(crate) struct Dial {
    pub(crate) address: String,
    pub(crate) options: Options,
    pub(crate) call: Call,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) channel: Channel,
}

pub(crate) type AlarmTime = Mutex<Option<Instant>>;

/// Wakes a sleeping context at a time.
#[derive(Debug)]
pub(crate) enum Alarm {
    Timer(OwnedFd),
    /// A simulation rings the context's mailbox then.
    #[cfg_attr(not(feature = "sim"), expect(dead_code))]
    Virtual(Arc<AlarmTime>),
}

pub(crate) trait Host: Debug + Send + Sync {
    fn now(&self) -> Instant;

    fn is_simulated(&self) -> bool {
        false
    }

    /// Whether a simulation has killed the process, whose contexts must then say nothing more.
    fn is_dead(&self) -> bool {
        false
    }

    fn alarm(&self, mailbox: &Arc<Mailbox>) -> Result<Alarm>;

    /// A number for a name, or to seed jitter.
    fn random(&self) -> Result<u64>;

    /// The process's use of memory, and its limit on locked memory.
    fn memory(&self) -> (Meters, Option<usize>);

    /// The most memory that the process may use, if it has a limit.
    fn memory_limit(&self) -> Option<usize> {
        None
    }

    fn tcp_state(&self, wire: &Wire) -> TcpState;

    /// If there is no thread for the housekeeper's work, does some, and says how soon it wants to be called again.
    fn help_housekeeper(&self) -> Option<Duration> {
        None
    }

    fn directory(&self) -> &Directory;

    fn listen(
        &self,
        addresses: &[SocketAddr],
        options: &Options,
        plain: bool,
        mailbox: &Arc<Mailbox>,
    ) -> Result<(SocketAddr, Listening)>;

    fn dial(self: Arc<Self>, dial: Dial);

    fn run(&self, urgency: Urgency, job: Job);

    /// The ports that `options` allow, as seen from `cpu`. It can block.
    fn survey(&self, options: &Options, cpu: usize) -> slipring_fabric::Result<Survey>;

    /// Opens the port with this name, on this address if it has that. It can block.
    fn open_adapter(
        &self,
        options: &Options,
        port: (&str, IpAddr),
        sizes: Sizes,
    ) -> slipring_fabric::Result<(AnyProvider, QueueMaker)>;

    /// Drives a dropped context until its channels have closed.
    fn adopt(&self, core: Box<Core>);
}

/// No lock here guards a rule that a panic could leave broken.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
