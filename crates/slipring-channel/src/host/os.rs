//! A real process as a context's host.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use slipring_fabric::{OwningProcess, PerProcess, lock};
use slipring_link::{AnyProvider, Listener, Options, QueueMaker, Service, Sizes};
use slipring_proto::connection::TcpState;

use super::directory::Directory;
use super::exit;
use super::housekeeper::{Housekeeper, Order};
use super::interface::{Alarm, Host, Job, Listening, Urgency};
use super::mailbox::{Dial, Mailbox};
use super::watched::Closing;
use super::workers::Workers;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::lane::{SocketWriter, Survey, tcp_state};
use crate::memory::{Budget, Meters};

/// How often a context does the housekeeper's work, where that has no thread. A handshake takes a few such turns.
const HELP_EVERY: Duration = Duration::from_millis(2);

#[derive(Debug)]
pub(crate) struct Os {
    directory: Arc<Directory>,
    housekeeper: Housekeeper,
    workers: Workers,
    /// A dead name server, or pinning gigabytes, can hold a thread for seconds. So each has threads of its own.
    resolvers: Workers,
    lengthy_workers: Workers,
    meters: Meters,
    memory_limit: Option<usize>,
}

/// Frees a listener's port at once, although the housekeeper holds its socket a little longer.
#[derive(Debug)]
struct Port {
    socket: OwnedFd,
    alive: Option<Arc<()>>,
    owner: OwningProcess,
}

impl Drop for Port {
    fn drop(&mut self) {
        self.alive = None;
        if self.owner.is_current() {
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        }
    }
}

static CURRENT: PerProcess<OnceLock<Arc<Os>>> = PerProcess::new();

impl Os {
    /// Has the housekeeper run the handshakes of `listener`, and post its peers to `mailbox`.
    pub(crate) fn serve(
        &self,
        listener: Listener,
        mailbox: &Arc<Mailbox>,
    ) -> Result<(SocketAddr, Listening)> {
        let socket =
            listener.as_fd().try_clone_to_owned().map_err(|e| Error::os("copy a descriptor", e))?;
        let (address, alive) = (listener.local_addr(), Arc::new(()));
        self.housekeeper.order(Order::Listen {
            listener: listener.serving(Service::Channels).into(),
            mailbox: Arc::downgrade(mailbox),
            alive: Arc::downgrade(&alive),
        });
        Ok((
            address,
            Box::new(Port { socket, alive: Some(alive), owner: OwningProcess::current() }),
        ))
    }

    /// This process. A forked child has none of its parent's threads, and gets its own.
    pub(crate) fn current() -> Result<Arc<Self>> {
        static STARTING: PerProcess<Mutex<()>> = PerProcess::new();
        let _starting = lock(STARTING.get());
        if let Some(os) = Self::existing() {
            return Ok(os.clone());
        }
        let directory = Arc::<Directory>::default();
        let housekeeper = Housekeeper::start(directory.clone())?;
        let ((workers, resolvers, lengthy_workers, meters), memory_limit) =
            (Default::default(), memory_limit());
        let os = Arc::new(Self {
            directory,
            housekeeper,
            workers,
            resolvers,
            lengthy_workers,
            meters,
            memory_limit,
        });
        exit::run_at_exit(deliver);
        Ok(CURRENT.get().get_or_init(|| os).clone())
    }

    /// This process, if it has used channels.
    fn existing() -> Option<&'static Arc<Self>> {
        CURRENT.get().get()
    }

    pub(super) fn housekeeper(&self) -> &Housekeeper {
        &self.housekeeper
    }
}

extern "C" fn deliver() {
    // Thread-locals are already destroyed, so the housekeeper does the work. A forked child finds none of its parent's.
    if let Some(os) = Os::existing() {
        os.housekeeper().finish();
    }
}

impl Config {
    /// This process's memory, under [`memory_budget`](Self::memory_budget).
    #[doc(hidden)]
    pub fn budget(&self) -> Result<Budget> {
        Ok(Os::current()?.budget(self.memory_budget))
    }
}

/// The least of the process's limits on memory, and those of its cgroups.
fn memory_limit() -> Option<usize> {
    let own = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let of_groups = Path::new(group).ancestors().map(|group| {
        let file = Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        std::fs::read_to_string(file).ok()?.trim().parse().ok()
    });
    own.into_iter().chain(of_groups).flatten().min()?.try_into().ok()
}

/// This process's limit on locked memory, if one binds it.
fn memlock_limit() -> Option<usize> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)?.try_into().ok()
}

impl Host for Os {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn alarm(&self, _: &Arc<Mailbox>) -> Result<Alarm> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        timer.map(Alarm::Timer).map_err(|e| Error::os("create a timer", e))
    }

    fn random(&self) -> Result<u64> {
        Ok(u64::from_le_bytes(slipring_link::random()?))
    }

    fn memory(&self) -> (Meters, Option<usize>) {
        (self.meters.clone(), memlock_limit())
    }

    fn memory_limit(&self) -> Option<usize> {
        self.memory_limit
    }

    fn tcp_state(&self, writer: &SocketWriter) -> TcpState {
        tcp_state(writer)
    }

    fn help_housekeeper(&self) -> Option<Duration> {
        if self.housekeeper.has_thread() {
            return None;
        }
        self.housekeeper.help();

        Some(HELP_EVERY)
    }

    fn directory(&self) -> &Directory {
        &self.directory
    }

    fn listen(
        &self,
        addresses: &[SocketAddr],
        options: &Options,
        mailbox: &Arc<Mailbox>,
    ) -> Result<(SocketAddr, Listening)> {
        self.serve(Listener::bind_with(addresses, options)?, mailbox)
    }

    fn dial(self: Arc<Self>, dial: Dial) {
        if let Ok(address) = dial.address.parse() {
            return self.housekeeper.order(Order::Dial(vec![address], dial.into()));
        }
        let (os, mut dial) = (self.clone(), Some(dial));
        self.resolvers.run(
            Urgency::Needed,
            Box::new(move || {
                let Some(dial) = dial.take() else { return true };
                let failed =
                    |e: io::Error| slipring_fabric::Error::os("resolve the address", e).into();
                match dial.address.to_socket_addrs() {
                    Ok(addresses) => {
                        os.housekeeper.order(Order::Dial(addresses.collect(), dial.into()))
                    }
                    Err(error) => os.directory.dialed(&dial, Err(failed(error))),
                }
                true
            }),
        );
    }

    fn run(&self, urgency: Urgency, job: Job) {
        self.workers.run(urgency, job);
    }

    fn run_apart(&self, job: Job) {
        self.lengthy_workers.run(Urgency::Needed, job);
    }

    fn survey(&self, options: &Options, cpu: usize) -> slipring_fabric::Result<Survey> {
        Ok((QueueMaker::survey(options)?, slipring_fabric::numa::distances(cpu)))
    }

    fn device_names(&self, options: &Options) -> Vec<String> {
        QueueMaker::device_names(options)
    }

    fn open_adapter(
        &self,
        options: &Options,
        (port, ip): (&str, IpAddr),
        sizes: Sizes,
    ) -> slipring_fabric::Result<(AnyProvider, QueueMaker)> {
        QueueMaker::open(&options.clone().verbs(|verbs| verbs.device(port)), ip, sizes)
    }

    fn finish_in_background(&self, context: Box<dyn Closing>) {
        self.housekeeper.order(Order::Adopt(context));
    }
}
