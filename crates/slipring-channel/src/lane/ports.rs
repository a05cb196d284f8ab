//! A host's ports: which a client uses first, and which a server pairs with each of those.
//!
//! The client offers queue pairs from its best ports, and the server answers each from a port on the same subnet.
//! So no list is exchanged, and either end can gain a port at any time. The lane's proof has the last word.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use slipring_fabric::route::{Gid, PortSummary};
use slipring_link::Spread;
use slipring_proto::wire::frame::Hints;

/// What a look at the host has found: its ports, and how far each NUMA node is from the context.
pub(crate) type Survey = (Vec<PortSummary>, BTreeMap<u32, u32>);

/// One end of a rail: a port, and the local address that picks its GID.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RailEnd {
    pub(crate) port: usize,
    pub(crate) ip: IpAddr,
}

/// What a server knows when it chooses a port for an offer.
#[derive(Debug)]
pub(crate) struct PortRequest<'a> {
    /// The GID that the offer comes from.
    pub(crate) origin: IpAddr,
    pub(crate) hints: Hints,
    /// Our end of the handshake.
    pub(crate) local_ip: IpAddr,
    /// The port of each of the channel's other lanes.
    pub(crate) in_use: Vec<usize>,
    /// How much speaks against each port, from this lane's failures there.
    pub(crate) strikes: &'a BTreeMap<usize, u32>,
}

#[derive(Debug)]
pub(crate) struct Ports {
    pub(crate) spread: Spread,
    /// Each keeps its index, and its last addresses while it is down.
    list: Vec<PortSummary>,
    down: BTreeSet<usize>,
    distances: BTreeMap<u32, u32>,
}

impl Ports {
    pub(crate) fn new(spread: Spread) -> Self {
        Self { spread, list: Vec::new(), down: BTreeSet::new(), distances: BTreeMap::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(crate) fn name(&self, port: usize) -> &str {
        &self.list[port].name
    }

    pub(crate) fn some_are_down(&self) -> bool {
        !self.down.is_empty()
    }

    pub(crate) fn knows_device(&self, name: &str) -> bool {
        self.list.iter().any(|port| device(port) == Some(name))
    }

    /// Whether they all belong to one adapter.
    pub(crate) fn share_a_device(&self) -> bool {
        self.list.windows(2).all(|pair| device(&pair[0]) == device(&pair[1]))
    }

    /// Returns whether any port has changed.
    pub(crate) fn update(&mut self, (found, distances): Survey) -> bool {
        let before =
            (self.list.clone(), std::mem::replace(&mut self.down, (0..self.list.len()).collect()));
        for port in found {
            let index =
                self.list.iter().position(|known| known.name == port.name).unwrap_or_else(|| {
                    self.down.insert(self.list.len());
                    self.list.push(port.clone());
                    self.list.len() - 1
                });
            if !port.subnets.is_empty() {
                self.down.remove(&index);
                self.list[index] = port;
            }
        }
        self.distances = distances;
        (&self.list, &self.down) != (&before.0, &before.1)
    }

    /// Those that have ever worked. A named device is tried even if it never has, so that the user learns why.
    fn usable(&self) -> impl Iterator<Item = (usize, &PortSummary)> {
        let known = |port: &&PortSummary| !port.subnets.is_empty();
        self.list.iter().enumerate().filter(move |(_, port)| {
            let siblings =
                || self.list.iter().filter(known).any(|other| device(other) == device(port));
            known(port) || self.spread.named && !siblings()
        })
    }

    /// Lower is better: one that works, that is known to reach the peer, that has been given an address, and that is
    /// near unless it was named.
    fn rank(&self, index: usize, local_ip: IpAddr) -> (bool, bool, bool, u32) {
        let port = &self.list[index];
        let bare = port.has_ip_gids
            && port.subnets.iter().all(|subnet| Gid::from(subnet.ip).is_link_local());
        let distance = port
            .numa_node
            .filter(|_| !self.spread.named)
            .and_then(|node| self.distances.get(&node));
        (
            self.down.contains(&index),
            !has(port, local_ip),
            bare,
            distance.copied().unwrap_or(u32::MAX),
        )
    }

    /// On RoCE and iWARP the address is the port's own. On InfiniBand it is the handshake's, where rdma_cm listens.
    fn site(&self, index: usize, wanted: Option<IpAddr>, local_ip: IpAddr) -> RailEnd {
        let port = &self.list[index];
        let own = wanted
            .or(has(port, local_ip).then_some(local_ip))
            .or(port.subnets.first().map(|best| best.ip));
        RailEnd {
            port: index,
            ip: own.filter(|_| port.has_ip_gids).unwrap_or(local_ip).to_canonical(),
        }
    }

    /// A client's ports, the best first.
    pub(crate) fn ranked(&self, local_ip: IpAddr) -> Vec<RailEnd> {
        let mut ports = Vec::from_iter(self.usable().map(|(index, _)| index));
        ports.sort_by_key(|&index| self.rank(index, local_ip));
        ports.into_iter().map(|index| self.site(index, None, local_ip)).collect()
    }

    /// The server's port for an offer.
    pub(crate) fn answer(&self, request: &PortRequest<'_>) -> Result<RailEnd, String> {
        let PortRequest { origin, hints, local_ip, ref in_use, strikes } = *request;
        let users = |index| in_use.iter().filter(|&&port| port == index).count();
        let has_room =
            self.usable().filter(|(index, _)| users(*index) > 0).count() < self.spread.rails;
        let choices = self.usable().map(|(index, port)| {
            let neighbours = port.subnets.iter().filter(|subnet| subnet.contains(origin));
            let beside = neighbours.min_by_key(|subnet| subnet.ip != local_ip.to_canonical());
            let (down, unproven, bare, distance) = self.rank(index, local_ip);
            // How likely it is to reach the client. On its RoCE subnet every port does, so a free one is best.
            let (crowd, kinship, unlike) = match (port.has_ip_gids, beside) {
                (true, Some(_)) => (users(index), None, false),
                (true, None) => (
                    0,
                    port.subnets.iter().filter_map(|subnet| subnet.kinship(origin)).max(),
                    false,
                ),
                (false, _) => (0, None, index != usize::from(hints.ordinal)),
            };
            let health = (down, beside.is_none(), strikes.get(&index));
            let fitness = (crowd, unproven, bare, Reverse(kinship), unlike, users(index), distance);
            ((health, fitness), index, beside.map(|subnet| subnet.ip))
        });
        let mut reachable =
            choices.filter(|(_, _, beside)| hints.insists || beside.is_some()).peekable();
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

fn device(port: &PortSummary) -> Option<&str> {
    port.name.split(':').next()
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
            (port.name, port.has_ip_gids, port.numa_node) = (index.to_string(), true, Some(*node));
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

    fn request(origin: &str, in_use: &[usize]) -> PortRequest<'static> {
        static NONE: BTreeMap<usize, u32> = BTreeMap::new();
        PortRequest {
            origin: ip(origin),
            hints: Hints::default(),
            local_ip: ip("192.0.2.1"),
            in_use: in_use.into(),
            strikes: &NONE,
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
            Options::default().rails(2),
            &[("10.0.0.1", 0), ("10.0.7.1 10.0.0.2", 1), ("10.0.1.1", 2)],
        );
        assert_eq!(
            ports.answer(&request("10.0.0.9", &[])),
            Ok(RailEnd { port: 1, ip: ip("10.0.0.2") })
        );
        assert_eq!(ports.answer(&request("10.0.0.9", &[1])).unwrap().port, 0);
        assert_eq!(
            ports
                .answer(&PortRequest { strikes: &[(1, 1)].into(), ..request("10.0.0.9", &[]) })
                .unwrap()
                .port,
            0
        );
        assert_eq!(ports.answer(&request("10.0.1.9", &[1])).unwrap().port, 2);
        assert_eq!(
            ports.answer(&request("10.0.1.9", &[0, 1])).unwrap_err(),
            "the limit on rails is 2"
        );
    }

    #[test]
    fn offer_from_another_subnet_is_routed_only_if_it_insists() {
        let ports = ports(Options::default(), &[("10.1.0.1", 1), ("10.2.0.1", 0)]);
        assert!(
            ports.answer(&request("10.2.9.9", &[])).unwrap_err().contains("subnet of 10.2.9.9")
        );
        // A second queue pair goes the same way, not to a free port that leads elsewhere.
        let hints = Hints { insists: true, ordinal: 0 };
        assert_eq!(
            ports.answer(&PortRequest { hints, ..request("10.2.9.9", &[1]) }).unwrap().port,
            1
        );
    }

    #[test]
    fn port_that_has_gone_down_or_has_no_address_of_its_own_comes_last() {
        let mut ports =
            ports(Options::default(), &[("10.0.0.1", 1), ("fe80::1", 1), ("10.0.0.2", 2)]);
        let mut found = ports.list.clone();
        found[0].subnets.clear();
        assert!(ports.update((found, BTreeMap::new())) && ports.some_are_down());
        assert!(ports.ranked(ip("10.0.0.1")).iter().map(|site| site.port).eq([2, 1, 0]));
        assert_eq!(ports.answer(&request("10.0.0.9", &[2])).unwrap().port, 2);
    }

    #[test]
    fn infiniband_port_is_paired_with_the_one_in_the_same_place() {
        let mut ports =
            ports(Options::default(), &[("fe80::1", 1), ("fe80::2", 2), ("fe80::3", 0)]);
        ports.list.iter_mut().for_each(|port| port.has_ip_gids = false);
        let hints = Hints { insists: false, ordinal: 1 };
        assert_eq!(
            ports.answer(&PortRequest { hints, ..request("fe80::9", &[]) }).unwrap().port,
            1
        );
    }
}
