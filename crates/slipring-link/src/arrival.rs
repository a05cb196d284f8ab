//! What a listener offers, and what a finished handshake gives.

use std::net::{SocketAddr, TcpStream};

use crate::{AdmittedSocket, Error, Link, Result};

/// What a listener offers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// Bare links, as rings use.
    Links,
    /// Channels.
    Channels,
    /// Whichever a client asks for.
    Both,
}

/// A peer that has finished its handshake.
#[derive(Debug)]
#[non_exhaustive]
pub enum Arrival {
    /// It asked for a bare link.
    Link(Link),
    /// It asked for a channel.
    AdmittedSocket(AdmittedSocket),
    /// It does not speak our protocol: see `Listener::accepting_plain`. None of its bytes have been read.
    Plain(TcpStream, SocketAddr),
}

impl Arrival {
    pub(crate) fn into_link(self) -> Result<Link> {
        if let Self::Link(link) = self { Ok(link) } else { Err(Error::Service) }
    }
}
