//! Trying an adapter. The proof is a WRITE in each direction.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::Poll;

use slipring_fabric::route::{Address, GidHints, GidKind, Path};
use slipring_fabric::{Error, Event, Op, Remote, Result, Work};
use slipring_soft::sim;
use slipring_verbs::cm::{self, Progress};
use slipring_verbs::{Port, QueuePair, UnconnectedQueuePair, Verbs};

use super::{Attempt, COMPLETION_DEPTH, Connection, Role, Stop, Talk};
use crate::provider::Choice;

const MALFORMED: Error = Error::Invalid("the peer's offer is malformed");

/// An offer is an address, and one byte that asks for rdma_cm.
fn offer(address: Address, rdma_cm: bool) -> Vec<u8> {
    [&address.to_bytes()[..], &[rdma_cm.into()]].concat()
}

fn read_offer(bytes: &[u8]) -> Result<(Address, bool)> {
    let (&rdma_cm, address) = bytes.split_last().ok_or(MALFORMED)?;
    Ok((Address::from_bytes(address)?, rdma_cm != 0))
}

impl Talk {
    pub(super) async fn try_rdma(&mut self, allowed: Result<()>) -> Attempt<Connection> {
        let mut connection = match self.side.adapter.take() {
            Some(adapter) => self.connect_simulated(adapter).await?,
            None => self.connect_verbs(allowed).await?,
        };
        let probed = self.probe(&mut connection).await;
        let route = &connection.route;
        let explain =
            |error| Error::Unavailable(format!("a test WRITE on {route} failed: {error}"));
        self.confirm(probed.map_err(explain)).await?;
        Ok(connection)
    }

    async fn connect_simulated(&mut self, mut adapter: sim::Adapter) -> Attempt<Connection> {
        let prepared = adapter.prepare(self.side.options.depths(), GidHints::default());
        let ours = prepared.map(|(queue, address)| ((queue, address), offer(address, false)));
        let ((queue, address), theirs) = self.round(ours).await?;
        let path = read_offer(&theirs).and_then(|(peer, _)| Path::between(&address, &peer));
        let initiator = self.side.role == Role::Client;
        self.confirm(path.and_then(|path| adapter.connect(queue, path, initiator))).await?;
        let route = format!("simulated adapter {}", adapter.index());
        Ok(self.connection(Choice::Sim(adapter.into()), queue, route))
    }

    async fn connect_verbs(&mut self, allowed: Result<()>) -> Attempt<Connection> {
        let ours = allowed.and_then(|()| {
            let port = Port::open(&self.side.options.verbs, Some(self.side.local_ip))?;
            let mut verbs = Verbs::new(port, COMPLETION_DEPTH)?;
            let queue = verbs.prepare(self.side.options.depths())?;
            let offer = offer(queue.address(), verbs.port().wants_rdma_cm());
            Ok(((verbs, queue), offer))
        });
        let ((mut verbs, queue), theirs) = self.round(ours).await?;
        let connected = match read_offer(&theirs) {
            Ok((_, asked)) if asked || verbs.port().wants_rdma_cm() => match self.side.role {
                Role::Client => self.dial_cm(queue).await?,
                Role::Server => self.accept_cm(queue).await?,
            },
            offer => offer.and_then(|(peer, _)| queue.connect(&peer)),
        };
        let queue = verbs.add(self.confirm(connected).await?);
        let route = verbs.port().to_string();
        Ok(self.connection(Choice::Verbs(verbs.into()), queue, route))
    }

    /// Listens, and tells the client a password and where.
    async fn accept_cm(&mut self, queue: UnconnectedQueuePair) -> Attempt<Result<QueuePair>> {
        let password: [u8; 16] = self.random().map_err(Stop::Fatal)?;
        // Only on RoCE does the GID give the adapter's IP address.
        let Address { kind, gid, .. } = queue.address();
        let ip = if kind == GidKind::InfiniBand { self.side.local_ip } else { gid.ip() };
        let ours = cm::Listener::bind(SocketAddr::new(ip.to_canonical(), 0)).map(|listener| {
            let payload = [&password, listener.local_addr().to_string().as_bytes()].concat();
            (listener, payload)
        });
        let (mut listener, _) = self.round(ours).await?;
        let invited = |request: &cm::ConnectionRequest| request.data().starts_with(&password);
        let request = self.until(|| Ok(listener.next_request()?.filter(invited))).await;
        Ok(self.finish_cm(request.and_then(|request| request.accept(queue, &[]))).await)
    }

    async fn dial_cm(&mut self, queue: UnconnectedQueuePair) -> Attempt<Result<QueuePair>> {
        let ((), theirs) = self.round(Ok(((), Vec::new()))).await?;
        let invitation = theirs.split_at_checked(16).and_then(|(password, address)| {
            Some((password, std::str::from_utf8(address).ok()?.parse().ok()?))
        });
        let start = |(password, address)| cm::Connecting::start(queue, address, password);
        Ok(self.finish_cm(invitation.ok_or(MALFORMED).and_then(start)).await)
    }

    async fn finish_cm(&mut self, connecting: Result<cm::Connecting>) -> Result<QueuePair> {
        let mut pending = Some(connecting?);
        self.until(|| match pending.take().map(cm::Connecting::advance).transpose()? {
            Some(Progress::Connected(queue, _)) => Ok(Some(queue)),
            Some(Progress::Pending(connecting)) => Ok(pending.replace(connecting).and(None)),
            None => Ok(None),
        })
        .await
    }

    async fn probe(&mut self, Connection { domain, queue, .. }: &mut Connection) -> Result<()> {
        domain.post(*queue, &[Work::new(Op::Write(Remote::default()), None).signaled(0)])?;
        self.until(|| match domain.poll()? {
            Some(Event::Failed { cause, .. } | Event::Broken { cause, .. }) => Err(cause.into()),
            event => Ok(event.map(drop)),
        })
        .await
    }

    /// Repeats `look` until it finds something. It stops early enough to leave time for TCP.
    async fn until<T>(&mut self, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let (clock, stream) = (self.clock.clone(), self.side.stream.clone());
        let patience = self.side.options.timeout / 3;
        let deadline = clock.pace().now + patience;
        poll_fn(|_| {
            let why = match look()? {
                Some(found) => return Poll::Ready(Ok(found)),
                None if stream.peer_gave_up() => "the other end gave up".into(),
                None if clock.pace().now >= deadline => format!("no answer in {patience:.1?}"),
                None => {
                    clock.pace().ticking = true;
                    return Poll::Pending;
                }
            };
            Poll::Ready(Err(Error::Unavailable(why)))
        })
        .await
    }
}
