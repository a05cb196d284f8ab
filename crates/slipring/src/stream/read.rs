//! The direction that reads.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use slipring_channel::{self as channel, Channel, Error};
use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};
use tokio::net::tcp;

use super::{About, Carrier, OwnedWriteHalf, ReuniteError, Stream, plain_servers};
use crate::reactor::{Luck, Side};

/// The buffer behind [`AsyncBufRead`] and `peek`. It exists only once they are used.
const BUFFER_BYTES: usize = 8 << 10;
/// Messages that one read takes, so that a flood of tiny ones cannot keep the thread.
const MAX_MESSAGES: usize = 1024;

/// The reading half of a [`Stream`].
pub struct OwnedReadHalf {
    pub(super) carrier: Carrier<tcp::OwnedReadHalf>,
    /// After the carrier, so that a drain outlasts that.
    pub(super) about: Arc<About>,
    pub(crate) luck: Luck,
    /// How much of the channel's next message has been read.
    offset: usize,
    has_read: bool,
    buffer: Box<[u8]>,
    buffered: std::ops::Range<usize>,
    /// What a peek met behind the buffered bytes. A socket gives its error only once.
    failure: Option<io::Error>,
}

/// Copies from a channel's messages until `buffer` is full or there are no more.
#[inline]
fn copy_out(
    context: &mut channel::Context,
    channel: Channel,
    offset: &mut usize,
    buffer: &mut ReadBuf<'_>,
) -> channel::Result<()> {
    let before = buffer.filled().len();
    for count in 1.. {
        let message = match context.try_peek(channel) {
            Ok(Some(message)) => message.view(),
            Ok(None) => break,
            // An error stays, and the next read gets it.
            Err(_) if buffer.filled().len() > before => break,
            Err(error) => return Err(error),
        };
        let len = message.len().saturating_sub(*offset).min(buffer.remaining());
        let part = message.get(*offset, len).ok_or(Error::Protocol("it shortened a message"))?;
        part.copy_to(buffer.initialize_unfilled_to(len));
        buffer.advance(len);
        *offset += len;
        if *offset == message.len() {
            *offset = 0;
            context.try_recv(channel)?;
        }
        if buffer.remaining() == 0 || count >= MAX_MESSAGES && buffer.filled().len() > before {
            break;
        }
    }
    Ok(())
}

impl OwnedReadHalf {
    pub(super) fn new(carrier: Carrier<tcp::OwnedReadHalf>, about: Arc<About>) -> Self {
        Self {
            carrier,
            about,
            luck: Luck::default(),
            offset: 0,
            has_read: false,
            buffer: Box::default(),
            buffered: 0..0,
            failure: None,
        }
    }

    pub(super) fn is_within_message(&self) -> bool {
        self.offset > 0 || !self.buffered.is_empty()
    }

    /// See [`Stream::local_addr`].
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.about.local_addr)
    }

    /// See [`Stream::peer_addr`].
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.about.peer_addr)
    }

    /// See [`Stream::peek`].
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn peek(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| {
            ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
            // A caller that peeks until it sees enough must come to see more.
            if !self.buffered.is_empty()
                && self.buffered.len() < buffer.len()
                && let Poll::Ready(Err(error)) = self.poll_buffer_more(cx, buffer.len())
            {
                self.failure = Some(error);
            }
            let mut bytes = ready!(Pin::new(&mut *self).poll_fill_buf(cx))?;
            Poll::Ready(io::Read::read(&mut bytes, buffer))
        })
        .await
    }

    /// Puts the stream together again.
    pub fn reunite(self, writer: OwnedWriteHalf) -> Result<Stream, ReuniteError> {
        if Arc::ptr_eq(&self.about, &writer.about) {
            Ok(Stream { reader: self, writer })
        } else {
            Err(ReuniteError(self, writer))
        }
    }

    #[inline]
    fn poll_carrier(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match &mut self.carrier {
            Carrier::Plain(socket) => match self.failure.take() {
                Some(error) => Poll::Ready(Err(error)),
                None => {
                    let room = buffer.remaining();
                    let result = ready!(Pin::new(socket).poll_read(cx, buffer));
                    // A server of ours that was only slow to greet hangs up on a plain client without a word.
                    if room > 0
                        && !std::mem::replace(&mut self.has_read, true)
                        && buffer.remaining() == room
                    {
                        plain_servers::forget(self.about.peer_addr);
                    }
                    Poll::Ready(result)
                }
            },
            Carrier::Channel(_) if buffer.remaining() == 0 => Poll::Ready(Ok(())),
            Carrier::Channel(endpoint) => {
                if !std::mem::replace(&mut self.has_read, true) {
                    endpoint.start_reading();
                }
                endpoint.poll(cx, (Side::Reader, &mut self.luck), |context, channel| {
                    copy_out(context, channel, &mut self.offset, buffer)
                })
            }
        }
    }

    /// Adds to what is buffered, in a buffer of at least `len` bytes.
    fn poll_buffer_more(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<io::Result<()>> {
        let (mut buffer, kept) = (Vec::from(std::mem::take(&mut self.buffer)), self.buffered.len());
        buffer.copy_within(self.buffered.clone(), 0);
        buffer.resize(buffer.len().max(len), 0);
        let mut room = ReadBuf::new(&mut buffer[kept..]);
        let polled = self.poll_carrier(cx, &mut room);
        self.buffered = 0..kept + room.filled().len();
        self.buffer = buffer.into();
        polled
    }
}

impl AsyncRead for OwnedReadHalf {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.buffered.is_empty() {
            return self.poll_carrier(cx, buffer);
        }
        let len = self.buffered.len().min(buffer.remaining());
        buffer.put_slice(&self.buffer[self.buffered.start..][..len]);
        self.consume(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for OwnedReadHalf {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        if this.buffered.is_empty() {
            ready!(this.poll_buffer_more(cx, BUFFER_BYTES))?;
        }
        Poll::Ready(Ok(&this.buffer[this.buffered.clone()]))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        self.buffered.start += len.min(self.buffered.len());
    }
}

impl fmt::Debug for OwnedReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.about.describe("OwnedReadHalf", f)
    }
}
