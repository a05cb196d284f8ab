use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use crate::connection::history::History;
use crate::connection::identity::Identity;
use crate::memory::Protocol;
use crate::resources::Resources;

/// The parts of a connection, and of its context, that its paths work with.
#[derive(Debug)]
pub(crate) struct Scope<'a> {
    pub(in crate::connection) protocol: &'a mut Protocol,
    pub(in crate::connection) identity: &'a Identity,
    pub(in crate::connection) history: &'a mut History,
    pub(in crate::connection) resources: &'a mut Resources,
}

impl Scope<'_> {
    pub(super) fn now(&self) -> Instant {
        self.resources.now
    }

    pub(super) fn local_ip(&self) -> IpAddr {
        self.identity.local_addr.map_or(Ipv4Addr::UNSPECIFIED.into(), |address| address.ip())
    }

    pub(super) fn has_fast_lane(&self) -> bool {
        self.protocol.router().fast_lane().is_some()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.protocol.lifecycle().has_ended()
    }
}
