//! Having the broker make and connect queue pairs.

use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use slipring_fabric::route::Address;
use slipring_fabric::setup::{Join, MakeQueue, Offer, Prepared, Stage};
use slipring_fabric::{Depths, Error, OwningProcess, ProtectionDomainId, Result};

use crate::calls::SetupCall;
use crate::lock;
use crate::socket::Socket;

/// Makes the queue pairs of one protection domain of a [`Brokered`](super::Brokered) adapter, on any thread. Its calls
/// can block.
#[derive(Debug, Clone)]
pub(super) struct QueueMaker {
    /// Held from a call until its answer.
    socket: Arc<Mutex<Socket>>,
    owner: OwningProcess,
    protection_domain: ProtectionDomainId,
}

impl QueueMaker {
    pub(super) fn new(socket: Socket) -> Self {
        Self {
            socket: Arc::new(Mutex::new(socket)),
            owner: OwningProcess::current(),
            protection_domain: ProtectionDomainId::FIRST,
        }
    }

    pub(super) fn for_domain(&self, protection_domain: ProtectionDomainId) -> Self {
        Self { protection_domain, ..self.clone() }
    }

    fn call<T: DeserializeOwned>(&self, call: &SetupCall) -> Result<T> {
        self.owner.check()?;
        let socket = lock(&self.socket);
        socket.send(call, &[])?;
        socket.answer().map(|(value, _)| value)
    }
}

/// Fails if the peer's offer needs more than an exchange of addresses.
fn check_offer(theirs: &Offer) -> Result<()> {
    if theirs.rdma_cm {
        return Err(Error::Invalid("the peer wants rdma_cm, which a broker does not have"));
    }
    Ok(())
}

impl MakeQueue for QueueMaker {
    fn refresh(&self) -> Result<()> {
        self.call(&SetupCall::Refresh)
    }

    fn make_queue(&self, depths: Depths, answering: Option<&Offer>) -> Result<Prepared> {
        answering.map(check_offer).transpose()?;
        let (number, address, route): (_, [u8; 32], String) = self.call(&SetupCall::Prepare {
            protection_domain: self.protection_domain.number(),
            send: depths.send,
            receive: depths.receive,
        })?;
        let pending = PendingQueue { maker: self.clone(), number: Some(number), depths };
        let offer = Address::from_bytes(&address)?.into();
        Ok(Prepared::new(pending, offer, format!("{route}, through the broker")))
    }
}

/// A queue pair that is destroyed unless its adapter takes it.
#[derive(Debug)]
pub(super) struct PendingQueue {
    maker: QueueMaker,
    pub(super) number: Option<usize>,
    pub(super) depths: Depths,
}

impl PendingQueue {
    pub(super) fn protection_domain(&self) -> ProtectionDomainId {
        self.maker.protection_domain
    }
}

impl Join for PendingQueue {
    fn join(mut self: Box<Self>, theirs: &Offer) -> Result<Stage> {
        check_offer(theirs)?;
        // If the call fails, as when the policy denies the peer, the broker has destroyed the queue pair.
        let pending = self.number.take().unwrap_or(usize::MAX);
        self.maker.call::<()>(&SetupCall::Connect { pending, peer: theirs.address.to_bytes() })?;
        self.number = Some(pending);
        Ok(Stage::Connected(self))
    }
}

impl Drop for PendingQueue {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            let _ = self.maker.call::<()>(&SetupCall::Discard(number));
        }
    }
}
