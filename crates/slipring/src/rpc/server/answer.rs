//! What a connection shares with its handlers, and how they answer.

use std::any::Any;
use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use futures_util::future::{AbortHandle, maybe_done};
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::backlog::Backlog;
use super::timing::Timings;
use crate::lock;
use crate::rpc::memory::{Account, Lease};
use crate::rpc::outbox::{Outbox, Parcel};
use crate::rpc::text::printable;
use crate::rpc::wire::{self, Kind};
use crate::rpc::{Error, ErrorKind, Response, Result};

pub(super) fn panicked(payload: &(dyn Any + Send)) -> Error {
    let text = payload
        .downcast_ref::<&str>()
        .copied()
        .or(payload.downcast_ref::<String>().map(|text| &**text));
    tracing::warn!(target: "slipring::rpc", panic = text.map(printable), "a handler panicked");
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
    /// It waits for credit, or for the outbox.
    pub(super) waker: Option<Waker>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) outbox: Outbox,
    pub(super) account: Arc<Account>,
    pub(super) backlog: Backlog,
    pub(super) handlers: BTreeMap<u16, Handler>,
    /// Handlers that wait for the outbox.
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

    /// Adds a reply to the outbox. One that stays there for a while counts against the budget.
    #[inline]
    fn push_reply(&mut self, id: u16, kind: Kind, reply: Bytes) {
        let len = reply.len();
        if len <= wire::SHORT_BYTES || len <= wire::FRAME_BYTES && !self.outbox.is_full() {
            return self.outbox.push(id, kind, &[], &reply);
        }
        let lease = Some(self.account.lease_at_once(len));
        let parcel = Parcel { id, kind, prefix: Vec::new(), rest: reply, lease };
        if len > wire::UNOFFERED_BYTES {
            self.outbox.offer(parcel);
        } else {
            self.outbox.queue(parcel);
        }
    }

    /// Ends a call: with its single reply, as a stream that is complete, or with a failure.
    #[inline]
    pub(super) fn end(&mut self, id: u16, end: Result<Option<Bytes>>) {
        self.timings.tell(id, &mut self.outbox);
        match end.and_then(|reply| reply.map(|reply| self.check_len(reply)).transpose()) {
            Ok(Some(reply)) => self.push_reply(id, Kind::Reply, reply),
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
    pub(super) account: Arc<Account>,
    pub(super) id: u16,
    /// For the request, which the handler may hold to its end.
    pub(super) lease: Option<Box<Lease>>,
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

    /// Any poll of a handler may give a reply of any size. So `work` is not polled while the connection is
    /// overdrawn, until `release` ends.
    async fn within_budget<T>(
        &self,
        work: impl Future<Output = T>,
        release: impl Future<Output = ()>,
    ) -> T {
        let (mut work, mut release) = (pin!(work), pin!(maybe_done(release)));
        poll_fn(|cx| {
            if self.account.is_overdrawn()
                && release.as_mut().poll(cx).is_pending()
                && self.hold_up(cx)
            {
                return Poll::Pending;
            }
            work.as_mut().poll(cx)
        })
        .await
    }

    /// Has the task woken when the connection is no longer overdrawn. Returns whether it still is.
    #[cold]
    fn hold_up(&self, cx: &Context<'_>) -> bool {
        let State { account, handlers, held_up, .. } = &mut *lock(&self.state);
        let is_overdrawn = account.is_overdrawn();
        if is_overdrawn && let Some(handler) = handlers.get_mut(&self.id) {
            handler.waker = Some(cx.waker().clone());
            if !held_up.contains(&self.id) {
                held_up.push(self.id);
            }
        }
        is_overdrawn
    }

    async fn work(
        &self,
        response: impl Future<Output = Result<Response>>,
    ) -> Result<Option<Bytes>> {
        // The call may have a place in a limit, which this client must not keep from others.
        let is_in_the_way = async {
            let backlog = lock(&self.state).backlog.clone();
            Box::pin(backlog.has_waiter()).await;
        };
        let mut replies = match self.within_budget(response, is_in_the_way).await? {
            Response::One(reply) => return Ok(Some(reply)),
            Response::Many(replies) => replies,
        };
        self.push(Kind::Begin, Bytes::new())?;
        loop {
            self.room().await;
            let Some(reply) = self.within_budget(replies.next(), pending()).await else {
                return Ok(None);
            };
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
        state.push_reply(self.id, kind, body);
        state.outbox.send(false);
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
        self.lease = None;
        let mut state = lock(&self.state);
        if state.handlers.remove(&self.id).is_some() {
            state.end(self.id, self.end.take().unwrap_or_else(|| Err(cancelled())));
            let alone = state.handlers.is_empty();
            state.outbox.send(alone);
        }
    }
}
