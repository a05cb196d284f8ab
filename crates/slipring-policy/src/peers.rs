//! Sets of peers.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use slipring_fabric::route::Subnet;
use slipring_fabric::{Error, Result};

/// One address, such as `10.0.0.7`, or a subnet, such as `10.0.0.0/24` or `fd00::/8`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Peers(Subnet);

fn width(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { 32 } else { 128 }
}

impl Peers {
    /// The length of its prefix, if it holds `ip`.
    pub(crate) fn fit(self, ip: IpAddr) -> Option<u8> {
        self.0.contains(ip.to_canonical()).then_some(self.0.prefix)
    }
}

impl FromStr for Peers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = |text: &str| {
            let (ip, prefix) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
            let written: IpAddr = ip.parse().ok()?;
            let prefix = prefix.map_or(Some(width(written)), |prefix| prefix.parse().ok())?;
            // A GID shows an IPv4 address as ::ffff:10.0.0.7.
            let ip = written.to_canonical();
            let prefix = prefix.checked_sub(width(written) - width(ip))?;
            (prefix <= width(ip)).then_some(Self(Subnet { ip, prefix }))
        };
        let allowed = "an IP address or a subnet, such as 10.0.0.7 or 10.0.0.0/24";
        read(text.trim()).ok_or_else(|| Error::setting("a peer", format_args!("{text:?}"), allowed))
    }
}

impl fmt::Display for Peers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Subnet { ip, prefix } = self.0;
        if prefix == width(ip) { ip.fmt(f) } else { write!(f, "{ip}/{prefix}") }
    }
}

impl TryFrom<String> for Peers {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Peers> for String {
    fn from(peers: Peers) -> Self {
        peers.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapped_addresses_are_their_ipv4_ones() {
        let peers: Peers = "::ffff:10.0.0.0/120".parse().unwrap();
        assert_eq!(peers.to_string(), "10.0.0.0/24");
        assert_eq!(peers.fit("::ffff:10.0.0.9".parse().unwrap()), Some(24));
        for text in ["", "host", "10.0.0.0/33", "10.0.0.0/", "10.0.0.1:80", "::ffff:10.0.0.0/8"] {
            assert!(text.parse::<Peers>().is_err(), "{text}");
        }
    }
}
