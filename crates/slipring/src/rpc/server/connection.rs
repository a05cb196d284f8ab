//! The task that reads one client's frames.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use super::BoxError;
use super::answer::{State, cancelled};
use super::backlog::Backlog;
use super::dispatch::{Arrival, Dispatcher};
use super::extras;
use super::timing::Timings;
use crate::Stream;
use crate::rpc::call::ConnectionState;
use crate::rpc::inbox::{Inbox, Message, Origin};
use crate::rpc::lock::lock;
use crate::rpc::memory::{ConnectionUsage, MemoryLimits};
use crate::rpc::outbox::Outbox;
use crate::rpc::stall::StallTimer;
use crate::rpc::text::{is_printable, printable};
use crate::rpc::wire::{self, Hello, Kind};
use crate::rpc::{Call, Error, ErrorKind, Request, Response};

#[derive(Debug, Clone)]
pub(super) struct Terms {
    pub(super) max_calls: u16,
    pub(super) max_message_bytes: usize,
    /// For the client's greeting.
    pub(super) patience: Duration,
    pub(super) draining: CancellationToken,
    pub(super) backlog: Backlog,
    pub(super) memory: MemoryLimits,
}

pub(super) async fn serve<S>(stream: Stream, service: S, terms: Terms)
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send + 'static> + Clone,
{
    let Terms { max_calls, max_message_bytes, patience, draining, backlog, memory } = terms;
    let usage = ConnectionUsage::new(memory);
    let peer_addr = stream.info().peer_addr;
    let shared = ConnectionState::new(stream.connection());
    let (reader, mut writer) = stream.into_split();
    let served = async {
        let mut inbox = Inbox::new(reader, Origin::Client, usage.clone(), max_message_bytes);
        writer.write_all(&Hello { max_calls, max_message_bytes }.frame()).await?;
        let hello = crate::reactor::within(patience, inbox.hello()).await?;
        let hello = hello.ok_or(io::ErrorKind::TimedOut)??;
        inbox.max_calls = max_calls;
        let state = State {
            outbox: Outbox::new(writer),
            usage: usage.clone(),
            backlog,
            handlers: BTreeMap::new(),
            max_calls,
            full: None,
            uploads: BTreeMap::new(),
            held_up: Vec::new(),
            timings: Timings::default(),
            max_message_bytes: max_message_bytes.min(hello.max_message_bytes),
        };
        let state = Arc::new(Mutex::new(state));
        let dispatcher = Dispatcher::new(state.clone(), usage.clone(), service, peer_addr);
        let mut connection = Connection {
            dispatcher,
            state,
            inbox,
            shared,
            usage,
            offered_at: BTreeMap::new(),
            requests_timer: StallTimer::default(),
            replies_timer: StallTimer::default(),
            written_bytes: 0,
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
    let error = served.await.err().map(|error| printable(&error.to_string()));
    tracing::debug!(target: "slipring::rpc", error, "closed");
}

/// Dropping it cancels its calls.
struct Connection<S: Service<Request>> {
    state: Arc<Mutex<State>>,
    inbox: Inbox,
    dispatcher: Dispatcher<S>,
    shared: Arc<ConnectionState>,
    /// When each request was offered that has yet to come. Its timeout runs from then.
    offered_at: BTreeMap<u16, Instant>,
    usage: Arc<ConnectionUsage>,
    requests_timer: StallTimer,
    replies_timer: StallTimer,
    /// What the outbox had written when it was last flushed.
    written_bytes: u64,
}

impl<S> Connection<S>
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send + 'static> + Clone,
{
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            lock(&self.state).outbox.attend(cx.waker());
            self.dispatcher.start_waiting(cx)?;
            while let Some(message) = self.inbox.next()? {
                self.take(message, cx)?;
            }
            if std::mem::take(&mut self.dispatcher.spawned) {
                self.inbox.make_way();
            }
            let (more, is_full) = self.flush(cx)?;
            // A client that does not read gets no more answers. An honest one reads whatever we do.
            match if is_full { Poll::Pending } else { self.inbox.poll_fill(cx)? } {
                Poll::Ready(false) => return Poll::Ready(Ok(())),
                Poll::Ready(true) => self.dispatcher.note_read(),
                Poll::Pending if !more && !self.handle_stalls(cx)? => return Poll::Pending,
                Poll::Pending => {}
            }
        }
    }

    /// Takes memory back from a client that has stalled. Returns whether it has.
    #[inline]
    fn handle_stalls(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let (is_awaited, received_bytes) =
            (self.inbox.awaits_accepted(), self.inbox.accepted_bytes());
        let has_stopped_sending = self.requests_timer.poll(cx, is_awaited, received_bytes);
        if has_stopped_sending {
            self.fail_unsent_requests()?;
        }
        let has_stopped_reading =
            self.replies_timer.poll(cx, self.usage.is_overdrawn(), self.written_bytes);
        if has_stopped_reading {
            lock(&self.state).drop_unread_replies();
        }
        Ok(has_stopped_sending || has_stopped_reading)
    }

    #[cold]
    fn fail_unsent_requests(&mut self) -> io::Result<()> {
        let why = "the client stopped sending its long requests while others waited for the server's memory";
        for id in self.inbox.yield_memory() {
            self.offered_at.remove(&id);
            self.dispatcher.end_wait(id);
            self.dispatcher.end(id, Err(Error::before(ErrorKind::TimedOut, why)))?;
        }
        Ok(())
    }

    /// Returns whether to call again at once, and whether the outbox is full.
    fn flush(&mut self, cx: &mut Context<'_>) -> io::Result<(bool, bool)> {
        let mut state = lock(&self.state);
        let State { outbox, usage, handlers, held_up, .. } = &mut *state;
        if self.inbox.has_offers() {
            self.inbox.accept_offers(cx, outbox, |_, _| true);
        }
        let (more, is_full) = (outbox.flush()?, outbox.is_full());
        self.written_bytes = outbox.written_bytes();
        let has_room = !is_full && !usage.is_overdrawn();
        let freed = held_up.extract_if(.., |id| has_room && !outbox.holds(*id));
        let woken = Vec::from_iter(freed.filter_map(|id| handlers.get_mut(&id)?.waker.take()));
        drop(state);
        woken.into_iter().for_each(Waker::wake);
        let may_resume = self.dispatcher.note_room(has_room);
        Ok((more || may_resume, is_full))
    }

    #[inline]
    fn take(&mut self, message: Message, cx: &mut Context<'_>) -> io::Result<()> {
        let Message { id, kind, body, reservation } = message;
        match kind {
            _ if kind.is_call()
                && self.dispatcher.waiting() < usize::from(self.inbox.max_calls) =>
            {
                self.take_call(Message { id, kind, body, reservation }, cx)
            }
            Kind::Data | Kind::End => {
                // The call may have ended meanwhile.
                let Some(queue) = lock(&self.state).uploads.get(&id).cloned() else {
                    return Ok(());
                };
                if kind == Kind::Data {
                    return queue.push(&body);
                }
                queue.end(Ok(()));
                Ok(())
            }
            Kind::Offer => {
                self.inbox.note_offer(id, &body)?;
                self.offered_at.insert(id, Instant::now());
                Ok(())
            }
            Kind::Accept => {
                lock(&self.state).outbox.note_accepted(id);
                Ok(())
            }
            Kind::Ask => {
                let sent = body[..].try_into().map_err(|_| wire::broken("an ask is malformed"))?;
                self.dispatcher.note_asked(id, u64::from_le_bytes(sent));
                Ok(())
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

    #[inline]
    fn take_call(&mut self, message: Message, cx: &mut Context<'_>) -> io::Result<()> {
        let Message { id, kind, body, reservation } = message;
        let (timeout, method, mut body) =
            wire::decode_call(body).ok_or_else(|| wire::broken("a call is malformed"))?;
        let offered_at = if reservation.is_some() { self.offered_at.remove(&id) } else { None };
        let deadline = timeout
            .and_then(|timeout| offered_at.unwrap_or_else(Instant::now).checked_add(timeout));
        let extra = match kind {
            Kind::BulkCall => Some(extras::of_bulk_call(
                &mut body,
                reservation.as_deref(),
                &self.shared.connection,
                &self.state,
            )?),
            Kind::UploadCall => Some(extras::of_upload(id, &self.state)?),
            _ => None,
        };
        let call = Call { deadline, shared: Some(self.shared.clone()), extra };
        let request = Request { method, body, call };
        if !is_printable(&request.method) {
            drop(reservation);
            let why = "a method's name may have no control characters";
            let error = Error::before(ErrorKind::UnknownMethod, why).in_method(request.method());
            self.dispatcher.end_wait(id);
            return self.dispatcher.end(id, Err(error)).map(drop);
        }
        self.dispatcher.submit(Arrival { id, request, reservation }, cx)
    }

    /// A call that has ended meanwhile is left alone.
    fn cancel(&mut self, id: u16) -> io::Result<()> {
        self.offered_at.remove(&id);
        if self.dispatcher.withdraw(id) || self.inbox.forget(id) {
            self.dispatcher.end_wait(id);
            return self.dispatcher.end(id, Err(cancelled())).map(drop);
        }
        let mut state = lock(&self.state);
        if let Some(abort) = state.handlers.get(&id).map(|handler| handler.abort.clone()) {
            drop(state);
            abort.abort();
        } else if state.outbox.holds(id) {
            state.end(id, &Err(cancelled()));
        }
        Ok(())
    }
}

impl<S: Service<Request>> Drop for Connection<S> {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.outbox.close();
        let (handlers, uploads) =
            (std::mem::take(&mut state.handlers), std::mem::take(&mut state.uploads));
        state.full = None;
        drop(state);
        handlers.values().for_each(|handler| handler.abort.abort());
        let lost = Error::after(ErrorKind::Unavailable, "the connection was lost");
        uploads.values().for_each(|queue| queue.end(Err(lost.clone())));
        self.shared.end();
    }
}
