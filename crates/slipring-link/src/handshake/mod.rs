//! The handshake. It is handed its socket, its randomness and the time, and never blocks.
//!
//! After the [greeting], the transports are tried in a fixed order. Each takes a few rounds, in which
//! both ends send one frame and read one. If either declines, both move on to the next transport.
//! An end says all that it can before it waits, so a channel's handshake can be over in one round trip.

mod channel;
#[cfg(test)]
mod golden;
mod greeting;
mod plain;
mod rdma;
mod shm;
mod side;

use std::fmt;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use greeting::Terms;
use rustix::event::{PollFd, PollFlags};
pub(crate) use side::{Role, Side};
use slipring_fabric::{Domain, QueueId};
use slipring_soft::Tcp;
use slipring_soft::shm::ELSEWHERE;

use crate::link::{Connection, Peer};
use crate::provider::Backend;
use crate::stream::Stream;
use crate::{AnyProvider, Arrival, Error, Link, Result, Transport};

/// Room for the deepest send queue and all receives. With one more, mlx5 would pin twice the memory.
const COMPLETION_DEPTH: usize = 1023;

/// How often to look at an adapter while it connects.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// What a handshake's future and its driver tell each other.
#[derive(Debug)]
struct Timing {
    now: Instant,
    /// The future waits for an adapter, not for its socket.
    polls_adapter: bool,
    /// The peer has passed the greeting.
    admitted: bool,
    /// While it is not known whether a client speaks our protocol: when to decide that it does not.
    plain_at: Option<Instant>,
}

#[derive(Debug, Clone)]
struct Clock(Arc<Mutex<Timing>>);

impl Clock {
    fn timing(&self) -> MutexGuard<'_, Timing> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A handshake under way. Poll it when its socket is readable, and at [`due`](Self::due).
pub(crate) struct Handshake {
    future: Pin<Box<dyn Future<Output = Result<Arrival>> + Send>>,
    stream: Stream,
    clock: Clock,
    timeout: Duration,
    /// Replaces `timeout` until the peer is admitted.
    greeting_timeout: Option<Duration>,
    started: Instant,
    pub(crate) peer_addr: SocketAddr,
}

impl Handshake {
    pub(crate) fn new(side: Side, now: Instant) -> Self {
        let plain_at = side.plain.then(|| now + plain::SILENCE_TIMEOUT.min(side.options.timeout));
        let clock = Clock(Arc::new(Mutex::new(Timing {
            now,
            polls_adapter: true,
            admitted: false,
            plain_at,
        })));
        Self {
            stream: side.stream.clone(),
            clock: clock.clone(),
            timeout: side.options.timeout,
            greeting_timeout: side.call.as_ref().and_then(|call| call.greeting_timeout),
            started: now,
            peer_addr: side.peer_addr,
            future: Box::pin(Negotiation { side, clock }.run()),
        }
    }

    /// Goes as far as it can. Once it has given a result, it must not be polled again.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Result<Arrival>> {
        let mut timing = self.clock.timing();
        (timing.now, timing.polls_adapter) = (now, false);
        drop(timing);
        match self
            .stream
            .batch(|| self.future.as_mut().poll(&mut Context::from_waker(Waker::noop())))
        {
            Poll::Ready(result) => Some(result),
            Poll::Pending => {
                let timeout = self.timeout(&self.clock.timing());
                (now >= self.started + timeout).then_some(Err(Error::TimedOut(timeout)))
            }
        }
    }

    fn timeout(&self, timing: &Timing) -> Duration {
        match self.greeting_timeout {
            Some(timeout) if !timing.admitted => timeout.min(self.timeout),
            _ => self.timeout,
        }
    }

    pub(crate) fn due(&self) -> Instant {
        let timing = self.clock.timing();
        if timing.polls_adapter {
            timing.now + POLL_INTERVAL
        } else {
            timing.plain_at.unwrap_or(self.started + self.timeout(&timing))
        }
    }

    /// From when it may be dropped to make room: at once, unless its peer has been admitted or may be
    /// a plain client.
    pub(crate) fn evictable_from(&self) -> Instant {
        let timing = self.clock.timing();
        let grace = if timing.admitted { self.timeout / 10 } else { Duration::ZERO };
        timing.plain_at.map_or(self.started + grace, |time| time + POLL_INTERVAL)
    }

    /// The socket to wait for. While the adapter is polled there is none, since an unread frame would keep it readable.
    pub(crate) fn interest(&self) -> Option<PollFd<'_>> {
        (!self.clock.timing().polls_adapter).then(|| PollFd::new(&self.stream, PollFlags::IN))
    }
}

impl fmt::Debug for Handshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handshake").field("peer_addr", &self.peer_addr).finish_non_exhaustive()
    }
}

/// Why a transport was given up.
enum AttemptError {
    /// Both ends go on to the next.
    Declined(String),
    Fatal(Error),
}

type Attempt<T> = Result<T, AttemptError>;

/// What this end has made for a round, or why it has declined.
type OurMove<T> = Result<T, String>;

/// The outcome of a round: what this end has made, and the peer's payload.
fn judge<T>(ours: OurMove<T>, theirs: Result<Vec<u8>>) -> Attempt<(T, Vec<u8>)> {
    match (ours, theirs) {
        (Ok(made), Ok(theirs)) => Ok((made, theirs)),
        (Ok(_), Err(Error::Declined(why))) if why == ELSEWHERE => Err(AttemptError::Declined(why)),
        (Ok(_), Err(Error::Declined(why))) => {
            Err(AttemptError::Declined(format!("at the peer, {why}")))
        }
        (Err(ours), Err(Error::Declined(theirs))) if ours != theirs => {
            Err(AttemptError::Declined(format!("{ours}, and at the peer, {theirs}")))
        }
        (Err(ours), Ok(_) | Err(Error::Declined(_))) => Err(AttemptError::Declined(ours)),
        (_, Err(error)) => Err(AttemptError::Fatal(error)),
    }
}

/// What an attempt gave. If either end declined, it adds the reason to `reasons` and gives `None`.
fn note_if_declined<T>(
    transport: Transport,
    attempt: Attempt<T>,
    reasons: &mut Vec<String>,
) -> Result<Option<T>> {
    match attempt {
        Ok(made) => Ok(Some(made)),
        Err(AttemptError::Declined(why)) => {
            reasons.push(format!("{transport}: {why}"));
            Ok(None)
        }
        Err(AttemptError::Fatal(error)) => Err(error),
    }
}

/// The steps of a handshake, written as one future that [`Handshake`] polls.
struct Negotiation {
    side: Side,
    clock: Clock,
}

impl Negotiation {
    async fn run(mut self) -> Result<Arrival> {
        if let Some(socket) = self.take_plain_client().await? {
            return Ok(Arrival::Plain(socket, self.side.peer_addr));
        }
        let hello = self.open_greeting()?;
        // A proof of a key, or of a channel's secret, needs the server's greeting first.
        let is_early = self.key().is_none()
            && self.side.call.as_ref().is_some_and(|call| call.resumes.is_none());
        let request = is_early.then(|| self.request_channel(None)).transpose()?;
        let terms = self.greet(hello).await?;
        self.clock.timing().admitted = true;
        if terms.for_channel {
            return self.negotiate_channel(terms, request).await.map(Arrival::AdmittedSocket);
        }
        let mut reasons = Vec::new();
        for transport in [Transport::Shm, Transport::Verbs, Transport::Tcp] {
            if let Some(connection) =
                note_if_declined(transport, self.attempt(transport).await, &mut reasons)?
            {
                let Side { stream, options, peer_addr, .. } = self.side;
                let peer = Peer {
                    address: peer_addr,
                    incarnation: terms.peer_incarnation,
                    version: terms.version,
                };
                let link = Link::new(connection, stream, peer, &options, reasons.join("; "))?;
                return Ok(Arrival::Link(link));
            }
        }
        Err(Error::NoTransport(reasons.join("; ")))
    }

    fn allowed(&self, transport: Transport) -> slipring_fabric::Result<()> {
        let why = match self.side.options.transport {
            Some(Transport::Sim) if transport == Transport::Verbs => return Ok(()),
            Some(required) if required != transport => format!("{required} is required"),
            None if transport == Transport::Shm && self.side.simulated_rdma.is_some() => {
                "the peer is on another simulated host".into()
            }
            _ => return Ok(()),
        };
        Err(slipring_fabric::Error::Unavailable(why))
    }

    async fn attempt(&mut self, transport: Transport) -> Attempt<Connection> {
        let allowed = self.allowed(transport);
        match transport {
            Transport::Shm => self.try_shm(allowed).await,
            Transport::Tcp => self.confirm(allowed.and_then(|()| self.open_tcp())).await,
            Transport::Verbs | Transport::Sim => self.try_rdma(allowed).await,
        }
    }

    fn open_tcp(&self) -> slipring_fabric::Result<Connection> {
        let socket = self.side.stream.as_fd().try_clone_to_owned();
        let socket = socket.map_err(|e| slipring_fabric::Error::os("copy a descriptor", e))?;
        let mut provider = Tcp::new(COMPLETION_DEPTH)?;
        let queue = provider.add(TcpStream::from(socket), self.side.options.depths())?;
        Ok(self.connection(Backend::Tcp(provider.into()), queue, "the handshake's socket".into()))
    }

    fn connection(&self, backend: Backend, queue: QueueId, route: String) -> Connection {
        let mut domain = Domain::new(AnyProvider(backend));
        domain.adopt(queue, self.side.options.depths());
        Connection { domain, queue, route }
    }

    /// One round. `ours` is what this end has made with the payload to send, or why it could not.
    /// Returns that thing and the peer's payload.
    fn round<T: Send>(
        &self,
        ours: slipring_fabric::Result<(T, Vec<u8>)>,
    ) -> impl Future<Output = Attempt<(T, Vec<u8>)>> + Send + use<T> {
        let (said, stream) = (self.say(ours), self.side.stream.clone());
        async move { judge(said.map_err(AttemptError::Fatal)?, stream.receive().await) }
    }

    /// Sends our frame of a round.
    fn say<T>(&self, ours: slipring_fabric::Result<(T, Vec<u8>)>) -> Result<OurMove<T>> {
        let ours = ours.map_err(|error| error.to_string());
        self.side
            .stream
            .send(ours.as_ref().map(|(_, payload)| &payload[..]).map_err(String::as_str))?;
        Ok(ours.map(|(made, _)| made))
    }

    /// A round with no payload, in which each end only says whether its last step has worked.
    fn confirm<T: Send>(
        &self,
        ours: slipring_fabric::Result<T>,
    ) -> impl Future<Output = Attempt<T>> + Send + use<T> {
        let round = self.round(ours.map(|made| (made, Vec::new())));
        async { Ok(round.await?.0) }
    }

    fn random<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        (self.side.random)(&mut bytes).map(|()| bytes)
    }
}

#[cfg(test)]
mod tests;
