//! The handshake. It is handed its socket, its randomness and the time, and never blocks.
//!
//! After the [greeting], the transports are tried in a fixed order. Each takes a few rounds, in which
//! both ends send one frame and read one. If either declines, both move on to the next transport.

#[cfg(test)]
mod golden;
mod greeting;
mod plain;
mod rdma;
mod shm;
mod side;
mod standby;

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

use crate::link::{Connection, Peer};
use crate::provider::Choice;
use crate::stream::Stream;
use crate::{AnyProvider, Arrival, Error, Link, Result, Transport};

/// Room for the deepest send queue and all receives. With one more, mlx5 would pin twice the memory.
const COMPLETION_DEPTH: usize = 1023;

/// How often to look at an adapter while it connects.
const TICK: Duration = Duration::from_millis(1);

/// What a handshake's future and its driver tell each other.
#[derive(Debug)]
struct Pace {
    now: Instant,
    /// The future waits for an adapter, not for its socket.
    ticking: bool,
    /// The peer has passed the greeting.
    admitted: bool,
    /// While it is not known whether a client speaks our protocol: when to decide that it does not.
    plain_at: Option<Instant>,
}

#[derive(Debug, Clone)]
struct Clock(Arc<Mutex<Pace>>);

impl Clock {
    fn pace(&self) -> MutexGuard<'_, Pace> {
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
        let plain_at = side.plain.then(|| now + plain::PATIENCE.min(side.options.timeout));
        let clock =
            Clock(Arc::new(Mutex::new(Pace { now, ticking: true, admitted: false, plain_at })));
        Self {
            stream: side.stream.clone(),
            clock: clock.clone(),
            timeout: side.options.timeout,
            greeting_timeout: side.call.as_ref().and_then(|call| call.greeting_timeout),
            started: now,
            peer_addr: side.peer_addr,
            future: Box::pin(Talk { side, clock }.run()),
        }
    }

    /// Goes as far as it can. Once it has given a result, it must not be polled again.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Result<Arrival>> {
        let mut pace = self.clock.pace();
        (pace.now, pace.ticking) = (now, false);
        drop(pace);
        match self.future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => Some(result),
            Poll::Pending => {
                let timeout = self.timeout(&self.clock.pace());
                (now >= self.started + timeout).then_some(Err(Error::TimedOut(timeout)))
            }
        }
    }

    fn timeout(&self, pace: &Pace) -> Duration {
        match self.greeting_timeout {
            Some(timeout) if !pace.admitted => timeout.min(self.timeout),
            _ => self.timeout,
        }
    }

    pub(crate) fn due(&self) -> Instant {
        let pace = self.clock.pace();
        if pace.ticking {
            pace.now + TICK
        } else {
            pace.plain_at.unwrap_or(self.started + self.timeout(&pace))
        }
    }

    /// From when it may be dropped to make room: at once, unless its peer has been admitted or may be
    /// a plain client.
    pub(crate) fn expendable_from(&self) -> Instant {
        let pace = self.clock.pace();
        let grace = if pace.admitted { self.timeout / 10 } else { Duration::ZERO };
        pace.plain_at.map_or(self.started + grace, |time| time + TICK)
    }

    /// The socket, unless its next frame would stay unread and keep it readable.
    pub(crate) fn interest(&self) -> Option<PollFd<'_>> {
        (!self.clock.pace().ticking).then(|| PollFd::new(&self.stream, PollFlags::IN))
    }
}

impl fmt::Debug for Handshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handshake").field("peer_addr", &self.peer_addr).finish_non_exhaustive()
    }
}

/// Why a transport was given up.
enum Stop {
    /// Both ends go on to the next.
    Declined(String),
    Fatal(Error),
}

type Attempt<T> = Result<T, Stop>;

/// What an attempt gave, or nothing, with the reason noted.
fn passed<T>(
    transport: Transport,
    attempt: Attempt<T>,
    reasons: &mut Vec<String>,
) -> Result<Option<T>> {
    match attempt {
        Ok(made) => Ok(Some(made)),
        Err(Stop::Declined(why)) => {
            reasons.push(format!("{transport}: {why}"));
            Ok(None)
        }
        Err(Stop::Fatal(error)) => Err(error),
    }
}

struct Talk {
    side: Side,
    clock: Clock,
}

impl Talk {
    async fn run(mut self) -> Result<Arrival> {
        if let Some(socket) = self.take_plain_client().await? {
            return Ok(Arrival::Plain(socket, self.side.peer_addr));
        }
        let terms = self.greet().await?;
        self.clock.pace().admitted = true;
        if terms.for_channel {
            return self.stand_by(terms).await.map(Arrival::Standby);
        }
        let mut reasons = Vec::new();
        for transport in [Transport::Shm, Transport::Verbs, Transport::Tcp] {
            if let Some(connection) =
                passed(transport, self.attempt(transport).await, &mut reasons)?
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
        Ok(self.connection(Choice::Tcp(provider.into()), queue, "the handshake's socket".into()))
    }

    fn connection(&self, choice: Choice, queue: QueueId, route: String) -> Connection {
        let mut domain = Domain::new(AnyProvider(choice));
        domain.adopt(queue, self.side.options.depths());
        Connection { domain, queue, route }
    }

    /// One round. `ours` is what this end has made with the payload to send, or why it could not.
    /// Returns that thing and the peer's payload.
    fn round<T: Send>(
        &self,
        ours: slipring_fabric::Result<(T, Vec<u8>)>,
    ) -> impl Future<Output = Attempt<(T, Vec<u8>)>> + Send + use<T> {
        let stream = self.side.stream.clone();
        async move {
            let ours = ours.map_err(|error| error.to_string());
            let frame = ours.as_ref().map(|(_, payload)| &payload[..]).map_err(String::as_str);
            stream.send(frame).map_err(Stop::Fatal)?;
            match (ours, stream.receive().await) {
                (Ok((made, _)), Ok(theirs)) => Ok((made, theirs)),
                (Ok(_), Err(Error::Declined(why))) => {
                    Err(Stop::Declined(format!("at the peer, {why}")))
                }
                (Err(ours), Err(Error::Declined(theirs))) if ours != theirs => {
                    Err(Stop::Declined(format!("{ours}, and at the peer, {theirs}")))
                }
                (Err(ours), Ok(_) | Err(Error::Declined(_))) => Err(Stop::Declined(ours)),
                (_, Err(error)) => Err(Stop::Fatal(error)),
            }
        }
    }

    /// A round with nothing to say but "so far, so good".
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
