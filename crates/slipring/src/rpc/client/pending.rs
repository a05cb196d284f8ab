//! A call that has been sent, as its caller holds it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use slipring_channel::runtime::{CallCounters, UnderWay};
use tokio::task::coop;
use tokio::time::Sleep;

use super::connection::{Connection, Entry, Outgoing, State};
use crate::rpc::wire::{self, Kind};
use crate::rpc::{Error, ErrorKind, Response, Result};

/// Dropping it cancels the call.
#[derive(Debug)]
pub(super) struct Pending {
    connection: Arc<Connection>,
    /// Absent once we have finished with the call.
    id: Option<u16>,
    deadline: Option<Pin<Box<Sleep>>>,
    /// What has been read of a stream since the server was last told.
    consumed: i64,
    counters: &'static CallCounters,
    under_way: Option<UnderWay>,
}

impl Pending {
    /// Sends a call, unless it would have to wait or go elsewhere.
    #[inline]
    pub(super) fn try_start(
        connection: Arc<Connection>,
        request: &mut Outgoing<'_>,
    ) -> Option<Result<Self>> {
        connection.places.try_acquire().ok()?.forget();
        Self::start_in_place(connection, request)
    }

    /// Sends a call when its turn comes, unless the connection has closed by then. `prepare` has the last word on it.
    pub(super) async fn start(
        connection: Arc<Connection>,
        request: &mut Outgoing<'_>,
        prepare: impl FnOnce(&Connection, &mut Outgoing<'_>) -> Result<()>,
    ) -> Option<Result<Self>> {
        let place = match connection.places.try_acquire() {
            Ok(place) => place,
            Err(_) => {
                let _queued = request.counters.queued.enter();
                connection.places.acquire().await.ok()?
            }
        };
        if let Err(error) = prepare(&connection, request) {
            return Some(Err(error));
        }
        place.forget();
        Self::start_in_place(connection, request)
    }

    #[inline]
    fn start_in_place(
        connection: Arc<Connection>,
        request: &mut Outgoing<'_>,
    ) -> Option<Result<Self>> {
        Some(connection.send(request)?.map(|id| {
            // Made first, so that the call is cancelled if the runtime has no timers and panics.
            let (counters, under_way) = (request.counters, Some(request.counters.start()));
            let mut pending =
                Self { connection, id: Some(id), deadline: None, consumed: 0, counters, under_way };
            pending.deadline =
                request.deadline.map(|deadline| Box::pin(tokio::time::sleep_until(deadline)));
            pending
        }))
    }

    /// Its connection and its number, until it has ended.
    pub(super) fn connection_and_id(&self) -> Option<(&Arc<Connection>, u16)> {
        Some((&self.connection, self.id?))
    }

    /// Waits for the single reply. `None` means that a stream has begun instead.
    #[inline]
    pub(super) fn poll_response(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>>> {
        self.poll_for(cx, |entry| entry.items.as_ref().map(|_| None))
    }

    /// Waits for the single reply, or for the start of the replies.
    pub(super) async fn response(mut self) -> Result<Response> {
        let reply = poll_fn(|cx| self.poll_response(cx)).await.map_err(Error::given)?;
        Ok(reply.map_or_else(|| Response::Many(self.boxed()), Response::One))
    }

    /// Waits until `take` finds something, or the call ends.
    #[inline]
    fn poll_for(
        &mut self,
        cx: &mut Context<'_>,
        take: impl Fn(&mut Entry) -> Option<Option<Bytes>>,
    ) -> Poll<Result<Option<Bytes>>> {
        let Some(id) = self.id else { return Poll::Ready(Ok(None)) };
        let mut state = self.connection.state();
        let entry = &mut state.calls[id.into()];
        if let Some(found) = take(entry) {
            if entry.items.as_ref().is_some_and(VecDeque::is_empty) {
                entry.reservation = None;
            }
            return Poll::Ready(Ok(found));
        } else if let Some(end) = entry.end.take() {
            state.calls.remove(id.into());
            drop(state);
            (self.id, self.under_way) = (None, None);
            self.connection.places.add_permits(1);
            if end.is_err() {
                self.counters.count_error();
            }
            return Poll::Ready(end);
        }
        let _old_waker = entry.waker.replace(cx.waker().clone());
        if state.has_offers {
            state.outbox.call_task();
        }
        drop(state);
        let Some(deadline) = &mut self.deadline else { return Poll::Pending };
        ready!(deadline.as_mut().poll(cx));
        self.abandon();
        self.counters.count_error();
        Poll::Ready(Err(Error::after(ErrorKind::TimedOut, "the deadline passed")))
    }

    fn abandon(&mut self) {
        let Some(id) = self.id.take() else { return };
        self.under_way = None;
        let mut state = self.connection.state();
        let State { outbox, calls, .. } = &mut *state;
        let entry = &mut calls[id.into()];
        if entry.end.is_some() {
            calls.remove(id.into());
            drop(state);
            return self.connection.places.add_permits(1);
        }
        entry.abandoned = true;
        let (waker, sender) = (entry.waker.take(), entry.take_senders_waker());
        outbox.abandon(id);
        outbox.push(id, Kind::Cancel, &[], &Bytes::new());
        outbox.send(false);
        drop(state);
        drop(waker);
        sender.into_iter().for_each(Waker::wake);
    }

    /// Lets the server send more, once enough has been read.
    fn note_read(&mut self, item: &[u8]) {
        self.consumed += wire::cost(item);
        let Some(id) = self.id.filter(|_| self.consumed >= wire::STREAM_WINDOW / 4) else { return };
        let State { outbox, calls, .. } = &mut *self.connection.state();
        if calls[id.into()].end.is_none() {
            calls[id.into()].credit += self.consumed;
            outbox.push(id, Kind::Credit, &[&(self.consumed as u32).to_le_bytes()], &Bytes::new());
            outbox.send(true);
        }
        self.consumed = 0;
    }
}

impl Stream for Pending {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let budget = ready!(coop::poll_proceed(cx));
        let next = ready!(self.poll_for(cx, |entry| entry.items.as_mut()?.pop_front().map(Some)));
        budget.made_progress();
        next.iter().flatten().for_each(|item| self.note_read(item));
        Poll::Ready(next.map_err(Error::given).transpose())
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        if self.id.is_some() {
            self.abandon();
        }
    }
}
