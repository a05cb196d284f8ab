use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use crate::{Error, Result};

/// The address of a port. On RoCE and iWARP it is an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that it spells.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether no router forwards it.
    pub fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.ip())
    }
}

/// The protocol that a GID speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE in Ethernet frames, which routers do not forward.
    RoceV1,
    /// RoCE in UDP.
    RoceV2,
    /// RDMA over TCP.
    Iwarp,
}

/// One row of a port's GID table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GidEntry {
    /// Its place in the table, which may have gaps.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// Its protocol.
    pub kind: GidKind,
    /// Whether a network interface that this process can see has that address.
    pub local: bool,
}

impl GidEntry {
    /// The IP address at which the port is reached, on RoCE and iWARP.
    pub fn ip(&self) -> Option<IpAddr> {
        match self.kind {
            GidKind::InfiniBand => None,
            GidKind::RoceV1 | GidKind::RoceV2 => Some(self.gid.ip()),
            // A port whose interface has no address here has only its hardware's identifier.
            GidKind::Iwarp => self.local.then(|| self.gid.ip()),
        }
    }
}

/// What the caller knows about the right GID.
#[derive(Debug, Clone, Copy, Default)]
pub struct GidHints {
    /// Use this index or fail.
    pub index: Option<u8>,
    /// A local address that is known to reach the peer.
    pub reaches_peer: Option<IpAddr>,
}

/// A GID, and why it was chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidChoice {
    /// The chosen row.
    pub entry: GidEntry,
    /// The reason, for people.
    pub reason: &'static str,
}

impl fmt::Display for GidChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} ({:?}): {}", self.entry.index, self.entry.gid, self.reason)
    }
}

/// Picks the GID that is most likely to reach a peer.
///
/// In order of weight it prefers RoCE v2, the address known to reach the peer, a routable address,
/// one of this network namespace, IPv4, and a low index. Private addresses are routable.
pub fn choose_gid(table: &[GidEntry], hints: GidHints) -> Result<GidChoice> {
    let mut entries = table.iter().copied().filter(|entry| entry.gid != Gid::default());
    if let Some(index) = hints.index {
        let known: Vec<u8> = entries.clone().map(|entry| entry.index).collect();
        return match entries.find(|entry| entry.index == index) {
            Some(entry) => Ok(GidChoice { entry, reason: "set by the user" }),
            None => Err(Error::setting("gid_index", index, format_args!("one of {known:?}"))),
        };
    }
    let reaches_peer =
        |entry: &GidEntry| hints.reaches_peer.map(|ip| ip.to_canonical()) == Some(entry.gid.ip());
    let best = entries.max_by_key(|entry| {
        let (v2, routable) = (entry.kind == GidKind::RoceV2, !entry.gid.is_link_local());
        let ipv4 = entry.gid.ip().is_ipv4();
        (v2, reaches_peer(entry), routable, entry.local, ipv4, Reverse(entry.index))
    });
    let entry = best.ok_or_else(|| {
        Error::Unavailable("the port has no GID; give its network interface an address".into())
    })?;
    let reason = match entry.kind {
        GidKind::Iwarp if entry.local => "iWARP, an address of the port's interface",
        GidKind::InfiniBand | GidKind::Iwarp => "the port's own identifier",
        GidKind::RoceV1 => "RoCE v1, since the port has no v2 address",
        GidKind::RoceV2 if reaches_peer(&entry) => "RoCE v2, the address that reaches the peer",
        GidKind::RoceV2 if entry.gid.is_link_local() => "RoCE v2, link-local for want of another",
        GidKind::RoceV2 if entry.local => "RoCE v2, routable, on a local interface",
        GidKind::RoceV2 => "RoCE v2, routable",
    };
    Ok(GidChoice { entry, reason })
}

#[cfg(test)]
mod tests {
    use super::GidKind::{RoceV1, RoceV2};
    use super::*;

    fn row(index: u8, ip: &str, kind: GidKind, local: bool) -> GidEntry {
        GidEntry { index, gid: ip.parse::<IpAddr>().unwrap().into(), kind, local }
    }

    fn chosen(table: &[GidEntry], hints: GidHints) -> u8 {
        choose_gid(table, hints).unwrap().entry.index
    }

    #[test]
    fn private_ipv4_beats_link_local_and_says_why() {
        let table = [row(0, "fe80::1", RoceV2, true), row(1, "10.3.0.7", RoceV2, true)];
        let choice = choose_gid(&table, GidHints::default()).unwrap();
        assert_eq!(choice.to_string(), "GID 1 (10.3.0.7): RoCE v2, routable, on a local interface");
    }

    #[test]
    fn sparse_table_yields_the_address_of_this_namespace() {
        let table = [row(3, "10.0.0.3", RoceV2, false), row(7, "10.0.0.7", RoceV2, true)];
        assert_eq!(chosen(&table, GidHints::default()), 7);
        assert_eq!(chosen(&table, GidHints { index: Some(3), reaches_peer: None }), 3);
    }

    #[test]
    fn address_that_reaches_the_peer_wins_among_local_ones() {
        let table = [
            row(2, "10.0.0.7", RoceV1, true),
            row(3, "10.0.0.3", RoceV2, true),
            row(7, "10.0.0.7", RoceV2, true),
        ];
        let reaches_peer = "::ffff:10.0.0.7".parse().ok();
        assert_eq!(chosen(&table, GidHints { index: None, reaches_peer }), 7);
    }

    #[test]
    fn ipv6_only_port_uses_its_unique_local_address() {
        let table = [
            row(0, "fe80::1", RoceV1, true),
            row(1, "fe80::1", RoceV2, true),
            row(2, "fd12::1", RoceV2, true),
        ];
        assert_eq!(chosen(&table, GidHints::default()), 2);
    }

    #[test]
    fn empty_rows_are_never_chosen() {
        let table = [row(0, "::", RoceV2, true), row(4, "fe80::1", RoceV1, true)];
        assert_eq!(chosen(&table, GidHints::default()), 4);
        let error = choose_gid(&table, GidHints { index: Some(0), reaches_peer: None });
        assert_eq!(error.unwrap_err().to_string(), "gid_index is 0, but must be one of [4]");
        assert!(choose_gid(&table[..1], GidHints::default()).is_err());
    }
}
