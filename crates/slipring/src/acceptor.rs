//! The task that turns a listener's arrivals into streams, so that a client need not wait for `accept`.
//!
//! While the runtime is blocked, the process's housekeeper admits the clients instead.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use slipring_channel::runtime::{StandIn, Watchdog, Watched, lock};
use slipring_channel::{self as channel, Arrival};
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::Stream;
use crate::backlog::{BACKLOG, Backlog, Feeder};
use crate::reactor::{Endpoint, ShardSet, UNACCEPTED, watch_fd};
use crate::stream::DrainGuard;

/// A client that is not yet a stream.
enum Client {
    Channel(Unaccepted),
    Plain(std::net::TcpStream, SocketAddr),
}

/// Dropping it resets the client.
struct Unaccepted(Option<Arc<Endpoint>>);

impl Drop for Unaccepted {
    fn drop(&mut self) {
        if let Some(endpoint) = &self.0 {
            endpoint.end(Some(UNACCEPTED));
        }
    }
}

struct Acceptor {
    port: Arc<channel::Listener>,
    shard_set: Arc<ShardSet>,
    runtime: Handle,
    /// Clients that have been admitted, for the task to take.
    admitted: Mutex<Vec<Client>>,
    /// Tells the task that the housekeeper has added some.
    stood_in: Notify,
    has_run: AtomicBool,
    watchdog: OnceLock<Watchdog>,
}

/// Spawns the task. It ends when the backlog is dropped, or after `closing` when all who had arrived are in it.
pub(crate) fn start(
    port: Arc<channel::Listener>,
    shard_set: Arc<ShardSet>,
    drain_guard: DrainGuard,
    closing: CancellationToken,
) -> io::Result<Arc<Backlog>> {
    let (fd, (backlog, feeder)) = (port.shared_fd(), Backlog::new());
    let (admitted, stood_in, has_run, watchdog) = Default::default();
    let runtime = Handle::current();
    let acceptor =
        Arc::new(Acceptor { port, shard_set, runtime, admitted, stood_in, has_run, watchdog });
    let watchdog = Watchdog::new(Arc::downgrade(&acceptor) as _, fd.clone())?;
    // With no housekeeper, handshakes proceed only while some context is polled.
    let context =
        watchdog.is_threadless().then(|| acceptor.shard_set.hold_context()).transpose()?;
    acceptor.watchdog.get_or_init(|| watchdog);
    let bell = watch_fd(fd)?;
    tokio::spawn(async move {
        acceptor.run(bell, feeder, drain_guard, closing).await;
        drop(context);
    });
    Ok(backlog)
}

impl Acceptor {
    async fn run(
        &self,
        bell: AsyncFd<Arc<OwnedFd>>,
        feeder: Feeder,
        drain_guard: DrainGuard,
        closing: CancellationToken,
    ) {
        let (mut opening, mut open) = (FuturesUnordered::new(), true);
        while open || !opening.is_empty() {
            let has_room = open && opening.len() < BACKLOG;
            tokio::select! {
                () = feeder.abandoned() => return,
                Some(()) = opening.next() => continue,
                () = closing.cancelled(), if open => open = false,
                () = self.stood_in.notified(), if has_room => {}
                rung = bell.readable(), if has_room => match rung {
                    Ok(mut rung) => rung.clear_ready(),
                    Err(_) => return,
                },
            }
            self.has_run.store(true, Relaxed);
            self.admit_arrivals();
            let admitted = std::mem::take(&mut *lock(&self.admitted));
            opening.extend(admitted.into_iter().map(|client| async {
                if let Err(error) = open_stream(client, &feeder, drain_guard.clone()).await {
                    tracing::warn!(target: "slipring", %error, "lost a client");
                }
            }));
        }
    }

    fn admit_arrivals(&self) {
        for arrival in self.port.take() {
            let client = match arrival {
                Arrival::Plain(socket, peer) => self
                    .shard_set
                    .settings
                    .check_plain_peer(peer.ip())
                    .map(|()| Client::Plain(socket, peer)),
                Arrival::Caller(caller) => {
                    let endpoint = self.shard_set.open(|context| context.admit(caller));
                    endpoint.map(|endpoint| Client::Channel(Unaccepted(Some(endpoint.into()))))
                }
            };
            match client {
                Ok(client) => lock(&self.admitted).push(client),
                Err(error) => tracing::warn!(target: "slipring", %error, "lost a client"),
            }
        }
    }
}

async fn open_stream(client: Client, feeder: &Feeder, drain_guard: DrainGuard) -> io::Result<()> {
    let room = feeder.reserve().await;
    let stream = match client {
        Client::Channel(mut unaccepted) => {
            let endpoint = unaccepted.0.clone().expect("it has its endpoint until it is a stream");
            let status = endpoint.established().await?;
            unaccepted.0 = None;
            Stream::on_channel(endpoint, &status, Some(drain_guard))?
        }
        Client::Plain(socket, peer) => {
            socket.set_nonblocking(true)?;
            let reason = "the client is plain TCP".into();
            Stream::on_socket(TcpStream::from_std(socket)?, peer, reason, Some(drain_guard))?
        }
    };
    feeder.push(stream, room);
    Ok(())
}

impl Watched for Acceptor {
    fn has_run(&self) -> bool {
        // With no thread, the housekeeper's work is done under the lock of a context that we would need.
        let is_threadless = self.watchdog.get().is_none_or(Watchdog::is_threadless);
        self.has_run.swap(false, Relaxed) || !self.port.has_arrivals() || is_threadless
    }

    fn stand_in(&self) -> StandIn {
        if self.has_run.load(Relaxed) || lock(&self.admitted).len() >= BACKLOG {
            return StandIn::NotNeeded;
        }
        // A new context spawns its tasks there.
        let _runtime = self.runtime.enter();
        self.admit_arrivals();
        if !lock(&self.admitted).is_empty() {
            self.stood_in.notify_one();
        }
        StandIn::WaitForFd
    }
}
