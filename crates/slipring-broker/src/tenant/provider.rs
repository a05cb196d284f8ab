//! The provider contract, through a broker.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use serde::de::DeserializeOwned;
use slipring_fabric::{
    Access, Capabilities, Error, Event, Local, Memory, Owner, Provider, QueueId, Refused, RegionId,
    Remote, Result, Work,
};
use slotmap::{Key, SecondaryMap};

use super::Draft;
use crate::calls::Call;
use crate::exchange::Exchange;
use crate::records::{Bytes, Notice, RECEIVE, Request, SHARED_RECEIVE, queue_named};
use crate::socket::Socket;

const NO_REGION: Error = Error::Invalid("the region is not registered");

/// An adapter that a broker drives.
#[derive(Debug)]
pub struct Brokered {
    capabilities: Capabilities,
    pub(crate) exchange: Exchange<Request, Notice>,
    pub(crate) calls: Socket,
    regions: BTreeMap<RegionId, (u16, Memory)>,
    /// Receives that have been consumed and not replaced: of each queue pair that has its own, and shared ones.
    consumed: SecondaryMap<QueueId, usize>,
    consumed_shared: usize,
    broker_is_gone: bool,
    owner: Owner,
}

impl Brokered {
    pub(super) fn new(
        capabilities: Capabilities,
        exchange: Exchange<Request, Notice>,
        calls: Socket,
    ) -> Self {
        let (regions, consumed, consumed_shared, broker_is_gone) = Default::default();
        let owner = Owner::current();
        Self {
            capabilities,
            exchange,
            calls,
            regions,
            consumed,
            consumed_shared,
            broker_is_gone,
            owner,
        }
    }

    fn call<T: DeserializeOwned>(&mut self, call: &Call, files: &[BorrowedFd<'_>]) -> Result<T> {
        self.calls.send(call, files)?;
        self.exchange.announce_call();
        self.calls.answer().map(|(value, _)| value)
    }

    /// Takes a connected queue pair that came from its maker.
    pub fn add(&mut self, mut draft: Draft) -> Result<QueueId> {
        let queue =
            queue_named(self.call(&Call::Add(draft.number.take().unwrap_or(usize::MAX)), &[])?);
        if draft.depths.receive > 0 {
            self.consumed.insert(queue, 0);
        }
        Ok(queue)
    }

    #[inline]
    fn name(&self, local: Local) -> Result<Bytes> {
        let len = local.len.try_into().map_err(|_| Error::Invalid("a request is too long"))?;
        Ok((self.regions.get(&local.region).ok_or(NO_REGION)?.0, local.offset as u64, len))
    }

    fn consumed(&mut self, queue: QueueId) -> &mut usize {
        self.consumed.get_mut(queue).unwrap_or(&mut self.consumed_shared)
    }

    /// A receive that replaces one is offered to the peer by a request behind it in the log. A further one may be
    /// offered on a socket, so it must be in place when this returns.
    fn receive(&mut self, kind: u8, queue: QueueId, buffer: Local, token: u64) -> Result<()> {
        self.exchange.push(Request::new(kind, queue, token, Some(self.name(buffer)?)));
        self.exchange.publish();
        let consumed = self.consumed(queue);
        match consumed.checked_sub(1) {
            Some(left) => *consumed = left,
            None => self.call(&Call::Drain, &[])?,
        }
        Ok(())
    }
}

impl Provider for Brokered {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn register(&mut self, memory: &Memory, access: Access) -> Result<(RegionId, Remote)> {
        let private =
            || Error::Unavailable("the program's own memory is not lent to a broker".into());
        let (file, offset) = memory.as_loan().ok_or_else(private)?;
        let call = Call::Register { offset, len: memory.len(), access: access.bits() };
        let ((number, key, address), id) = (self.call(&call, &[file])?, RegionId::fresh());
        self.regions.insert(id, (number, memory.clone()));
        Ok((id, Remote { key, address }))
    }

    fn deregister(&mut self, region: RegionId) -> Result<()> {
        let number = self.regions.get(&region).ok_or(NO_REGION)?.0;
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
        self.receive(RECEIVE, queue, buffer, token)
    }

    fn post_shared_receive(&mut self, buffer: Local, token: u64) -> Result<()> {
        self.receive(SHARED_RECEIVE, QueueId::null(), buffer, token)
    }

    fn destroy(&mut self, queue: QueueId) {
        self.consumed.remove(queue);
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
            Some(Event::Received { queue, .. }) => *self.consumed(queue) += 1,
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
        self.broker_is_gone |= !self.exchange.answer_bell();
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        self.inspect()?;
        self.exchange.doze();
        Ok(())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.exchange.bell()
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
