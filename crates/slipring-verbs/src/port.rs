//! A port, with its GIDs and partitions.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};

use slipring_fabric::route::{GidHints, Partition, PartitionChoice, Partitions, choose_gid};

use crate::{Device, Error, Gid, GidChoice, GidEntry, GidKind, Result, Settings, sys};

/// The state of a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortStatus {
    /// Whether it can carry traffic.
    pub active: bool,
    /// Whether it is on Ethernet rather than InfiniBand.
    pub ethernet: bool,
    /// Its InfiniBand LID.
    pub lid: u16,
    /// Its active MTU.
    pub mtu_bytes: u16,
    /// The rate of its link, or zero if it does not say.
    pub bytes_per_second: u64,
    /// Its longest request.
    pub max_message_bytes: usize,
    pub(crate) needs_global_route: bool,
    gid_capacity: usize,
    partition_capacity: u16,
}

impl Device {
    /// The state of port `number`.
    pub fn port_status(&self, number: u8) -> Result<PortStatus> {
        Error::check_range("port", number, 1..=self.limits().port_count)?;
        let mut attr = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the exported function fills a prefix of `attr`.
        let status =
            unsafe { (self.verbs().ibv_query_port)(self.raw()?, number, (&raw mut attr).cast()) };
        sys::check(status, "query the port")?;
        Ok(PortStatus {
            active: attr.state == sys::IBV_PORT_ACTIVE,
            ethernet: u32::from(attr.link_layer) == sys::IBV_LINK_LAYER_ETHERNET,
            lid: attr.lid,
            mtu_bytes: mtu_bytes(attr.active_mtu),
            bytes_per_second: link_rate(attr.active_width, attr.active_speed),
            max_message_bytes: attr.max_msg_sz as usize,
            needs_global_route: u32::from(attr.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            gid_capacity: usize::try_from(attr.gid_tbl_len).unwrap_or(0),
            partition_capacity: attr.pkey_tbl_len,
        })
    }

    /// The filled rows of the GID table of port `number`. iWARP goes by IP addresses, so there each address of the
    /// port's interface has a row.
    pub fn gid_table(&self, number: u8) -> Result<Vec<GidEntry>> {
        // The call returns every port's rows, and fails unless all fit.
        let ports = 1..=self.limits().port_count;
        let capacity = ports.map(|port| Ok(self.port_status(port)?.gid_capacity));
        let mut rows = vec![sys::ibv_gid_entry::default(); capacity.sum::<Result<usize>>()?];
        let row_bytes = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the context is open, and `rows` has that many rows of that size.
        let count = unsafe {
            let query = self.verbs()._ibv_query_gid_table;
            query(self.raw()?, rows.as_mut_ptr(), rows.len(), 0, row_bytes)
        };
        sys::check(count.min(0) as i32, "read the GID table")?;
        let rows = rows.iter().take(count as usize).filter(|row| row.port_num == number.into());
        let is_iwarp = self.limits().iwarp;
        let entries = rows.filter_map(|row| Some((gid_entry(row, is_iwarp)?, row.ndev_ifindex)));
        let entries = entries.flat_map(|(entry, interface)| match (entry.kind, interface) {
            (GidKind::Iwarp, 1..) => addresses_of(interface, entry),
            _ => vec![entry],
        });
        Ok(entries.collect())
    }

    /// The keys in the partition table of port `number`, which has `capacity` rows.
    pub(crate) fn partition_keys(&self, number: u8, capacity: u16) -> Result<Vec<u16>> {
        let key_at = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is open, and `key` is writable.
            let status = unsafe {
                (self.verbs().ibv_query_pkey)(self.raw()?, number, index.into(), &mut key)
            };
            sys::check(status, "read the partition table").map(|()| u16::from_be(key))
        };
        (0..capacity).map(key_at).collect()
    }
}

/// The bytes a second of a link with these InfiniBand codes, which Ethernet ports imitate.
fn link_rate(width: u8, speed: u8) -> u64 {
    let lanes = match width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    };
    let megabits = match speed {
        1 => 2_500,
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 0,
    };
    lanes * megabits * 125_000
}

pub(crate) fn mtu_bytes(code: sys::ibv_mtu) -> u16 {
    128 << code.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096)
}

fn gid_entry(row: &sys::ibv_gid_entry, is_iwarp: bool) -> Option<GidEntry> {
    // SAFETY: any bytes are a valid array.
    let gid = Gid(unsafe { row.gid.raw });
    let kind = match row.gid_type {
        // The kernel gives iWARP's rows the type of InfiniBand's.
        _ if is_iwarp => GidKind::Iwarp,
        sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
        sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
        _ => GidKind::InfiniBand,
    };
    // Binding succeeds only for an address of this network namespace.
    let address = match gid.ip() {
        IpAddr::V6(ip) => SocketAddrV6::new(ip, 0, 0, row.ndev_ifindex).into(),
        ip => SocketAddr::new(ip, 0),
    };
    let local =
        matches!(kind, GidKind::RoceV1 | GidKind::RoceV2) && UdpSocket::bind(address).is_ok();
    // An address handle has only eight bits for the index.
    Some(GidEntry { index: row.gid_index.try_into().ok()?, gid, kind, local })
}

/// A copy of `entry` for each routable address of the network interface with this index, and of the VLANs on it. If there is none,
/// it is `entry` itself.
fn addresses_of(interface: u32, entry: GidEntry) -> Vec<GidEntry> {
    // An interface can have thousands of addresses, so its parent is read only once.
    let mut parents = BTreeMap::new();
    let mut parent_of = |name: &String| {
        *parents.entry(name.clone()).or_insert_with(|| {
            std::fs::read_to_string(format!("/sys/class/net/{name}/iflink"))
                .ok()?
                .trim()
                .parse()
                .ok()
        })
    };
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let own = all.filter(|address| {
        !address.is_link_local()
            && (address.index == Some(interface) || parent_of(&address.name) == Some(interface))
    });
    let rows = Vec::from_iter(own.map(|address| GidEntry {
        gid: address.ip().into(),
        local: true,
        ..entry
    }));
    if rows.is_empty() { vec![entry] } else { rows }
}

/// An active port with a chosen GID: the local end of a route.
#[derive(Debug, Clone)]
pub struct Port {
    device: Device,
    number: u8,
    status: PortStatus,
    gid: GidChoice,
    pub(crate) partitions: Partitions,
    /// The address that it was asked to have.
    wanted_ip: Option<IpAddr>,
    pub(crate) settings: Settings,
}

impl Port {
    /// The local address that it was opened for.
    pub(crate) fn wanted_ip(&self) -> Option<IpAddr> {
        self.wanted_ip
    }

    pub(crate) fn on(
        device: &Device,
        number: u8,
        settings: &Settings,
        ip: Option<IpAddr>,
    ) -> Result<Self> {
        let status = device.port_status(number)?;
        if !status.active {
            return Err(Error::Unavailable(format!("port {number} is down")));
        }
        // All rows of an iWARP port have the index 0, so that chooses none of them.
        let index = settings
            .gid_index_of(device.name())
            .filter(|&index| index > 0 || !device.limits().iwarp);
        let hints = GidHints { index, reaches_peer: ip };
        let gid = choose_gid(&device.gid_table(number)?, hints)?;
        // Ethernet has only the default partition, though some drivers give it a table of 65,535 rows.
        let partitions = match status.ethernet || status.partition_capacity == 0 {
            true => Partitions::new(&[Partition::DEFAULT_KEY], PartitionChoice::Any)?,
            false => Partitions::new(
                &device.partition_keys(number, status.partition_capacity)?,
                settings.partition,
            )?,
        };
        Ok(Self {
            device: device.clone(),
            number,
            status,
            gid,
            partitions,
            wanted_ip: ip,
            settings: settings.clone(),
        })
    }

    /// The same port as it is now. Its GIDs, LID, partitions and MTU can change.
    pub(crate) fn reopen(&self) -> Result<Self> {
        Self::on(&self.device, self.number, &self.settings, self.wanted_ip)
    }

    /// The same port, on a context that no other handle shares.
    pub(crate) fn into_exclusive(self) -> Result<Self> {
        if !self.device.is_shared() {
            return Ok(self);
        }
        Ok(Self { device: Device::open(self.device.name())?, ..self })
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its number on the device.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Its state when it was opened.
    pub fn status(&self) -> &PortStatus {
        &self.status
    }

    /// The chosen GID, and why.
    pub fn gid(&self) -> &GidChoice {
        &self.gid
    }

    /// Whether it is only a limited member of its InfiniBand partitions, and so cannot reach itself.
    #[doc(hidden)]
    pub fn is_limited_member(&self) -> bool {
        !Partition::can_talk([self.partitions.best().key; 2])
    }

    /// Whether its queue pairs should connect through [`cm`](crate::cm).
    #[doc(hidden)]
    pub fn wants_rdma_cm(&self) -> bool {
        self.settings.rdma_cm || self.device.limits().iwarp
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}, {}", self.device.name(), self.number, self.gid)
    }
}
