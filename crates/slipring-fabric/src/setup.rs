//! How a queue pair is made and connected, on any adapter.
//!
//! 1. The end that begins [makes](MakeQueue::make_queue) a queue pair, and sends its [`Offer`].
//! 2. The other end makes one in answer to that offer, and sends its own.
//! 3. Each end [joins](Prepared::join) the other's offer, until its queue pair is connected.
//! 4. Each end [adds](crate::Provider::add_queue) the queue pair to its provider.
//!
//! The first three steps can block, so they work on any thread while another polls the provider. A queue pair that is
//! dropped before the last step is destroyed.
//!
//! The offers also settle the InfiniBand partition: see [`PartitionOffer`].

use std::any::Any;
use std::fmt::Debug;

use crate::route::{Address, Partition, Partitions};
use crate::{Depths, Error, Result};

/// What one end tells the other about its queue pair.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Offer {
    /// Where the queue pair is.
    pub address: Address,
    /// This end wants to connect through rdma_cm.
    pub rdma_cm: bool,
    /// The key of its InfiniBand partition, or zero if it does not say.
    pub partition_key: u16,
    /// In an answer that wants rdma_cm, where to call.
    pub invitation: Vec<u8>,
}

impl Offer {
    /// The error for an offer that cannot be read.
    pub const MALFORMED: Error = Error::Invalid("the peer's offer is malformed");

    /// Its form on the wire.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (address, key) = (self.address.to_bytes(), self.partition_key.to_le_bytes());
        [&address[..], &[self.rdma_cm.into()], &key, &self.invitation].concat()
    }

    /// Reads what a peer has sent.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (address, rest) = bytes.split_at_checked(32).ok_or(Self::MALFORMED)?;
        let (&[rdma_cm, key @ ..], invitation) =
            rest.split_first_chunk::<3>().ok_or(Self::MALFORMED)?;
        let address = Address::from_bytes(address)?;
        Ok(Self {
            address,
            rdma_cm: rdma_cm != 0,
            partition_key: u16::from_le_bytes(key),
            invitation: invitation.to_vec(),
        })
    }
}

impl From<Address> for Offer {
    fn from(address: Address) -> Self {
        Self { address, rdma_cm: false, partition_key: 0, invitation: Vec::new() }
    }
}

/// One end's part in settling a partition.
///
/// Each end prefers a partition of which it is a full member. The end that answers takes one that reaches the offer if it has
/// any, and the end that began then takes one that reaches the answer, or fails.
#[derive(Debug)]
pub struct PartitionOffer {
    offered: Partition,
    /// Those that it may still move to. The end that answers has none, since the peer follows it.
    alternatives: Option<Partitions>,
}

impl PartitionOffer {
    /// Chooses among a port's partitions. The end that answers gives the peer's offer.
    pub fn new(partitions: &Partitions, answering: Option<&Offer>) -> Self {
        let reaching = answering.and_then(|theirs| partitions.reaching(theirs.partition_key).ok());
        Self {
            offered: reaching.unwrap_or(partitions.best()),
            alternatives: answering.is_none().then(|| partitions.clone()),
        }
    }

    /// The offer of the queue pair at `address`.
    pub fn at(&self, address: Address) -> Offer {
        Offer { partition_key: self.offered.key, ..address.into() }
    }

    /// The partition in which to connect to the peer that made `theirs`.
    pub fn settle(&self, theirs: &Offer) -> Result<Partition> {
        match &self.alternatives {
            Some(partitions) => partitions.reaching(theirs.partition_key),
            None => Ok(self.offered),
        }
    }
}

/// Makes the queue pairs of one protection domain of a provider, until that domain is removed.
pub trait MakeQueue: Debug + Send + Sync {
    /// Makes a queue pair. The end that answers gives the peer's offer.
    fn make_queue(&self, depths: Depths, answering: Option<&Offer>) -> Result<Prepared>;

    /// Reads the port's addresses again, which a flapping link may have changed.
    fn refresh(&self) -> Result<()> {
        Ok(())
    }

    /// How many queue pairs wait to be used again, in all of the provider's protection domains.
    fn cached(&self) -> usize {
        0
    }
}

/// A provider's own form of a queue pair that is not connected yet.
pub trait Join: Debug + Send {
    /// Goes as far as it can towards the peer that made `theirs`.
    fn join(self: Box<Self>, theirs: &Offer) -> Result<Stage>;
}

/// How far a queue pair has come.
#[derive(Debug)]
pub enum Stage {
    /// It must be joined again.
    Pending(Box<dyn Join>),
    /// Its provider gets this value from [`Prepared::into_connected`].
    Connected(Box<dyn Any + Send>),
}

/// A queue pair that its provider does not have yet.
#[derive(Debug)]
pub struct Prepared {
    address: Address,
    offer: Vec<u8>,
    route: String,
    stage: Stage,
}

impl Prepared {
    /// Wraps a new queue pair. `route` says where it runs.
    pub fn new(queue: impl Join + 'static, offer: Offer, route: String) -> Self {
        let stage = Stage::Pending(Box::new(queue));
        Self { address: offer.address, offer: offer.to_bytes(), route, stage }
    }

    /// The address in its offer.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The bytes of its [`Offer`], for the peer.
    pub fn offer(&self) -> &[u8] {
        &self.offer
    }

    /// Where it runs, for people.
    pub fn route(&self) -> &str {
        &self.route
    }

    /// Whether it can be [added](crate::Provider::add_queue) to its provider.
    pub fn is_connected(&self) -> bool {
        matches!(self.stage, Stage::Connected(_))
    }

    /// Goes as far as it can towards the peer that made `offer`. With rdma_cm, call it again every
    /// millisecond or so until it is connected.
    pub fn join(self, offer: &[u8]) -> Result<Self> {
        let theirs = Offer::from_bytes(offer)?;
        match self.stage {
            Stage::Pending(queue) => Ok(Self { stage: queue.join(&theirs)?, ..self }),
            Stage::Connected(_) => Ok(self),
        }
    }

    /// Gives a provider its own form of the connected queue pair.
    pub fn into_connected<T: Any>(self) -> Result<T> {
        let Stage::Connected(queue) = self.stage else {
            return Err(Error::Invalid("the queue pair is not connected"));
        };
        let queue = queue.downcast();
        Ok(*queue.map_err(|_| Error::Invalid("the queue pair is another provider's"))?)
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use hex_literal::hex;
    use proptest::prelude::*;

    use super::*;
    use crate::route::{Gid, GidKind, Path};

    const GOLDEN: [u8; 37] = hex!(
        "03020100 06050400 00000000000000000000ffff0a000001 0807 0010 02 01 10 00  01 1280 6869"
    );

    #[test]
    fn golden_offer() {
        let address = Address {
            queue_number: 0x01_0203,
            first_packet: 0x04_0506,
            gid: Gid::from(IpAddr::from([10, 0, 0, 1])),
            kind: GidKind::RoceV2,
            lid: 0x0708,
            needs_global_route: true,
            mtu_bytes: 4096,
            read_depth: 16,
        };
        let offer =
            Offer { address, rdma_cm: true, partition_key: 0x8012, invitation: b"hi".into() };
        assert_eq!(offer.to_bytes(), GOLDEN);
        assert_eq!(Offer::from_bytes(&GOLDEN).unwrap(), offer);
    }

    proptest! {
        #[test]
        fn fuzz_offer_is_refused_or_gives_terms_that_an_adapter_takes(
            changes in prop::collection::vec((0..GOLDEN.len(), any::<u8>()), 0..4),
            len in 30..=GOLDEN.len(),
        ) {
            let (ours, mut bytes) = (Offer::from_bytes(&GOLDEN).unwrap().address, GOLDEN);
            changes.into_iter().for_each(|(index, value)| bytes[index] = value);
            let theirs = Offer::from_bytes(&bytes[..len]);
            if let Ok(path) = theirs.and_then(|theirs| Path::between(&ours, &theirs.address)) {
                prop_assert!([256, 512, 1024, 2048, 4096].contains(&path.mtu_bytes));
                prop_assert!(path.peer.queue_number.max(path.peer.first_packet) < 1 << 24);
                prop_assert!(path.read_depth <= ours.read_depth);
            }
        }
    }
}
