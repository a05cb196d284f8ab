//! A stream of requests at the server.
//!
//! It travels as one run of bytes under the server's credit, in which each request is its length and then its bytes. So a
//! long one needs no offer, and what arrives after its call has ended is simply dropped.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::{fmt, io};

use bytes::{Buf, Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, try_unfold};
use slipring_channel::runtime::{DeferDrops, lock};

use super::memory::{ConnectionUsage, Reservation};
use super::stall::StallTimer;
use super::wire::{self, FIRST_UPLOAD_WINDOW};
use super::{Error, ErrorKind, Result};

const FULL_WINDOW: usize = wire::STREAM_WINDOW as usize;

/// A call's requests, one by one. It ends cleanly only if the caller has finished them, and otherwise after an error.
///
/// Taking the next is cancel safe. The caller runs at most 512 KiB and one request ahead.
pub type Requests<T> = BoxStream<'static, Result<T>>;

/// What has arrived, between the connection's task and the handler.
#[derive(Debug)]
pub(super) struct Queue(Mutex<Arrived>);

#[derive(Debug)]
struct Arrived {
    bytes: BytesMut,
    /// How much more the client may send.
    credit: usize,
    end: Option<Result<()>>,
    waker: Option<Waker>,
}

impl Queue {
    pub(super) fn new() -> Arc<Self> {
        let arrived =
            Arrived { bytes: BytesMut::new(), credit: FIRST_UPLOAD_WINDOW, end: None, waker: None };
        Arc::new(Self(Mutex::new(arrived)))
    }

    pub(super) fn push(&self, bytes: &[u8]) -> io::Result<()> {
        let mut arrived = lock(&self.0);
        if arrived.end.is_some() || bytes.len() > arrived.credit {
            return Err(wire::broken("it sent requests with no credit"));
        }
        arrived.credit -= bytes.len();
        arrived.bytes.extend_from_slice(bytes);
        let waker = arrived.waker.take();
        drop(arrived);
        waker.into_iter().for_each(Waker::wake);
        Ok(())
    }

    /// Ends the stream, unless it has ended. The connection's state may be locked.
    pub(super) fn end(&self, end: Result<()>) {
        let mut arrived = lock(&self.0);
        arrived.end.get_or_insert(end);
        if let Some(waker) = arrived.waker.take() {
            drop(arrived);
            DeferDrops::outside(|| waker.wake());
        }
    }

    /// Waits for bytes, and takes all that there are. An empty buffer means that the client has finished.
    async fn take(&self) -> Result<BytesMut> {
        poll_fn(|cx| {
            let mut arrived = lock(&self.0);
            if !arrived.bytes.is_empty() {
                return Poll::Ready(Ok(arrived.bytes.split()));
            } else if let Some(end) = &arrived.end {
                return Poll::Ready(end.clone().map(|()| BytesMut::new()));
            }
            let old_waker = arrived.waker.replace(cx.waker().clone());
            drop((arrived, old_waker));
            Poll::Pending
        })
        .await
    }
}

/// Cuts what arrives into requests, and gives credit as they are read.
pub(super) struct Reader {
    queue: Arc<Queue>,
    /// Tells the client, if the call has not ended.
    send_credit: Box<dyn Fn(u32) + Send>,
    usage: Arc<ConnectionUsage>,
    max_message_bytes: usize,
    taken: BytesMut,
    /// Credit that the client has not been told of.
    owed_bytes: usize,
    /// For a full window in the queue, one that has been taken, and a request of that length.
    full_window: Option<Box<Reservation>>,
}

impl Reader {
    pub(super) fn new(
        queue: Arc<Queue>,
        usage: Arc<ConnectionUsage>,
        max_message_bytes: usize,
        send_credit: impl Fn(u32) + Send + 'static,
    ) -> Self {
        let (send_credit, taken) = (Box::new(send_credit), BytesMut::new());
        Self {
            queue,
            send_credit,
            usage,
            max_message_bytes,
            taken,
            owed_bytes: 0,
            full_window: None,
        }
    }

    pub(super) fn into_stream(self) -> Requests<Bytes> {
        try_unfold(self, async |mut reader| {
            Ok(reader.next().await?.map(|request| (request, reader)))
        })
        .boxed()
    }

    fn window_bytes(&self) -> usize {
        if self.full_window.is_some() { FULL_WINDOW } else { FIRST_UPLOAD_WINDOW }
    }

    async fn next(&mut self) -> Result<Option<Bytes>> {
        tokio::task::coop::consume_budget().await;
        if self.taken.is_empty() && !self.fill().await? {
            return Ok(None);
        }
        let len = self.read(size_of::<u32>()).await?.get_u32_le() as usize;
        wire::check_len("request", len, self.max_message_bytes)
            .map_err(|why| Error::after(ErrorKind::TooLong, why))?;
        self.read(len).await.map(Some)
    }

    async fn read(&mut self, len: usize) -> Result<Bytes> {
        if len <= self.taken.len() {
            return Ok(self.taken.split_to(len).freeze());
        }
        let is_long = len > self.window_bytes();
        let _reservation =
            if is_long { Some(self.usage.reserve_for_handler(len).await) } else { None };
        let (mut whole, mut timer) = (BytesMut::with_capacity(len), StallTimer::default());
        loop {
            whole.extend_from_slice(&self.taken.split_to(self.taken.len().min(len - whole.len())));
            if whole.len() == len {
                return Ok(whole.freeze());
            }
            let has_more = if is_long {
                timer.unless_stalled(|| whole.len() as u64, self.fill()).await??
            } else {
                self.fill().await?
            };
            if !has_more {
                return Err(Error::after(
                    ErrorKind::Encoding,
                    "the requests end within one of them",
                ));
            }
        }
    }

    /// Replaces `taken`, which has been read. Returns whether more has come.
    async fn fill(&mut self) -> Result<bool> {
        if self.full_window.is_none()
            && let Some(reservation) = self.usage.try_reserve(3 * FULL_WINDOW)
        {
            self.full_window = Some(reservation);
            self.give_credit(FULL_WINDOW - FIRST_UPLOAD_WINDOW);
        }
        self.taken = self.queue.take().await?;
        self.give_credit(self.taken.len());
        Ok(!self.taken.is_empty())
    }

    fn give_credit(&mut self, bytes: usize) {
        self.owed_bytes += bytes;
        if self.owed_bytes >= self.window_bytes() / 4 {
            lock(&self.queue.0).credit += self.owed_bytes;
            (self.send_credit)(std::mem::take(&mut self.owed_bytes) as u32);
        }
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}
