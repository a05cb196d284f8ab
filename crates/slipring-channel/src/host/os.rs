//! A real process as a context's host.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use slipring_fabric::{Owner, PerProcess};
use slipring_link::{AnyProvider, Listener, Options, QueueMaker, Service, Sizes};

use super::housekeeper::{Housekeeper, Order};
use super::workers::Workers;
use super::{Alarm, Dial, Directory, Host, Job, Listening, Mailbox, Urgency, lock};
use crate::context::Core;
use crate::memory::{Budget, Meters};
use crate::protocol::Survey;
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Os {
    directory: Arc<Directory>,
    housekeeper: Housekeeper,
    workers: Workers,
    meters: Meters,
}

/// Frees a listener's port at once, although the housekeeper holds its socket a little longer.
#[derive(Debug)]
struct Port {
    socket: OwnedFd,
    alive: Option<Arc<()>>,
    owner: Owner,
}

impl Drop for Port {
    fn drop(&mut self) {
        self.alive = None;
        if self.owner.is_current() {
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        }
    }
}

impl Os {
    /// This process. A forked child has none of its parent's threads, and gets its own.
    pub(crate) fn current() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Option<Arc<Os>>>> = PerProcess::new();
        let mut current = lock(CURRENT.get());
        if let Some(os) = &*current {
            return Ok(os.clone());
        }
        let directory = Arc::<Directory>::default();
        let housekeeper = Housekeeper::start(directory.clone())?;
        let os = Arc::new(Self {
            directory,
            housekeeper,
            workers: Workers::default(),
            meters: Meters::default(),
        });
        Ok(current.insert(os).clone())
    }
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
        (self.meters.clone(), Budget::memlock())
    }

    fn directory(&self) -> &Directory {
        &self.directory
    }

    fn listen(
        &self,
        addresses: &[SocketAddr],
        options: &Options,
        plain: bool,
        mailbox: &Arc<Mailbox>,
    ) -> Result<(SocketAddr, Listening)> {
        let listener = Listener::bind_with(addresses, options)?
            .serving(Service::Channels)
            .accepting_plain(plain);
        let socket =
            listener.as_fd().try_clone_to_owned().map_err(|e| Error::os("copy a descriptor", e))?;
        let (address, alive) = (listener.local_addr(), Arc::new(()));
        self.housekeeper.order(Order::Listen(
            listener.into(),
            Arc::downgrade(mailbox),
            Arc::downgrade(&alive),
        ));
        Ok((address, Box::new(Port { socket, alive: Some(alive), owner: Owner::current() })))
    }

    fn dial(self: Arc<Self>, dial: Dial) {
        if let Ok(address) = dial.address.parse() {
            return self.housekeeper.order(Order::Dial(vec![address], dial.into()));
        }
        let (os, mut dial) = (self.clone(), Some(dial));
        self.run(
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

    fn survey(&self, options: &Options, cpu: usize) -> slipring_fabric::Result<Survey> {
        Ok((QueueMaker::survey(options)?, slipring_fabric::numa::distances(cpu)))
    }

    fn open_adapter(
        &self,
        options: &Options,
        (port, ip): (&str, IpAddr),
        sizes: Sizes,
    ) -> slipring_fabric::Result<(AnyProvider, QueueMaker)> {
        QueueMaker::open(&options.clone().verbs(|verbs| verbs.device(port)), ip, sizes)
    }

    fn adopt(&self, core: Box<Core>) {
        self.housekeeper.order(Order::Adopt(core));
    }
}
