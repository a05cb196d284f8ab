//! Frames on the handshake's socket: a kind, a 16-bit length, and that many bytes.
//!
//! Reading takes no byte beyond the frame, since the socket may go on to carry a queue pair. The
//! futures here need no runtime: one is pending only while the socket has nothing to read.
//!
//! Within a [batch](Stream::batch) all frames leave in one write, and all that have come are seen by one read.

use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use slipring_fabric::lock;

use crate::{Error, Result};

/// The longest payload. Few frames are ever unanswered, so a write always fits a socket's buffer.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 1024;

pub(crate) const MAGIC: &[u8; 8] = b"SLIPRING";
const PROCEED: u8 = 1;
const DECLINE: u8 = 2;

/// What a batch looks at in one go.
const PEEK_BYTES: usize = 4 * MAX_PAYLOAD_BYTES;

#[derive(Debug, Default)]
struct Batch {
    unsent: Vec<u8>,
    /// A copy of the socket's first bytes, once a read has needed them.
    peeked: Option<Vec<u8>>,
    /// How many of those have been read. They leave the socket when the batch ends.
    taken: usize,
}

/// A connected stream socket. Clones share it.
#[derive(Debug, Clone)]
pub(crate) struct Stream {
    socket: Arc<OwnedFd>,
    batch: Arc<Mutex<Option<Batch>>>,
}

impl Stream {
    pub(crate) fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: Arc::new(socket.into()), batch: Arc::default() }
    }

    pub(crate) fn into_shared(self) -> Arc<OwnedFd> {
        self.socket
    }

    fn current_batch(&self) -> MutexGuard<'_, Option<Batch>> {
        lock(&self.batch)
    }

    /// Takes one step of a handshake as a batch. If that is pending, the socket may still be readable.
    pub(crate) fn batch<T>(&self, step: impl FnOnce() -> Poll<Result<T>>) -> Poll<Result<T>> {
        *self.current_batch() = Some(Batch::default());
        let result = step();
        let Batch { unsent, peeked, taken } = self.current_batch().take().unwrap_or_default();
        let mut peeked = peeked.unwrap_or_default();
        // Closing a socket with unread bytes resets it, and the peer might never learn why it was refused.
        if !matches!(result, Poll::Ready(Err(_))) {
            peeked.truncate(taken);
        }
        let consumed =
            if peeked.is_empty() { Ok(0) } else { self.try_read(&mut peeked, RecvFlags::empty()) };
        let sent = if unsent.is_empty() { Ok(()) } else { self.write(&unsent) };
        match (result?, consumed.and(sent)) {
            (_, Err(error)) => Poll::Ready(Err(error)),
            (result, Ok(())) => result.map(Ok),
        }
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        if let Some(batch) = &mut *self.current_batch() {
            batch.unsent.extend(bytes);
            return Ok(());
        }
        match send(self, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(len) if len == bytes.len() => Ok(()),
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Err(Error::HungUp),
            Err(e) => Err(Error::os("write to the peer", e)),
        }
    }

    /// Reads what has arrived, which may be nothing.
    pub(crate) fn try_read(&self, buffer: &mut [u8], flags: RecvFlags) -> Result<usize> {
        match recv(self, buffer, flags | RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => Err(Error::HungUp),
            Ok((len, _)) => Ok(len),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(e) => Err(Error::os("read from the peer", e)),
        }
    }

    /// Like [`try_read`](Self::try_read), from the batch if there is one.
    fn take(&self, buffer: &mut [u8], flags: RecvFlags) -> Result<usize> {
        let Some(Batch { peeked, taken, .. }) = &mut *self.current_batch() else {
            return self.try_read(buffer, flags);
        };
        let peeked = match peeked {
            Some(peeked) => peeked,
            None => {
                let mut bytes = [0; PEEK_BYTES];
                let len = self.try_read(&mut bytes, RecvFlags::PEEK)?;
                peeked.insert(bytes[..len].to_vec())
            }
        };
        let len = buffer.len().min(peeked.len() - *taken);
        buffer[..len].copy_from_slice(&peeked[*taken..][..len]);
        if !flags.contains(RecvFlags::PEEK) {
            *taken += len;
        }
        Ok(len)
    }

    async fn read(&self, mut buffer: &mut [u8]) -> Result<()> {
        poll_fn(|_| {
            while !buffer.is_empty() {
                match self.take(buffer, RecvFlags::empty())? {
                    0 => return Poll::Pending,
                    len => buffer = &mut std::mem::take(&mut buffer)[len..],
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    pub(crate) fn send_magic(&self) -> Result<()> {
        self.write(MAGIC)
    }

    /// Fails at the first wrong byte, so that a foreign client is not waited for.
    pub(crate) async fn expect_magic(&self) -> Result<()> {
        for &expected in MAGIC {
            let mut byte = [0];
            self.read(&mut byte).await?;
            if byte != [expected] {
                return Err(Error::Foreign);
            }
        }
        Ok(())
    }

    /// Sends a payload, or the reason for declining.
    pub(crate) fn send(&self, frame: Result<&[u8], &str>) -> Result<()> {
        let (kind, payload) = match frame {
            Ok(payload) => (PROCEED, payload),
            Err(why) => (DECLINE, &why.as_bytes()[..why.len().min(MAX_PAYLOAD_BYTES)]),
        };
        slipring_fabric::Error::check_range(
            "a frame's length",
            payload.len(),
            0..=MAX_PAYLOAD_BYTES,
        )?;
        self.write(&[&[kind], &(payload.len() as u16).to_le_bytes()[..], payload].concat())
    }

    /// Receives a payload. If the peer declines, that is [`Error::Declined`].
    pub(crate) async fn receive(&self) -> Result<Vec<u8>> {
        let mut header = [0; 3];
        self.read(&mut header).await?;
        let (kind, len) = (header[0], usize::from(u16::from_le_bytes([header[1], header[2]])));
        if len > MAX_PAYLOAD_BYTES || ![PROCEED, DECLINE].contains(&kind) {
            return Err(Error::Malformed);
        }
        let mut payload = vec![0; len];
        self.read(&mut payload).await?;
        if kind == PROCEED {
            return Ok(payload);
        }
        // This text ends up in logs and on terminals.
        Err(Error::Declined(String::from_utf8_lossy(&payload).replace(char::is_control, " ")))
    }

    /// Whether the peer has hung up, even if some of its bytes are unread.
    pub(crate) fn has_hung_up(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(self, PollFlags::RDHUP)], Some(&Timespec::default()))
            == Ok(1)
    }

    /// Whether the peer has hung up, or its next frame declines.
    pub(crate) fn peer_gave_up(&self) -> bool {
        let mut kind = [0];
        self.take(&mut kind, RecvFlags::PEEK).is_err() || kind == [DECLINE]
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sleeps until one of `fds` is ready, a signal arrives, or `deadline` comes.
pub(crate) fn wait(
    fds: &mut [PollFd<'_>],
    deadline: Option<Instant>,
) -> slipring_fabric::Result<()> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    match rustix::event::poll(fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(e) => Err(slipring_fabric::Error::os("wait for the peer", e)),
    }
}
