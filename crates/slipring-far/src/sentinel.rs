//! An idle TCP connection by which each host's kernel tells the other that a process has ended.
//!
//! The end of a Slipring connection proves nothing, since a network fault ends one too. But neither process closes a
//! sentinel while it wants the account, so a FIN comes from a process that has finished with it, or from the kernel of
//! one that is no more. A pause or a cut sends nothing, and a firewall that rejects sends a reset.
//!
//! A proxy sends FINs of its own. It also connects from a port of its own, so the server accepts a sentinel only from
//! the port that the client has named. Each end then sends one byte, and a FIN counts only after that byte.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

/// A firewall may drop the attempt in silence, and a client's start waits for it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(30);
/// Often enough that firewalls remember the connection.
const KEEPALIVE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Sentinel(TcpStream);

impl Sentinel {
    /// A client's socket for `server`, which has its port already.
    pub(crate) fn socket(server: IpAddr) -> io::Result<TcpSocket> {
        let (socket, any) = match server {
            IpAddr::V4(_) => (TcpSocket::new_v4()?, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
            IpAddr::V6(_) => (TcpSocket::new_v6()?, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
        };
        socket.set_keepalive(true)?;
        rustix::net::sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        socket.bind(SocketAddr::new(any, 0))?;
        Ok(socket)
    }

    pub(crate) async fn connect(socket: TcpSocket, server: SocketAddr) -> io::Result<Self> {
        let mut stream = timeout(CONNECT_TIMEOUT, socket.connect(server)).await??;
        stream.read_u8().await?;
        stream.write_u8(0).await?;
        Ok(Self(stream))
    }

    pub(crate) async fn accept(listener: TcpListener, client: SocketAddr) -> io::Result<Self> {
        let from_client = async move {
            loop {
                let (stream, from) = listener.accept().await?;
                if from.ip().to_canonical() == client.ip().to_canonical()
                    && from.port() == client.port()
                {
                    return io::Result::Ok(stream);
                }
            }
        };
        let mut stream = timeout(ACCEPT_TIMEOUT, from_client).await??;
        stream.write_u8(0).await?;
        stream.read_u8().await?;
        Ok(Self(stream))
    }

    /// Waits until the other end has closed it. An error means that it broke, which says nothing of that end.
    pub(crate) async fn closed(mut self) -> io::Result<()> {
        tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await.map(drop)
    }
}
