//! Giving a handshake a real socket, clock and randomness.

use std::io;
use std::net::{Ipv4Addr, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use slipring_fabric::PerProcess;

use crate::handshake::{Handshake, Role, Side};
use crate::stream::{Stream, wait};
use crate::{Arrival, Error, Link, Options, Result, Service};

fn fill_random(bytes: &mut [u8]) -> slipring_fabric::Result<()> {
    let failed = |e: getrandom::Error| io::Error::other(e.to_string());
    getrandom::fill(bytes).map_err(|e| slipring_fabric::Error::os("get random bytes", failed(e)))
}

/// Bytes from the operating system that nobody can guess.
pub fn random<const N: usize>() -> slipring_fabric::Result<[u8; N]> {
    let mut bytes = [0; N];
    fill_random(&mut bytes).map(|()| bytes)
}

/// This process's random identity, and a secret that never leaves it. A forked child draws its own.
fn identity() -> Result<[[u8; 16]; 2]> {
    static DRAWN: PerProcess<OnceLock<[[u8; 16]; 2]>> = PerProcess::new();
    if let Some(drawn) = DRAWN.get().get() {
        return Ok(*drawn);
    }
    let fresh = [random()?, random()?];
    Ok(*DRAWN.get().get_or_init(|| fresh))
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

impl Link {
    /// Connects to a [`Listener`](crate::Listener), with [`Options::from_env`].
    pub fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &Options::from_env()?)
    }

    /// Connects to a [`Listener`](crate::Listener), trying each address that the name has.
    pub fn connect_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        options.check()?;
        let mut socket = Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
        for address in address.to_socket_addrs().map_err(|e| Error::os("resolve the address", e))? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, options.timeout));
        }
        let socket = socket.map_err(|e| Error::os("connect", e))?;
        let side = Side::over_tcp(Role::Client, options, socket)?;
        let mut handshake = Handshake::new(side, Instant::now());
        loop {
            if let Some(result) = handshake.poll(Instant::now()) {
                return result.and_then(Arrival::into_link);
            }
            wait(&mut Vec::from_iter(handshake.interest()), Some(handshake.due()))?;
        }
    }
}
