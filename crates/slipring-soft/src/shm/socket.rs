//! The Unix socket beside a pipe: it carries descriptors, rings a doorbell and shows a death.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use slipring_fabric::{Error, Memory, Placement, Result};

/// Files that are kept. More are closed, so a peer cannot use up our descriptors.
const MAX_FILES: usize = 4;
/// Reads in one go. What they leave keeps the socket readable.
const MAX_READS: usize = 64;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) fn new_socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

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
        self.pass(Memory::shared(len, placement)?)
    }

    pub(super) fn pass(&self, (memory, file): (Memory, OwnedFd)) -> Result<Memory> {
        let sent = self.send(&[0], Some(file.as_fd()));
        sent.map(|()| memory).map_err(|e| Error::os("pass shared memory to the peer", e))
    }

    /// Maps, read-only, the next memory that the peer has shared. It must be `len` long.
    pub fn attach(&mut self, len: usize) -> Result<Memory> {
        Memory::attach(self.take_file()?, len)
    }

    pub(super) fn take_file(&mut self) -> Result<OwnedFd> {
        if self.files.is_empty() {
            self.read_until(|socket| !socket.files.is_empty());
        }
        let missing = "the peer's shared memory did not arrive; check the limit on open files";
        self.files.pop_front().ok_or(Error::Unavailable(missing.into()))
    }

    /// Reads what is waiting.
    pub fn drain(&mut self) {
        self.read_until(|_| false);
    }

    fn read_until(&mut self, has_enough: fn(&Self) -> bool) {
        for _ in 0..MAX_READS {
            if has_enough(self) {
                return;
            }
            match self.receive(&mut [0; 256]) {
                Ok((_, file)) => self.files.extend(file.filter(|_| self.files.len() < MAX_FILES)),
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(_) => return self.hung_up = true,
            }
        }
    }

    /// Sends a few bytes, which Linux takes whole or not at all. With [`receive`](Self::receive) it serves another protocol.
    pub fn send(&self, packet: &[u8], file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(&self.fd, &[IoSlice::new(packet)], &mut control, flags).map(drop)
    }

    /// Reads what has come, and returns its length. A file ends the read, and belongs to the last bytes. The peer's leaving is an error.
    pub fn receive(&self, buffer: &mut [u8]) -> Result<(usize, Option<OwnedFd>), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let len =
            net::recvmsg(&self.fd, &mut [IoSliceMut::new(buffer)], &mut control, flags)?.bytes;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        if len == 0 { Err(Errno::PIPE) } else { Ok((len, file)) }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
