//! Handing one connection's calls to its service.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::{self, AbortHandle, Abortable};
use slipring_channel::runtime::{CallCounters, Counted, MethodCounters};
use tokio::task::coop;
use tokio::time::Instant;
use tower_service::Service;
use tracing::Instrument;

use super::BoxError;
use super::answer::{Answer, Handler, State, panicked};
use super::backlog::Waiter;
use super::extras::StartedExtra;
use super::pacer::Pacer;
use super::timing::Timings;
use crate::rpc::lock::{Locked, lock};
use crate::rpc::memory::{ConnectionUsage, Reservation};
use crate::rpc::trace::{self, clock};
use crate::rpc::wire::{self, Kind};
use crate::rpc::{Error, ErrorKind, Request, Response, Result};

/// A call that has come whole.
pub(super) struct Arrival {
    pub(super) id: u16,
    pub(super) request: Request,
    /// It must be dropped before the call ends, since the client then uses that part of its window again.
    pub(super) reservation: Option<Box<Reservation>>,
}

/// What a call keeps from its start to its end.
struct Started {
    id: u16,
    reservation: Option<Box<Reservation>>,
    deadline: Option<Instant>,
    counters: &'static CallCounters,
    extra: Option<StartedExtra>,
}

pub(super) struct Dispatcher<S: Service<Request>> {
    state: Arc<Mutex<State>>,
    usage: Arc<ConnectionUsage>,
    service: S,
    /// Calls that the service or the outbox is not yet ready for.
    waiting: VecDeque<(Arrival, Counted)>,
    /// Whether the outbox could take more replies when we last looked.
    has_room: bool,
    /// A call is waiting because the outbox was full, or the connection overdrawn.
    is_held_back: bool,
    /// Present while the service is what they wait for.
    waiter: Option<Waiter>,
    /// Why the service takes no more calls.
    failure: Option<Error>,
    /// Room for a call's future. It is used again unless the call moves to a task.
    room: Pin<Box<Option<S::Future>>>,
    pacer: Pacer,
    /// Of sampled calls that have not started.
    timings: Timings,
    peer_addr: SocketAddr,
    /// A task has been spawned since this was last cleared.
    pub(super) spawned: bool,
}

fn service_error(error: impl Into<BoxError>) -> Error {
    Error::of_service(error.into())
}

impl<S> Dispatcher<S>
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send + 'static> + Clone,
{
    pub(super) fn new(
        state: Arc<Mutex<State>>,
        usage: Arc<ConnectionUsage>,
        service: S,
        peer_addr: SocketAddr,
    ) -> Self {
        let (waiting, waiter, failure, pacer, timings, spawned) = Default::default();
        let room = Box::pin(None);
        Self {
            state,
            usage,
            service,
            waiting,
            has_room: true,
            is_held_back: false,
            waiter,
            failure,
            room,
            pacer,
            timings,
            peer_addr,
            spawned,
        }
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Notes whether the outbox can take more replies. Returns whether that lets a waiting call start.
    #[inline]
    pub(super) fn note_room(&mut self, has_room: bool) -> bool {
        self.has_room = has_room;
        has_room && std::mem::take(&mut self.is_held_back)
    }

    /// More has come from the client.
    #[inline]
    pub(super) fn note_read(&mut self) {
        self.pacer.first_reading = None;
    }

    /// The earliest time at which we know that all that has been read was here. So the wait behind handlers
    /// from the same read counts as queueing, though no read is timed.
    fn arrival(&mut self) -> u64 {
        clock::at(*self.pacer.first_reading.get_or_insert_with(std::time::Instant::now))
    }

    /// The client wants the times of its next call with this number.
    pub(super) fn note_asked(&mut self, id: u16, sent: u64) {
        let arrived = self.arrival();
        self.timings.note_asked(id, sent, arrived);
    }

    /// Notes that a call waits no longer. Returns whether it is sampled.
    #[inline]
    pub(super) fn end_wait(&mut self, id: u16) -> bool {
        let is_sampled = self.timings.has(id);
        if is_sampled {
            self.timings.note_started(id, &mut lock(&self.state).timings);
        }
        is_sampled
    }

    /// Starts a call, or keeps it until its turn.
    #[inline]
    pub(super) fn submit(&mut self, call: Arrival, cx: &mut Context<'_>) -> io::Result<()> {
        let id = call.id;
        if self.timings.has(id) {
            let arrived = self.arrival();
            self.timings.note_whole(id, arrived);
        }
        if self.waiting.is_empty() && self.may_start(cx) {
            return self.start(call, cx);
        }
        let queued = MethodCounters::find(&call.request.method).server.queued.enter();
        self.waiting.push_back((call, queued));
        Ok(())
    }

    pub(super) fn start_waiting(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while !self.waiting.is_empty()
            && self.may_start(cx)
            && let Some((call, _)) = self.waiting.pop_front()
        {
            self.start(call, cx)?;
        }
        Ok(())
    }

    /// Drops a call that has not started. Returns whether there was one.
    pub(super) fn withdraw(&mut self, id: u16) -> bool {
        let place = self.waiting.iter().position(|(waiting, _)| waiting.id == id);
        let found = place.and_then(|index| self.waiting.remove(index)).is_some();
        if found && self.waiting.is_empty() {
            self.give_up_place();
        }
        found
    }

    /// Asking a service whether it is ready can reserve a place in a limit that all connections share.
    fn give_up_place(&mut self) {
        self.service = self.service.clone();
        self.waiter = None;
    }

    /// Whether the service is ready or has failed. If not, the task will be woken: by the service, by the
    /// outbox, or when its budget is spent, by its next read or write.
    #[inline]
    fn may_start(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.has_room || self.usage.is_overdrawn() {
            if !std::mem::replace(&mut self.is_held_back, true) {
                self.give_up_place();
            }
            return false;
        } else if !coop::has_budget_remaining() || self.failure.is_some() {
            return self.failure.is_some();
        }
        let readiness = catch_unwind(AssertUnwindSafe(|| self.service.poll_ready(cx)));
        if !matches!(readiness, Ok(Poll::Pending)) {
            self.waiter = None;
        } else if self.waiter.is_none() {
            let backlog = lock(&self.state).backlog.clone();
            self.waiter = Some(backlog.join());
        }
        self.failure = Some(match readiness {
            Ok(Poll::Pending) => return false,
            Ok(Poll::Ready(Ok(()))) => return true,
            Ok(Poll::Ready(Err(error))) => Error::before(ErrorKind::Failed, error.into()),
            Err(payload) => Error::before(ErrorKind::Panicked, panicked(&*payload)),
        });
        // By tower's rules it is now of no use. The client's next connection gets another clone.
        lock(&self.state).outbox.push(0, Kind::GoAway, &[], &Bytes::new());
        true
    }

    #[inline]
    fn start(&mut self, call: Arrival, cx: &mut Context<'_>) -> io::Result<()> {
        let Arrival { id, request, reservation } = call;
        let span =
            tracing::debug_span!(target: "slipring::rpc", "answer", method = request.method());
        let (_entered, deadline) = (span.enter(), request.call.deadline);
        let is_sampled = self.end_wait(id);
        let counters = &MethodCounters::find(&request.method).server;
        let extra = request.call.extra.clone().map(StartedExtra);
        let call = Started { id, reservation, deadline, counters, extra };
        if let Some(failure) = self.failure.clone() {
            return self.end_in_place(call, Err(failure));
        } else if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.give_up_place();
            let why = "the deadline passed before the call could start";
            return self.end_in_place(call, Err(Error::before(ErrorKind::TimedOut, why)));
        }
        let Self { service, room, pacer, peer_addr, .. } = self;
        let timed = pacer.should_time(is_sampled).then(|| {
            let (method, peer_addr) = (request.method.clone(), &*peer_addr);
            move |time| trace::note_section(&method, *peer_addr, time)
        });
        let mut has_started = false;
        let polled = catch_unwind(AssertUnwindSafe(|| {
            pacer.run(cx, timed, |cx, in_place| {
                has_started = in_place;
                room.set(Some(service.call(request)));
                let future = room.as_mut().as_pin_mut().filter(|_| in_place);
                let polled = future.map_or(Poll::Pending, |future| future.poll(cx));
                if polled.is_ready() {
                    room.set(None);
                }
                polled.map_err(service_error)
            })
        }));
        let end = match polled {
            Ok(Poll::Ready(Ok(Response::One(reply)))) if call.extra.is_none() => Ok(Some(reply)),
            Ok(Poll::Ready(Err(error))) => Err(error),
            Ok(Poll::Ready(response)) => return self.spawn(call, future::ready(response), true),
            Ok(Poll::Pending) => {
                let mut room = std::mem::replace(&mut self.room, Box::pin(None));
                let response = async move {
                    room.as_mut().as_pin_mut().expect("it is pending").await.map_err(service_error)
                };
                return self.spawn(call, response, has_started);
            }
            Err(payload) => {
                self.room.set(None);
                Err(panicked(&*payload))
            }
        };
        self.end_in_place(call, end)
    }

    #[inline]
    fn end_in_place(&mut self, call: Started, end: Result<Option<Bytes>>) -> io::Result<()> {
        drop((call.reservation, call.counters.start()));
        if self.end(call.id, end)? {
            call.counters.count_error();
        }
        Ok(())
    }

    /// The state, if no call is using the number `id`.
    #[inline]
    fn claim(&self, id: u16) -> io::Result<Locked<'_, State>> {
        let state = lock(&self.state);
        if state.handlers.contains_key(&id) || state.outbox.holds(id) {
            return Err(wire::broken("two calls have one number"));
        }
        Ok(state)
    }

    /// Ends a call that has no task. Returns whether it has failed.
    #[inline]
    pub(super) fn end(&mut self, id: u16, end: Result<Option<Bytes>>) -> io::Result<bool> {
        let mut state = self.claim(id)?;
        let has_failed = state.end(id, &end);
        state.outbox.send(false);
        let is_full = state.outbox.is_full();
        drop(state);
        self.has_room = !is_full;
        Ok(has_failed)
    }

    fn spawn(
        &mut self,
        Started { id, reservation, deadline, counters, extra }: Started,
        response: impl Future<Output = Result<Response>> + Send + 'static,
        has_started: bool,
    ) -> io::Result<()> {
        let (abort, registration) = AbortHandle::new_pair();
        self.claim(id)?.add_handler(
            id,
            Handler { abort, credit: wire::STREAM_WINDOW, waker: None, failure: None },
        );
        let answer = Answer {
            state: self.state.clone(),
            usage: self.usage.clone(),
            id,
            reservation,
            end: None,
            counters,
            _under_way: counters.start(),
        };
        let response = async move {
            match extra {
                Some(extra) => extra.complete(response).await,
                None => response.await,
            }
        };
        tokio::spawn(
            Abortable::new(answer.give(response, has_started, deadline), registration)
                .in_current_span(),
        );
        self.spawned = true;
        Ok(())
    }
}
