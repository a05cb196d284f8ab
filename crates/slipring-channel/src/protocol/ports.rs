//! A host's ports: which a client uses first, and which a server pairs with each of those.
//!
//! The client offers queue pairs from its best ports, and the server answers each from a port on the same subnet.
//! So no list is exchanged, and either end can gain a port at any time. The lane's proof has the last word.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use slipring_fabric::route::PortSummary;
use slipring_link::Spread;

/// What a look at the host has found: its ports, and how far each NUMA node is from the context.
pub(crate) type Survey = (Vec<PortSummary>, BTreeMap<u32, u32>);

/// One end of a rail: a port, and the local address that picks its GID.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Site {
    pub(crate) port: usize,
    pub(crate) ip: IpAddr,
}

/// What a server knows when it chooses a port for an offer.
#[derive(Debug)]
pub(crate) struct Wish {
    /// The GID that the offer comes from.
    pub(crate) origin: IpAddr,
    /// Any port may be tried if none shares its subnet.
    pub(crate) insists: bool,
    /// Our end of the handshake.
    pub(crate) local_ip: IpAddr,
    /// The port of each of the channel's other lanes, and the one on which this lane has just failed.
    pub(crate) in_use: Vec<usize>,
    pub(crate) failed: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Ports {
    pub(crate) spread: Spread,
    /// Each keeps its index, and its last addresses while it is down.
    list: Vec<PortSummary>,
    distances: BTreeMap<u32, u32>,
}

impl Ports {
    pub(crate) fn new(spread: Spread) -> Self {
        Self { spread, list: Vec::new(), distances: BTreeMap::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(crate) fn name(&self, port: usize) -> &str {
        &self.list[port].name
    }

    /// Whether some port has never been seen to work.
    pub(crate) fn has_dormant(&self) -> bool {
        self.list.iter().any(|port| port.subnets.is_empty())
    }

    /// Returns whether any port has changed.
    pub(crate) fn update(&mut self, (found, distances): Survey) -> bool {
        let before = self.list.clone();
        for port in found {
            match self.list.iter_mut().find(|known| known.name == port.name) {
                Some(_) if port.subnets.is_empty() => {}
                Some(known) => *known = port,
                None => self.list.push(port),
            }
        }
        self.distances = distances;
        self.list != before
    }

    /// A port that was named is tried even if it is down, so that the user learns why.
    fn usable(&self) -> impl Iterator<Item = (usize, &PortSummary)> {
        self.list
            .iter()
            .enumerate()
            .filter(|(_, port)| self.spread.named || !port.subnets.is_empty())
    }

    /// Lower is better: one that works, that is known to reach the peer, and that is near unless it was named.
    fn rank(&self, port: &PortSummary, local_ip: IpAddr) -> (bool, bool, u32) {
        let distance = port
            .numa_node
            .filter(|_| !self.spread.named)
            .and_then(|node| self.distances.get(&node));
        (port.subnets.is_empty(), !has(port, local_ip), distance.copied().unwrap_or(u32::MAX))
    }

    /// On RoCE the address is the port's own. Elsewhere it is the handshake's, where rdma_cm listens.
    fn site(&self, index: usize, wanted: Option<IpAddr>, local_ip: IpAddr) -> Site {
        let port = &self.list[index];
        let own = wanted
            .or(has(port, local_ip).then_some(local_ip))
            .or(port.subnets.first().map(|best| best.ip));
        Site { port: index, ip: own.filter(|_| port.roce).unwrap_or(local_ip).to_canonical() }
    }

    /// A client's ports, the best first.
    pub(crate) fn ranked(&self, local_ip: IpAddr) -> Vec<Site> {
        let mut ports = Vec::from_iter(self.usable());
        ports.sort_by_key(|(_, port)| self.rank(port, local_ip));
        ports.into_iter().map(|(index, _)| self.site(index, None, local_ip)).collect()
    }

    /// The server's port for an offer.
    pub(crate) fn answer(&self, wish: &Wish) -> Result<Site, String> {
        let Wish { origin, insists, local_ip, ref in_use, failed } = *wish;
        let users = |index| in_use.iter().filter(|&&port| port == index).count();
        let has_room =
            self.usable().filter(|(index, _)| users(*index) > 0).count() < self.spread.rails;
        let choices = self.usable().map(|(index, port)| {
            let neighbours = port.subnets.iter().filter(|subnet| subnet.contains(origin));
            let beside = neighbours.min_by_key(|subnet| subnet.ip != local_ip.to_canonical());
            let kinship = port.subnets.iter().map(|subnet| subnet.kinship(origin)).max();
            let (down, unproven, distance) = self.rank(port, local_ip);
            // Within one subnet, the addresses say nothing about the way.
            let kinship = Reverse(kinship.filter(|_| beside.is_none()));
            let spent = (users(index), failed == Some(index));
            (
                (beside.is_none(), down, spent, unproven, kinship, distance),
                index,
                beside.map(|subnet| subnet.ip),
            )
        });
        let mut reachable = choices.filter(|(_, _, beside)| insists || beside.is_some()).peekable();
        if reachable.peek().is_none() {
            return Err(format!(
                "no port is on the subnet of {origin}; to route, list ports in SLIPRING_DEVICE"
            ));
        }
        let best = reachable.filter(|(_, index, _)| has_room || users(*index) > 0).min();
        let (_, index, beside) =
            best.ok_or(format!("the limit on rails is {}", self.spread.rails))?;
        Ok(self.site(index, beside, local_ip))
    }
}

fn has(port: &PortSummary, ip: IpAddr) -> bool {
    port.subnets.iter().any(|subnet| subnet.ip == ip.to_canonical())
}

#[cfg(test)]
mod tests {
    use slipring_fabric::route::Subnet;
    use slipring_link::Options;

    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    /// Each port is its addresses and its node. Node 1 is the context's.
    fn ports(options: Options, list: &[(&str, u32)]) -> Ports {
        let found = list.iter().enumerate().map(|(index, (addresses, node))| {
            let mut port = PortSummary::default();
            (port.name, port.roce, port.numa_node) = (index.to_string(), true, Some(*node));
            port.subnets = addresses
                .split_whitespace()
                .map(|text| Subnet { ip: ip(text), prefix: 24 })
                .collect();
            port
        });
        let mut ports = Ports::new(options.spread());
        ports.update((found.collect(), [(0, 21), (1, 10), (2, 32)].into()));
        ports
    }

    fn wish(origin: &str, in_use: &[usize]) -> Wish {
        Wish {
            origin: ip(origin),
            insists: false,
            local_ip: ip("192.0.2.1"),
            in_use: in_use.into(),
            failed: None,
        }
    }

    #[test]
    fn client_prefers_the_handshakes_port_and_then_the_nearest_unless_they_are_named() {
        let list =
            [("10.0.0.1", 2), ("", 1), ("10.0.2.1", 0), ("10.0.3.1", 1), ("10.0.4.1 10.0.5.1", 2)];
        let order = |options, local| {
            Vec::from_iter(ports(options, &list).ranked(ip(local)).iter().map(|s| s.port))
        };
        assert_eq!(order(Options::default(), "192.0.2.1"), [3, 2, 0, 4]);
        assert_eq!(order(Options::default(), "::ffff:10.0.5.1"), [4, 3, 2, 0]);
        assert_eq!(
            order(Options::default().verbs(|verbs| verbs.device("a,b")), "192.0.2.1"),
            [0, 2, 3, 4, 1]
        );
        assert_eq!(ports(Options::default(), &list).ranked(ip("10.0.5.1"))[0].ip, ip("10.0.5.1"));
    }

    #[test]
    fn server_answers_on_the_offers_subnet_from_its_nearest_free_port() {
        let ports = ports(
            Options::default(),
            &[("10.0.0.1", 0), ("10.0.7.1 10.0.0.2", 1), ("10.0.1.1", 2)],
        );
        assert_eq!(ports.answer(&wish("10.0.0.9", &[])), Ok(Site { port: 1, ip: ip("10.0.0.2") }));
        assert_eq!(ports.answer(&wish("10.0.0.9", &[1])).unwrap().port, 0);
        assert_eq!(
            ports.answer(&Wish { failed: Some(1), ..wish("10.0.0.9", &[]) }).unwrap().port,
            0
        );
        assert_eq!(ports.answer(&wish("10.0.1.9", &[1])).unwrap().port, 2);
        assert_eq!(
            ports.answer(&wish("10.0.1.9", &[0, 1])).unwrap_err(),
            "the limit on rails is 2"
        );
    }

    #[test]
    fn offer_from_another_subnet_is_routed_only_if_it_insists() {
        let ports = ports(Options::default(), &[("10.1.0.1", 1), ("10.2.0.1", 0)]);
        assert!(ports.answer(&wish("10.2.9.9", &[])).unwrap_err().contains("subnet of 10.2.9.9"));
        assert_eq!(ports.answer(&Wish { insists: true, ..wish("10.2.9.9", &[]) }).unwrap().port, 1);
    }
}
