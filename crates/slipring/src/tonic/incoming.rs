//! What a server's handlers learn of their connection.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::{Connection, Listener, Stream};

impl Connected for Stream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo { local_addr: self.local_addr().ok(), remote_addr: self.peer_addr().ok() }
    }
}

/// A listener whose handlers find a [`Connection`] in each request's extensions.
///
/// tonic has room for one such value, so this takes the place of `Request::remote_addr`: ask the connection for the address. With tonic's
/// TLS the value is a `TlsConnectInfo<Connection>`.
///
/// ```no_run
/// use slipring::Connection;
/// use slipring::remote::Peer;
/// use slipring::tonic::Incoming;
///
/// fn caller<T>(request: &tonic::Request<T>) -> Option<Peer> {
///     request.extensions().get::<Connection>()?.remote().ok()
/// }
///
/// # async fn run(router: tonic::transport::server::Router) -> Result<(), Box<dyn std::error::Error>> {
/// let listener = slipring::Listener::bind("0.0.0.0:50051").await?;
/// router.serve_with_incoming(Incoming::from(listener)).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Incoming(Listener);

impl From<Listener> for Incoming {
    fn from(listener: Listener) -> Self {
        Self(listener)
    }
}

impl futures_util::Stream for Incoming {
    type Item = io::Result<Accepted>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx).map_ok(Accepted)
    }
}

/// A stream that an [`Incoming`] has accepted.
#[derive(Debug)]
pub struct Accepted(Stream);

impl Connected for Accepted {
    type ConnectInfo = Connection;

    fn connect_info(&self) -> Connection {
        self.0.connection()
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
