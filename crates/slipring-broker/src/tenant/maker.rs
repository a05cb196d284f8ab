//! Having the broker make and connect queue pairs.

use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use slipring_fabric::setup::{Join, MakeQueue, Offer, Prepared, Stage};
use slipring_fabric::{Depths, OwningProcess, ProtectionDomainId, Result};

use crate::calls::{SetupCall, WireOffer};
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

impl MakeQueue for QueueMaker {
    fn refresh(&self) -> Result<()> {
        self.call(&SetupCall::Refresh)
    }

    fn make_queue(&self, depths: Depths, answering: Option<&Offer>) -> Result<Prepared> {
        let (number, offer, route): (_, WireOffer, String) = self.call(&SetupCall::Prepare {
            protection_domain: self.protection_domain.number(),
            send: depths.send,
            receive: depths.receive,
            answering: answering.map(WireOffer::try_from).transpose()?,
        })?;
        let pending = PendingQueue { maker: self.clone(), number: Some(number), depths };
        Ok(Prepared::new(pending, offer.try_into()?, format!("{route}, through the broker")))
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
        let peer = WireOffer::try_from(theirs)?;
        // If the call fails, as when the policy denies the peer, the broker has destroyed the queue pair.
        let pending = self.number.take().unwrap_or(usize::MAX);
        self.maker.call::<()>(&SetupCall::Connect { pending, peer })?;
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
