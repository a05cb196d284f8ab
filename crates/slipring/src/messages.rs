//! Whole messages.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{Sink, Stream};
use slipring_channel::Error;
use tokio::io::AsyncWrite;

use crate::reactor::{Endpoint, Luck, Side, lend};
use crate::{Buffer, OwnedReadHalf, OwnedWriteHalf, View};

pub(crate) fn pair(
    endpoint: Arc<Endpoint>,
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
) -> (MessageSender, MessageReceiver) {
    endpoint.start_reading();
    (
        MessageSender { endpoint: endpoint.clone(), writer, luck: Luck::default(), held: None },
        MessageReceiver { endpoint, _reader: reader, luck: Luck::default(), failed: false },
    )
}

/// Sends messages, which arrive whole, once and in order. Dropping it ends that direction.
///
/// Each leaves at once. As a [`Sink`] it holds one message while the peer has no room, until it is flushed;
/// if it is dropped before that, the peer gets an error.
/// A message that is too long is refused, and later ones can still be sent.
#[derive(Debug)]
pub struct MessageSender {
    endpoint: Arc<Endpoint>,
    writer: OwnedWriteHalf,
    luck: Luck,
    /// What the sink has taken and not sent.
    held: Option<Bytes>,
}

impl MessageSender {
    /// Sends a copy of `message`, waiting for room.
    ///
    /// # Cancel safety
    /// If it is dropped, nothing was sent.
    pub async fn send(&mut self, message: impl AsRef<[u8]>) -> io::Result<()> {
        let message = message.as_ref();
        poll_fn(|cx| {
            ready!(self.poll_held(cx))?;
            self.endpoint.poll(cx, (Side::Writer, &mut self.luck), |context, channel| {
                context.try_send(channel, message)
            })
        })
        .await
    }

    /// Waits for room for `len` bytes, and has `fill` write them where the peer or the adapter reads them.
    ///
    /// The room holds zeros, or bytes that this stream has sent before. Other streams wait while `fill` runs, so keep it short.
    ///
    /// # Panics
    /// If `fill` uses a stream. It may drop one.
    ///
    /// # Cancel safety
    /// If it is dropped, `fill` was not called and nothing was sent.
    pub async fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let mut fill = Some(fill);
        poll_fn(|cx| {
            ready!(self.poll_held(cx))?;
            self.endpoint.poll(cx, (Side::Writer, &mut self.luck), |context, channel| {
                let mut slot = context.try_reserve(channel, len)?;
                lend(|| fill.take().map(|fill| fill(&mut slot)));
                slot.commit();
                Ok(())
            })
        })
        .await
    }

    /// Zeroed memory for a message of `len` bytes, to fill at leisure and on any thread.
    pub fn allocate(&self, len: usize) -> io::Result<Buffer> {
        self.endpoint.with(|context, _| context.allocate(len))
    }

    /// Sends a buffer from [`allocate`](Self::allocate) as one message, waiting for room.
    ///
    /// # Cancel safety
    /// If it is dropped, nothing was sent, and the buffer is dropped with it.
    pub async fn send_buffer(&mut self, buffer: Buffer) -> io::Result<()> {
        let mut unsent = Some(buffer);
        poll_fn(|cx| {
            ready!(self.poll_held(cx))?;
            self.endpoint.poll(cx, (Side::Writer, &mut self.luck), |context, channel| {
                let Some(buffer) = unsent.take() else { return Ok(()) };
                context.try_send_buffer(channel, buffer).map_err(|refused| {
                    unsent = Some(refused.buffer);
                    refused.error
                })
            })
        })
        .await
    }

    /// Ends this direction, and waits until every message would outlive this process.
    ///
    /// # Cancel safety
    /// If it is dropped, the direction may have ended. It can be repeated.
    pub async fn close(&mut self) -> io::Result<()> {
        poll_fn(|cx| Pin::new(&mut *self).poll_close(cx)).await
    }

    #[inline]
    fn poll_held(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(message) = &self.held else { return Poll::Ready(Ok(())) };
        let sent =
            ready!(self.endpoint.poll(cx, (Side::Writer, &mut self.luck), |context, channel| {
                context.try_send(channel, message)
            }));
        self.held = None;
        Poll::Ready(sent)
    }
}

impl Drop for MessageSender {
    fn drop(&mut self) {
        if self.held.is_some() {
            self.endpoint.end(Some("its sink was dropped before it was flushed"));
        }
    }
}

impl Sink<Bytes> for MessageSender {
    type Error = io::Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        self.poll_held(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, message: Bytes) -> io::Result<()> {
        assert!(self.held.is_none(), "start_send must follow a successful poll_ready");
        let sent =
            self.endpoint.with(|context, channel| match context.try_send(channel, &message) {
                Err(Error::WouldBlock) => Ok(false),
                result => result.map(|()| true),
            })?;
        self.held = (!sent).then_some(message);
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_held(cx))?;
        let Self { endpoint, luck, .. } = &mut *self;
        endpoint.poll_flush(cx, luck)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_held(cx))?;
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}

/// Receives messages: as a [`Stream`] of copies, or in place.
///
/// If the connection fails, the messages that had arrived come first, and then the error. As a stream it
/// ends after that, and taking its next item is cancel safe.
#[derive(Debug)]
pub struct MessageReceiver {
    endpoint: Arc<Endpoint>,
    _reader: OwnedReadHalf,
    luck: Luck,
    failed: bool,
}

impl MessageReceiver {
    /// Waits for the next message, and has `read` look at it where it lies. `None` means that the peer has
    /// finished.
    ///
    /// Other streams wait while `read` runs, so keep it short.
    ///
    /// # Panics
    /// If `read` uses a stream. It may drop one.
    ///
    /// # Cancel safety
    /// If it is dropped, `read` was not called and no message was taken.
    pub async fn recv_with<T>(
        &mut self,
        read: impl FnOnce(View<'_>) -> T,
    ) -> io::Result<Option<T>> {
        let mut read = Some(read);
        poll_fn(|cx| self.poll_with(cx, |view| read.take().map(|read| read(view)))).await
    }

    #[inline]
    fn poll_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut read: impl FnMut(View<'_>) -> Option<T>,
    ) -> Poll<io::Result<Option<T>>> {
        self.endpoint.poll(cx, (Side::Reader, &mut self.luck), |context, channel| {
            Ok(context.try_recv(channel)?.and_then(|message| lend(|| read(message.view()))))
        })
    }
}

impl Stream for MessageReceiver {
    type Item = io::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failed {
            return Poll::Ready(None);
        }
        let message = ready!(self.poll_with(cx, |view| Some(view.to_vec().into())));
        self.failed = message.is_err();
        Poll::Ready(message.transpose())
    }
}
