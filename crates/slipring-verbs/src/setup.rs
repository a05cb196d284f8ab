//! Connects a provider's queue pairs: by their addresses, or through rdma_cm if either end wants that.
//!
//! With rdma_cm, the end that answers listens, and its offer carries a password and the address to call.

use std::net::SocketAddr;

use slipring_fabric::setup::{Join, MakeQueue, Offer, Prepared, Stage};

use crate::cm::{Connecting, Listener, Progress};
use crate::{Depths, Error, GidKind, QueueMaker, Result, UnconnectedQueuePair};

const PASSWORD_BYTES: usize = 16;

impl MakeQueue for QueueMaker {
    fn make_queue(&self, depths: Depths, answering: Option<&Offer>) -> Result<Prepared> {
        let queue = self.prepare(depths)?;
        let (mut offer, route) = (Offer::from(queue.address()), queue.port().to_string());
        offer.rdma_cm =
            queue.port().wants_rdma_cm() || answering.is_some_and(|theirs| theirs.rdma_cm);
        if !offer.rdma_cm || answering.is_none() {
            return Ok(Prepared::new(queue, offer, route));
        }
        let listening = Listening::new(queue)?;
        offer.invitation = listening.invitation();
        Ok(Prepared::new(listening, offer, route))
    }

    fn refresh(&self) -> Result<()> {
        self.reopen_port()
    }

    fn cached(&self) -> usize {
        self.cache_len()
    }
}

impl Join for UnconnectedQueuePair {
    fn join(self: Box<Self>, theirs: &Offer) -> Result<Stage> {
        if !theirs.rdma_cm {
            return Ok(Stage::Connected(Box::new(self.connect(&theirs.address)?)));
        }
        let (password, text) =
            theirs.invitation.split_at_checked(PASSWORD_BYTES).ok_or(Offer::MALFORMED)?;
        let address = std::str::from_utf8(text).ok().and_then(|text| text.parse().ok());
        let connecting = Connecting::start(*self, address.ok_or(Offer::MALFORMED)?, password)?;
        Ok(Stage::Pending(Box::new(connecting)))
    }
}

/// A queue pair that waits for the rdma_cm request that has its password.
#[derive(Debug)]
struct Listening {
    queue: UnconnectedQueuePair,
    listener: Listener,
    password: [u8; PASSWORD_BYTES],
}

impl Listening {
    fn new(queue: UnconnectedQueuePair) -> Result<Self> {
        let address = queue.address();
        // Only on RoCE does the GID give the adapter's IP address.
        let ip = match address.kind {
            GidKind::InfiniBand => queue.port().wanted_ip(),
            _ => Some(address.gid.ip()),
        };
        let ip = ip.ok_or(Error::Invalid("rdma_cm needs a port that was opened for an address"))?;
        let listener = Listener::bind(SocketAddr::new(ip.to_canonical(), 0))?;
        let mut password = [0; PASSWORD_BYTES];
        getrandom::fill(&mut password)
            .map_err(|e| Error::os("draw a password", std::io::Error::other(e.to_string())))?;
        Ok(Self { queue, listener, password })
    }

    fn invitation(&self) -> Vec<u8> {
        [&self.password[..], self.listener.local_addr().to_string().as_bytes()].concat()
    }
}

impl Join for Listening {
    fn join(mut self: Box<Self>, _: &Offer) -> Result<Stage> {
        match self.listener.next_request()? {
            Some(request) if request.data().starts_with(&self.password) => {
                Ok(Stage::Pending(Box::new(request.accept(self.queue, &[])?)))
            }
            _ => Ok(Stage::Pending(self)),
        }
    }
}

impl Join for Connecting {
    fn join(self: Box<Self>, _: &Offer) -> Result<Stage> {
        Ok(match self.advance()? {
            Progress::Pending(connecting) => Stage::Pending(Box::new(connecting)),
            Progress::Connected(queue, _) => Stage::Connected(Box::new(queue)),
        })
    }
}
