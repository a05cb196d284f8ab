use std::net::IpAddr;

use super::Gid;

/// An address, and the addresses that it reaches with no router.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Subnet {
    /// The address.
    pub ip: IpAddr,
    /// How many of its leading bits the others share.
    pub prefix: u8,
}

impl Subnet {
    /// How many leading bits `other` has in common with the address, unless it is of another family.
    pub fn kinship(self, other: IpAddr) -> Option<u32> {
        let bits = |ip: IpAddr| u128::from_be_bytes(Gid::from(ip).0);
        let common = (bits(self.ip) ^ bits(other)).leading_zeros();
        (self.ip.is_ipv4() == other.is_ipv4())
            .then(|| common - if other.is_ipv4() { 96 } else { 0 })
    }

    /// Whether `other` is on it.
    pub fn contains(self, other: IpAddr) -> bool {
        self.kinship(other) >= Some(self.prefix.into())
    }
}

/// What decides whether a port is used, and with which of a peer's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortSummary {
    /// As in `mlx5_0:1`.
    pub name: String,
    /// Its GIDs, the best first. There are none while it cannot be used.
    pub subnets: Vec<Subnet>,
    /// Whether its GIDs are IP addresses, as on RoCE and iWARP.
    pub has_ip_gids: bool,
    /// The NUMA node of its adapter.
    pub numa_node: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subnet_holds_its_own_family_and_prefix_only() {
        let holds = |ip: &str, prefix, other: &str| {
            Subnet { ip: ip.parse().unwrap(), prefix }.contains(other.parse().unwrap())
        };
        assert!(holds("10.1.2.3", 24, "10.1.2.200") && !holds("10.1.2.3", 24, "10.1.3.3"));
        assert!(holds("fd00::1", 64, "fd00::ffff:2") && !holds("fd00::1", 64, "fd00:0:0:1::1"));
        assert!(holds("10.1.2.3", 0, "192.0.2.1") && !holds("10.1.2.3", 0, "::1"));
    }
}
