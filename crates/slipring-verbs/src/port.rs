//! Ports, their GID tables, and the choice among them.
#![allow(unsafe_code)]

use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};

use slipring_fabric::route::{GidHints, choose_gid};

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
    /// Its longest request.
    pub max_message_bytes: usize,
    pub(crate) needs_global_route: bool,
    gid_capacity: usize,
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
            max_message_bytes: attr.max_msg_sz as usize,
            needs_global_route: u32::from(attr.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            gid_capacity: usize::try_from(attr.gid_tbl_len).unwrap_or(0),
        })
    }

    /// The filled rows of the GID table of port `number`.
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
        Ok(rows.filter_map(gid_entry).collect())
    }
}

pub(crate) fn mtu_bytes(code: sys::ibv_mtu) -> u16 {
    128 << code.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096)
}

fn gid_entry(row: &sys::ibv_gid_entry) -> Option<GidEntry> {
    // SAFETY: any bytes are a valid array.
    let gid = Gid(unsafe { row.gid.raw });
    let kind = match row.gid_type {
        sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
        sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
        _ => GidKind::InfiniBand,
    };
    // Binding succeeds only for an address of this network namespace.
    let address = match gid.ip() {
        IpAddr::V6(ip) => SocketAddrV6::new(ip, 0, 0, row.ndev_ifindex).into(),
        ip => SocketAddr::new(ip, 0),
    };
    let local = kind != GidKind::InfiniBand && UdpSocket::bind(address).is_ok();
    // An address handle has only eight bits for the index.
    Some(GidEntry { index: row.gid_index.try_into().ok()?, gid, kind, local })
}

/// Says why none of `ports` can be used.
pub(crate) fn explain(settings: &Settings, ports: &[(String, Result<Port>)]) -> Error {
    let lone = settings.device.is_some() && ports.len() == 1;
    let problems = ports.iter().filter_map(|(name, port)| {
        let error = port.as_ref().err()?;
        Some(if lone { error.to_string() } else { format!("{name}: {error}") })
    });
    let text = Vec::from_iter(problems).join("; ");
    Error::Unavailable(if text.is_empty() { "this host has no RDMA device".into() } else { text })
}

/// An active port with a chosen GID: the local end of a route.
#[derive(Debug, Clone)]
pub struct Port {
    device: Device,
    number: u8,
    status: PortStatus,
    gid: GidChoice,
    /// The address that it was asked to have.
    wanted_ip: Option<IpAddr>,
    pub(crate) settings: Settings,
}

impl Port {
    /// The local address that it was opened for.
    pub(crate) fn wanted_ip(&self) -> Option<IpAddr> {
        self.wanted_ip
    }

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
    pub(crate) fn each(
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
                let port =
                    device.and_then(|device| Self::on(device, number, settings, reaches_peer));
                (format!("{name}:{number}"), port)
            })
        }))
    }

    fn on(device: &Device, number: u8, settings: &Settings, ip: Option<IpAddr>) -> Result<Self> {
        let status = device.port_status(number)?;
        if !status.active {
            return Err(Error::Unavailable(format!("port {number} is down")));
        }
        let hints = GidHints { index: settings.gid_index_of(device.name()), reaches_peer: ip };
        let gid = choose_gid(&device.gid_table(number)?, hints)?;
        Ok(Self {
            device: device.clone(),
            number,
            status,
            gid,
            wanted_ip: ip,
            settings: settings.clone(),
        })
    }

    /// The same port as it is now. Its GID table and MTU can change when its link flaps.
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

    fn has_address(&self, ip: Option<IpAddr>) -> bool {
        ip.is_none_or(|ip| ip.to_canonical() == self.gid.entry.gid.ip())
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
