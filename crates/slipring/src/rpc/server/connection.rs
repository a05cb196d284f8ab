//! The task that reads one client's calls and starts them.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{AbortHandle, Abortable};
use futures_util::{TryFutureExt, future};
use tokio::io::AsyncWriteExt;
use tokio::task::coop;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower_service::Service;
use tracing::Instrument;

use super::BoxError;
use super::answer::{Answer, Handler, State, cancelled, panicked};
use crate::rpc::inbox::{Inbox, Message};
use crate::rpc::outbox::Outbox;
use crate::rpc::wire::{self, Hello, Kind};
use crate::rpc::{Call, Error, ErrorKind, Request, Response, Result};
use crate::{Stream, lock};

/// A call that keeps the connection's task for this long sends the next ones to tasks of their own.
const SLOW: Duration = Duration::from_micros(20);
const SPAWNS_AFTER_SLOW: u32 = 256;
/// Time in handlers costs one unit of tokio's cooperative budget for each of these.
const BUDGET_UNIT: Duration = Duration::from_micros(4);

#[derive(Debug, Clone)]
pub(super) struct Terms {
    pub(super) max_calls: u16,
    pub(super) max_message_bytes: usize,
    /// For the client's greeting.
    pub(super) patience: Duration,
    pub(super) draining: CancellationToken,
}

pub(super) async fn serve<S>(stream: Stream, service: S, terms: Terms)
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send + 'static> + Clone,
{
    let Terms { max_calls, max_message_bytes, patience, draining } = terms;
    let (peer_addr, (reader, mut writer)) = (stream.about().peer_addr, stream.into_split());
    let served = async {
        let mut inbox = Inbox::new(reader, max_message_bytes);
        writer.write_all(&Hello { max_calls, max_message_bytes }.frame()).await?;
        let hello = tokio::time::timeout(patience, inbox.hello()).await??;
        inbox.max_calls = max_calls;
        let state = State {
            outbox: Outbox::new(writer),
            handlers: BTreeMap::new(),
            held_up: Vec::new(),
            max_message_bytes: max_message_bytes.min(hello.max_message_bytes),
        };
        let state = Arc::new(Mutex::new(state));
        let mut connection = Connection {
            state,
            inbox,
            service,
            peer_addr,
            waiting: VecDeque::new(),
            spawns: 0,
            unpaid: Duration::ZERO,
            failure: None,
        };
        let mut draining = pin!(future::maybe_done(draining.cancelled()));
        poll_fn(|cx| {
            if draining.as_mut().output_mut().is_none() && draining.as_mut().poll(cx).is_ready() {
                lock(&connection.state).outbox.push(0, Kind::GoAway, &[], &Bytes::new());
            }
            connection.poll(cx)
        })
        .await
    };
    let error = served.await.err().map(tracing::field::display);
    tracing::debug!(target: "slipring::rpc", error, "closed");
}

/// Dropping it cancels its calls.
struct Connection<S> {
    state: Arc<Mutex<State>>,
    inbox: Inbox,
    service: S,
    peer_addr: SocketAddr,
    /// Calls that the service is not yet ready for.
    waiting: VecDeque<(u16, Request)>,
    /// How many more calls get their own task from the start.
    spawns: u32,
    /// Time in handlers that has not been charged to the budget.
    unpaid: Duration,
    /// Why the service takes no more calls.
    failure: Option<Error>,
}

impl<S> Connection<S>
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send + 'static> + Clone,
{
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            lock(&self.state).outbox.attend(cx.waker());
            let mut now = std::time::Instant::now();
            self.start_waiting(cx, &mut now)?;
            while let Some(message) = self.inbox.next()? {
                self.take(message, cx, &mut now)?;
            }
            let (more, is_full) = self.flush()?;
            // A client that does not read gets no more answers. An honest one reads whatever we do.
            match if is_full { Poll::Pending } else { self.inbox.poll_fill(cx)? } {
                Poll::Ready(false) => return Poll::Ready(Ok(())),
                Poll::Pending if !more => return Poll::Pending,
                _ => {}
            }
        }
    }

    /// Returns whether to call again at once, and whether the outbox is full.
    fn flush(&mut self) -> io::Result<(bool, bool)> {
        let mut state = lock(&self.state);
        let State { outbox, handlers, held_up, .. } = &mut *state;
        let (more, is_full) = (outbox.flush()?, outbox.is_full());
        let freed = held_up.extract_if(.., |id| !is_full && !outbox.holds(*id));
        let woken = Vec::from_iter(freed.filter_map(|id| handlers.get_mut(&id)?.waker.take()));
        drop(state);
        woken.into_iter().for_each(Waker::wake);
        Ok((more, is_full))
    }

    #[inline]
    fn take(
        &mut self,
        message: Message,
        cx: &mut Context<'_>,
        now: &mut std::time::Instant,
    ) -> io::Result<()> {
        let Message { id, kind, body } = message;
        match kind {
            Kind::Call if self.waiting.len() < usize::from(self.inbox.max_calls) => {
                let (timeout, method, body) =
                    wire::decode_call(body).ok_or_else(|| wire::broken("a call is malformed"))?;
                let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                let call = Call { deadline, peer_addr: Some(self.peer_addr) };
                self.waiting.push_back((id, Request { method, body, call }));
                self.start_waiting(cx, now)
            }
            Kind::Cancel => self.cancel(id),
            Kind::Credit => {
                let more =
                    body[..].try_into().map_err(|_| wire::broken("a credit is malformed"))?;
                let waker = lock(&self.state).handlers.get_mut(&id).and_then(|handler| {
                    handler.credit = wire::STREAM_WINDOW
                        .min(handler.credit + i64::from(u32::from_le_bytes(more)));
                    handler.waker.take()
                });
                waker.into_iter().for_each(Waker::wake);
                Ok(())
            }
            _ => Err(wire::broken("it sent a frame out of turn")),
        }
    }

    /// Asking a service whether it is ready can reserve a place in a limit that all connections share.
    fn give_up_place(&mut self) {
        self.service = self.service.clone();
    }

    /// A call that has ended meanwhile is left alone.
    fn cancel(&mut self, id: u16) -> io::Result<()> {
        let place = self.waiting.iter().position(|waiting| waiting.0 == id);
        let waited = place.and_then(|index| self.waiting.remove(index)).is_some();
        if waited && self.waiting.is_empty() {
            self.give_up_place();
        }
        if waited || self.inbox.forget(id) {
            return self.end(id, Err(cancelled()));
        }
        let mut state = lock(&self.state);
        if let Some(abort) = state.handlers.get(&id).map(|handler| handler.abort.clone()) {
            drop(state);
            abort.abort();
        } else if state.outbox.holds(id) {
            state.end(id, Err(cancelled()));
        }
        Ok(())
    }

    #[inline]
    fn start_waiting(
        &mut self,
        cx: &mut Context<'_>,
        now: &mut std::time::Instant,
    ) -> io::Result<()> {
        // When the budget is spent, the next read or write has the task woken.
        while !self.waiting.is_empty()
            && coop::has_budget_remaining()
            && self.poll_service(cx).is_ready()
            && let Some((id, request)) = self.waiting.pop_front()
        {
            match &self.failure {
                Some(failure) => self.end(id, Err(failure.clone()))?,
                None => self.start(id, request, cx)?,
            }
            let started = std::mem::replace(now, std::time::Instant::now());
            self.charge(*now - started, cx);
        }
        Ok(())
    }

    #[inline]
    fn charge(&mut self, time: Duration, cx: &mut Context<'_>) {
        self.spawns = if time >= SLOW { SPAWNS_AFTER_SLOW } else { self.spawns.saturating_sub(1) };
        self.unpaid += time;
        while self.unpaid >= BUDGET_UNIT {
            let paid = coop::poll_proceed(cx).map(|unit| unit.made_progress()).is_ready();
            self.unpaid = if paid { self.unpaid - BUDGET_UNIT } else { Duration::ZERO };
        }
    }

    /// Waits until the service is ready, or has failed.
    #[inline]
    fn poll_service(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.failure.is_some() {
            return Poll::Ready(());
        }
        let failure = match catch_unwind(AssertUnwindSafe(|| self.service.poll_ready(cx))) {
            Ok(Poll::Pending) => return Poll::Pending,
            Ok(Poll::Ready(Ok(()))) => return Poll::Ready(()),
            Ok(Poll::Ready(Err(error))) => Error::before(ErrorKind::Failed, error.into()),
            Err(payload) => Error::before(ErrorKind::Panicked, panicked(&*payload)),
        };
        // By tower's rules it is now of no use. The client's next connection gets another clone.
        self.failure = Some(failure);
        lock(&self.state).outbox.push(0, Kind::GoAway, &[], &Bytes::new());
        Poll::Ready(())
    }

    #[inline]
    fn start(&mut self, id: u16, request: Request, cx: &mut Context<'_>) -> io::Result<()> {
        let span =
            tracing::debug_span!(target: "slipring::rpc", "answer", method = request.method());
        let (_entered, deadline) = (span.enter(), request.call.deadline);
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.give_up_place();
            return self.end(
                id,
                Err(Error::before(
                    ErrorKind::TimedOut,
                    "the deadline passed before the call could start",
                )),
            );
        }
        let begun = catch_unwind(AssertUnwindSafe(|| {
            let mut response = Box::pin(
                self.service.call(request).map_err(|error| Error::of_service(error.into())),
            );
            (if self.spawns == 0 { response.as_mut().poll(cx) } else { Poll::Pending }, response)
        }));
        match begun {
            Ok((Poll::Ready(Ok(Response::One(reply))), _)) => self.end(id, Ok(Some(reply))),
            Ok((Poll::Ready(Err(error)), _)) => self.end(id, Err(error)),
            Ok((Poll::Ready(many), _)) => self.spawn(id, future::ready(many), deadline),
            Ok((Poll::Pending, response)) => self.spawn(id, response, deadline),
            Err(payload) => self.end(id, Err(panicked(&*payload))),
        }
    }

    /// The state, if no call is using the number `id`.
    #[inline]
    fn claim(&self, id: u16) -> io::Result<MutexGuard<'_, State>> {
        let is_free = |state: &MutexGuard<'_, State>| {
            !state.handlers.contains_key(&id) && !state.outbox.holds(id)
        };
        Some(lock(&self.state))
            .filter(is_free)
            .ok_or_else(|| wire::broken("two calls have one number"))
    }

    #[inline]
    fn end(&self, id: u16, end: Result<Option<Bytes>>) -> io::Result<()> {
        let mut state = self.claim(id)?;
        state.end(id, end);
        state.outbox.send(false);
        Ok(())
    }

    fn spawn(
        &self,
        id: u16,
        response: impl Future<Output = Result<Response>> + Send + 'static,
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        let (abort, registration) = AbortHandle::new_pair();
        self.claim(id)?
            .handlers
            .insert(id, Handler { abort, credit: wire::STREAM_WINDOW, waker: None });
        let answer = Answer { state: self.state.clone(), id, end: None };
        tokio::spawn(
            Abortable::new(answer.give(response, deadline), registration).in_current_span(),
        );
        Ok(())
    }
}

impl<S> Drop for Connection<S> {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.outbox.close();
        let handlers = std::mem::take(&mut state.handlers);
        drop(state);
        handlers.values().for_each(|handler| handler.abort.abort());
    }
}
