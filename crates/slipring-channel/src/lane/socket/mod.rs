//! The handshake's socket: control frames and heartbeats always, and data when nothing better works.

mod input;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{SendFlags, send};

pub use input::{Readiness, SocketLoad};
pub(crate) use input::{SOCKET_SWEEP, SocketInput};

use super::poller::Interest;
use super::tcp::tcp_state;
use crate::memory::Outbox;
use slipring_fabric::View;
use slipring_proto::wire::frame::{COMPANION, DATA, Frame};
use slipring_proto::wire::{Part, record_bytes};

/// Data is gathered up to this much for one system call.
const WRITE_BYTES: usize = 128 << 10;
/// A piece this long is worth a system call of its own, which saves copying it.
const LONG_BYTES: usize = 32 << 10;
/// One this long is not copied either if it is the last, and so needs a system call anyway.
const LONG_LAST_BYTES: usize = 2 << 10;
/// The longest message that goes in one frame. Control frames wait behind it.
pub(crate) const FRAME_MESSAGE_BYTES: usize = 256 << 10;

/// Heartbeats stop while the peer's kernel would take less than this. That is half of Linux's smallest default.
const ROOM_FOR_HEARTBEATS: usize = 8 << 10;

/// The half of a socket that writes. The housekeeper shares it, to send heartbeats.
#[derive(Debug)]
pub(crate) struct SocketWriter {
    fd: Arc<OwnedFd>,
    unsent: Mutex<Unsent>,
}

#[derive(Debug, Default)]
struct Unsent {
    /// The end of a frame, and then whole frames.
    bytes: Vec<u8>,
    /// How many have ever left.
    before: u64,
    /// Whether the principal, and the companion, wait for room.
    waiters: [bool; 2],
}

impl Unsent {
    fn end(&self) -> u64 {
        self.before + self.bytes.len() as u64
    }
}

impl SocketWriter {
    pub(crate) fn new(fd: Arc<OwnedFd>) -> Arc<Self> {
        Arc::new(Self { fd, unsent: Mutex::default() })
    }

    fn unsent(&self) -> MutexGuard<'_, Unsent> {
        self.unsent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends what it can. Returns whether the bytes before `end` have all left.
    fn write(&self, unsent: &mut Unsent, end: u64) -> bool {
        // Reading reports a dead connection, after what the peer last sent.
        if !unsent.bytes.is_empty()
            && let Ok(len) =
                send(&self.fd, &unsent.bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
        {
            unsent.bytes.drain(..len);
            unsent.before += len as u64;
        }
        unsent.before >= end
    }

    /// Adds `bytes` to what waits, but copies only those that the socket has no room for.
    fn write_long(&self, unsent: &mut Unsent, bytes: View<'_>) {
        let len = bytes.send_behind(&unsent.bytes, self.fd.as_fd()).unwrap_or(0);
        let own = len.saturating_sub(unsent.bytes.len());
        unsent.bytes.drain(..len - own);
        unsent.before += len as u64;
        let rest = bytes.get(own, bytes.len() - own);
        rest.expect("a socket takes no more than it is given").append_to(&mut unsent.bytes);
    }

    /// Whether the peer could still be reading.
    pub(crate) fn is_open(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::RDHUP)];
        rustix::event::poll(&mut fds, Some(&Timespec::default())) != Ok(1)
    }

    /// Shows the peer that this process runs. Any bytes do that.
    pub(crate) fn beat(&self) {
        // They must not fill the socket of a peer that is paused, or the kernel would ask its host ever more seldom.
        let state = tcp_state(self);
        let has_room =
            state.room.is_none_or(|room| room >= ROOM_FOR_HEARTBEATS && !state.has_unsent);
        let mut unsent = self.unsent();
        if unsent.bytes.is_empty() && has_room {
            Frame::Heartbeat.encode(0, &mut unsent.bytes);
        }
        self.write(&mut unsent, 0);
    }
}

impl AsFd for SocketWriter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[derive(Debug)]
pub(crate) struct SocketLane {
    writer: Arc<SocketWriter>,
    pub(crate) input: SocketInput,
    /// Where our own bytes end. Only those hold us up, so a channel and its companion take turns.
    end: u64,
    /// Some of them wait for the next transmit.
    has_queued: bool,
    /// Some of them wait for room.
    congested: bool,
    /// What the epoll set was last told on this lane's behalf.
    watched: Interest,
    /// A companion only writes.
    is_borrowed: bool,
}

impl SocketLane {
    pub(crate) fn new(writer: Arc<SocketWriter>) -> Self {
        Self {
            input: SocketInput::new(writer.fd.clone()),
            writer,

            end: 0,
            has_queued: false,
            congested: false,
            watched: Interest { input: true, room: false },
            is_borrowed: false,
        }
    }

    /// A companion's lane on the same socket.
    pub(crate) fn borrow(&self) -> Self {
        Self { is_borrowed: true, ..Self::new(self.writer.clone()) }
    }

    /// Whether it has frames to write, waits for room, or has only just stopped.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.has_queued || self.congested || self.watched.room
    }

    #[inline]
    fn interest(&self) -> Interest {
        Interest { input: !self.input.is_with_reader(), room: self.congested }
    }

    /// What the epoll set should watch the socket for, if that has changed.
    pub(crate) fn update_watch(&mut self) -> Option<Interest> {
        if !self.watch_is_outdated() {
            return None;
        }
        self.watched = self.interest();
        let waiters = &mut self.writer.unsent().waiters;
        waiters[usize::from(self.is_borrowed)] = self.congested;
        Some(Interest { room: waiters.contains(&true), ..self.watched })
    }

    /// Whether [`update_watch`](Self::update_watch) has something to do.
    #[inline]
    pub(crate) fn watch_is_outdated(&self) -> bool {
        self.interest() != self.watched
    }

    /// Like [`update_watch`](Self::update_watch), for a lane that will send no more.
    pub(crate) fn stop_waiting(&mut self) -> Option<Interest> {
        self.congested = false;
        self.update_watch()
    }

    pub(crate) fn writer(&self) -> &Arc<SocketWriter> {
        &self.writer
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.congested
    }

    fn tag(&self) -> u8 {
        if self.is_borrowed { COMPANION } else { 0 }
    }

    /// Adds whole control frames, which leave with the next transmit. Returns the bytes that now wait.
    pub(crate) fn queue(&mut self, frames: &[u8]) -> usize {
        let mut unsent = self.writer.unsent();
        unsent.bytes.extend(frames);
        (self.end, self.has_queued) = (unsent.end(), true);
        unsent.bytes.len()
    }

    /// Like [`queue`](Self::queue), and sends them.
    pub(crate) fn send(&mut self, frames: &[u8]) -> usize {
        self.queue(frames);
        self.transmit(|| None, None);
        self.writer.unsent().bytes.len()
    }

    /// Sends what waits, then the frame that `first` gives, and then data, until the socket is full.
    pub(crate) fn transmit(
        &mut self,
        first: impl FnOnce() -> Option<Frame<'static>>,
        mut data: Option<&mut Outbox>,
    ) {
        let mut unsent = self.writer.unsent();
        let mut has_queued = std::mem::take(&mut self.has_queued);
        if self.congested {
            (self.congested, has_queued) = (!self.writer.write(&mut unsent, self.end), false);
            if self.congested {
                return;
            }
        }
        let mut start = unsent.end();
        first().into_iter().for_each(|frame| frame.encode(self.tag(), &mut unsent.bytes));
        loop {
            let is_full = |unsent: &Unsent| unsent.end() - start >= WRITE_BYTES as u64;
            while let Some(outbox) = data.as_mut().filter(|_| !is_full(&unsent))
                && let Some(piece) = outbox.peek()
            {
                let len = piece.part.len.min(record_bytes(FRAME_MESSAGE_BYTES));
                unsent.bytes.extend(Part { len, ..piece.part }.to_bytes(DATA | self.tag()));
                let bytes = piece.block.view(piece.offset, len);
                if len >= LONG_BYTES
                    || len >= LONG_LAST_BYTES && len as u64 == outbox.unsent_bytes()
                {
                    self.writer.write_long(&mut unsent, bytes);
                } else {
                    bytes.append_to(&mut unsent.bytes);
                }
                outbox.advance(len);
            }
            if unsent.end() == start && !std::mem::take(&mut has_queued) {
                return;
            }
            let more = is_full(&unsent);
            (start, self.end) = (unsent.end(), unsent.end());
            self.congested = !self.writer.write(&mut unsent, self.end);
            if self.congested || !more {
                return;
            }
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.writer.unsent().bytes.shrink_to(128);
    }
}

impl AsFd for SocketLane {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use rustix::net::{RecvFlags, recv};
    use slipring_fabric::Memory;

    use super::*;
    use crate::memory::Block;

    #[test]
    fn heartbeats_leave_room_in_the_socket_of_a_peer_that_does_not_read() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let near = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (far, _) = listener.accept().unwrap();
        near.set_nodelay(true).unwrap();
        let writer = SocketWriter::new(Arc::new(near.into()));
        let room_once_acknowledged = || {
            while !tcp_state(&*writer).is_acknowledged {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            tcp_state(&*writer).room.unwrap()
        };
        writer.beat();
        assert!(recv(&far, &mut [0; 64][..], RecvFlags::empty()).unwrap().0 > 0);

        // This stands for hours of them.
        while room_once_acknowledged() >= ROOM_FOR_HEARTBEATS {
            rustix::io::write(&*writer, &[0; ROOM_FOR_HEARTBEATS / 2]).unwrap();
        }
        let room = room_once_acknowledged();
        (0..10_000).for_each(|_| writer.beat());
        let state = tcp_state(&*writer);
        assert!(room > 0 && state.is_acknowledged && state.room == Some(room), "{room}, {state:?}");
    }

    #[test]
    fn companion_gets_its_turn_on_a_socket_that_its_principal_keeps_full() {
        let (near, far) = UnixStream::pair().unwrap();
        let principal = SocketLane::new(SocketWriter::new(Arc::new(near.into())));
        let (companion, block) =
            (principal.borrow(), Block::whole(Memory::new(8 << 20).unwrap(), None));
        let mut senders = [principal, companion].map(|lane| (lane, Outbox::default()));
        senders.iter_mut().for_each(|(_, outbox)| outbox.push(&block, 0, block.len(), 1));
        senders.iter_mut().for_each(|(_, outbox)| outbox.allowed = u64::MAX);
        while senders[0].1.unsent_bytes() > 0 {
            senders.iter_mut().for_each(|(lane, outbox)| lane.transmit(|| None, Some(outbox)));
            recv(&far, &mut vec![0; 64 << 10][..], RecvFlags::empty()).unwrap();
        }
        assert!(senders[1].1.unsent_bytes() < 2 << 20);
    }
}
