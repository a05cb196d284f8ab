//! The task that turns a listener's arrivals into streams, so that a client need not wait for `accept`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use slipring_channel::{self as channel, Arrival};
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::Stream;
use crate::reactor::{Endpoint, Pool, watch_fd};
use crate::stream::Ticket;

/// Streams that are ready to be accepted. About as many again can be on their way.
const BACKLOG: usize = 1024;

/// A client that nobody has accepted. Dropping it resets the client, as TCP does, so that it does not think
/// that it was served.
pub(crate) struct Unaccepted<T: Reset>(Option<T>);

pub(crate) trait Reset {
    fn reset(self, why: &'static str);
}

impl Reset for Arc<Endpoint> {
    fn reset(self, why: &'static str) {
        self.end(Some(why));
    }
}

impl Reset for Stream {
    fn reset(self, why: &'static str) {
        self.abort(why);
    }
}

impl<T: Reset> Unaccepted<T> {
    pub(crate) fn accept(mut self) -> T {
        self.0.take().expect("it has its client until now")
    }
}

impl<T: Reset> Drop for Unaccepted<T> {
    fn drop(&mut self) {
        self.0
            .take()
            .into_iter()
            .for_each(|client| client.reset("its listener closed before accepting"));
    }
}

/// Spawns the task. It ends when the streams have no receiver, or after `closing` when all who had arrived
/// have one.
pub(crate) fn start(
    port: Arc<channel::Listener>,
    pool: Arc<Pool>,
    ticket: Ticket,
    closing: CancellationToken,
) -> io::Result<async_channel::Receiver<Unaccepted<Stream>>> {
    let (sender, ready) = async_channel::bounded(BACKLOG);
    let bell = watch_fd(port.as_fd().try_clone_to_owned()?)?;
    tokio::spawn(Usher { port, bell, pool, ticket }.run(sender, closing));
    Ok(ready)
}

struct Usher {
    port: Arc<channel::Listener>,
    bell: AsyncFd<OwnedFd>,
    pool: Arc<Pool>,
    ticket: Ticket,
}

impl Usher {
    async fn run(
        self,
        ready: async_channel::Sender<Unaccepted<Stream>>,
        closing: CancellationToken,
    ) {
        let (mut opening, mut open) = (FuturesUnordered::new(), true);
        while open || !opening.is_empty() {
            tokio::select! {
                () = ready.closed() => return,
                Some(()) = opening.next() => continue,
                () = closing.cancelled(), if open => open = false,
                rung = self.bell.readable(), if open && opening.len() < BACKLOG => match rung {
                    Ok(mut rung) => rung.clear_ready(),
                    Err(_) => return,
                },
            }
            opening.extend(self.port.take().map(|arrival| async {
                match self.open(arrival).await {
                    Ok(stream) => _ = ready.send(Unaccepted(Some(stream))).await,
                    Err(error) => tracing::warn!(target: "slipring", %error, "lost a client"),
                }
            }));
        }
    }

    async fn open(&self, arrival: Arrival) -> io::Result<Stream> {
        let ticket = Some(self.ticket.clone());
        match arrival {
            Arrival::Caller(caller) => {
                let endpoint = Arc::new(self.pool.open(|context| context.admit(caller))?);
                let opening = Unaccepted(Some(endpoint.clone()));
                let status = endpoint.established().await?;
                Stream::on_channel(opening.accept(), &status, ticket)
            }
            Arrival::Plain(socket, peer) => {
                socket.set_nonblocking(true)?;
                Stream::on_socket(
                    TcpStream::from_std(socket)?,
                    peer,
                    "the client is plain TCP".into(),
                    ticket,
                )
            }
        }
    }
}
