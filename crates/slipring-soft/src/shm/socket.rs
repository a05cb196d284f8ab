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

/// Files kept for [`Socket::attach`]. More are closed, so a peer cannot use up our descriptors.
const MAX_FILES: usize = 4;
/// Packets read in one go. The rest keep the socket readable.
const MAX_PACKETS: usize = 64;

/// A Unix socket to the process that shares our memory. No method blocks.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    files: VecDeque<OwnedFd>,
    hung_up: bool,
}

impl Socket {
    pub(super) fn new(fd: OwnedFd) -> Self {
        Self { fd, files: VecDeque::new(), hung_up: false }
    }

    /// Makes the peer's end readable. If this fails, it is so already or the peer is gone.
    pub fn ring(&self) {
        let _ = net::send(&self.fd, &[0], SendFlags::NOSIGNAL);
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
        let files = [file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&self.fd, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
            .map_err(|e| Error::os("pass shared memory to the peer", e))?;
        Ok(memory)
    }

    /// Maps, read-only, the next memory that the peer has shared. It must be `len` long.
    pub fn attach(&mut self, len: usize) -> Result<Memory> {
        self.drain();
        let missing = "the peer's shared memory did not arrive; check the limit on open files";
        Memory::attach(self.files.pop_front().ok_or(Error::Unavailable(missing.into()))?, len)
    }

    /// Reads what is waiting.
    pub fn drain(&mut self) {
        for _ in 0..MAX_PACKETS {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            match net::recvmsg(&self.fd, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
                Err(Errno::AGAIN | Errno::INTR) => return,
                Ok(packet) if packet.bytes > 0 => {}
                _ => return self.hung_up = true,
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(files) = message {
                    self.files.extend(files);
                    self.files.truncate(MAX_FILES);
                }
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
