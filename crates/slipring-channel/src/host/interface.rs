//! The trait that a real process and a simulated one both implement.

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use slipring_link::{AnyProvider, Options, QueueMaker, Sizes};
use slipring_proto::connection::TcpState;

use super::directory::Directory;
use super::mailbox::{Dial, Mail, Mailbox};
use super::watched::Closing;
use crate::error::Result;
use crate::lane::{SocketWriter, Survey};
use crate::memory::{Budget, Meters};

const DEFAULT_BUDGET: usize = 1 << 30;

/// Work that may block. It is called again soon until it returns `true`.
pub(crate) type Job = Box<dyn FnMut() -> bool + Send>;

/// What waits for a job. The more urgent go first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// Traffic waits for it, or it finishes what has been begun. So it does not queue behind a storm of new connections.
    First,
    Needed,
    /// It is for a channel that works without it, perhaps on a dead rail, where it can block for a second.
    Spare,
}

/// It listens until this is dropped.
pub(crate) type Listening = Box<dyn Debug + Send>;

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

    /// Its memory, under a budget of `bytes` or else the default.
    fn budget(&self, bytes: Option<usize>) -> Budget {
        // Most of a limit is for the program.
        let share = self.memory_limit().map_or(usize::MAX, |limit| limit / 4);
        let (meters, memlock) = self.memory();
        Budget::new(meters, bytes.unwrap_or(DEFAULT_BUDGET.min(share)), memlock)
    }

    fn tcp_state(&self, writer: &SocketWriter) -> TcpState;

    /// If there is no thread for the housekeeper's work, does some, and says how soon it wants to be called again.
    fn help_housekeeper(&self) -> Option<Duration> {
        None
    }

    fn directory(&self) -> &Directory;

    fn listen(
        &self,
        addresses: &[SocketAddr],
        options: &Options,
        mailbox: &Arc<Mailbox>,
    ) -> Result<(SocketAddr, Listening)>;

    fn dial(self: Arc<Self>, dial: Dial);

    fn run(&self, urgency: Urgency, job: Job);

    /// Runs a job that can take seconds, so that it holds up no other kind.
    fn run_apart(&self, job: Job) {
        self.run(Urgency::Needed, job);
    }

    /// Posts the result of a job. In a simulation it arrives once the job's slow calls have had their time.
    fn post_result(&self, mailbox: &Arc<Mailbox>, mail: Mail) {
        mailbox.post(mail);
    }

    /// The ports that `options` allow, as seen from `cpu`. It can block.
    fn survey(&self, options: &Options, cpu: usize) -> slipring_fabric::Result<Survey>;

    /// The names of the devices that a survey would look at, found without opening any. It can block.
    fn device_names(&self, options: &Options) -> Vec<String>;

    /// Opens the port with this name, on this address if it has that. It can block.
    fn open_adapter(
        &self,
        options: &Options,
        port: (&str, IpAddr),
        sizes: Sizes,
    ) -> slipring_fabric::Result<(AnyProvider, QueueMaker)>;

    /// Drives a dropped context until its channels have closed.
    fn finish_in_background(&self, context: Box<dyn Closing>);
}
