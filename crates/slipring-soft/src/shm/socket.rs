//! The Unix socket beside a pipe: it carries descriptors, rings a doorbell and shows a death.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use slipring_fabric::{Error, Memory, Placement, Result};

/// Files that are kept. More are closed, so a peer cannot use up our descriptors.
const MAX_FILES: usize = 4;
/// Packets read in one go. The rest keep the socket readable.
const MAX_PACKETS: usize = 64;
/// Together these hold more packets than the socket's buffer.
const MAX_DRAINS: usize = 16;

/// A Unix socket to the process that shares our memory. No method blocks.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    files: VecDeque<OwnedFd>,
    hung_up: bool,
}

impl Socket {
    pub(super) fn new(fd: OwnedFd) -> Self {
        Self { fd, files: Default::default(), hung_up: false }
    }

    /// Makes the peer's end readable. If this fails, it is so already or the peer is gone.
    pub fn ring(&self) {
        let _ = self.send(&[0], None);
    }

    pub(super) fn hang_up(&self) {
        let _ = net::shutdown(&self.fd, net::Shutdown::Both);
    }

    /// Whether [`drain`](Self::drain) has found that the peer left.
    pub fn has_hung_up(&self) -> bool {
        self.hung_up
    }

    /// Makes memory that only this side can write, and sends it to the peer.
    pub fn share(&self, len: usize, placement: Placement) -> Result<Memory> {
        let (memory, file) = Memory::shared(len, placement)?;
        let sent = self.send(&[0], Some(file.as_fd()));
        sent.map(|()| memory).map_err(|e| Error::os("pass shared memory to the peer", e))
    }

    /// Maps, read-only, the next memory that the peer has shared. It must be `len` long.
    pub fn attach(&mut self, len: usize) -> Result<Memory> {
        // Doorbells may be queued before it.
        for _ in 0..MAX_DRAINS {
            if self.files.is_empty() {
                self.drain();
            }
        }
        let missing = "the peer's shared memory did not arrive; check the limit on open files";
        Memory::attach(self.files.pop_front().ok_or(Error::Unavailable(missing.into()))?, len)
    }

    /// Reads what is waiting.
    pub fn drain(&mut self) {
        for _ in 0..MAX_PACKETS {
            match self.receive(&mut [0]) {
                Ok(file) => self.files.extend(file.filter(|_| self.files.len() < MAX_FILES)),
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(_) => return self.hung_up = true,
            }
        }
    }

    /// Sends one packet, which must not be empty. With [`receive`](Self::receive) it serves another protocol.
    pub fn send(&self, packet: &[u8], file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(&self.fd, &[IoSlice::new(packet)], &mut control, flags).map(drop)
    }

    /// Reads the start of one packet, and returns the file that came with it. The peer's leaving is an error.
    pub fn receive(&self, packet: &mut [u8]) -> Result<Option<OwnedFd>, Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let mut receive =
            || net::recvmsg(&self.fd, &mut [IoSliceMut::new(packet)], &mut control, flags);
        // A peer that left with packets unread is reported once, ahead of its own last packets.
        let received = match receive() {
            Err(Errno::CONNRESET) => receive(),
            received => received,
        };
        if received?.bytes == 0 {
            return Err(Errno::PIPE);
        }
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        }))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
