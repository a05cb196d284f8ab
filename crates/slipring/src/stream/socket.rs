//! What a stream has because a TCP socket does: its options, and a way in from the standard library.

use std::io;
use std::time::Duration;

use slipring_channel::Error;
use slipring_channel::runtime::{check_plain_tcp, lock};
use tokio::net::TcpStream;

use super::Stream;
use super::carrier::Carrier;
use crate::reactor::ShardSet;
use crate::{Builder, Transport};

impl Stream {
    /// Takes over a connected socket as a [plain](Self::is_plain) stream, whose bytes the kernel carries unchanged. It must be
    /// called within a runtime.
    ///
    /// It fails if the environment asks for a key or for another transport, since a plain stream has neither.
    pub fn from_std(socket: std::net::TcpStream) -> io::Result<Self> {
        let (shard_set, peer) = (ShardSet::current(&Builder::new())?, socket.peer_addr()?);
        let options = &shard_set.settings.options;
        check_plain_tcp(options)?;
        if let Some(required) =
            options.required_transport().filter(|&transport| transport != Transport::Tcp)
        {
            let why = format!(
                "{required} is required, but a socket from the standard library is plain TCP"
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        }
        shard_set.settings.check_plain_peer(peer.ip())?;
        socket.set_nonblocking(true)?;
        Self::on_socket(
            TcpStream::from_std(socket)?,
            peer,
            "it was made from a socket".into(),
            None,
        )
    }

    /// Always `true`.
    pub fn nodelay(&self) -> io::Result<bool> {
        Ok(true)
    }

    /// Does nothing, since no write is ever delayed.
    pub fn set_nodelay(&self, _nodelay: bool) -> io::Result<()> {
        Ok(())
    }

    /// What [`set_linger`](Self::set_linger) has set.
    pub fn linger(&self) -> io::Result<Option<Duration>> {
        Ok(*lock(&self.info().linger))
    }

    /// Zero is [`set_zero_linger`](Self::set_zero_linger), and any other value undoes that. A drop never waits: it delivers
    /// in the background, for as long as [`Builder::linger`] allows.
    pub fn set_linger(&self, linger: Option<Duration>) -> io::Result<()> {
        *lock(&self.info().linger) = linger;
        Ok(())
    }

    /// Has a drop discard what is unsent, and give the peer an error in place of a clean end.
    pub fn set_zero_linger(&self) -> io::Result<()> {
        self.set_linger(Some(Duration::ZERO))
    }

    /// Why the connection has failed, if it has. Unless the stream is plain, reads and writes still give that error.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        match &self.reader.carrier {
            Carrier::Plain(half) => half.as_ref().take_error(),
            Carrier::Channel(endpoint) => endpoint.try_now(|channel| {
                Ok(channel
                    .check_alive()
                    .err()
                    .filter(|error| !matches!(error, Error::PeerClosed))
                    .map(Into::into))
            }),
        }
    }
}

impl TryFrom<std::net::TcpStream> for Stream {
    type Error = io::Error;

    fn try_from(socket: std::net::TcpStream) -> io::Result<Self> {
        Self::from_std(socket)
    }
}
