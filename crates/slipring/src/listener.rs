//! Accepting streams, and draining them.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use slipring_channel as channel;
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::backlog::{Backlog, Waiting};
use crate::reactor::Pool;

use crate::{Builder, Stream, acceptor};

/// How often a drain looks whether dropped streams have delivered everything.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// Accepts [`Stream`]s on a TCP port, like tokio's `TcpListener`.
///
/// Handshakes run in the background, so a slow or foreign client holds nobody up. It is also a stream of
/// connections, which ends after a [`drain`](Self::drain).
///
/// Clones share the port, which is freed when the last is dropped. Its streams go on after that, but can no
/// longer replace a broken socket.
pub struct Listener {
    shared: Arc<Shared>,
    backlog: Arc<Backlog>,
    /// For its use as a stream of connections.
    waiting: Waiting,
}

struct Shared {
    port: Arc<channel::Listener>,
    pool: Arc<Pool>,
    /// Each stream holds a receiver, and so does the task that makes them.
    tickets: watch::Sender<()>,
    closing: DropGuard,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.port.close();
    }
}

impl Listener {
    /// Listens at the first address of the name that works. Port zero picks a free one.
    ///
    /// # Cancel safety
    /// If it is dropped, nothing listens.
    pub async fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_with(address, &Builder::new()).await
    }

    pub(crate) async fn bind_with(
        address: impl ToSocketAddrs,
        builder: &Builder,
    ) -> io::Result<Self> {
        let pool = Pool::current(builder)?;
        let addresses = Vec::from_iter(lookup_host(address).await?);
        pool.check()?;
        let bind = if builder.plain_tcp {
            channel::Listener::bind_with_plain_tcp
        } else {
            channel::Listener::bind
        };
        let port = Arc::new(bind(&addresses, &pool.settings.options)?);
        let ((tickets, ticket), closing) = (watch::channel(()), CancellationToken::new());
        let backlog = acceptor::start(port.clone(), pool.clone(), ticket, closing.clone())?;
        tracing::debug!(target: "slipring", address = %port.local_addr(), "listening");
        let shared = Arc::new(Shared { port, pool, tickets, closing: closing.drop_guard() });
        Ok(Self { shared, backlog, waiting: None })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.shared.port.local_addr())
    }

    /// Waits for the next stream, and gives it with its peer's address.
    ///
    /// It fails only after a [`drain`](Self::drain), or when its runtime has shut down.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        tokio::task::coop::consume_budget().await;
        let closed = || io::Error::new(io::ErrorKind::NotConnected, "the listener has closed");
        let mut waiting = None;
        let stream =
            poll_fn(|cx| self.backlog.poll_next(cx, &mut waiting)).await.ok_or_else(closed)?;
        let peer = stream.about().peer_addr;
        Ok((stream, peer))
    }

    /// Frees the port, and waits until the process can exit with nothing lost: every stream from this
    /// listener has been dropped, and no dropped stream with its runtime and settings is still delivering.
    ///
    /// Clients that have already connected can still be accepted through a clone, and are otherwise reset. Ending the streams is up
    /// to their protocol, so start its graceful shutdown too. At `deadline` it gives
    /// [`TimedOut`](io::ErrorKind::TimedOut), and leaves them running. If a dropped stream fails
    /// meanwhile with data undelivered, it gives [`BrokenPipe`](io::ErrorKind::BrokenPipe).
    ///
    /// # Cancel safety
    /// Once it has been polled, the port is free. Dropping it only ends the wait.
    pub async fn drain(self, deadline: impl Into<Instant>) -> io::Result<()> {
        self.close();
        let Self { shared, backlog, .. } = self;
        drop(backlog);
        tracing::debug!(target: "slipring", address = %shared.port.local_addr(), "draining");
        let lost_before = shared.pool.lingering().1;
        let drained = async {
            shared.tickets.closed().await;
            while shared.pool.lingering().0 > 0 {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        };
        let (in_time, (lingering, lost)) = (
            tokio::time::timeout_at(deadline.into(), drained).await.is_ok(),
            shared.pool.lingering(),
        );
        let (kind, why) = if !in_time {
            let open = shared.tickets.receiver_count();
            (
                io::ErrorKind::TimedOut,
                format!(
                    "at the deadline, streams still open: {open}; still delivering: {lingering}"
                ),
            )
        } else if lost > lost_before {
            (
                io::ErrorKind::BrokenPipe,
                format!(
                    "dropped streams that could not deliver all their data: {}",
                    lost - lost_before
                ),
            )
        } else {
            return Ok(());
        };
        Err(io::Error::new(kind, why))
    }

    /// Frees the port. Those who have connected can still be accepted.
    pub(crate) fn close(&self) {
        self.shared.port.close();
        self.shared.closing.token().cancel();
    }

    /// Waits until a drain has begun.
    pub(crate) async fn draining(&self) {
        self.shared.closing.token().cancelled().await;
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.shared.pool
    }
}

impl futures_util::Stream for Listener {
    type Item = io::Result<Stream>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { backlog, waiting, .. } = &mut *self;
        backlog.poll_next(cx, waiting).map(|stream| stream.map(Ok))
    }
}

impl Clone for Listener {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), backlog: self.backlog.clone(), waiting: None }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local", &self.shared.port.local_addr()).finish()
    }
}
