//! A port that belongs to no context.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use slipring_fabric::lock;
use slipring_link as link;

use crate::host::{Listening, Mail, Mailbox, NewSocket, Os};
use crate::{Options, Result};

/// A port whose peers can be spread over several contexts.
///
/// Handshakes run in the background. While 1,024 peers wait to be taken, no more begin.
#[derive(Debug)]
pub struct Listener {
    address: SocketAddr,
    mailbox: Arc<Mailbox>,
    port: Mutex<Option<Listening>>,
}

/// A peer of a [`Listener`].
#[derive(Debug)]
pub enum Arrival {
    /// It wants a channel.
    Caller(Caller),
    /// It does not speak Slipring's protocol. None of its bytes have been read.
    Plain(TcpStream, SocketAddr),
}

/// A peer that waits for a context to [`admit`](crate::Context::admit) it.
#[derive(Debug)]
pub struct Caller(pub(crate) Box<NewSocket>);

/// Fails if plain TCP, which proves no key, could get round one of `options`.
pub fn check_plain_tcp(options: &Options) -> Result<()> {
    if options.has_key() {
        let allowed =
            "off while a key is set, since a plain peer proves no key; remove one of them";
        return Err(slipring_fabric::Error::setting("plain_tcp", "on", allowed).into());
    }
    Ok(())
}

impl Listener {
    /// Listens at the first of `addresses` that works.
    pub fn bind(addresses: &[SocketAddr], options: &Options) -> Result<Self> {
        Self::serve(link::Listener::bind_with(addresses, options)?)
    }

    /// Like [`bind`](Self::bind), but also takes plain TCP clients. No key could guard those, so with one it fails.
    pub fn bind_with_plain_tcp(addresses: &[SocketAddr], options: &Options) -> Result<Self> {
        check_plain_tcp(options)?;
        Self::serve(link::Listener::bind_with(addresses, options)?.accepting_plain(true))
    }

    /// Takes over a socket that listens already. With `plain_tcp` it is like [`bind_with_plain_tcp`](Self::bind_with_plain_tcp).
    pub fn from_std(socket: TcpListener, options: &Options, plain_tcp: bool) -> Result<Self> {
        if plain_tcp {
            check_plain_tcp(options)?;
        }
        Self::serve(link::Listener::from_std(socket, options)?.accepting_plain(plain_tcp))
    }

    fn serve(listener: link::Listener) -> Result<Self> {
        let mailbox = Mailbox::new(0)?;
        let (address, port) = Os::current()?.serve(listener, &mailbox)?;
        Ok(Self { address, mailbox, port: Mutex::new(Some(port)) })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The peers that have arrived since the last call. It never waits.
    pub fn take(&self) -> impl Iterator<Item = Arrival> + use<> {
        self.mailbox.collect().into_iter().filter_map(|mail| match mail {
            Mail::Arrived(socket) => Some(Arrival::Caller(Caller(socket))),
            Mail::Plain(socket, peer, _place) => Some(Arrival::Plain(socket, peer)),
            _ => None,
        })
    }

    /// Whether there is something to [`take`](Self::take).
    #[doc(hidden)]
    pub fn has_arrivals(&self) -> bool {
        self.mailbox.has_work()
    }

    /// Its descriptor, to keep.
    #[doc(hidden)]
    pub fn shared_fd(&self) -> Arc<OwnedFd> {
        self.mailbox.shared_fd()
    }

    /// Frees the port, as dropping it does. Peers that have arrived can still be taken.
    pub fn close(&self) {
        lock(&self.port).take();
    }
}

impl AsFd for Listener {
    /// It turns readable when there is something to [`take`](Listener::take).
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mailbox.as_fd()
    }
}
