//! Connecting queue pairs on an adapter, real or simulated, by an offer and its answer.
//!
//! The end that begins [prepares](QueueMaker::prepare) a queue pair and sends its offer. The other
//! prepares one for that offer and sends its own. Each then [joins](Prepared::join) the other's.

use std::net::{IpAddr, SocketAddr};

use slipring_broker::tenant;
use slipring_fabric::route::{Address, GidKind, PortSummary};
#[cfg(feature = "sim")]
use slipring_fabric::route::{GidHints, Path};
use slipring_fabric::{Depths, Error, ProtectionDomainId, QueueId, Result};
#[cfg(feature = "sim")]
use slipring_soft::sim;
use slipring_verbs::cm::{self, Progress};
use slipring_verbs::{Port, QueuePair, UnconnectedQueuePair, Verbs};

use crate::provider::Choice;
use crate::{AnyProvider, Options};

const MALFORMED: Error = Error::Invalid("the peer's offer is malformed");
const NO_RDMA_CM: Error = Error::Invalid("the peer wants rdma_cm, which a broker does not have");

/// How much an adapter's provider holds.
#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    /// Entries in its completion queue, unless the device allows fewer.
    pub completions: usize,
    /// Whether its protection domains have shared receive queues. That of the first is half that deep.
    pub shared_receives: bool,
    /// Queue pairs kept for use again, over all its protection domains.
    pub cached_queues: usize,
}

/// Makes the queue pairs of one protection domain of a provider, on any thread. Its calls can block.
#[derive(Debug, Clone)]
pub struct QueueMaker(Maker);

#[derive(Debug, Clone)]
enum Maker {
    Verbs(slipring_verbs::QueueMaker, IpAddr),
    Brokered(tenant::QueueMaker),
    #[cfg(feature = "sim")]
    Sim(sim::QueueMaker, usize),
}

/// An address, one byte that asks for rdma_cm, and in an answer with that, where to call.
struct Offer<'a> {
    address: Address,
    rdma_cm: bool,
    invitation: &'a [u8],
}

impl<'a> Offer<'a> {
    fn to_bytes(&self) -> Vec<u8> {
        [&self.address.to_bytes()[..], &[self.rdma_cm.into()], self.invitation].concat()
    }

    fn read(bytes: &'a [u8]) -> Result<Self> {
        let (address, rest) = bytes.split_at_checked(32).ok_or(MALFORMED)?;
        let (&rdma_cm, invitation) = rest.split_first().ok_or(MALFORMED)?;
        Ok(Self { address: Address::from_bytes(address)?, rdma_cm: rdma_cm != 0, invitation })
    }
}

impl QueueMaker {
    /// Describes each port that `options` allow. It fails if none can be used.
    pub fn survey(options: &Options) -> Result<Vec<PortSummary>> {
        match &options.broker {
            Some(path) => tenant::survey(path, &options.port_names()?),
            None => Port::survey(&options.verbs),
        }
    }

    /// The GID that an offer comes from.
    pub fn origin(offer: &[u8]) -> Result<IpAddr> {
        Offer::read(offer).map(|offer| offer.address.gid.ip())
    }

    /// Opens the adapter that `options` name, or else the one that suits `local_ip`.
    pub fn open(options: &Options, local_ip: IpAddr, sizes: Sizes) -> Result<(AnyProvider, Self)> {
        if let Some(path) = &options.broker {
            let port = (options.port_names()?.into_iter().next(), local_ip);
            let (provider, maker) =
                tenant::open(path, port, sizes.completions, sizes.shared_receives)?;
            return Ok((
                AnyProvider(Choice::Brokered(provider.into())),
                Self(Maker::Brokered(maker)),
            ));
        }
        let port = Port::open(&options.verbs, Some(local_ip))?;
        let verbs = Verbs::within_limits(port, sizes.completions, sizes.shared_receives)?
            .with_queue_cache(sizes.cached_queues);
        let maker = Maker::Verbs(verbs.maker().clone(), local_ip);
        Ok((AnyProvider(Choice::Verbs(verbs.into(), local_ip)), Self(maker)))
    }

    /// The same for a simulated adapter.
    #[cfg(feature = "sim")]
    pub fn simulated(adapter: sim::Adapter) -> (AnyProvider, Self) {
        let maker = Maker::Sim(adapter.maker(), adapter.index());
        (AnyProvider(Choice::Sim(adapter.into())), Self(maker))
    }

    /// Reads the port's addresses again, which a flapping link may have changed.
    pub fn refresh(&self) -> Result<()> {
        match &self.0 {
            Maker::Verbs(maker, _) => maker.refresh(),
            Maker::Brokered(maker) => maker.refresh(),
            #[cfg(feature = "sim")]
            Maker::Sim(..) => Ok(()),
        }
    }

    /// How many queue pairs wait to be used again, in all of the provider's protection domains.
    pub fn cached(&self) -> usize {
        if let Maker::Verbs(maker, _) = &self.0 { maker.cached() } else { 0 }
    }

    /// Makes a queue pair. The end that answers gives the peer's offer.
    pub fn prepare(&self, depths: Depths, answering: Option<&[u8]>) -> Result<Prepared> {
        let theirs = answering.map(Offer::read).transpose()?;
        let (maker, local_ip) = match &self.0 {
            Maker::Verbs(maker, local_ip) => (maker, *local_ip),
            Maker::Brokered(_) if theirs.as_ref().is_some_and(|offer| offer.rdma_cm) => {
                return Err(NO_RDMA_CM);
            }
            Maker::Brokered(maker) => {
                let (draft, address, route) = maker.prepare(depths)?;
                return Ok(Prepared {
                    offer: Offer { address, rdma_cm: false, invitation: &[] }.to_bytes(),
                    route: format!("{route}, through the broker"),
                    stage: Stage::Brokered(draft),
                });
            }
            #[cfg(feature = "sim")]
            Maker::Sim(maker, index) => {
                let (id, address) = maker.prepare(depths, GidHints::default())?;
                let queue = SimQueue { maker: maker.clone(), id: Some(id) };
                return Ok(Prepared {
                    offer: Offer { address, rdma_cm: false, invitation: &[] }.to_bytes(),
                    route: format!("simulated adapter {index}"),
                    stage: Stage::Sim { queue, address, begins: theirs.is_none() },
                });
            }
        };
        let queue = maker.prepare(depths)?;
        let (address, route) = (queue.address(), queue.port().to_string());
        let rdma_cm = queue.port().wants_rdma_cm() || theirs.as_ref().is_some_and(|o| o.rdma_cm);
        let mut invitation = Vec::new();
        let stage = if rdma_cm && theirs.is_some() {
            // Only on RoCE does the GID give the adapter's IP address.
            let ip = if address.kind == GidKind::InfiniBand { local_ip } else { address.gid.ip() };
            let listener = cm::Listener::bind(SocketAddr::new(ip.to_canonical(), 0))?;
            let password = crate::random()?;
            invitation = [&password[..], listener.local_addr().to_string().as_bytes()].concat();
            Stage::Listening { queue, listener, password }
        } else {
            Stage::Unconnected(queue)
        };
        Ok(Prepared {
            offer: Offer { address, rdma_cm, invitation: &invitation }.to_bytes(),
            route,
            stage,
        })
    }
}

/// A simulated queue pair that is destroyed unless its adapter takes it.
#[cfg(feature = "sim")]
#[derive(Debug)]
struct SimQueue {
    maker: sim::QueueMaker,
    id: Option<QueueId>,
}

#[cfg(feature = "sim")]
impl Drop for SimQueue {
    fn drop(&mut self) {
        self.id.into_iter().for_each(|id| self.maker.discard(id));
    }
}

#[derive(Debug)]
enum Stage {
    Unconnected(UnconnectedQueuePair),
    Listening {
        queue: UnconnectedQueuePair,
        listener: cm::Listener,
        password: [u8; 16],
    },
    Connecting(cm::Connecting),
    Connected(QueuePair),
    Brokered(tenant::Draft),
    BrokeredConnected(tenant::Draft),
    #[cfg(feature = "sim")]
    Sim {
        queue: SimQueue,
        address: Address,
        begins: bool,
    },
    #[cfg(feature = "sim")]
    SimConnected(SimQueue),
}

/// A queue pair on its way to being connected.
#[derive(Debug)]
pub struct Prepared {
    offer: Vec<u8>,
    route: String,
    stage: Stage,
}

impl Prepared {
    /// What the peer must be told.
    pub fn offer(&self) -> &[u8] {
        &self.offer
    }

    /// Where it runs, for people.
    pub fn route(&self) -> &str {
        &self.route
    }

    /// Whether it can be [added](AnyProvider::add) to its provider.
    pub fn is_connected(&self) -> bool {
        match self.stage {
            Stage::Connected(_) | Stage::BrokeredConnected(_) => true,
            #[cfg(feature = "sim")]
            Stage::SimConnected(_) => true,
            _ => false,
        }
    }

    /// Goes as far as it can towards the peer that made `offer`. With rdma_cm, call it again every
    /// millisecond or so until it is connected.
    pub fn join(self, offer: &[u8]) -> Result<Self> {
        let theirs = Offer::read(offer)?;
        let stage = match self.stage {
            Stage::Unconnected(queue) if theirs.rdma_cm => {
                let (password, text) = theirs.invitation.split_at_checked(16).ok_or(MALFORMED)?;
                let address = std::str::from_utf8(text).ok().and_then(|text| text.parse().ok());
                Stage::Connecting(cm::Connecting::start(
                    queue,
                    address.ok_or(MALFORMED)?,
                    password,
                )?)
            }
            Stage::Unconnected(queue) => Stage::Connected(queue.connect(&theirs.address)?),
            Stage::Listening { queue, mut listener, password } => {
                match listener.next_request()?.filter(|call| call.data().starts_with(&password)) {
                    Some(call) => Stage::Connecting(call.accept(queue, &[])?),
                    None => Stage::Listening { queue, listener, password },
                }
            }
            Stage::Connecting(connecting) => match connecting.advance()? {
                Progress::Pending(connecting) => Stage::Connecting(connecting),
                Progress::Connected(queue, _) => Stage::Connected(queue),
            },
            Stage::Brokered(_) if theirs.rdma_cm => return Err(NO_RDMA_CM),
            Stage::Brokered(draft) => Stage::BrokeredConnected(draft.connect(&theirs.address)?),
            #[cfg(feature = "sim")]
            Stage::Sim { queue, address, begins } => {
                let path = Path::between(&address, &theirs.address)?;
                queue.maker.connect(queue.id.unwrap_or_default(), path, begins)?;
                Stage::SimConnected(queue)
            }
            connected => connected,
        };
        Ok(Self { stage, ..self })
    }
}

impl AnyProvider {
    /// What makes the queue pairs of one of its protection domains. Once that is removed, the maker fails.
    pub fn maker_in(&self, id: ProtectionDomainId) -> Result<QueueMaker> {
        Ok(QueueMaker(match &self.0 {
            Choice::Verbs(verbs, local_ip) => Maker::Verbs(verbs.maker_in(id)?, *local_ip),
            Choice::Brokered(brokered) => Maker::Brokered(brokered.maker_in(id)?),
            #[cfg(feature = "sim")]
            Choice::Sim(adapter) => Maker::Sim(adapter.maker_in(id)?, adapter.index()),
            Choice::Shm(_) | Choice::Tcp(_) => {
                return Err(Error::Invalid("this provider is not an adapter"));
            }
        }))
    }

    /// Takes a connected queue pair that came from one of this provider's makers, unless its protection domain has
    /// been removed.
    pub fn add(&mut self, prepared: Prepared) -> Result<QueueId> {
        match (&mut self.0, prepared.stage) {
            (Choice::Verbs(verbs, _), Stage::Connected(queue)) => verbs.add(queue),
            (Choice::Brokered(brokered), Stage::BrokeredConnected(draft)) => brokered.add(draft),
            #[cfg(feature = "sim")]
            (Choice::Sim(adapter), Stage::SimConnected(mut queue)) => {
                adapter.add(queue.id.take().unwrap_or_default())
            }
            _ => Err(Error::Invalid("the queue pair is not connected, or is another provider's")),
        }
    }
}

#[cfg(test)]
mod tests {
    use hex_literal::hex;
    use proptest::prelude::*;
    use slipring_fabric::route::{Gid, GidKind};

    use super::*;

    const GOLDEN: [u8; 35] =
        hex!("03020100 06050400 00000000000000000000ffff0a000001 0807 0010 02 01 10 00  01 6869");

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
        assert_eq!(Offer { address, rdma_cm: true, invitation: b"hi" }.to_bytes(), GOLDEN);
        let read = Offer::read(&GOLDEN).unwrap();
        assert_eq!((read.address, read.rdma_cm, read.invitation), (address, true, &b"hi"[..]));
    }

    proptest! {
        #[test]
        fn fuzz_offer_is_refused_or_gives_terms_that_an_adapter_takes(
            changes in prop::collection::vec((0..GOLDEN.len(), any::<u8>()), 0..4),
            len in 30..=GOLDEN.len(),
        ) {
            let (ours, mut bytes) = (Offer::read(&GOLDEN).unwrap().address, GOLDEN);
            changes.into_iter().for_each(|(index, value)| bytes[index] = value);
            let theirs = Offer::read(&bytes[..len]);
            if let Ok(path) = theirs.and_then(|theirs| Path::between(&ours, &theirs.address)) {
                prop_assert!([256, 512, 1024, 2048, 4096].contains(&path.mtu_bytes));
                prop_assert!(path.peer.queue_number.max(path.peer.first_packet) < 1 << 24);
                prop_assert!(path.read_depth <= ours.read_depth);
            }
        }
    }
}
