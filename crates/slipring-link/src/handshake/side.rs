//! What one end of a handshake is given: its socket, options, identity and randomness.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::sockopt;

use crate::random::{fill_random, identity};
use crate::stream::Stream;
use crate::{AnyProvider, Call, Error, Options, QueueMaker, Result, Service};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// Fills a buffer with random bytes.
pub(crate) type Random = Box<dyn FnMut(&mut [u8]) -> Result<()> + Send>;

/// All that one end of a handshake is given.
pub(crate) struct Side {
    pub(crate) role: Role,
    pub(crate) options: Options,
    pub(crate) service: Service,
    /// A server also takes clients that do not speak our protocol.
    pub(crate) plain: bool,
    /// What a client that wants a channel says.
    pub(crate) call: Option<Call>,
    pub(crate) stream: Stream,
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
    pub(crate) incarnation: [u8; 16],
    /// Only this process knows it.
    pub(crate) secret: [u8; 16],
    pub(crate) random: Random,
    /// Stands in for the host's adapters.
    pub(crate) adapter: Option<(AnyProvider, QueueMaker)>,
    /// For a simulated channel, whether its host has an adapter.
    pub(crate) simulated_rdma: Option<bool>,
}

impl Side {
    pub(crate) fn over_tcp(role: Role, options: &Options, socket: TcpStream) -> Result<Self> {
        let prepare = || {
            socket.set_nodelay(true)?;
            // An idle link finds a vanished host within 13 s.
            sockopt::set_socket_keepalive(&socket, true)?;
            sockopt::set_tcp_keepidle(&socket, Duration::from_secs(5))?;
            sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(2))?;
            sockopt::set_tcp_keepcnt(&socket, 4)?;
            io::Result::Ok((socket.local_addr()?, socket.peer_addr()?))
        };
        let (local_addr, peer_addr) = prepare().map_err(|e| Error::os("set up the socket", e))?;
        let [incarnation, secret] = identity()?;
        Ok(Self {
            local_addr,
            peer_addr,
            secret,
            ..Self::new(role, options, socket.into(), incarnation)
        })
    }

    /// An end that wants a bare link, on a socket with no address. It has no secret beyond its incarnation.
    pub(crate) fn new(
        role: Role,
        options: &Options,
        socket: OwnedFd,
        incarnation: [u8; 16],
    ) -> Self {
        Self {
            role,
            options: options.clone(),
            service: Service::Links,
            plain: false,
            call: None,
            stream: Stream::new(socket),
            local_addr: (Ipv4Addr::LOCALHOST, 0).into(),
            peer_addr: (Ipv4Addr::LOCALHOST, 0).into(),
            incarnation,
            secret: incarnation,
            random: Box::new(|bytes| Ok(fill_random(bytes)?)),
            adapter: None,
            simulated_rdma: None,
        }
    }
}
