use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::handshake::{Handshake, Role, Side};
use crate::stream::wait;
use crate::{Arrival, Error, Link, Options, Result, Service, refusals};

/// Handshakes under way at once. Beyond this a silent or slow one makes room, and otherwise new
/// clients wait in the kernel's backlog.
const MAX_PENDING: usize = 256;
/// How many new connections are taken before the handshakes under way are polled again.
const ACCEPTS_PER_POLL: usize = 16;

/// Connections that the kernel holds for us, if it allows that many.
const BACKLOG: i32 = 4096;

/// Accepts links on a TCP port.
///
/// Handshakes proceed side by side, and only while a thread is in [`accept`](Self::accept). One that
/// fails is logged through `tracing` and forgotten. Until its peer is admitted, each costs one
/// descriptor and no thread.
#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    options: Options,
    service: Service,
    plain: bool,
    pending: VecDeque<Handshake>,
    /// Peers whose handshakes have ended in the same turn as the last one that was taken.
    arrivals: VecDeque<Arrival>,
    /// Less than [`MAX_PENDING`] while descriptors are short.
    capacity: usize,
}

impl Listener {
    /// Listens with [`Options::from_env`]. Port zero picks a free one.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &Options::from_env()?)
    }

    /// Listens with `options`.
    pub fn bind_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        options.check()?;
        let bound = TcpListener::bind(address).and_then(|socket| {
            rustix::net::listen(&socket, BACKLOG)?;
            Ok(socket)
        });
        Self::from_std(bound.map_err(|e| Error::os("listen", e))?, options)
    }

    /// Takes over a socket that listens already.
    pub fn from_std(socket: TcpListener, options: &Options) -> Result<Self> {
        options.check()?;
        let address = socket.set_nonblocking(true).and_then(|()| socket.local_addr());
        let address = address.map_err(|e| Error::os("listen", e))?;
        Ok(Self {
            socket,
            address,
            options: options.clone(),
            service: Service::Links,
            plain: false,
            pending: VecDeque::new(),
            arrivals: VecDeque::new(),
            capacity: MAX_PENDING,
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Offers `service` instead of links alone. Take its peers with [`next`](Self::next).
    #[must_use]
    #[doc(hidden)]
    pub fn serving(self, service: Service) -> Self {
        Self { service, ..self }
    }

    /// Also takes plain TCP clients, which no key guards. One that says nothing is taken after a second.
    #[must_use]
    #[doc(hidden)]
    pub fn accepting_plain(self, plain: bool) -> Self {
        Self { plain, ..self }
    }

    /// Waits for the next peer to finish its handshake.
    pub fn accept(&mut self) -> Result<Link> {
        loop {
            if let Some(link) = self.accept_timeout(Duration::MAX)? {
                return Ok(link);
            }
        }
    }

    /// Like [`accept`](Self::accept), but gives `None` after `timeout`.
    pub fn accept_timeout(&mut self, timeout: Duration) -> Result<Option<Link>> {
        self.next(timeout)?.map(Arrival::into_link).transpose()
    }

    /// Like [`accept_timeout`](Self::accept_timeout), for any service.
    #[doc(hidden)]
    pub fn next(&mut self, timeout: Duration) -> Result<Option<Arrival>> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            if self.arrivals.is_empty() {
                self.poll_once(deadline)?;
            }
            let arrival = self.arrivals.pop_front();
            if arrival.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(arrival);
            }
        }
    }

    /// Does all that needs no waiting, and gives `take` up to `most` of the peers whose handshakes have ended.
    #[doc(hidden)]
    pub fn take_arrivals(&mut self, most: usize, take: impl FnMut(Arrival)) -> Result<()> {
        let result =
            if self.arrivals.len() < most { self.poll_once(Some(Instant::now())) } else { Ok(()) };
        self.arrivals.drain(..most.min(self.arrivals.len())).for_each(take);
        result
    }

    /// What to wait for, and until when, before [`next`](Self::next) has more to do.
    #[doc(hidden)]
    pub fn interest(&self) -> (Vec<PollFd<'_>>, Option<Instant>) {
        let mut fds: Vec<_> = self.pending.iter().filter_map(Handshake::interest).collect();
        // With no room, a waiting client would keep the socket readable.
        let room_at = self.pending.iter().map(Handshake::evictable_from).min();
        let room_at = room_at.filter(|&time| self.is_full() && time > Instant::now());
        let interest = if room_at.is_none() { PollFlags::IN } else { PollFlags::empty() };
        fds.push(PollFd::new(&self.socket, interest));
        let has_arrivals = (!self.arrivals.is_empty()).then(Instant::now);
        (fds, self.pending.iter().map(Handshake::due).chain(room_at).chain(has_arrivals).min())
    }

    /// Sleeps until something happens, and deals with it.
    fn poll_once(&mut self, deadline: Option<Instant>) -> Result<()> {
        let (mut fds, due) = self.interest();
        wait(&mut fds, due.into_iter().chain(deadline).min())?;
        let has_new_client = fds.last().is_some_and(|fd| !fd.revents().is_empty());

        let (now, mut readable) = (Instant::now(), fds.iter().map(|fd| !fd.revents().is_empty()));
        let is_ready = |handshake: &Handshake| {
            (handshake.interest().is_some() && readable.next() == Some(true))
                || handshake.due() <= now
        };
        let ready: Vec<bool> = self.pending.iter().map(is_ready).collect();
        for (handshake, is_ready) in std::mem::take(&mut self.pending).into_iter().zip(ready) {
            if is_ready { self.advance(handshake, now) } else { self.pending.push_back(handshake) }
        }
        if has_new_client { self.take_connections(now) } else { Ok(()) }
    }

    /// Polls a handshake, and keeps it or its peer.
    fn advance(&mut self, mut handshake: Handshake, now: Instant) {
        let peer = handshake.peer_addr;
        match handshake.poll(now) {
            None => self.pending.push_back(handshake),
            Some(Ok(arrival)) => self.arrivals.push_back(arrival),
            Some(Err(error @ (Error::Foreign | Error::HungUp | Error::TimedOut(_)))) => {
                tracing::debug!(%peer, %error, "dropped a client");
            }
            Some(Err(error)) => {
                refusals::note(peer, &error);
                tracing::warn!(%peer, %error, "refused a client");
            }
        }
    }

    fn is_full(&self) -> bool {
        self.pending.len() >= self.capacity
    }

    /// Takes waiting clients. The socket must be readable.
    fn take_connections(&mut self, now: Instant) -> Result<()> {
        if self.is_full() {
            let victim = self.pending.iter().position(|pending| pending.evictable_from() <= now);
            drop(victim.and_then(|index| self.pending.remove(index)));
        }
        for taken in 0..ACCEPTS_PER_POLL {
            if self.is_full() {
                break;
            }
            match self.socket.accept().map_err(|error| (Errno::from_io_error(&error), error)) {
                Ok((socket, _)) => {
                    let side = Side::over_tcp(Role::Server, &self.options, socket);
                    let side =
                        side.map(|side| Side { service: self.service, plain: self.plain, ..side });
                    // Its first words have often come with it.
                    side.into_iter().for_each(|side| self.advance(Handshake::new(side, now), now));
                    self.capacity = MAX_PENDING;
                }
                Err((Some(Errno::AGAIN), _)) => break,
                Err((Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM), error)) => {
                    // The kernel says this even when nobody is waiting.
                    if self.pending.is_empty() && taken == 0 {
                        return Err(Error::os("accept", error));
                    }
                    self.capacity = self.pending.len().max(1);
                    break;
                }
                // The client failed before we got to it.
                Err(_) => {}
            }
        }
        Ok(())
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
