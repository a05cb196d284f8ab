//! Reaching a listener for a channel, without blocking.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::handshake::{Handshake, Role, Side};
use crate::{AdmittedSocket, Arrival, Call, Error, Options, Result, Service};

#[derive(Debug)]
enum Stage {
    /// It tries each address in turn, and gives each an equal share of the time.
    Dialing {
        /// With the time at which it is given up.
        socket: Option<(OwnedFd, Instant)>,
        untried: VecDeque<SocketAddr>,
        time_for_each: Duration,
        terms: Box<(Options, Call)>,
    },
    Handshaking(Handshake),
}

/// One end of a channel's handshake. It never blocks.
#[derive(Debug)]
pub struct Meeting(Stage);

impl Meeting {
    /// Calls a listener at the first of `addresses` that answers.
    pub fn dial(addresses: Vec<SocketAddr>, options: &Options, call: Call) -> Self {
        let time_for_each = options.timeout / addresses.len().max(1) as u32;
        let terms = Box::new((options.clone(), call));
        Self(Stage::Dialing { socket: None, untried: addresses.into(), time_for_each, terms })
    }

    /// An end in a simulated process, on a connected socket. The client is the one with a `call`.
    /// There is shared memory only if `options` require it.
    #[cfg(feature = "sim")]
    pub fn simulated(
        (socket, peer_addr): (OwnedFd, SocketAddr),
        options: &Options,
        call: Option<Call>,
        (incarnation, has_adapter): (u128, bool),
        now: Instant,
    ) -> Self {
        let role = if call.is_some() { Role::Client } else { Role::Server };
        let side = Side::new(role, options, socket, incarnation.to_le_bytes());
        let side = Side {
            service: Service::Channels,
            call,
            peer_addr,
            simulated_rdma: Some(has_adapter),
            ..side
        };
        Self(Stage::Handshaking(Handshake::new(side, now)))
    }

    /// What to wait for, and until when, before polling it again.
    pub fn interest(&self) -> (Option<PollFd<'_>>, Option<Instant>) {
        match &self.0 {
            Stage::Dialing { socket, .. } => {
                socket.as_ref().map(|(fd, until)| (PollFd::new(fd, PollFlags::OUT), *until)).unzip()
            }
            Stage::Handshaking(handshake) => (handshake.interest(), Some(handshake.due())),
        }
    }

    /// Goes as far as it can. Once it has given a result, it must not be polled again.
    pub fn poll(&mut self, now: Instant) -> Option<Result<AdmittedSocket>> {
        if let Err(error) = self.connect(now) {
            return Some(Err(error));
        }
        let Stage::Handshaking(handshake) = &mut self.0 else { return None };
        Some(handshake.poll(now)?.and_then(|arrival| match arrival {
            Arrival::AdmittedSocket(admitted) => Ok(admitted),
            _ => Err(Error::Service),
        }))
    }

    fn connect(&mut self, now: Instant) -> Result<()> {
        let Stage::Dialing { socket, untried, time_for_each, terms } = &mut self.0 else {
            return Ok(());
        };
        let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
        loop {
            if let Some((fd, until)) = socket.take() {
                match sockopt::socket_error(&fd).flatten().and_then(|()| net::getpeername(&fd)) {
                    Ok(_) => {
                        let side = Side::over_tcp(Role::Client, &terms.0, fd.into())?;
                        // A greeting and a proof take two round trips. Allow for twice that.
                        let (mut call, round_trip) =
                            (terms.1.clone(), now - (until - *time_for_each));
                        call.greeting_timeout =
                            call.greeting_timeout.map(|time| time + 4 * round_trip);
                        let side = Side { service: Service::Channels, call: Some(call), ..side };
                        self.0 = Stage::Handshaking(Handshake::new(side, now));
                        return Ok(());
                    }
                    Err(Errno::NOTCONN) if now < until => {
                        *socket = Some((fd, until));
                        return Ok(());
                    }
                    Err(Errno::NOTCONN) => failure = io::ErrorKind::TimedOut.into(),
                    Err(error) => failure = error.into(),
                }
            }
            let Some(address) = untried.pop_front() else {
                return Err(Error::os("connect", failure));
            };
            match start_connecting(address) {
                Ok(fd) => *socket = Some((fd, now + *time_for_each)),
                Err(error) => failure = error.into(),
            }
        }
    }
}

fn start_connecting(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error),
    }
}
