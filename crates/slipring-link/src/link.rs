use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::net::{RecvFlags, Shutdown};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use slipring_fabric::{Domain, Failure, OwningProcess, QueueId};

use crate::options::RECEIVE_DEPTH;
use crate::stream::{Stream, wait};
use crate::{AnyProvider, Error, Options, Result, Transport};

type Fabric<T> = slipring_fabric::Result<T>;

/// A connected queue pair, and where it runs.
pub(crate) struct Connection {
    pub(crate) domain: Domain<AnyProvider>,
    pub(crate) queue: QueueId,
    pub(crate) route: String,
}

/// What the handshake has learnt about the other end.
#[derive(Debug)]
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    pub(crate) incarnation: u128,
    pub(crate) version: u16,
}

/// One connected queue pair, in a protection domain of its own.
///
/// The handshake's socket stays open beside it and shows when the peer has gone.
#[derive(Debug)]
pub struct Link {
    domain: Domain<AnyProvider>,
    queue: QueueId,
    route: String,
    reason: String,
    peer: Peer,
    stream: Stream,
    timeout: Duration,
    /// Watches the provider, the socket and the timer.
    epoll: OwnedFd,
    /// Ends a sleep when the policy will let traffic go. Most links never need one.
    timer: Option<OwnedFd>,
    owner: OwningProcess,
}

fn watch(epoll: &OwnedFd, fd: impl AsFd) -> Fabric<()> {
    epoll::add(epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .map_err(|e| slipring_fabric::Error::os("watch a descriptor", e))
}

impl Link {
    /// How many receives can be posted.
    #[doc(hidden)]
    pub const RECEIVE_DEPTH: usize = RECEIVE_DEPTH;

    pub(crate) fn new(
        connection: Connection,
        stream: Stream,
        peer: Peer,
        options: &Options,
        reason: String,
    ) -> Result<Self> {
        let Connection { mut domain, queue, route } = connection;
        let transport = domain.provider().transport();
        domain.replace_policy(options.policy_for(peer.address.ip(), transport == Transport::Sim)?);
        // A denied peer gets no link, even if this end would only receive.
        domain.may_publish(0)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC);
        let epoll = epoll.map_err(|e| Error::os("create an epoll set", e))?;
        watch(&epoll, &domain)?;
        watch(&epoll, &stream)?;
        tracing::debug!(peer = %peer.address, %transport, route, reason, "connected");
        Ok(Self {
            domain,
            queue,
            route,
            reason,
            peer,
            stream,
            timeout: options.timeout,
            epoll,
            timer: None,
            owner: OwningProcess::current(),
        })
    }

    /// What carries it.
    pub fn transport(&self) -> Transport {
        self.domain.provider().transport()
    }

    /// Why each better transport was not used. It is empty for shared memory.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Where it runs, for people: on verbs, the device, port and GID, and why that GID.
    pub fn route(&self) -> &str {
        &self.route
    }

    /// The peer's end of the handshake.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer.address
    }

    /// The peer process's random identity. A restarted peer has another.
    #[doc(hidden)]
    pub fn peer_incarnation(&self) -> u128 {
        self.peer.incarnation
    }

    /// The newest wire version that both ends speak.
    pub fn version(&self) -> u16 {
        self.peer.version
    }

    /// Its provider.
    #[inline]
    #[doc(hidden)]
    pub fn domain(&self) -> &Domain<AnyProvider> {
        &self.domain
    }

    /// Its provider, to register, post and poll, or to set a policy.
    #[inline]
    #[doc(hidden)]
    pub fn domain_mut(&mut self) -> &mut Domain<AnyProvider> {
        &mut self.domain
    }

    /// Its queue pair.
    #[inline]
    #[doc(hidden)]
    pub fn queue(&self) -> QueueId {
        self.queue
    }

    /// Swaps up to 1024 bytes with the peer, which must call this too. It waits for the answer.
    ///
    /// This is how a protocol trades keys. Every exchange must come before the first post or poll.
    #[doc(hidden)]
    pub fn exchange(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        self.owner.check()?;
        let (deadline, mut theirs) = (Instant::now() + self.timeout, pin!(self.stream.receive()));
        // A peer that has declined and left is better explained by its reason.
        let sent = self.stream.send(Ok(ours));
        loop {
            if let Poll::Ready(result) =
                theirs.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return result.and_then(|payload| sent.map(|()| payload));
            }
            if matches!(sent, Err(Error::Fabric(_))) {
                return sent.map(|()| Vec::new());
            }
            if Instant::now() >= deadline {
                return Err(Error::TimedOut(self.timeout));
            }
            wait(&mut [PollFd::new(&self.stream, PollFlags::IN)], Some(deadline))?;
        }
    }

    /// Answers the peer's [`exchange`](Self::exchange) with a reason for stopping, which it gets as
    /// [`Error::Declined`], and closes the link.
    #[doc(hidden)]
    pub fn decline(&mut self, reason: &str) {
        if self.owner.is_current() {
            let _ = self.stream.send(Err(reason));
        }
        self.close();
    }

    /// Looks, with system calls, for a failed device or a departed peer.
    ///
    /// After an error, polling still yields what the peer sent before it left.
    #[doc(hidden)]
    pub fn inspect(&mut self) -> Fabric<()> {
        self.domain.inspect()?;
        self.check_socket()
    }

    /// Inspects, and asks that the next event make this link's descriptor readable. Poll until
    /// empty after this and before sleeping.
    #[doc(hidden)]
    pub fn arm(&mut self) -> Fabric<()> {
        self.domain.arm()?;
        self.check_socket()
    }

    /// Asks that the end of the policy's delay, if there is one, make the descriptor readable. Call
    /// it after the last post before sleeping.
    #[doc(hidden)]
    pub fn arm_timer(&mut self) -> Fabric<()> {
        let failed = |e| slipring_fabric::Error::os("set a timer", e);
        let held_until = self.domain.held_until();
        if self.timer.is_none() && held_until.is_some() {
            let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
            let timer = timer.map_err(failed)?;
            watch(&self.epoll, &timer)?;
            self.timer = Some(timer);
        }
        let Some(timer) = &self.timer else { return Ok(()) };
        // Zero stops the timer. Setting it either way clears an earlier expiry.
        let left = held_until.map_or(Duration::ZERO, |time| {
            time.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1))
        });
        let it_value = Timespec::try_from(left).unwrap_or_default();
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting).map(drop).map_err(failed)
    }

    /// Sleeps until the descriptor is readable or `deadline` comes. It may return early.
    #[doc(hidden)]
    pub fn sleep(&self, deadline: Option<Instant>) -> Fabric<()> {
        wait(&mut [PollFd::new(self, PollFlags::IN)], deadline)
    }

    /// Destroys the queue pair and tells the peer, as dropping does.
    pub fn close(&mut self) {
        if self.owner.is_current() {
            self.domain.close(self.queue);
            let _ = rustix::net::shutdown(&self.stream, Shutdown::Write);
        }
    }

    fn check_socket(&self) -> Fabric<()> {
        // On TCP the socket itself is the queue pair, and the provider reports when it closes.
        if self.transport() == Transport::Tcp {
            return Ok(());
        }
        match self.stream.try_read(&mut [0], RecvFlags::PEEK) {
            Ok(0) => Ok(()),
            Ok(_) => Err(Failure::Protocol.into()),
            Err(Error::HungUp) => Err(Failure::Disconnected.into()),
            Err(_) => Err(Failure::Unreachable.into()),
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}
