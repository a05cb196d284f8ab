//! The direction that reads.

use std::fmt;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::BufMut;
use slipring_channel::runtime::{SpinPolicy, Waiter, lock};
use tokio::io::{AsyncBufRead, AsyncRead, Interest, ReadBuf, Ready};
use tokio::net::tcp;

use super::carrier::Carrier;
use super::info::StreamInfo;
use super::plain_servers;

/// The size of the buffer behind [`AsyncBufRead`].
const BUFFER_BYTES: usize = 8 << 10;

/// What [`AsyncBufRead`] has taken from the carrier and not yet given out. It has no memory until that is used.
#[derive(Debug, Default)]
struct Buffered {
    memory: Box<[u8]>,
    range: Range<usize>,
}

impl Buffered {
    fn bytes(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }

    /// Copies as much as fits `buffer`, and returns how much that was.
    fn peek(&self, buffer: &mut impl BufMut) -> usize {
        let len = self.range.len().min(buffer.remaining_mut());
        buffer.put_slice(&self.bytes()[..len]);
        len
    }

    fn read(&mut self, buffer: &mut impl BufMut) -> usize {
        let len = self.peek(buffer);
        self.range.start += len;
        len
    }
}

/// The reading half of a [`Stream`](super::Stream).
pub struct OwnedReadHalf {
    pub(super) carrier: Carrier<tcp::OwnedReadHalf>,
    /// Dropped after `carrier`, so that a listener's drain ends only once that has closed.
    pub(super) info: Arc<StreamInfo>,
    pub(crate) spin_policy: SpinPolicy,
    has_read: bool,
    /// The last `try_read` found nothing, and no poll for readiness has seen bytes since.
    is_drained: AtomicBool,
    /// The lock is taken only by the methods with `&self`.
    buffered: Mutex<Buffered>,
}

impl OwnedReadHalf {
    pub(super) fn new(carrier: Carrier<tcp::OwnedReadHalf>, info: Arc<StreamInfo>) -> Self {
        Self {
            carrier,
            info,
            spin_policy: SpinPolicy::default(),
            has_read: false,
            is_drained: false.into(),
            buffered: Mutex::default(),
        }
    }

    /// See [`Stream::local_addr`](super::Stream::local_addr).
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.info.local_addr)
    }

    /// See [`Stream::peer_addr`](super::Stream::peer_addr).
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.info.peer_addr)
    }

    pub(crate) fn has_buffered(&self) -> bool {
        !lock(&self.buffered).range.is_empty()
    }

    /// See [`Stream::ready`](super::Stream::ready).
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        if interest.is_readable() && self.has_buffered() {
            tokio::task::coop::consume_budget().await;
            return Ok(Ready::READABLE);
        }
        self.carrier.ready(interest).await
    }

    /// Waits until a read would not block. Any number of tasks can.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn readable(&self) -> io::Result<()> {
        self.ready(Interest::READABLE).await.map(drop)
    }

    /// Waits until a read may succeed: unless [`try_read`](Self::try_read) has found nothing, at once. Only the task that has last
    /// polled for a read is woken.
    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.carrier {
            _ if self.has_buffered() => Poll::Ready(Ok(())),
            Carrier::Channel(endpoint) => endpoint.poll(cx, Waiter::Reader, None, |channel| {
                if self.is_drained.load(Relaxed) {
                    channel.check_readable()?;
                    self.is_drained.store(false, Relaxed);
                }
                Ok(())
            }),
            Carrier::Plain(half) => half.as_ref().poll_read_ready(cx),
        }
    }

    /// Reads what has arrived, or fails with [`WouldBlock`](io::ErrorKind::WouldBlock). Zero means the end, or an empty `buffer`.
    pub fn try_read(&self, mut buffer: &mut [u8]) -> io::Result<usize> {
        self.try_read_buf(&mut buffer)
    }

    /// Like [`try_read`](Self::try_read), and fills `buffers` in turn.
    pub fn try_read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if let (Carrier::Plain(half), false) = (&self.carrier, self.has_buffered()) {
            return half.try_read_vectored(buffers);
        }
        let mut total = 0;
        for buffer in buffers {
            let len = match self.try_read(buffer) {
                Ok(len) => len,
                Err(error) if total == 0 => return Err(error),
                // A channel's error stays, and the next read gets it.
                Err(_) => break,
            };
            total += len;
            if len < buffer.len()
                || matches!(self.carrier, Carrier::Plain(_)) && !self.has_buffered()
            {
                break;
            }
        }
        Ok(total)
    }

    /// Like [`try_read`](Self::try_read), and advances `buffer`.
    pub fn try_read_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        let buffered_len = lock(&self.buffered).read(buffer);
        match &self.carrier {
            _ if buffered_len > 0 || !buffer.has_remaining_mut() => Ok(buffered_len),
            Carrier::Channel(endpoint) => {
                // As with a socket, one call fills no more than the buffer's next chunk, and so does not make it grow.
                let room = buffer.chunk_mut().len();
                let read = endpoint.try_now(|channel| channel.read(&mut buffer.limit(room)));
                self.is_drained.store(read.is_err(), Relaxed);
                read
            }
            Carrier::Plain(half) => half.try_read_buf(buffer),
        }
    }

    /// Waits for bytes, and copies some without consuming them. Zero means the end.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        tokio::task::coop::consume_budget().await;
        loop {
            self.readable().await?;
            let mut buffer = ReadBuf::new(buffer);
            let buffered_len = lock(&self.buffered).peek(&mut buffer);
            let more = match &self.carrier {
                Carrier::Channel(endpoint) => endpoint.try_now(|channel| channel.peek(&mut buffer)),
                Carrier::Plain(half) => half.as_ref().try_io(Interest::READABLE, || {
                    Ok(rustix::net::recv(
                        half.as_ref(),
                        buffer.initialize_unfilled(),
                        rustix::net::RecvFlags::PEEK,
                    )?
                    .0)
                }),
            };
            match more {
                Ok(len) => return Ok(buffered_len + len),
                Err(_) if buffered_len > 0 => return Ok(buffered_len),
                // Another task has read them first.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Like [`peek`](Self::peek). Only the task that has last polled for a read is woken.
    pub fn poll_peek(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<usize>> {
        let buffered_len = lock(&self.buffered).peek(buffer);
        let more = match &self.carrier {
            Carrier::Channel(endpoint) => {
                endpoint.poll(cx, Waiter::Reader, None, |channel| channel.peek(buffer))
            }
            Carrier::Plain(half) => half.as_ref().poll_peek(cx, buffer),
        };
        match more {
            Poll::Ready(Ok(len)) => Poll::Ready(Ok(buffered_len + len)),
            _ if buffered_len > 0 => Poll::Ready(Ok(buffered_len)),
            more => more,
        }
    }

    #[inline]
    fn buffered_mut(&mut self) -> &mut Buffered {
        self.buffered.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn poll_carrier(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        match &mut self.carrier {
            Carrier::Channel(_) if room == 0 => Poll::Ready(Ok(())),
            Carrier::Channel(endpoint) => {
                endpoint.poll(cx, Waiter::Reader, Some(&mut self.spin_policy), |channel| {
                    channel.read(buffer).map(drop)
                })
            }
            Carrier::Plain(socket) => {
                let result = ready!(Pin::new(socket).poll_read(cx, buffer));
                // A server of ours that was only slow to greet hangs up on a plain client without a word.
                if room > 0
                    && !std::mem::replace(&mut self.has_read, true)
                    && buffer.remaining() == room
                {
                    plain_servers::forget(self.info.peer_addr);
                }
                Poll::Ready(result)
            }
        }
    }
}

impl AsyncRead for OwnedReadHalf {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.buffered_mut().range.is_empty() {
            return self.poll_carrier(cx, buffer);
        }
        self.buffered_mut().read(buffer);
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for OwnedReadHalf {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        if this.buffered_mut().range.is_empty() {
            let mut memory = Vec::from(std::mem::take(&mut this.buffered_mut().memory));
            memory.resize(BUFFER_BYTES, 0);
            let mut room = ReadBuf::new(&mut memory);
            let polled = this.poll_carrier(cx, &mut room);
            *this.buffered_mut() =
                Buffered { range: 0..room.filled().len(), memory: memory.into() };
            ready!(polled)?;
        }
        Poll::Ready(Ok(this.buffered_mut().bytes()))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        let range = &mut self.buffered_mut().range;
        range.start += len.min(range.len());
    }
}

impl fmt::Debug for OwnedReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.describe("OwnedReadHalf", f)
    }
}
