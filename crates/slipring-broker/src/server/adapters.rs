//! What a broker needs of its host's adapters.

use std::net::IpAddr;

use slipring_fabric::route::PortSummary;
use slipring_fabric::{Error, Provider, Result};
use slipring_verbs::{Port, Settings, Verbs};

/// A host's adapters, real or imitated.
pub trait Adapters: Send + Sync + 'static {
    /// A completion queue and protection domains that no other shares.
    type Provider: Provider + 'static;

    /// The ports that tenants may use.
    fn survey(&self) -> Result<Vec<PortSummary>>;

    /// Opens a port that the survey has, or else the one that suits `local_ip`.
    fn open(
        &self,
        port: (Option<&str>, IpAddr),
        completions: usize,
        shared_receives: bool,
    ) -> Result<Self::Provider>;
}

impl Adapters for Settings {
    type Provider = Verbs;

    fn survey(&self) -> Result<Vec<PortSummary>> {
        Port::survey(self)
    }

    fn open(
        &self,
        (name, local_ip): (Option<&str>, IpAddr),
        completions: usize,
        shared_receives: bool,
    ) -> Result<Verbs> {
        let settings = name.map_or_else(|| self.clone(), |name| self.clone().device(name));
        let port = Port::open(&settings, Some(local_ip))?;
        if port.wants_rdma_cm() {
            return Err(Error::Unavailable("a broker cannot connect through rdma_cm".into()));
        }
        Verbs::within_limits(port, completions, shared_receives)
    }
}
