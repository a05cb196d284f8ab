//! Which ports this host has, and on which subnets.

use if_addrs::IfAddr;
use slipring_fabric::route::{PortSummary, Subnet};

use crate::port::explain;
use crate::{GidEntry, GidKind, Port, Result, Settings};

/// The length of an InfiniBand subnet's prefix.
const INFINIBAND_PREFIX: u8 = 64;

impl Port {
    /// Describes each port that `settings` allow. It fails if none can be used.
    #[doc(hidden)]
    pub fn survey(settings: &Settings) -> Result<Vec<PortSummary>> {
        let ports = Vec::from_iter(Self::each(settings, None)?);
        if ports.iter().all(|(_, port)| port.is_err()) {
            return Err(explain(settings, &ports));
        }
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let known = Vec::from_iter(interfaces.map(|interface| match interface.addr {
            IfAddr::V4(address) => Subnet { ip: address.ip.into(), prefix: address.prefixlen },
            IfAddr::V6(address) => Subnet { ip: address.ip.into(), prefix: address.prefixlen },
        }));
        let summaries = ports.into_iter().map(|(name, port)| {
            let mut summary = port.map(|port| port.summarize(&known)).unwrap_or_default();
            summary.name = name;
            summary
        });
        Ok(summaries.collect())
    }

    fn summarize(&self, known: &[Subnet]) -> PortSummary {
        let (best, mut summary) = (self.gid().entry, PortSummary::default());
        (summary.roce, summary.numa_node) =
            (best.kind != GidKind::InfiniBand, self.device().numa_node());
        let free = summary.roce && self.settings.gid_index_of(self.device().name()).is_none();
        let others = free.then(|| self.device().gid_table(self.number()).ok()).flatten();
        let others =
            others.into_iter().flatten().filter(|row| row.kind == best.kind && *row != best);
        let subnet = |row: GidEntry| {
            let ip = row.gid.ip();
            let alone = if ip.is_ipv4() { 32 } else { 128 };
            let prefix = if summary.roce { alone } else { INFINIBAND_PREFIX };
            known.iter().copied().find(|subnet| subnet.ip == ip).unwrap_or(Subnet { ip, prefix })
        };
        summary.subnets = std::iter::once(best).chain(others).map(subnet).collect();
        summary
    }
}
