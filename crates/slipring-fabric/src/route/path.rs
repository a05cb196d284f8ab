use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Gid, GidKind};
use crate::{Error, Result};

/// All that a peer needs to know to connect to a queue pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    /// The queue pair's number, 24 bits.
    pub queue_number: u32,
    /// The sequence number of its first packet, 24 bits.
    pub first_packet: u32,
    /// The port's GID.
    pub gid: Gid,
    /// The GID's protocol.
    pub kind: GidKind,
    /// The port's InfiniBand LID.
    pub lid: u16,
    /// Whether the port insists on a global route header.
    pub needs_global_route: bool,
    /// The port's active MTU: a power of two from 256 to 4096.
    pub mtu_bytes: u16,
    /// How many READs and atomics it can have outstanding, in either direction.
    pub read_depth: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    queue_number: U32,
    first_packet: U32,
    gid: [u8; 16],
    lid: U16,
    mtu_bytes: U16,
    kind: u8,
    needs_global_route: u8,
    read_depth: u8,
    reserved: u8,
}

const KINDS: [GidKind; 4] = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2, GidKind::Iwarp];

impl Address {
    /// Whether a router lies between two InfiniBand ports. The peer's LID then means nothing here, and only rdma_cm can ask for
    /// the router's.
    pub fn is_across_infiniband_router(&self, peer: &Self) -> bool {
        // Bytes 4 and 5 of a routable GID hold a floating LID, which can differ within a subnet.
        let subnet = |Gid(bytes): Gid| [bytes[0], bytes[1], bytes[2], bytes[3], bytes[6], bytes[7]];
        self.kind == GidKind::InfiniBand
            && peer.kind == self.kind
            && subnet(self.gid) != subnet(peer.gid)
    }

    /// The address as it travels.
    pub fn to_bytes(&self) -> [u8; 32] {
        zerocopy::transmute!(Encoded {
            queue_number: self.queue_number.into(),
            first_packet: self.first_packet.into(),
            gid: self.gid.0,
            lid: self.lid.into(),
            mtu_bytes: self.mtu_bytes.into(),
            kind: self.kind as u8,
            needs_global_route: self.needs_global_route.into(),
            read_depth: self.read_depth,
            reserved: 0,
        })
    }

    /// Reads a peer's address.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let malformed = || Error::Invalid("the peer's queue pair address is malformed");
        let raw = Encoded::read_from_bytes(bytes).map_err(|_| malformed())?;
        Ok(Self {
            queue_number: raw.queue_number.get(),
            first_packet: raw.first_packet.get(),
            gid: Gid(raw.gid),
            kind: *KINDS.get(usize::from(raw.kind)).ok_or_else(malformed)?,
            lid: raw.lid.get(),
            needs_global_route: raw.needs_global_route != 0,
            mtu_bytes: raw.mtu_bytes.get(),
            read_depth: raw.read_depth,
        })
    }
}

/// The terms of a connection. Both ends work out the same ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The other end.
    pub peer: Address,
    /// The smaller of the two MTUs.
    pub mtu_bytes: u16,
    /// The smaller of the two READ depths.
    pub read_depth: u8,
    /// The hop limit of the global route header, if packets carry one.
    pub hop_limit: Option<u8>,
}

impl Path {
    /// Works out the terms, or says why the two cannot talk.
    pub fn between(local: &Address, peer: &Address) -> Result<Self> {
        Error::check_range("the peer's queue number", peer.queue_number, 0..=0xff_ffff)?;
        Error::check_range("the peer's packet number", peer.first_packet, 0..=0xff_ffff)?;
        if !peer.mtu_bytes.is_power_of_two() || !(256..=4096).contains(&peer.mtu_bytes) {
            let allowed = "a power of two from 256 to 4096";
            return Err(Error::setting("the peer's MTU", peer.mtu_bytes, allowed));
        }
        if local.kind != peer.kind || local.gid.ip().is_ipv4() != peer.gid.ip().is_ipv4() {
            return Err(Error::Unavailable(format!(
                "{:?} address {:?} cannot reach {:?} address {:?}; set SLIPRING_DEVICE or \
                 SLIPRING_GID so that both ends use one network",
                local.kind, local.gid, peer.kind, peer.gid
            )));
        }
        if local.is_across_infiniband_router(peer) {
            return Err(Error::Unavailable(format!(
                "{:?} and {:?} are on different InfiniBand subnets, which only rdma_cm can connect",
                local.gid, peer.gid
            )));
        }
        let global = local.kind != GidKind::InfiniBand
            || local.gid.0[..8] != peer.gid.0[..8]
            || local.needs_global_route
            || peer.needs_global_route;
        Ok(Self {
            peer: *peer,
            mtu_bytes: local.mtu_bytes.min(peer.mtu_bytes),
            read_depth: local.read_depth.min(peer.read_depth),
            hop_limit: global.then_some(255),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(ip: &str, kind: GidKind) -> Address {
        Address {
            queue_number: 17,
            first_packet: 0xab_cdef,
            gid: ip.parse::<std::net::IpAddr>().unwrap().into(),
            kind,
            lid: 3,
            needs_global_route: false,
            mtu_bytes: 4096,
            read_depth: 16,
        }
    }

    #[test]
    fn address_survives_the_wire() {
        for kind in KINDS {
            let sent = address("10.0.0.1", kind);
            assert_eq!(Address::from_bytes(&sent.to_bytes()).unwrap(), sent);
        }
        assert!(Address::from_bytes(&[0xff; 32]).is_err());
        assert!(Address::from_bytes(&[0; 31]).is_err());
    }

    #[test]
    fn both_ends_take_the_smaller_mtu_and_read_depth() {
        let a = Address { read_depth: 4, ..address("10.0.0.1", GidKind::RoceV2) };
        let b = Address { mtu_bytes: 1024, ..address("10.0.0.2", GidKind::RoceV2) };
        for path in [Path::between(&a, &b).unwrap(), Path::between(&b, &a).unwrap()] {
            assert_eq!((path.mtu_bytes, path.read_depth, path.hop_limit), (1024, 4, Some(255)));
        }
    }

    #[test]
    fn infiniband_routes_globally_only_when_it_must() {
        let here = address("fe80::1", GidKind::InfiniBand);
        let hops = |peer| Path::between(&here, &peer).unwrap().hop_limit;
        assert_eq!(hops(address("fe80::2", GidKind::InfiniBand)), None);
        assert_eq!(hops(address("fe80:0:7::2", GidKind::InfiniBand)), Some(255));
        let routed = Path::between(&here, &address("fec0::2", GidKind::InfiniBand));
        assert!(routed.unwrap_err().to_string().contains("only rdma_cm"));
        assert_eq!(hops(Address { needs_global_route: true, ..here }), Some(255));
    }

    #[test]
    fn unlike_networks_and_impossible_values_are_refused() {
        let here = address("10.0.0.1", GidKind::RoceV2);
        for peer in [
            address("fd00::1", GidKind::RoceV2),
            address("10.0.0.2", GidKind::RoceV1),
            Address { mtu_bytes: 1500, ..here },
            Address { queue_number: 1 << 24, ..here },
        ] {
            assert!(Path::between(&here, &peer).is_err(), "{peer:?}");
        }
    }
}
