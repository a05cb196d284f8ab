//! The handshake's socket: control frames and heartbeats always, and data when nothing better works.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::protocol::frame::{COMPANION, DATA, Decoder, Frame};
use crate::protocol::{Outbox, Part};

/// Data is gathered up to this much for one system call.
const WRITE_BYTES: usize = 128 << 10;

/// The half of a socket that writes. The housekeeper shares it, to send heartbeats.
#[derive(Debug)]
pub(crate) struct Wire {
    fd: Arc<OwnedFd>,
    /// The end of a frame, and then whole frames.
    unsent: Mutex<Vec<u8>>,
}

impl Wire {
    pub(crate) fn new(fd: Arc<OwnedFd>) -> Arc<Self> {
        Arc::new(Self { fd, unsent: Mutex::default() })
    }

    fn unsent(&self) -> MutexGuard<'_, Vec<u8>> {
        self.unsent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether all of `unsent` has left.
    fn write(&self, unsent: &mut Vec<u8>) -> bool {
        if !unsent.is_empty() {
            match send(&self.fd, unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(len) => drop(unsent.drain(..len)),
                // Reading reports a dead connection, after what the peer last sent.
                Err(_) => return false,
            }
        }
        unsent.is_empty()
    }

    /// Whether the peer could still be reading.
    pub(crate) fn is_open(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::RDHUP)];
        rustix::event::poll(&mut fds, Some(&Timespec::default())) != Ok(1)
    }

    /// Shows the peer that this process runs. Any bytes do that.
    pub(crate) fn beat(&self) {
        let mut unsent = self.unsent();
        if unsent.is_empty() {
            Frame::Heartbeat.encode(0, &mut unsent);
        }
        self.write(&mut unsent);
    }
}

#[derive(Debug)]
pub(crate) struct SocketLane {
    pub(crate) wire: Arc<Wire>,
    pub(crate) decoder: Decoder,
    /// The server has taken it for this channel.
    pub(crate) welcomed: bool,
    /// Some of our bytes wait for room.
    pub(crate) congested: bool,
    /// The epoll set waits for that room.
    pub(crate) watches_room: bool,
    /// A companion only writes. Its own descriptor lets it wait for room by itself.
    companions_fd: Option<OwnedFd>,
}

impl SocketLane {
    pub(crate) fn new(wire: Arc<Wire>) -> Self {
        Self {
            wire,
            decoder: Decoder::default(),
            welcomed: false,
            congested: false,
            watches_room: false,
            companions_fd: None,
        }
    }

    pub(crate) fn for_companion(&self) -> crate::Result<Self> {
        let fd = self.wire.fd.try_clone().map_err(|e| crate::Error::os("copy a descriptor", e))?;
        Ok(Self { companions_fd: Some(fd), ..Self::new(self.wire.clone()) })
    }

    pub(crate) fn is_companions(&self) -> bool {
        self.companions_fd.is_some()
    }

    fn tag(&self) -> u8 {
        if self.is_companions() { COMPANION } else { 0 }
    }

    /// Sends a control frame. Returns the bytes that now wait.
    pub(crate) fn say(&mut self, frame: Frame<'_>) -> usize {
        let mut unsent = self.wire.unsent();
        frame.encode(self.tag(), &mut unsent);
        self.congested = !self.wire.write(&mut unsent);
        unsent.len()
    }

    /// Sends what waits, then the frame that `first` gives, and then data, until the socket is full.
    pub(crate) fn transmit(
        &mut self,
        first: impl FnOnce() -> Option<Frame<'static>>,
        mut data: Option<&mut Outbox>,
    ) {
        let mut unsent = self.wire.unsent();
        self.congested = !self.wire.write(&mut unsent);
        if self.congested {
            return;
        }
        first().into_iter().for_each(|frame| frame.encode(self.tag(), &mut unsent));
        loop {
            while let Some(outbox) = data.as_mut().filter(|_| unsent.len() < WRITE_BYTES)
                && let Some(piece) = outbox.peek()
            {
                let part = Part { len: piece.part.len.min(WRITE_BYTES), ..piece.part };
                unsent.extend(part.to_bytes(DATA | self.tag()));
                piece.block.view(piece.offset, part.len).append_to(&mut unsent);
                outbox.advance(part.len);
            }
            let more = unsent.len() >= WRITE_BYTES;
            self.congested = !self.wire.write(&mut unsent);
            if self.congested || !more {
                return;
            }
        }
    }

    /// Reads into `buffer`, behind the decoder's leftover. Returns the bytes there, or `None` if the
    /// connection has ended.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let (front, rest) = buffer.split_at_mut(self.decoder.leftover.len());
        let len = match recv(&self.wire.fd, rest, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Ok((0, _)) | Err(_) => return None,
            Ok((len, _)) => len,
        };
        front.copy_from_slice(&self.decoder.leftover);
        self.decoder.leftover.clear();
        Some(front.len() + len)
    }

    pub(crate) fn shrink(&mut self) {
        self.wire.unsent().shrink_to(128);
    }
}

impl AsFd for SocketLane {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.companions_fd.as_ref().unwrap_or(&self.wire.fd).as_fd()
    }
}
