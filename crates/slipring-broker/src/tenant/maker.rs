//! Having the broker make and connect queue pairs.

use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use slipring_fabric::route::Address;
use slipring_fabric::{Depths, Owner, ProtectionDomainId, Result};

use crate::calls::Making;
use crate::lock;
use crate::socket::Socket;

/// Makes the queue pairs of one protection domain of a [`Brokered`](super::Brokered) adapter, on any thread. Its calls
/// can block.
#[derive(Debug, Clone)]
pub struct QueueMaker {
    /// Held from a call until its answer.
    socket: Arc<Mutex<Socket>>,
    owner: Owner,
    protection_domain: ProtectionDomainId,
}

impl QueueMaker {
    pub(super) fn new(socket: Socket) -> Self {
        Self {
            socket: Arc::new(Mutex::new(socket)),
            owner: Owner::current(),
            protection_domain: ProtectionDomainId::FIRST,
        }
    }

    pub(super) fn for_domain(&self, protection_domain: ProtectionDomainId) -> Self {
        Self { protection_domain, ..self.clone() }
    }

    fn call<T: DeserializeOwned>(&self, call: &Making) -> Result<T> {
        self.owner.check()?;
        let socket = lock(&self.socket);
        socket.send(call, &[])?;
        socket.answer().map(|(value, _)| value)
    }

    /// Has the port's addresses read again.
    pub fn refresh(&self) -> Result<()> {
        self.call(&Making::Refresh)
    }

    /// Makes a queue pair. Returns it, the address that its peer needs, and where it runs.
    pub fn prepare(&self, depths: Depths) -> Result<(Draft, Address, String)> {
        let (number, address, route): (_, [u8; 32], _) = self.call(&Making::Prepare {
            protection_domain: self.protection_domain.number(),
            send: depths.send,
            receive: depths.receive,
        })?;
        let draft = Draft { maker: self.clone(), number: Some(number), depths };
        Ok((draft, Address::from_bytes(&address)?, route))
    }
}

/// A queue pair that is destroyed unless its adapter takes it.
#[derive(Debug)]
pub struct Draft {
    maker: QueueMaker,
    pub(super) number: Option<usize>,
    pub(super) depths: Depths,
}

impl Draft {
    pub(super) fn protection_domain(&self) -> ProtectionDomainId {
        self.maker.protection_domain
    }

    /// Connects it, if the policy allows that peer.
    pub fn connect(mut self, peer: &Address) -> Result<Self> {
        // If that fails, the broker has destroyed it.
        let draft = self.number.take().unwrap_or(usize::MAX);
        self.maker.call::<()>(&Making::Connect { draft, peer: peer.to_bytes() })?;
        self.number = Some(draft);
        Ok(self)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            let _ = self.maker.call::<()>(&Making::Discard(number));
        }
    }
}
