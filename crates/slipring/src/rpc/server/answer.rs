//! What a connection shares with its handlers, and how they answer.

use std::any::Any;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use bytes::Bytes;
use futures_util::future::AbortHandle;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::timing::Timings;
use crate::lock;
use crate::rpc::outbox::Outbox;
use crate::rpc::wire::{self, Kind};
use crate::rpc::{Error, ErrorKind, Response, Result};

pub(super) fn panicked(payload: &(dyn Any + Send)) -> Error {
    let text = payload
        .downcast_ref::<&str>()
        .copied()
        .or(payload.downcast_ref::<String>().map(|text| &**text));
    tracing::warn!(target: "slipring::rpc", panic = text, "a handler panicked");
    // The text may hold what the caller should not see.
    Error::after(ErrorKind::Panicked, "the handler panicked")
}

pub(super) fn cancelled() -> Error {
    Error::after(ErrorKind::Failed, "the call was cancelled")
}

/// A call that has its own task.
#[derive(Debug)]
pub(super) struct Handler {
    pub(super) abort: AbortHandle,
    /// How much more its stream may send.
    pub(super) credit: i64,
    /// It waits for credit.
    pub(super) waker: Option<Waker>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) outbox: Outbox,
    pub(super) handlers: BTreeMap<u16, Handler>,
    /// Streams that wait for the outbox.
    pub(super) held_up: Vec<u16>,
    /// Of sampled calls that have started, until their answers begin.
    pub(super) timings: Timings,
    pub(super) max_message_bytes: usize,
}

impl State {
    fn check_len(&self, reply: Bytes) -> Result<Bytes> {
        let checked = wire::check_len("reply", &reply, self.max_message_bytes);
        checked.map(|()| reply).map_err(|why| Error::after(ErrorKind::TooLong, why))
    }

    /// Ends a call: with its single reply, as a stream that is complete, or with a failure.
    #[inline]
    pub(super) fn end(&mut self, id: u16, end: Result<Option<Bytes>>) {
        self.timings.tell(id, &mut self.outbox);
        match end.and_then(|reply| reply.map(|reply| self.check_len(reply)).transpose()) {
            Ok(Some(reply)) => self.outbox.push(id, Kind::Reply, &[], &reply),
            Ok(None) => self.outbox.push(id, Kind::End, &[], &Bytes::new()),
            Err(error) => {
                tracing::debug!(target: "slipring::rpc", %error, "failed");
                self.outbox.abandon(id);
                self.outbox.push(id, Kind::Failure, &[], &wire::encode_failure(&error));
            }
        }
    }
}

/// The duty to end one of the [`State::handlers`]. That happens when it is dropped.
#[derive(Debug)]
pub(super) struct Answer {
    pub(super) state: Arc<Mutex<State>>,
    pub(super) id: u16,
    /// Without one, the call was cancelled.
    pub(super) end: Option<Result<Option<Bytes>>>,
}

impl Answer {
    pub(super) async fn give(
        mut self,
        response: impl Future<Output = Result<Response>>,
        deadline: Option<Instant>,
    ) {
        let work = AssertUnwindSafe(self.work(response)).catch_unwind();
        let work = work.map(|result| result.unwrap_or_else(|payload| Err(panicked(&*payload))));
        let late = |_| Err(Error::after(ErrorKind::TimedOut, "the deadline passed"));
        self.end = Some(match deadline {
            Some(deadline) => timeout_at(deadline, work).await.unwrap_or_else(late),
            None => work.await,
        });
    }

    async fn work(
        &self,
        response: impl Future<Output = Result<Response>>,
    ) -> Result<Option<Bytes>> {
        let mut replies = match response.await? {
            Response::One(reply) => return Ok(Some(reply)),
            Response::Many(replies) => replies,
        };
        self.push(Kind::Begin, Bytes::new())?;
        loop {
            self.room().await;
            let Some(reply) = replies.next().await else { return Ok(None) };
            self.push(Kind::Item, reply.map_err(|error| Error::of_service(error.given().into()))?)?;
        }
    }

    fn push(&self, kind: Kind, body: Bytes) -> Result<()> {
        let mut state = lock(&self.state);
        let body = state.check_len(body)?;
        if let (Kind::Item, Some(handler)) = (kind, state.handlers.get_mut(&self.id)) {
            handler.credit -= wire::cost(&body);
        }
        let State { outbox, timings, .. } = &mut *state;
        timings.tell(self.id, outbox);
        outbox.push(self.id, kind, &[], &body);
        outbox.send(false);
        Ok(())
    }

    /// Waits until the stream's last reply is on its way, and another may follow.
    async fn room(&self) {
        tokio::task::coop::consume_budget().await;
        poll_fn(|cx| {
            let State { outbox, handlers, held_up, .. } = &mut *lock(&self.state);
            // Without its entry it has been aborted.
            let Some(handler) = handlers.get_mut(&self.id) else { return Poll::Pending };
            let is_held_up = outbox.is_full() || outbox.holds(self.id);
            if handler.credit > 0 && !is_held_up {
                return Poll::Ready(());
            } else if is_held_up && !held_up.contains(&self.id) {
                held_up.push(self.id);
            }
            handler.waker = Some(cx.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        if state.handlers.remove(&self.id).is_some() {
            state.end(self.id, self.end.take().unwrap_or_else(|| Err(cancelled())));
            let alone = state.handlers.is_empty();
            state.outbox.send(alone);
        }
    }
}
