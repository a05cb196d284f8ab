//! A connection as a handler or a client sees it, when a framework has the stream.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use crate::Transport;
use crate::reactor::Endpoint;
use crate::remote::Peer;

/// Tells where a connection leads and what it travels on, and gives its [`Peer`] for remote memory. It does not keep the
/// connection open. Clones are cheap.
///
/// | With | It comes from |
/// |---|---|
/// | a stream | [`Stream::connection`](crate::Stream::connection) |
/// | our RPC | [`Client::connection`](crate::rpc::Client::connection) and [`Call::connection`](crate::rpc::Call::connection) |
/// | an axum handler | the extractor `ConnectInfo<Connection>` |
/// | a tonic handler | the request's extensions, if the server takes a `slipring::tonic::Incoming` |
/// | a tonic or hyper client | `Connector::connection` |
#[derive(Debug, Clone)]
pub struct Connection(pub(crate) Arc<Details>);

#[derive(Debug)]
pub(crate) struct Details {
    /// A plain stream has none.
    pub(crate) endpoint: Weak<Endpoint>,
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
    /// As it was at first, like the reason.
    pub(crate) transport: Transport,
    pub(crate) reason: String,
}

impl Connection {
    /// Our address.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr
    }

    /// What it travels on now, or began on if it has gone.
    pub fn transport(&self) -> Transport {
        self.status().and_then(|status| status.transport).unwrap_or(self.0.transport)
    }

    /// Why each better transport is not in use, for people. It is empty on shared memory.
    pub fn reason(&self) -> String {
        self.status().map_or_else(|| self.0.reason.clone(), |status| status.reason)
    }

    /// The peer, for [remote memory](crate::remote). It fails once the connection has gone, and for plain TCP.
    pub fn remote(&self) -> io::Result<Peer> {
        self.0.endpoint.upgrade().map(Peer::new).ok_or_else(not_connected)
    }

    /// Whether it is to a Slipring peer, and has not ended.
    pub(crate) fn is_alive(&self) -> bool {
        self.status().is_some_and(|status| status.error.is_none())
    }

    fn status(&self) -> Option<slipring_channel::Status> {
        self.0.endpoint.upgrade()?.status().ok()
    }
}

pub(crate) fn not_connected() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, "there is no open connection to a Slipring peer")
}
