//! The lines that a team swaps.

use std::io;

use slipring::Builder;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

/// Enough for every load's clients to connect at once.
const BACKLOG: u32 = 4096;

pub(crate) trait Carrier: Clone + Send + Sync + 'static {
    type Listener: Send;
    type Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static;
    /// What has been written leaves only at a flush.
    const NEEDS_FLUSH: bool = false;

    /// A listener, and its address.
    fn bind(&self) -> impl Future<Output = io::Result<(Self::Listener, String)>> + Send;
    fn accept(
        listener: &mut Self::Listener,
    ) -> impl Future<Output = io::Result<Self::Stream>> + Send;
    fn connect(&self, address: &str) -> impl Future<Output = io::Result<Self::Stream>> + Send;

    fn send(
        stream: &mut Self::Stream,
        bytes: &[u8],
    ) -> impl Future<Output = io::Result<()>> + Send {
        async move {
            stream.write_all(bytes).await?;
            if Self::NEEDS_FLUSH { stream.flush().await } else { Ok(()) }
        }
    }
}

/// With Nagle's algorithm off.
#[derive(Clone)]
pub(crate) struct TokioTcp;

impl Carrier for TokioTcp {
    type Listener = TcpListener;
    type Stream = TcpStream;

    async fn bind(&self) -> io::Result<(TcpListener, String)> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let address = socket.local_addr()?.to_string();
        Ok((socket.listen(BACKLOG)?, address))
    }

    async fn accept(listener: &mut TcpListener) -> io::Result<TcpStream> {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true).map(|()| stream)
    }

    async fn connect(&self, address: &str) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true).map(|()| stream)
    }
}

#[derive(Clone)]
pub(crate) struct Unix;

impl Carrier for Unix {
    type Listener = UnixListener;
    type Stream = UnixStream;

    async fn bind(&self) -> io::Result<(UnixListener, String)> {
        let name = format!("slipring-service-{}", std::process::id());
        Ok((UnixListener::bind(format!("\0{name}"))?, name))
    }

    async fn accept(listener: &mut UnixListener) -> io::Result<UnixStream> {
        Ok(listener.accept().await?.0)
    }

    async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        UnixStream::connect(format!("\0{name}")).await
    }
}

/// Default settings, but for the transport.
#[derive(Clone)]
pub(crate) struct Slipring(pub(crate) Builder);

impl Carrier for Slipring {
    type Listener = slipring::Listener;
    type Stream = slipring::Stream;

    async fn bind(&self) -> io::Result<(slipring::Listener, String)> {
        let listener = self.0.bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?.to_string();
        Ok((listener, address))
    }

    async fn accept(listener: &mut slipring::Listener) -> io::Result<slipring::Stream> {
        Ok(listener.accept().await?.0)
    }

    async fn connect(&self, address: &str) -> io::Result<slipring::Stream> {
        self.0.connect(address).await
    }
}
