//! An adapter that takes no time and moves no bytes, so that only the software above it is measured. A SEND arrives on
//! the queue pair that it left.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use slipring_broker::Adapters;
use slipring_fabric::route::{Address, PortSummary};
use slipring_fabric::{
    Access, Capabilities, Depths, Error, Event, Local, Memory, Op, Provider, QueueId, Refused,
    RegionId, Remote, Result, Work,
};

pub(crate) const DEPTHS: Depths = Depths { send: 64, receive: 64 };

#[derive(Debug)]
pub(crate) struct Adapter {
    capabilities: Capabilities,
    receives: VecDeque<u64>,
    events: VecDeque<Event>,
    never_readable: OwnedFd,
}

/// Its one queue pair.
pub(crate) fn queue() -> QueueId {
    slotmap::KeyData::from_ffi(1).into()
}

impl Adapter {
    pub(crate) fn new(completions: usize) -> Result<Self> {
        let never_readable =
            eventfd(0, EventfdFlags::CLOEXEC).map_err(|e| Error::os("make an eventfd", e))?;
        let (capabilities, (receives, events)) =
            (Capabilities::new(completions), Default::default());
        Ok(Self { capabilities, receives, events, never_readable })
    }
}

impl Provider for Adapter {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn register(&mut self, _: &Memory, _: Access) -> Result<(RegionId, Remote)> {
        Ok((RegionId::fresh(), Remote::default()))
    }

    fn deregister(&mut self, _: RegionId) -> Result<()> {
        Ok(())
    }

    fn post(&mut self, queue: QueueId, works: &[Work]) -> Result<(), Refused> {
        for work in works {
            if let Some(token) = self.receives.pop_front_if(|_| work.op == Op::Send) {
                self.events.push_back(Event::Received {
                    queue,
                    token,
                    len: work.byte_count(),
                    immediate: None,
                });
            }
            self.events
                .extend(work.signaled.then_some(Event::Completed { queue, token: work.token }));
        }
        Ok(())
    }

    fn post_receive(&mut self, _: QueueId, _: Local, token: u64) -> Result<()> {
        self.receives.push_back(token);
        Ok(())
    }

    fn destroy(&mut self, _: QueueId) {}

    fn poll(&mut self) -> Result<Option<Event>> {
        Ok(self.events.pop_front())
    }

    fn inspect(&mut self) -> Result<()> {
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.never_readable.as_fd()
    }
}

/// A host of such adapters.
#[derive(Debug)]
pub(crate) struct Host;

impl Adapters for Host {
    type Provider = Adapter;
    type Maker = ();
    type Unconnected = ();
    type Connected = ();

    fn survey(&self) -> Result<Vec<PortSummary>> {
        Ok(Vec::new())
    }

    fn open(
        &self,
        _: (Option<&str>, IpAddr),
        completions: usize,
        _: bool,
    ) -> Result<(Adapter, ())> {
        Ok((Adapter::new(completions)?, ()))
    }

    fn prepare((): &(), _: Depths) -> Result<((), Address, String)> {
        Ok(((), Address::from_bytes(&[0; 32])?, String::new()))
    }

    fn connect((): (), _: &Address) -> Result<()> {
        Ok(())
    }

    fn add(_: &mut Adapter, (): ()) -> QueueId {
        queue()
    }
}
