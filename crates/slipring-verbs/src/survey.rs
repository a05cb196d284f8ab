//! Which ports this host has, on which subnets, and the choice among them.

use std::net::IpAddr;

use if_addrs::IfAddr;
use slipring_fabric::route::{PortSummary, Subnet};

use crate::{Device, Error, GidEntry, Port, Result, Settings, trial};

/// The length of an InfiniBand subnet's prefix.
const INFINIBAND_PREFIX: u8 = 64;

/// Says why none of `ports` can be used.
fn explain(settings: &Settings, ports: &[(String, Result<Port>)]) -> Error {
    if let (Some(_), [(_, Err(error))]) = (&settings.device, ports) {
        return error.clone();
    }
    let problems =
        ports.iter().filter_map(|(name, port)| Some(format!("{name}: {}", port.as_ref().err()?)));
    let text = Vec::from_iter(problems).join("; ");
    Error::Unavailable(if text.is_empty() { "this host has no RDMA device".into() } else { text })
}

impl Port {
    /// Opens the port that `settings` name, or else the best one.
    ///
    /// `reaches_peer` is a local address known to reach the peer, such as that of a TCP connection
    /// to it. The best port has that address; failing that, it is the first that is active.
    pub fn open(settings: &Settings, reaches_peer: Option<IpAddr>) -> Result<Self> {
        let mut ports = Vec::new();
        for (name, port) in Self::each(settings, reaches_peer)? {
            match port {
                Ok(port) if port.has_address(reaches_peer) => return Ok(port),
                port => ports.push((name, port)),
            }
        }
        let usable = ports.iter().find_map(|(_, port)| port.as_ref().ok());
        usable.cloned().ok_or_else(|| explain(settings, &ports))
    }

    /// Tries each port that `settings` allow, and gives it with its name.
    fn each(
        settings: &Settings,
        reaches_peer: Option<IpAddr>,
    ) -> Result<impl Iterator<Item = (String, Result<Self>)>> {
        settings.check()?;
        let mut wanted = settings.ports()?;
        if wanted.is_empty() {
            wanted.extend(Device::names()?.into_iter().map(|name| (name, None)));
        }
        Ok(wanted.into_iter().flat_map(move |(name, number)| {
            let device = Device::open(&name);
            let count = device.as_ref().map_or(1, |device| device.limits().port_count);
            number.map_or(1..=count, |number| number..=number).map(move |number| {
                let device = device.as_ref().map_err(Error::clone);
                let port = device
                    .and_then(|device| Self::on(device, number, settings, reaches_peer))
                    .and_then(|port| trial::check_reliable_connections(&port).map(|()| port));
                (format!("{name}:{number}"), port)
            })
        }))
    }

    fn has_address(&self, ip: Option<IpAddr>) -> bool {
        ip.is_none_or(|ip| ip.to_canonical() == self.gid().entry.gid.ip())
    }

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
        (summary.has_ip_gids, summary.numa_node) = (best.ip().is_some(), self.device().numa_node());
        let free =
            summary.has_ip_gids && self.settings.gid_index_of(self.device().name()).is_none();
        let others = free.then(|| self.device().gid_table(self.number()).ok()).flatten();
        let others =
            others.into_iter().flatten().filter(|row| row.kind == best.kind && *row != best);
        let subnet = |row: GidEntry| {
            let ip = row.gid.ip();
            let alone = if ip.is_ipv4() { 32 } else { 128 };
            let prefix = if summary.has_ip_gids { alone } else { INFINIBAND_PREFIX };
            known.iter().copied().find(|subnet| subnet.ip == ip).unwrap_or(Subnet { ip, prefix })
        };
        summary.subnets = std::iter::once(best).chain(others).map(subnet).collect();
        summary
    }
}
