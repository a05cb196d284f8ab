//! Making a link as the client, with a call that blocks.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Instant;

use crate::handshake::{Handshake, Role, Side};
use crate::stream::wait;
use crate::{Arrival, Error, Link, Options, Result};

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
