//! Streams of bytes. On a channel each write is one message, and a read takes as many as fit.

mod about;
mod borrowed;
mod connect;
mod plain_servers;
mod read;
mod write;

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

pub(crate) use about::{About, Ticket};
pub use borrowed::{ReadHalf, WriteHalf};
pub use read::OwnedReadHalf;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, ToSocketAddrs};
pub use write::OwnedWriteHalf;

use crate::reactor::Endpoint;
use crate::remote::{Peer, WeakPeer};
use crate::{Builder, MessageReceiver, MessageSender, PathStatus, Transport, messages};

/// A write of up to this much is taken whole.
pub(crate) const CHUNK_BYTES: usize = 64 << 10;

/// What carries one direction: a channel, or half of a plain socket.
#[derive(Debug)]
enum Carrier<H> {
    Channel(Arc<Endpoint>),
    Plain(H),
}

/// A stream of bytes to one peer, like tokio's `TcpStream`.
///
/// - A write needs no further call. What it has accepted reaches the peer after a drop, a return from `main` or
///   [`process::exit`](std::process::exit), followed by a clean end.
/// - `flush` waits until what was written would also survive `kill -9`.
/// - `shutdown` ends our direction, and waits until the peer's host has everything.
/// - Dropping it never waits.
/// - A peer that dies gives an error, never a clean end.
///
/// # Cancel safety
/// A read or write that is pending has taken or given nothing, so tokio's notes on `AsyncReadExt` and
/// `AsyncWriteExt` hold. A dropped `shutdown` may have ended our direction, and can be repeated.
#[derive(Debug)]
pub struct Stream {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
}

impl Stream {
    /// Connects to a [`Listener`](crate::Listener), trying each address that the name has.
    ///
    /// As with TCP, it does not wait to be accepted.
    ///
    /// # Cancel safety
    /// If it is dropped, the server may accept a stream that ends at once.
    pub async fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::connect_with(address, &Builder::new()).await
    }

    /// `status` is that of the channel when it had come to work.
    pub(crate) fn on_channel(
        endpoint: Arc<Endpoint>,
        status: &slipring_channel::Status,
        ticket: Option<Ticket>,
    ) -> io::Result<Self> {
        let about = About::channel(status, ticket)?;
        Ok(Self::new(Carrier::Channel(endpoint.clone()), Carrier::Channel(endpoint), about))
    }

    /// `reason` says why it is plain.
    pub(crate) fn on_socket(
        socket: TcpStream,
        peer: SocketAddr,
        reason: String,
        ticket: Option<Ticket>,
    ) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let about = About::plain([socket.local_addr()?, peer], reason, ticket);
        let (reader, writer) = socket.into_split();
        Ok(Self::new(Carrier::Plain(reader), Carrier::Plain(writer), about))
    }

    fn new(
        reader: Carrier<tokio::net::tcp::OwnedReadHalf>,
        writer: Carrier<tokio::net::tcp::OwnedWriteHalf>,
        about: Arc<About>,
    ) -> Self {
        Self {
            reader: OwnedReadHalf::new(reader, about.clone()),
            writer: OwnedWriteHalf::new(writer, about),
        }
    }

    /// Ends it so that the peer gets an error, and not a clean end.
    pub(crate) fn abort(self, why: &'static str) {
        match &self.reader.carrier {
            Carrier::Channel(endpoint) => endpoint.end(Some(why)),
            Carrier::Plain(half) => _ = rustix::net::connect_unspec(half.as_ref()),
        }
    }

    pub(crate) fn note_accepted(&self) {
        if let Carrier::Channel(endpoint) = &self.reader.carrier {
            endpoint.note_accepted();
        }
    }

    pub(crate) fn about(&self) -> &Arc<About> {
        &self.reader.about
    }

    fn status(&self) -> Option<slipring_channel::Status> {
        let Carrier::Channel(endpoint) = &self.reader.carrier else { return None };
        endpoint.status().ok()
    }

    /// What it travels on now. Unless one is required, it moves to TCP when RDMA fails, and back later.
    pub fn transport(&self) -> Transport {
        self.status().and_then(|status| status.transport).unwrap_or(self.about().transport)
    }

    /// Why each better transport is not in use, for people. It is empty on shared memory.
    pub fn reason(&self) -> String {
        self.status().map_or_else(|| self.about().reason.clone(), |status| status.reason)
    }

    /// Its paths through RDMA adapters: what each has carried, and what is wrong with it.
    pub fn paths(&self) -> Vec<PathStatus> {
        self.status().map(|status| status.paths).unwrap_or_default()
    }

    /// Whether the peer does not have Slipring: see [`Builder::plain_tcp`].
    pub fn is_plain(&self) -> bool {
        matches!(self.reader.carrier, Carrier::Plain(_))
    }

    /// Our end of the TCP connection by which the two ends met.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.reader.local_addr()
    }

    /// The peer's end of it.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.reader.peer_addr()
    }

    /// Does nothing, since no write is ever delayed. It is here for code that was written for TCP.
    pub fn set_nodelay(&self, _nodelay: bool) -> io::Result<()> {
        Ok(())
    }

    /// Waits for bytes, and copies some without consuming them. Zero means the end.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn peek(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.peek(buffer).await
    }

    /// The peer, for [remote memory](crate::remote). It fails for a [plain](Self::is_plain) stream.
    pub fn remote(&self) -> io::Result<Peer> {
        self.endpoint("remote memory needs").cloned().map(Peer::new)
    }

    /// Gives the [peer](Self::remote) later, without keeping the connection open.
    pub(crate) fn weak_peer(&self) -> WeakPeer {
        WeakPeer(self.endpoint("").map(Arc::downgrade).unwrap_or_default())
    }

    /// The error begins with `needs`.
    fn endpoint(&self, needs: &str) -> io::Result<&Arc<Endpoint>> {
        let Carrier::Channel(endpoint) = &self.reader.carrier else {
            let why = format!("{needs} Slipring at both ends, but {}", self.reason());
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        };
        Ok(endpoint)
    }

    /// Its two directions, to use at once within one task.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        (ReadHalf(&mut self.reader), WriteHalf(&mut self.writer))
    }

    /// Its two directions, to use from two tasks.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        (self.reader, self.writer)
    }

    /// Keeps the bounds of messages from now on. The peer should do the same.
    ///
    /// It fails for a [plain](Self::is_plain) stream, and if a read or peek has stopped within a write of the peer.
    ///
    /// ```
    /// use futures_util::StreamExt;
    ///
    /// # #[tokio::main]
    /// # async fn main() -> std::io::Result<()> {
    /// # let listener = slipring::Listener::bind("127.0.0.1:0").await?;
    /// # let client = slipring::Stream::connect(listener.local_addr()?).await?;
    /// # let (server, _) = listener.accept().await?;
    /// let (mut sender, _) = client.into_messages()?;
    /// sender.send("a copy").await?;
    /// sender.send_with(8, |bytes| bytes.copy_from_slice(&7_u64.to_le_bytes())).await?;
    ///
    /// let (_, mut receiver) = server.into_messages()?;
    /// assert_eq!(receiver.next().await.transpose()?.unwrap(), "a copy");
    /// assert_eq!(receiver.recv_with(|view| view.read(0)).await?, Some(Some(7_u64.to_le())));
    /// # Ok(())
    /// # }
    /// ```
    pub fn into_messages(self) -> io::Result<(MessageSender, MessageReceiver)> {
        let endpoint = self.endpoint("messages need")?;
        if self.reader.is_within_message() {
            let why = "part of a message has been read as bytes";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        Ok(messages::pair(endpoint.clone(), self.reader, self.writer))
    }
}

/// Two halves that are not of the same [`Stream`].
#[derive(Debug, thiserror::Error)]
#[error("the halves are not of the same stream")]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(cx, buffer)
    }
}

impl AsyncBufRead for Stream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        Pin::new(&mut self.get_mut().reader).poll_fill_buf(cx)
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        Pin::new(&mut self.reader).consume(len);
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}
