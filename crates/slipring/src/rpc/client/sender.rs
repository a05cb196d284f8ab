//! Sending a stream of requests.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::connection::{Connection, State, UploadState};
use super::pending::Pending;
use super::typed::{decode_reply, encode_request};
use crate::rpc::wire::{self, FRAME_BYTES, Kind};
use crate::rpc::{Error, ErrorKind, Result};

/// Sends the requests of a [`Duplex`](crate::rpc::Duplex) call.
///
/// Dropping it before it has [finished](Self::finish) cancels the call, so that the handler never takes a part for the whole.
#[must_use = "dropping it cancels the call"]
pub struct Sender<Q> {
    connection: Arc<Connection>,
    id: u16,
    serial: u64,
    method: &'static str,
    deadline: Option<Instant>,
    /// What is left of the latest request's length, and of the request.
    unsent_prefix: Vec<u8>,
    unsent: Bytes,
    has_finished: bool,
    requests: PhantomData<fn(Q)>,
}

impl<Q> Sender<Q> {
    /// For a call that has just been sent.
    pub(super) fn new(call: &Pending, method: &'static str, deadline: Option<Instant>) -> Self {
        let (connection, id) = call.connection_and_id().expect("it has not been polled");
        let serial =
            connection.state().calls[id.into()].upload.as_ref().expect("it is an upload").serial;
        Self {
            connection: connection.clone(),
            id,
            serial,
            method,
            deadline,
            unsent_prefix: Vec::new(),
            unsent: Bytes::new(),
            has_finished: false,
            requests: PhantomData,
        }
    }

    /// Sends a request, and waits while the handler is too far behind. It fails once the call has ended.
    ///
    /// # Cancel safety
    /// If it is dropped, the request was either not taken, or will be sent whole ahead of the next.
    pub async fn send(&mut self, request: &Q) -> Result<()>
    where
        Q: Serialize,
    {
        self.flush().await?;
        let request = encode_request(self.method, request)?;
        wire::check_len("request", request.len(), self.connection.max_message_bytes)
            .map_err(|why| Error::after(ErrorKind::TooLong, why).given())?;
        self.unsent_prefix.extend((request.len() as u32).to_le_bytes());
        self.unsent = request;
        self.flush().await?;
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    /// Tells the handler that no more will come. If the call has ended already, its replies say how.
    ///
    /// # Cancel safety
    /// Dropping it is dropping the sender.
    pub async fn finish(mut self) {
        if self.flush().await.is_ok() {
            self.send_last(Kind::End);
        }
    }

    /// Sends the frame that ends our direction, unless the call has ended.
    fn send_last(&mut self, kind: Kind) {
        self.has_finished = true;
        let mut state = self.connection.state();
        if self.find(&mut state).is_ok() {
            state.outbox.push(self.id, kind, &[], &Bytes::new());
            state.outbox.send(true);
        }
    }

    /// Our call's entry, or why that has ended.
    fn find<'a>(&self, state: &'a mut State) -> Result<&'a mut UploadState> {
        let ended =
            || Error::after(ErrorKind::Failed, "the call has ended, and takes no more requests");
        let entry = state
            .calls
            .get_mut(self.id.into())
            .filter(|entry| !entry.abandoned)
            .ok_or_else(ended)?;
        let upload = entry
            .upload
            .as_deref_mut()
            .filter(|upload| upload.serial == self.serial)
            .ok_or_else(ended)?;
        match &entry.end {
            None => Ok(upload),
            Some(Ok(_)) => Err(ended()),
            Some(Err(failure)) => Err(failure.clone()),
        }
    }

    async fn flush(&mut self) -> Result<()> {
        let (deadline, flushed) = (self.deadline, poll_fn(|cx| self.poll_flush(cx)));
        let late = |_| Err(Error::after(ErrorKind::TimedOut, "the deadline passed"));
        let result = match deadline {
            Some(deadline) => timeout_at(deadline, flushed).await.unwrap_or_else(late),
            None => flushed.await,
        };
        result.map_err(Error::given)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while !self.unsent_prefix.is_empty() || !self.unsent.is_empty() {
            // Declared first, so that it is not dropped under the lock.
            let _old_waker;
            let mut state = self.connection.state();
            let is_full = state.outbox.is_full();
            let upload = self.find(&mut state)?;
            if is_full || upload.credit == 0 {
                _old_waker = upload.waker.replace(cx.waker().clone());
                if is_full {
                    state.has_held_up_senders = true;
                    state.outbox.call_task();
                }
                return Poll::Pending;
            }
            let room = upload.credit.min(FRAME_BYTES);
            let prefix_len = self.unsent_prefix.len().min(room);
            let len = self.unsent.len().min(room - prefix_len);
            upload.credit -= prefix_len + len;
            let parts = [&self.unsent_prefix[..prefix_len], &self.unsent[..len]];
            state.outbox.push(self.id, Kind::Data, &parts, &Bytes::new());
            // A full frame gains nothing by waiting for others.
            state.outbox.send(prefix_len + len == FRAME_BYTES);
            self.unsent_prefix.drain(..prefix_len);
            self.unsent.advance(len);
        }
        Poll::Ready(Ok(()))
    }
}

impl<Q> Drop for Sender<Q> {
    fn drop(&mut self) {
        if !self.has_finished {
            self.send_last(Kind::Cancel);
        }
    }
}

impl<Q> fmt::Debug for Sender<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("method", &self.method).finish_non_exhaustive()
    }
}

/// An [`Upload`](crate::rpc::Upload) call under way. Dropping it cancels the call.
#[must_use = "dropping it cancels the call"]
pub struct Uploader<Q, R> {
    pending: Pending,
    sender: Sender<Q>,
    reply: PhantomData<fn() -> R>,
}

impl<Q: Serialize, R: DeserializeOwned> Uploader<Q, R> {
    pub(super) fn new(sender: Sender<Q>, pending: Pending) -> Self {
        Self { pending, sender, reply: PhantomData }
    }

    /// As [`Sender::send`]. If the handler has replied early, [`finish`](Self::finish) still gives that reply.
    ///
    /// # Cancel safety
    /// If it is dropped, the request was either not taken, or will be sent whole ahead of the next.
    pub async fn send(&mut self, request: &Q) -> Result<()> {
        self.sender.send(request).await
    }

    /// Tells the handler that no more will come, and waits for its reply.
    ///
    /// # Cancel safety
    /// Dropping it cancels the handler, which may already have run.
    pub async fn finish(self) -> Result<R> {
        let method = self.sender.method;
        self.sender.finish().await;
        decode_reply(method, &self.pending.response().await?.into_one(method)?)
    }
}

impl<Q, R> fmt::Debug for Uploader<Q, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Uploader").field("method", &self.sender.method).finish_non_exhaustive()
    }
}
