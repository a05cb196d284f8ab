//! Reading a socket, and who does that.
//!
//! As a rule the context does, when its epoll set says so. But while data flows and nothing else depends on the socket, it is
//! *with its reader*: the task's own runtime watches it, and the task reads it as it would a plain one.

use std::fmt::Debug;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::buffer::Buffer;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use slipring_fabric::DeferDrops;
use slipring_proto::wire::frame::{Decoder, Frame};

/// A socket goes back to its context after one to two of these in which its reader has taken nothing. Until then a peer may
/// wait for acknowledgements, as it may for TCP's delayed ones.
pub(crate) const SOCKET_SWEEP: Duration = Duration::from_millis(40);
/// So much data in one read is bulk.
const BULK_BYTES: u64 = 16 << 10;

/// A runtime's watch on a socket.
pub trait Readiness: Debug + Send + Sync {
    /// Has `waker` woken once input may have come, which can be at once.
    fn wake_for_input(&self, waker: &Waker);

    /// Calls `read` if input may have come. That returns whether it has emptied the socket.
    fn try_read(&self, read: &mut dyn FnMut() -> bool);
}

/// How much data a context has lately read from a socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SocketLoad {
    /// Too little for a change of hands to pay.
    Light,
    /// It comes often.
    Busy,
    /// It comes often, and in long pieces.
    Bulk,
}

#[derive(Debug)]
pub(crate) struct SocketInput {
    fd: Arc<OwnedFd>,
    pub(crate) decoder: Decoder,
    load: SocketLoad,
    last_data: Option<Instant>,
    /// It stays when the socket goes back, for the next time.
    readiness: Option<Arc<dyn Readiness>>,
    is_with_reader: bool,
    /// It is on the context's list of sockets to sweep.
    is_listed: bool,
    /// The reader has taken something since the last sweep.
    was_read: bool,
    /// The decoder's leftover begins with a whole frame, which needs the context.
    has_frames_for_context: bool,
}

/// Reads what has come, which may be nothing. The end of the connection is an error.
fn receive<B: Buffer<u8>>(fd: &OwnedFd, buffer: B) -> Result<Option<B::Output>, Errno> {
    match recv(fd, buffer, RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Ok((_, 0)) => Err(Errno::PIPE),
        result => result.map(|(bytes, _)| Some(bytes)),
    }
}

impl SocketInput {
    pub(super) fn new(fd: Arc<OwnedFd>) -> Self {
        let (
            decoder,
            last_data,
            readiness,
            is_with_reader,
            is_listed,
            was_read,
            has_frames_for_context,
        ) = Default::default();
        Self {
            fd,
            decoder,
            load: SocketLoad::Light,
            last_data,
            readiness,
            is_with_reader,
            is_listed,
            was_read,
            has_frames_for_context,
        }
    }

    /// For the context: reads into `buffer`, behind the decoder's leftover. Returns the bytes there, and whether any are new.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Result<(usize, bool), Errno> {
        let (front, rest) = buffer.split_at_mut(self.decoder.leftover.len());
        // A goodbye among those frames comes before the socket's end.
        let len = if std::mem::take(&mut self.has_frames_for_context) {
            0
        } else {
            receive(&self.fd, rest)?.unwrap_or(0)
        };
        front.copy_from_slice(&std::mem::take(&mut self.decoder.leftover));
        Ok((front.len() + len, len > 0))
    }

    /// Takes the next frame off what has been read, with whether it is a companion's. The start of one is kept for the next read.
    #[inline]
    pub(crate) fn next_frame<'a>(
        &mut self,
        bytes: &mut &'a [u8],
    ) -> slipring_proto::Result<Option<(Frame<'a>, bool)>> {
        let frame = self.decoder.next(bytes)?;
        if frame.is_none() {
            self.decoder.leftover.extend(*bytes);
        }
        Ok(frame.map(|frame| (frame, self.decoder.tagged)))
    }

    /// Notes that the context has read `bytes` of data.
    pub(crate) fn note_data(&mut self, bytes: u64, now: Instant) {
        self.load = match self.last_data.replace(now) {
            Some(before) if now - before < SOCKET_SWEEP && bytes >= BULK_BYTES => SocketLoad::Bulk,
            Some(before) if now - before < SOCKET_SWEEP => SocketLoad::Busy,
            _ => SocketLoad::Light,
        };
    }

    #[inline]
    pub(crate) fn load(&self) -> SocketLoad {
        self.load
    }

    #[inline]
    pub(crate) fn is_with_reader(&self) -> bool {
        self.is_with_reader
    }

    /// The runtime's watch, while the socket is with its reader.
    #[inline]
    pub(crate) fn readiness(&self) -> Option<&Arc<dyn Readiness>> {
        self.readiness.as_ref().filter(|_| self.is_with_reader)
    }

    /// Leaves the socket to its reader, if `watch` can have that one's runtime watch it.
    pub(crate) fn give_to_reader(
        &mut self,
        watch: impl FnOnce(Arc<OwnedFd>) -> Option<Arc<dyn Readiness>>,
    ) {
        self.readiness = self.readiness.take().or_else(|| watch(self.fd.clone()));
        self.is_with_reader = self.readiness.is_some() && !self.has_frames_for_context;
        (self.was_read, self.load) = (true, SocketLoad::Light);
    }

    pub(crate) fn give_to_context(&mut self) {
        self.is_with_reader = false;
    }

    /// Gives the context the socket, with `bytes` that have been read from it and begin with a frame.
    pub(crate) fn leave_to_context(&mut self, bytes: &[u8]) {
        self.decoder.leftover.extend(bytes);
        (self.is_with_reader, self.has_frames_for_context) = (false, true);
    }

    #[inline]
    pub(crate) fn has_frames_for_context(&self) -> bool {
        self.has_frames_for_context
    }

    /// For the reader: reads into `space`, if the runtime has seen input. Returns the bytes, which may be none.
    #[inline]
    pub(crate) fn read_as_reader<'a>(
        &mut self,
        space: &'a mut [MaybeUninit<u8>],
    ) -> Result<&'a [u8], Errno> {
        let (mut space, mut result) = (Some(space), Ok(&[][..]));
        let Some(readiness) = self.readiness() else { return result };
        readiness.try_read(&mut || {
            let received = space.take().map_or(Ok(None), |space| receive(&self.fd, space));
            let is_full = matches!(&received, Ok(Some((_, rest))) if rest.is_empty());
            result = received.map(|parts| parts.map_or(&[][..], |(bytes, _)| bytes));
            !is_full
        });
        self.was_read |= result.is_ok_and(|bytes| !bytes.is_empty());
        result
    }

    /// Whether it has yet to be put on the list of sockets to sweep.
    pub(crate) fn take_listing(&mut self) -> bool {
        self.is_with_reader && !std::mem::replace(&mut self.is_listed, true)
    }

    /// Gives it back to the context, unless its reader has taken something since the last call. Returns whether that was so.
    /// It stays on the list only while it [is with its reader](Self::is_with_reader).
    pub(crate) fn sweep(&mut self) -> bool {
        self.is_with_reader &= self.was_read;
        self.is_listed = self.is_with_reader;
        std::mem::take(&mut self.was_read)
    }
}

impl Drop for SocketInput {
    fn drop(&mut self) {
        // It can hold a task's waker.
        if let Some(readiness) = self.readiness.take() {
            DeferDrops::drop_outside(readiness);
        }
    }
}
