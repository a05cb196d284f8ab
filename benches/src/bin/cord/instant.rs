//! An adapter that takes no time and moves no bytes, so that only the software above it is measured. A SEND arrives on
//! the queue pair that it left.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use slipring_broker::Adapters;
use slipring_fabric::route::{Address, PortSummary};
use slipring_fabric::setup::{Join, MakeQueue, Offer, Prepared, Stage};
use slipring_fabric::{
    Access, Capabilities, Depths, Error, Event, Local, Memory, Op, ProtectionDomainId, Provider,
    QueueId, Refused, RegionId, Remote, Result, Work,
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

    fn queue_maker(&self, _: ProtectionDomainId) -> Result<Arc<dyn MakeQueue>> {
        Ok(Arc::new(Setup))
    }

    fn add_queue(&mut self, _: Prepared) -> Result<QueueId> {
        Ok(queue())
    }

    fn register(
        &mut self,
        _: ProtectionDomainId,
        _: &Memory,
        _: Access,
    ) -> Result<(RegionId, Remote)> {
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

    fn survey(&self) -> Result<Vec<PortSummary>> {
        Ok(Vec::new())
    }

    fn open(&self, _: (Option<&str>, IpAddr), completions: usize, _: bool) -> Result<Adapter> {
        Adapter::new(completions)
    }
}

/// Stands for the maker, and for the queue pair at each stage.
#[derive(Debug)]
struct Setup;

impl MakeQueue for Setup {
    fn make_queue(&self, _: Depths, _: Option<&Offer>) -> Result<Prepared> {
        Ok(Prepared::new(Self, Address::from_bytes(&[0; 32])?.into(), String::new()))
    }
}

impl Join for Setup {
    fn join(self: Box<Self>, _: &Offer) -> Result<Stage> {
        Ok(Stage::Connected(self))
    }
}
