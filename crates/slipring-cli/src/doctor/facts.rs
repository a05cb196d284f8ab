//! What is known about a host, as plain values.

use std::collections::BTreeMap;

use serde::Serialize;
use slipring_fabric::Error;

/// The variables that the library reads.
pub(super) const VARIABLES: [&str; 18] = [
    "SLIPRING_BROKER",
    "SLIPRING_CONTROL",
    "SLIPRING_DEVICE",
    "SLIPRING_GID",
    "SLIPRING_KEY_FILE",
    "SLIPRING_MAX_MTU",
    "SLIPRING_ORDERED_PLACEMENT",
    "SLIPRING_PKEY",
    "SLIPRING_PKEY_INDEX",
    "SLIPRING_POLICY",
    "SLIPRING_QUEUE_PAIRS",
    "SLIPRING_RAILS",
    "SLIPRING_RDMA_CM",
    "SLIPRING_RETRY_TIMEOUT",
    "SLIPRING_SERVICE_LEVEL",
    "SLIPRING_TRACE_EVERY",
    "SLIPRING_TRAFFIC_CLASS",
    "SLIPRING_TRANSPORT",
];

#[derive(Debug, Default, Serialize)]
pub(super) struct Facts {
    /// Slipring's version, the kernel's and the processor's kind.
    pub(super) versions: String,
    pub(super) settings: Settings,
    pub(super) policy: Policy,
    /// Why libibverbs lists nothing.
    pub(super) library_error: Option<String>,
    /// PCI addresses of NVIDIA network adapters that have no RDMA device.
    pub(super) driverless: Vec<String>,
    pub(super) devices: Vec<Device>,
    pub(super) memory: Memory,
    pub(super) transfers: Vec<Transfer>,
    pub(super) self_test: Vec<Check>,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Settings {
    pub(super) variables: BTreeMap<String, String>,
    /// Other names that start with `SLIPRING_`. Their values may be secrets, and are not kept.
    pub(super) unknown: Vec<String>,
    /// Why the library refuses them.
    pub(super) errors: Vec<String>,
    pub(super) required_transport: Option<String>,
    /// What `SLIPRING_DEVICE` names: devices, each perhaps with a port.
    pub(super) named: Vec<(String, Option<u8>)>,
    /// Any user can read the key file.
    pub(super) key_is_public: bool,
    /// What the key file's author may have meant otherwise.
    pub(super) key_doubt: Option<String>,
}

/// The host's rules.
#[derive(Debug, Default, Serialize)]
pub(super) struct Policy {
    /// Why this process cannot use them.
    pub(super) error: Option<String>,
    /// What `SLIPRING_POLICY` names, if that does not exist.
    pub(super) missing_folder: Option<String>,
    /// Groups that have a rule, and that this process cannot find.
    pub(super) absent_cgroups: Vec<String>,
}

impl Settings {
    /// Whether a device, or one of its ports, may be used.
    pub(super) fn allows(&self, device: &str, port: Option<u8>) -> bool {
        let fits = |(name, number): &(String, Option<u8>)| {
            name == device && number.zip(port).is_none_or(|(named, port)| named == port)
        };
        self.named.is_empty() || self.named.iter().any(fits)
    }
}

/// A device of the kernel's or of libibverbs'.
#[derive(Debug, Default, Serialize)]
pub(super) struct Device {
    pub(super) name: String,
    pub(super) driver: Option<String>,
    pub(super) firmware: Option<String>,
    /// libibverbs knows it.
    pub(super) listed: bool,
    /// Its file under `/dev/infiniband`, if the kernel offers one.
    pub(super) file: Option<String>,
    pub(super) access: Access,
    pub(super) open_error: Option<String>,
    pub(super) numa_node: Option<u32>,
    /// This process may run on no CPU of that node.
    pub(super) far_from_cpus: bool,
    pub(super) ports: Vec<Port>,
}

/// Whether we may read and write a device file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Access {
    Granted,
    Denied,
    #[default]
    Missing,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Port {
    pub(super) number: u8,
    pub(super) active: bool,
    pub(super) ethernet: bool,
    pub(super) mtu_bytes: u16,
    pub(super) rate: Option<String>,
    /// The network interface of its GID.
    pub(super) interface: Option<String>,
    /// The one that it uses unless another reaches the peer. There is none if it cannot be used.
    pub(super) gid: Option<Gid>,
    pub(super) error: Option<Fault>,
    /// Our access to the file of rdma_cm, if it connects that way.
    pub(super) rdma_cm: Option<Access>,
    /// It is a full member of no InfiniBand partition.
    pub(super) limited_member: bool,
}

impl Port {
    pub(super) fn is_roce(&self) -> bool {
        self.gid.as_ref().is_some_and(|gid| gid.roce_version.is_some())
    }

    /// On InfiniBand, rdma_cm listens at the handshake's address, which for a loopback is no adapter's. And a limited
    /// member cannot reach itself.
    pub(super) fn can_loop_back(&self) -> bool {
        !self.limited_member
            && self
                .gid
                .as_ref()
                .is_some_and(|gid| self.rdma_cm.is_none() || self.is_roce() || gid.local)
    }

    /// Whether its device is of a kind that Slipring cannot use.
    pub(super) fn is_unsuitable(&self) -> bool {
        self.error.as_ref().is_some_and(|fault| fault.cause == Cause::NoReliableConnections)
    }
}

/// Something that has failed. A report shows only its text.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub(super) struct Fault {
    pub(super) text: String,
    #[serde(skip)]
    pub(super) cause: Cause,
}

/// The causes that have remedies of their own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Cause {
    MemoryLock,
    NoReliableConnections,
    OrderRefused,
    Partition,
    RevokedKeyWorks,
    #[default]
    Other,
}

impl Fault {
    pub(super) fn new(cause: Cause, text: impl Into<String>) -> Self {
        Self { text: text.into(), cause }
    }
}

impl<E: Into<Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        let error = error.into();
        let cause = match error {
            Error::MemoryLock { .. } => Cause::MemoryLock,
            Error::NoReliableConnections => Cause::NoReliableConnections,
            Error::OrderRefused(_) => Cause::OrderRefused,
            Error::NoPartition | Error::Setting { name: "pkey" | "pkey_index", .. } => {
                Cause::Partition
            }
            _ => Cause::Other,
        };
        Self::new(cause, error.to_string())
    }
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Gid {
    pub(super) index: u8,
    pub(super) address: String,
    pub(super) reason: &'static str,
    /// 1 or 2, on RoCE.
    pub(super) roce_version: Option<u8>,
    pub(super) link_local: bool,
    /// An interface of this network namespace has the address.
    pub(super) local: bool,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Memory {
    /// The limit on locked memory, if one binds this process.
    pub(super) memlock_bytes: Option<u64>,
    /// Reserved pages of 2 MiB that are free.
    pub(super) free_huge_pages: u64,
    /// `always`, `madvise` or `never`.
    pub(super) transparent_huge_pages: Option<String>,
}

/// A checked exchange between two contexts of this process.
#[derive(Debug, Default, Serialize)]
pub(super) struct Transfer {
    pub(super) transport: String,
    pub(super) port: Option<String>,
    pub(super) checked_bytes: usize,
    pub(super) error: Option<String>,
}

/// One of the ways in which Slipring uses an adapter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Operation {
    Send,
    Ring,
    Read,
    Write,
    Atomic,
    Window,
    Revocation,
}

impl Operation {
    pub(super) const ALL: [Self; 7] = [
        Self::Send,
        Self::Ring,
        Self::Read,
        Self::Write,
        Self::Atomic,
        Self::Window,
        Self::Revocation,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Send => "SEND",
            Self::Ring => "ring",
            Self::Read => "READ",
            Self::Write => "WRITE",
            Self::Atomic => "atomics",
            Self::Window => "windows",
            Self::Revocation => "revocation",
        }
    }
}

#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outcome {
    Passed,
    /// The adapter or its broker does not have it, and Slipring does without.
    NotOffered,
    Failed(Fault),
}

/// One operation of the self-test, on one port.
#[derive(Debug, Serialize)]
pub(super) struct Check {
    pub(super) port: String,
    pub(super) operation: Operation,
    pub(super) outcome: Outcome,
}
