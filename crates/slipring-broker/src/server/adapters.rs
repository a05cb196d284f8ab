//! What a broker needs of its host's adapters.

use std::net::IpAddr;

use slipring_fabric::route::{Address, PortSummary};
use slipring_fabric::{Depths, Error, ProtectionDomainId, Provider, QueueId, Result};
use slipring_verbs::{Port, QueueMaker, QueuePair, Settings, UnconnectedQueuePair, Verbs};

/// A host's adapters, real or imitated.
pub trait Adapters: Send + Sync + 'static {
    /// A completion queue and protection domains that no other shares.
    type Provider: Provider + 'static;
    /// Makes the queue pairs of one protection domain.
    type Maker: Clone + Send + 'static;
    /// A new queue pair. It is destroyed when it is dropped.
    type Unconnected: Send + 'static;
    /// Likewise.
    type Connected: Send + 'static;

    /// The ports that tenants may use.
    fn survey(&self) -> Result<Vec<PortSummary>>;

    /// Opens a port that the survey has, or else the one that suits `local_ip`.
    fn open(
        &self,
        port: (Option<&str>, IpAddr),
        completions: usize,
        shared_receives: bool,
    ) -> Result<(Self::Provider, Self::Maker)>;

    /// The maker for a protection domain that was added to `provider`.
    fn maker_in(_provider: &Self::Provider, _id: ProtectionDomainId) -> Result<Self::Maker> {
        Err(ProtectionDomainId::UNKNOWN)
    }

    /// Reads the port's addresses again.
    fn refresh(_maker: &Self::Maker) -> Result<()> {
        Ok(())
    }

    /// Makes a queue pair. Returns it, its address, and where it runs.
    fn prepare(maker: &Self::Maker, depths: Depths)
    -> Result<(Self::Unconnected, Address, String)>;

    /// Connects one.
    fn connect(queue: Self::Unconnected, peer: &Address) -> Result<Self::Connected>;

    /// Gives it to its provider, which still has its protection domain.
    fn add(provider: &mut Self::Provider, queue: Self::Connected) -> QueueId;
}

impl Adapters for Settings {
    type Provider = Verbs;
    type Maker = QueueMaker;
    type Unconnected = UnconnectedQueuePair;
    type Connected = QueuePair;

    fn survey(&self) -> Result<Vec<PortSummary>> {
        Port::survey(self)
    }

    fn open(
        &self,
        (name, local_ip): (Option<&str>, IpAddr),
        completions: usize,
        shared_receives: bool,
    ) -> Result<(Verbs, QueueMaker)> {
        let settings = name.into_iter().fold(self.clone(), Self::device);
        let port = Port::open(&settings, Some(local_ip))?;
        if port.wants_rdma_cm() {
            return Err(Error::Unavailable("a broker cannot connect through rdma_cm".into()));
        }
        let verbs = Verbs::within_limits(port, completions, shared_receives)?;
        let maker = verbs.maker().clone();
        Ok((verbs, maker))
    }

    fn maker_in(provider: &Verbs, id: ProtectionDomainId) -> Result<QueueMaker> {
        provider.maker_in(id)
    }

    fn refresh(maker: &QueueMaker) -> Result<()> {
        maker.refresh()
    }

    fn prepare(
        maker: &QueueMaker,
        depths: Depths,
    ) -> Result<(UnconnectedQueuePair, Address, String)> {
        let queue = maker.prepare(depths)?;
        let (address, route) = (queue.address(), queue.port().to_string());
        Ok((queue, address, route))
    }

    fn connect(queue: UnconnectedQueuePair, peer: &Address) -> Result<QueuePair> {
        queue.connect(peer)
    }

    fn add(provider: &mut Verbs, queue: QueuePair) -> QueueId {
        provider.add(queue).expect("a protection domain takes its drafts with it")
    }
}
