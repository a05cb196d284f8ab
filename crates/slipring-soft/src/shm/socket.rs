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

/// The byte that goes with a file: for [`Socket::attach`], or for [`Socket::take_file`].
const RING: u8 = 0;
const OTHER: u8 = 1;
/// Files kept of each kind. More are closed, so a peer cannot use up our descriptors.
const MAX_FILES: usize = 4;
/// Packets read in one go. The rest keep the socket readable.
const MAX_PACKETS: usize = 64;
/// Together these hold more packets than the socket's buffer.
const MAX_DRAINS: usize = 16;

/// A Unix socket to the process that shares our memory. No method blocks.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    files: [VecDeque<OwnedFd>; 2],
    hung_up: bool,
}

impl Socket {
    pub(super) fn new(fd: OwnedFd) -> Self {
        Self { fd, files: Default::default(), hung_up: false }
    }

    /// Makes the peer's end readable. If this fails, it is so already or the peer is gone.
    pub fn ring(&self) {
        let _ = net::send(&self.fd, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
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
        self.send(RING, file.as_fd()).map(|()| memory)
    }

    /// Sends a file, for the peer to [take](Self::take_file). It keeps at most four.
    pub fn pass_file(&self, file: BorrowedFd<'_>) -> Result<()> {
        self.send(OTHER, file)
    }

    fn send(&self, kind: u8, file: BorrowedFd<'_>) -> Result<()> {
        let files = [file];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let sent = net::sendmsg(
            &self.fd,
            &[IoSlice::new(&[kind])],
            &mut control,
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        );
        sent.map(drop).map_err(|e| Error::os("pass shared memory to the peer", e))
    }

    /// The next file that the peer has passed.
    pub fn take_file(&mut self) -> Result<OwnedFd> {
        self.take(OTHER)
    }

    fn take(&mut self, kind: u8) -> Result<OwnedFd> {
        // Doorbells may be queued before it.
        for _ in 0..MAX_DRAINS {
            if self.files[usize::from(kind)].is_empty() {
                self.drain();
            }
        }
        let missing = "the peer's shared memory did not arrive; check the limit on open files";
        self.files[usize::from(kind)].pop_front().ok_or(Error::Unavailable(missing.into()))
    }

    /// Maps, read-only, the next memory that the peer has shared. It must be `len` long.
    pub fn attach(&mut self, len: usize) -> Result<Memory> {
        Memory::attach(self.take(RING)?, len)
    }

    /// Reads what is waiting.
    pub fn drain(&mut self) {
        for _ in 0..MAX_PACKETS {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            match net::recvmsg(
                &self.fd,
                buffers,
                &mut control,
                RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT,
            ) {
                Err(Errno::AGAIN | Errno::INTR) => return,
                Ok(packet) if packet.bytes > 0 => {}
                _ => return self.hung_up = true,
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(files) = message {
                    let kept = &mut self.files[usize::from(byte[0] != RING)];
                    kept.extend(files);
                    kept.truncate(MAX_FILES);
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
