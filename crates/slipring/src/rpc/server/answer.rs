//! What a connection shares with its handlers, and how they answer.

use std::any::Any;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use futures_util::future::AbortHandle;
use futures_util::{FutureExt, StreamExt};
use slipring_channel::runtime::{CallCounters, Counted, DeferDrops, FULL_CONNECTIONS, UnderWay};
use tokio::time::{Instant, timeout_at};

use super::backlog::Backlog;
use super::timing::Timings;
use crate::rpc::lock::lock;
use crate::rpc::memory::{ConnectionUsage, Reservation};
use crate::rpc::outbox::{Outbox, Parcel};
use crate::rpc::text::printable;
use crate::rpc::wire::{self, Kind};
use crate::rpc::{Error, ErrorKind, Response, Result, upload};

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
    /// Why it was aborted, unless the client asked for that.
    pub(super) failure: Option<Error>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) outbox: Outbox,
    pub(super) usage: Arc<ConnectionUsage>,
    pub(super) backlog: Backlog,
    pub(super) handlers: BTreeMap<u16, Handler>,
    pub(super) max_calls: u16,
    /// Present while there are that many handlers.
    pub(super) full: Option<Counted>,
    /// The calls that have a stream of requests, from their arrival to their end.
    pub(super) uploads: BTreeMap<u16, Arc<upload::Queue>>,
    /// Handlers that wait for the outbox.
    pub(super) held_up: Vec<u16>,
    /// Of sampled calls that have started, until their answers begin.
    pub(super) timings: Timings,
    pub(super) max_message_bytes: usize,
}

impl State {
    pub(super) fn add_handler(&mut self, id: u16, handler: Handler) {
        self.handlers.insert(id, handler);
        self.full =
            (self.handlers.len() == usize::from(self.max_calls)).then(|| FULL_CONNECTIONS.enter());
    }

    fn check_len(&self, reply: &Bytes) -> Result<()> {
        let checked = wire::check_len("reply", reply.len(), self.max_message_bytes);
        checked.map_err(|why| Error::after(ErrorKind::TooLong, why))
    }

    /// Adds a reply to the outbox. One that stays there for a while counts against the budget.
    #[inline]
    fn push_reply(&mut self, id: u16, kind: Kind, reply: &Bytes) {
        let len = reply.len();
        if len <= wire::SHORT_BYTES || len <= wire::FRAME_BYTES && !self.outbox.is_full() {
            return self.outbox.push(id, kind, &[], reply);
        }
        let reservation = Some(self.usage.reserve_at_once(len));
        let parcel = Parcel { id, kind, prefix: Vec::new(), rest: reply.clone(), reservation };
        if self.usage.is_overdrawn() {
            // It watches whether the client reads.
            self.outbox.call_task();
        }
        if len > wire::UNOFFERED_BYTES {
            self.outbox.offer(parcel);
        } else {
            self.outbox.queue(parcel);
        }
    }

    /// Ends a call: with its single reply, as a stream that is complete, or with a failure. Returns whether it has failed.
    ///
    /// The caller keeps the reply, which may have a destructor of the user's, until the state is unlocked.
    #[inline]
    pub(super) fn end(&mut self, id: u16, end: &Result<Option<Bytes>>) -> bool {
        self.timings.tell(id, &mut self.outbox);
        if !self.uploads.is_empty()
            && let Some(queue) = self.uploads.remove(&id)
        {
            queue.end(Err(Error::after(ErrorKind::Failed, "the call has ended")));
        }
        match end {
            Ok(Some(reply)) => match self.check_len(reply) {
                Ok(()) => self.push_reply(id, Kind::Reply, reply),
                Err(error) => return self.push_failure(id, &error),
            },
            Ok(None) => self.outbox.push(id, Kind::End, &[], &Bytes::new()),
            Err(error) => return self.push_failure(id, error),
        }
        false
    }

    fn push_failure(&mut self, id: u16, error: &Error) -> bool {
        tracing::debug!(target: "slipring::rpc", %error, "failed");
        self.outbox.abandon(id);
        self.outbox.push(id, Kind::Failure, &[], &wire::encode_failure(error));
        true
    }

    /// Fails the calls whose replies overdraw the connection by more than the longest message.
    pub(super) fn drop_unread_replies(&mut self) {
        let why = "the server dropped the reply, since it is short of memory and the client stopped reading";
        for id in self.outbox.overdrafts_beyond(self.max_message_bytes) {
            let error = Error::after(ErrorKind::TimedOut, why);
            if let Some(handler) = self.handlers.get_mut(&id) {
                handler.failure = Some(error);
                let abort = handler.abort.clone();
                DeferDrops::outside(move || abort.abort());
            } else {
                self.end(id, &Err(error));
            }
        }
    }
}

/// The duty to end one of the [`State::handlers`]. That happens when it is dropped.
#[derive(Debug)]
pub(super) struct Answer {
    pub(super) state: Arc<Mutex<State>>,
    pub(super) usage: Arc<ConnectionUsage>,
    pub(super) id: u16,
    /// For the request, which the handler may hold to its end.
    pub(super) reservation: Option<Box<Reservation>>,
    /// Without one, the call was cancelled.
    pub(super) end: Option<Result<Option<Bytes>>>,
    pub(super) counters: &'static CallCounters,
    pub(super) _under_way: UnderWay,
}

impl Answer {
    pub(super) async fn give(
        mut self,
        response: impl Future<Output = Result<Response>>,
        has_started: bool,
        deadline: Option<Instant>,
    ) {
        let work = AssertUnwindSafe(self.work(response, has_started)).catch_unwind();
        let work = work.map(|result| result.unwrap_or_else(|payload| Err(panicked(&*payload))));
        let late = |_| Err(Error::after(ErrorKind::TimedOut, "the deadline passed"));
        self.end = Some(match deadline {
            Some(deadline) => timeout_at(deadline, work).await.unwrap_or_else(late),
            None => work.await,
        });
    }

    /// Waits until the connection is not overdrawn. That is only for a handler that has never been polled: any
    /// other may hold a lock that other clients' handlers need.
    async fn wait_to_start(&self) {
        let backlog = lock(&self.state).backlog.clone();
        let repaid = poll_fn(|cx| if self.hold_up(cx) { Poll::Pending } else { Poll::Ready(()) });
        tokio::select! {
            () = repaid => {}
            // The call may have a place in a limit, which this client must not keep from others.
            () = backlog.has_waiter() => {}
        }
    }

    /// Has the task woken when the connection is no longer overdrawn. Returns whether it still is.
    #[cold]
    fn hold_up(&self, cx: &Context<'_>) -> bool {
        let State { usage, handlers, held_up, .. } = &mut *lock(&self.state);
        let is_overdrawn = usage.is_overdrawn();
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
        has_started: bool,
    ) -> Result<Option<Bytes>> {
        if !has_started && self.usage.is_overdrawn() {
            Box::pin(self.wait_to_start()).await;
        }
        let mut replies = match response.await? {
            Response::One(reply) => return Ok(Some(reply)),
            Response::Many(replies) => replies,
        };
        self.push(Kind::Begin, &Bytes::new())?;
        loop {
            self.room().await;
            let Some(reply) = replies.next().await else {
                return Ok(None);
            };
            self.push(
                Kind::Item,
                &reply.map_err(|error| Error::of_service(error.given().into()))?,
            )?;
        }
    }

    fn push(&self, kind: Kind, body: &Bytes) -> Result<()> {
        let mut state = lock(&self.state);
        state.check_len(body)?;
        if let (Kind::Item, Some(handler)) = (kind, state.handlers.get_mut(&self.id)) {
            handler.credit -= wire::cost(body);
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
            let State { outbox, usage, handlers, held_up, .. } = &mut *lock(&self.state);
            // Without its entry it has been aborted.
            let Some(handler) = handlers.get_mut(&self.id) else { return Poll::Pending };
            let is_held_up = outbox.is_full() || outbox.holds(self.id) || usage.is_overdrawn();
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
        self.reservation = None;
        let was_cancelled = self.end.is_none();
        let end = self.end.take().unwrap_or_else(|| Err(cancelled()));
        let mut state = lock(&self.state);
        if let Some(handler) = state.handlers.remove(&self.id) {
            state.full = None;
            let has_failed = match handler.failure {
                Some(failure) => state.end(self.id, &Err(failure)),
                None => state.end(self.id, &end) && !was_cancelled,
            };
            if has_failed {
                self.counters.count_error();
            }
            let alone = state.handlers.is_empty();
            state.outbox.send(alone);
        }
    }
}
