//! Opening an adapter, be it the host's own, a broker's or a simulated one.

use std::net::IpAddr;
use std::sync::Arc;

use slipring_broker::tenant;
use slipring_fabric::route::PortSummary;
use slipring_fabric::setup::{MakeQueue, Offer, Prepared};
use slipring_fabric::{Depths, ProtectionDomainId, Provider, QueueId, Result};
use slipring_verbs::{Device, Port, Verbs};

use crate::provider::Backend;
use crate::{AnyProvider, Options};

/// How much an adapter's provider holds.
#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    /// Entries in its completion queue, unless the device allows fewer.
    pub completions: usize,
    /// Whether its protection domains have shared receive queues, if the device allows. That of the first is half that deep.
    pub shared_receives: bool,
    /// Queue pairs kept for use again, over all its protection domains.
    pub cached_queues: usize,
}

/// Makes the queue pairs of one protection domain of a provider, on any thread. Its calls can block.
#[derive(Debug, Clone)]
pub struct QueueMaker(Arc<dyn MakeQueue>);

impl QueueMaker {
    /// Describes each port that `options` allow. It fails if none can be used.
    pub fn survey(options: &Options) -> Result<Vec<PortSummary>> {
        options.survey()
    }

    /// The names of the host's own devices. There are none if `options` use a broker's.
    pub fn device_names(options: &Options) -> Vec<String> {
        if options.broker.is_some() { Vec::new() } else { Device::names().unwrap_or_default() }
    }

    /// The GID that an offer comes from.
    pub fn origin(offer: &[u8]) -> Result<IpAddr> {
        Offer::from_bytes(offer).map(|offer| offer.address.gid.ip())
    }

    /// Opens the adapter that `options` name, or else the one that suits `local_ip`.
    pub fn open(options: &Options, local_ip: IpAddr, sizes: Sizes) -> Result<(AnyProvider, Self)> {
        let Sizes { completions, shared_receives, cached_queues } = sizes;
        let provider = AnyProvider(if let Some(path) = &options.broker {
            let port = (options.port_names()?.into_iter().next(), local_ip);
            Backend::Brokered(tenant::open(path, port, completions, shared_receives)?.into())
        } else {
            let port = Port::open(&options.verbs, Some(local_ip))?;
            let verbs = Verbs::within_limits(port, completions, shared_receives)?;
            Backend::Verbs(verbs.with_queue_cache(cached_queues).into())
        });
        let maker = provider.maker_in(ProtectionDomainId::FIRST)?;
        Ok((provider, maker))
    }

    /// The same for a simulated adapter.
    #[cfg(feature = "sim")]
    pub fn simulated(adapter: slipring_soft::sim::Adapter) -> (AnyProvider, Self) {
        let maker = Self(Arc::new(adapter.maker()));
        (AnyProvider(Backend::Sim(adapter.into())), maker)
    }

    /// Reads the port's addresses again, which a flapping link may have changed.
    pub fn refresh(&self) -> Result<()> {
        self.0.refresh()
    }

    /// How many queue pairs wait to be used again, in all of the provider's protection domains.
    pub fn cached(&self) -> usize {
        self.0.cached()
    }

    /// Makes a queue pair. The end that answers gives the peer's offer.
    pub fn prepare(&self, depths: Depths, answering: Option<&[u8]>) -> Result<Prepared> {
        self.0.make_queue(depths, answering.map(Offer::from_bytes).transpose()?.as_ref())
    }
}

impl AnyProvider {
    /// What makes the queue pairs of one of its protection domains. Once that is removed, the maker fails.
    pub fn maker_in(&self, id: ProtectionDomainId) -> Result<QueueMaker> {
        self.queue_maker(id).map(QueueMaker)
    }

    /// Takes a connected queue pair that came from one of this provider's makers, unless its protection domain has
    /// been removed.
    pub fn add(&mut self, prepared: Prepared) -> Result<QueueId> {
        self.add_queue(prepared)
    }
}
