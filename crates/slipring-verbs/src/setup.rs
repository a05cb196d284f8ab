//! Connects a provider's queue pairs: by their addresses, or through rdma_cm if either end wants that or an InfiniBand router lies between.
//!
//! With rdma_cm, the end that answers listens, and its offer carries a password and the address to call.

use std::net::SocketAddr;

use slipring_fabric::setup::{Join, MakeQueue, Offer, PartitionOffer, Prepared, Stage};

use crate::cm::{Connecting, Listener, Progress};
use crate::{Depths, Error, QueueMaker, Result, UnconnectedQueuePair};

const PASSWORD_BYTES: usize = 16;

impl MakeQueue for QueueMaker {
    fn make_queue(&self, depths: Depths, answering: Option<&Offer>) -> Result<Prepared> {
        let queue = self.prepare(depths)?;
        let partition = PartitionOffer::new(&queue.port().partitions, answering);
        let (mut offer, route) = (partition.at(queue.address()), queue.port().to_string());
        offer.rdma_cm = queue.port().wants_rdma_cm();
        let Some(theirs) = answering else {
            return Ok(Prepared::new(Offered(ByAddress { queue, partition }), offer, route));
        };
        offer.rdma_cm |= theirs.rdma_cm;
        let is_routed =
            !offer.rdma_cm && offer.address.is_across_infiniband_router(&theirs.address);
        offer.rdma_cm |= is_routed;
        if !offer.rdma_cm {
            return Ok(Prepared::new(ByAddress { queue, partition }, offer, route));
        }
        let listening = Listening::new(queue).map_err(|error| match is_routed {
            true => Error::Unavailable(format!(
                "an InfiniBand router lies between, so connect to an IPoIB address: {error}"
            )),
            false => error,
        })?;
        offer.invitation = listening.invitation();
        Ok(Prepared::new(listening, offer, route))
    }

    fn refresh(&self) -> Result<()> {
        self.note_port_change();
        self.port().map(drop)
    }

    fn cached(&self) -> usize {
        self.cache_len()
    }
}

/// A queue pair that connects to the address in the peer's offer.
#[derive(Debug)]
struct ByAddress {
    queue: UnconnectedQueuePair,
    partition: PartitionOffer,
}

impl Join for ByAddress {
    fn join(mut self: Box<Self>, theirs: &Offer) -> Result<Stage> {
        self.queue.partition = self.partition.settle(theirs)?;
        Ok(Stage::Connected(Box::new(self.queue.connect(&theirs.address)?)))
    }
}

/// The queue pair of the end that began. The answer says how it connects.
#[derive(Debug)]
struct Offered(ByAddress);

impl Join for Offered {
    fn join(self: Box<Self>, theirs: &Offer) -> Result<Stage> {
        if !theirs.rdma_cm {
            return Box::new(self.0).join(theirs);
        }
        let queue = self.0.queue;
        let (password, text) =
            theirs.invitation.split_at_checked(PASSWORD_BYTES).ok_or(Offer::MALFORMED)?;
        let address = std::str::from_utf8(text).ok().and_then(|text| text.parse().ok());
        let connecting = Connecting::start(queue, address.ok_or(Offer::MALFORMED)?, password)?;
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
        // An InfiniBand GID gives no IP address, so there the handshake must have come through this port.
        let ip = queue.port().gid().entry.ip().or(queue.port().wanted_ip());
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
