//! The provider contract, through a broker.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use slipring_fabric::setup::{MakeQueue, Prepared};
use slipring_fabric::{
    Access, Capabilities, Error, Event, Local, Memory, OwningProcess, ProtectionDomainId, Provider,
    QueueId, Refused, RegionId, Remote, Result, Work,
};
use slotmap::{Key, SecondaryMap};

use super::maker::{PendingQueue, QueueMaker};
use crate::calls::Call;
use crate::exchange::Exchange;
use crate::records::{Bytes, EventRecord, RECEIVE, Request, SHARED_RECEIVE, queue_id};
use crate::socket::Socket;

const NO_REGION: Error = Error::Invalid("the region is not registered");

#[derive(Debug)]
struct Region {
    /// The broker's number for it.
    number: u16,
    protection_domain: ProtectionDomainId,
    _memory: Memory,
}

#[derive(Debug)]
struct Queue {
    protection_domain: ProtectionDomainId,
    /// Its receives that have been consumed and not replaced, unless it takes shared ones.
    consumed: Option<usize>,
}

/// An adapter that a broker drives.
#[derive(Debug)]
pub struct Brokered {
    capabilities: Capabilities,
    pub(crate) exchange: Exchange<Request, EventRecord>,
    pub(crate) calls: Socket,
    maker: QueueMaker,
    regions: BTreeMap<RegionId, Region>,
    queues: SecondaryMap<QueueId, Queue>,
    /// Each with its shared receives that have been consumed and not replaced.
    protection_domains: BTreeMap<ProtectionDomainId, usize>,
    broker_is_gone: bool,
    owner: OwningProcess,
}

impl Brokered {
    pub(super) fn new(
        capabilities: Capabilities,
        exchange: Exchange<Request, EventRecord>,
        calls: Socket,
        maker: QueueMaker,
    ) -> Self {
        Self {
            capabilities,
            exchange,
            calls,
            maker,
            regions: BTreeMap::new(),
            queues: SecondaryMap::new(),
            protection_domains: [(ProtectionDomainId::FIRST, 0)].into(),
            broker_is_gone: false,
            owner: OwningProcess::current(),
        }
    }

    fn call<T: DeserializeOwned>(&mut self, call: &Call, files: &[BorrowedFd<'_>]) -> Result<T> {
        self.calls.send(call, files)?;
        self.exchange.announce_call();
        self.calls.answer().map(|(value, _)| value)
    }

    #[inline]
    fn name(&self, local: Local) -> Result<Bytes> {
        let len = local.len.try_into().map_err(|_| Error::Invalid("a request is too long"))?;
        Ok((self.regions.get(&local.region).ok_or(NO_REGION)?.number, local.offset as u64, len))
    }

    /// The count of consumed receives that `queue` adds to.
    fn consumed_by(&mut self, queue: QueueId) -> Option<&mut usize> {
        let Queue { protection_domain, consumed } = self.queues.get_mut(queue)?;
        consumed.as_mut().or_else(|| self.protection_domains.get_mut(protection_domain))
    }

    /// Posts a receive. If it replaces a consumed one, the peer hears of it from a later request in the same log, so
    /// order is enough. The peer may hear of any other receive on a socket, so for those we wait for the broker.
    fn receive(&mut self, request: Request, replaces: bool) -> Result<()> {
        self.exchange.push(request);
        self.exchange.publish();
        if replaces { Ok(()) } else { self.call(&Call::Drain, &[]) }
    }
}

/// Takes one from `count`. Returns whether there was one.
fn count_down(count: &mut usize) -> bool {
    std::mem::replace(count, count.saturating_sub(1)) > 0
}

impl Provider for Brokered {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn add_protection_domain(&mut self) -> Result<ProtectionDomainId> {
        let id = ProtectionDomainId::fresh();
        self.call::<()>(&Call::AddProtectionDomain(id.number()), &[])?;
        self.protection_domains.insert(id, 0);
        Ok(id)
    }

    fn remove_protection_domain(&mut self, id: ProtectionDomainId) {
        if id == ProtectionDomainId::FIRST || self.protection_domains.remove(&id).is_none() {
            return;
        }
        // It fails only if the broker has ended all our protection domains.
        let _ = self.call::<()>(&Call::RemoveProtectionDomain(id.number()), &[]);
        self.queues.retain(|_, queue| queue.protection_domain != id);
        self.regions.retain(|_, region| region.protection_domain != id);
    }

    fn protection_domain_of(&self, queue: QueueId) -> ProtectionDomainId {
        self.queues.get(queue).map_or(ProtectionDomainId::FIRST, |queue| queue.protection_domain)
    }

    fn queue_maker(&self, id: ProtectionDomainId) -> Result<Arc<dyn MakeQueue>> {
        self.protection_domains.get(&id).ok_or(ProtectionDomainId::UNKNOWN)?;
        Ok(Arc::new(self.maker.for_domain(id)))
    }

    fn add_queue(&mut self, queue: Prepared) -> Result<QueueId> {
        let mut pending: PendingQueue = queue.into_connected()?;
        let protection_domain = pending.protection_domain();
        self.protection_domains.get(&protection_domain).ok_or(ProtectionDomainId::UNKNOWN)?;
        let queue =
            queue_id(self.call(&Call::Add(pending.number.take().unwrap_or(usize::MAX)), &[])?);
        let consumed = (pending.depths.receive > 0).then_some(0);
        self.queues.insert(queue, Queue { protection_domain, consumed });
        Ok(queue)
    }

    fn register(
        &mut self,
        protection_domain: ProtectionDomainId,
        memory: &Memory,
        access: Access,
    ) -> Result<(RegionId, Remote)> {
        let private =
            || Error::Unavailable("the program's own memory is not lent to a broker".into());
        let (file, offset) = memory.as_loan().ok_or_else(private)?;
        let call = Call::Register {
            protection_domain: protection_domain.number(),
            offset,
            len: memory.len(),
            access: access.bits(),
        };
        let ((number, key, address), id) = (self.call(&call, &[file])?, RegionId::fresh());
        self.regions.insert(id, Region { number, protection_domain, _memory: memory.clone() });
        Ok((id, Remote { key, address }))
    }

    fn deregister(&mut self, region: RegionId) -> Result<()> {
        let number = self.regions.get(&region).ok_or(NO_REGION)?.number;
        self.call(&Call::Deregister(number), &[]).map(|()| _ = self.regions.remove(&region))
    }

    fn post(&mut self, queue: QueueId, works: &[Work]) -> Result<(), Refused> {
        let pushed = works.iter().enumerate().try_for_each(|(accepted, work)| {
            let bytes = work.local.map(|local| self.name(local)).transpose();
            let bytes = bytes.map_err(|error| Refused { accepted, error })?;
            self.exchange.push(Request::for_work(queue, work, bytes));
            Ok(())
        });
        self.exchange.publish();
        pushed
    }

    fn post_receive(&mut self, queue: QueueId, buffer: Local, token: u64) -> Result<()> {
        let replaces = self.consumed_by(queue).is_some_and(count_down);
        self.receive(Request::new(RECEIVE, queue, token, Some(self.name(buffer)?)), replaces)
    }

    fn post_shared_receive(&mut self, buffer: Local, token: u64) -> Result<()> {
        let owner = self.regions.get(&buffer.region).ok_or(NO_REGION)?.protection_domain;
        let replaces = self.protection_domains.get_mut(&owner).is_some_and(count_down);
        let request =
            Request::new(SHARED_RECEIVE, QueueId::null(), token, Some(self.name(buffer)?));
        self.receive(request, replaces)
    }

    fn destroy(&mut self, queue: QueueId) {
        self.queues.remove(queue);
        // It fails only if the broker has ended all our queue pairs.
        let _ = self.call::<()>(&Call::Destroy(queue.data().as_ffi()), &[]);
    }

    fn poll(&mut self) -> Result<Option<Event>> {
        let mut notice = self.exchange.pop();
        if notice.is_none() && self.exchange.backlog()? > 0 {
            notice = self.exchange.pop();
        }
        let event = notice.map(Event::from);
        match event {
            Some(Event::Received { queue, .. }) => {
                if let Some(consumed) = self.consumed_by(queue) {
                    *consumed += 1;
                }
            }
            None if self.broker_is_gone => {
                return Err(Error::Unavailable(
                    "the broker has exited, or has dropped this process".into(),
                ));
            }
            _ => {}
        }
        Ok(event)
    }

    fn inspect(&mut self) -> Result<()> {
        self.broker_is_gone |= !self.exchange.drain_doorbell();
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        self.inspect()?;
        self.exchange.prepare_to_sleep();
        Ok(())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.exchange.doorbell()
    }
}

impl Drop for Brokered {
    /// Waits until the broker has let go of our memory, which its owner may then use again.
    fn drop(&mut self) {
        if self.owner.is_current() {
            let _ = rustix::net::shutdown(&self.calls, rustix::net::Shutdown::Write);
            self.exchange.announce_call();
            let _ = self.calls.answer::<()>();
        }
    }
}
