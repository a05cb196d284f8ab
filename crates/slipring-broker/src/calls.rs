//! What a tenant asks on its sockets, and the answers.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use slipring_fabric::route::{Address, PortSummary, Subnet};
use slipring_fabric::setup::Offer;
use slipring_fabric::{Capabilities, Error};

pub(crate) const VERSION: u32 = 2;
/// The deepest completion queue that a tenant gets.
pub(crate) const MAX_COMPLETIONS: usize = 1 << 14;

/// A connection's first packet. The rest is read only if the version is known.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello<T> {
    pub(crate) version: u32,
    #[serde(rename = "wish")]
    pub(crate) purpose: T,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Gives a [`Port`] for each.
    Survey,
    /// Comes with the log of requests. Gives [`WireCapabilities`], the log of events, the doorbell, and the socket for [`SetupCall`].
    Open(OpenRequest),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct OpenRequest {
    /// A device or a port. With none, the broker chooses.
    pub(crate) port: Option<String>,
    pub(crate) local_ip: IpAddr,
    pub(crate) completions: usize,
    pub(crate) shared_receives: bool,
}

/// Carried out behind all the requests that are in the log.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    Drain,
    /// The tenant chooses its number. That of the first protection domain is zero.
    AddProtectionDomain(u64),
    RemoveProtectionDomain(u64),
    /// Comes with the file. Gives the region's number, key and address.
    Register {
        protection_domain: u64,
        offset: usize,
        len: usize,
        access: u32,
    },
    Deregister(u16),
    /// Takes a connected queue pair, and gives its queue pair's name.
    Add(usize),
    Destroy(u64),
}

/// Carried out on a thread of its own, since it can block for a second.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SetupCall {
    Refresh,
    /// Gives a pending queue pair's number, its [`WireOffer`] and its route.
    Prepare {
        protection_domain: u64,
        send: usize,
        receive: usize,
        /// The end that answers gives the peer's offer.
        answering: Option<WireOffer>,
    },
    Connect {
        #[serde(rename = "draft")]
        pending: usize,
        peer: WireOffer,
    },
    Discard(usize),
}

/// What passes through a broker of an [`Offer`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WireOffer {
    address: [u8; 32],
    partition_key: u16,
}

impl TryFrom<&Offer> for WireOffer {
    type Error = Error;

    fn try_from(offer: &Offer) -> Result<Self, Error> {
        if offer.rdma_cm {
            return Err(Error::Invalid(
                "the connection needs rdma_cm, which a broker does not have",
            ));
        }
        Ok(Self { address: offer.address.to_bytes(), partition_key: offer.partition_key })
    }
}

impl TryFrom<WireOffer> for Offer {
    type Error = Error;

    fn try_from(WireOffer { address, partition_key }: WireOffer) -> Result<Self, Error> {
        Ok(Self { partition_key, ..Address::from_bytes(&address)?.into() })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Port {
    name: String,
    subnets: Vec<(IpAddr, u8)>,
    roce: bool,
    numa_node: Option<u32>,
}

impl From<PortSummary> for Port {
    fn from(PortSummary { name, subnets, has_ip_gids: roce, numa_node, .. }: PortSummary) -> Self {
        let subnets = subnets.into_iter().map(|subnet| (subnet.ip, subnet.prefix)).collect();
        Self { name, subnets, roce, numa_node }
    }
}

impl From<Port> for PortSummary {
    fn from(port: Port) -> Self {
        let mut summary = Self::default();
        summary.subnets.extend(port.subnets.into_iter().map(|(ip, prefix)| Subnet { ip, prefix }));
        (summary.name, summary.has_ip_gids, summary.numa_node) =
            (port.name, port.roce, port.numa_node);
        summary
    }
}

/// Whether `wanted` names this port, or its device.
pub(crate) fn matches_port(wanted: &str, port: &PortSummary) -> bool {
    port.name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
}

macro_rules! wire_capabilities {
    ($($name:ident: $type:ty),*) => {
        /// The capabilities that pass through a broker.
        #[derive(Debug, Serialize, Deserialize)]
        pub(crate) struct WireCapabilities {
            $(pub(crate) $name: $type,)*
        }

        impl From<&Capabilities> for WireCapabilities {
            fn from(capabilities: &Capabilities) -> Self {
                Self { $($name: capabilities.$name,)* }
            }
        }

        impl From<WireCapabilities> for Capabilities {
            fn from(wire: WireCapabilities) -> Self {
                let mut capabilities = Self::new(0);
                capabilities.relayed = true;
                $(capabilities.$name = wire.$name;)*
                capabilities
            }
        }
    };
}

wire_capabilities!(
    ordered_placement: bool, acknowledged: bool, immediate_data: bool, atomics: bool,
    read_needs_remote_write: bool, needs_cpu: bool, remote_reads: bool, shared_receives: bool,
    inline_bytes: usize, bytes_per_second: u64,
    max_message_bytes: usize, max_region_bytes: usize, completion_depth: usize, numa_node: Option<u32>
);
