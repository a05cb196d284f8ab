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
use super::dispatch::Dispatcher;
use super::timing::Timings;
use crate::rpc::inbox::{Inbox, Message};
use crate::rpc::outbox::Outbox;
use crate::rpc::wire::{self, Hello, Kind};
use crate::rpc::{Call, Request, Response};
use crate::{Stream, lock};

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
    let peer_addr = stream.about().peer_addr;
    let call = Call { deadline: None, peer_addr: Some(peer_addr), peer: stream.weak_peer() };
    let (reader, mut writer) = stream.into_split();
    let served = async {
        let mut inbox = Inbox::new(reader, max_message_bytes);
        writer.write_all(&Hello { max_calls, max_message_bytes }.frame()).await?;
        let hello = crate::reactor::within(patience, inbox.hello()).await?;
        let hello = hello.ok_or(io::ErrorKind::TimedOut)??;
        inbox.max_calls = max_calls;
        let state = State {
            outbox: Outbox::new(writer),
            handlers: BTreeMap::new(),
            held_up: Vec::new(),
            timings: Timings::default(),
            max_message_bytes: max_message_bytes.min(hello.max_message_bytes),
        };
        let state = Arc::new(Mutex::new(state));
        let dispatcher = Dispatcher::new(state.clone(), service, peer_addr);
        let mut connection = Connection { dispatcher, state, inbox, call };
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
struct Connection<S: Service<Request>> {
    state: Arc<Mutex<State>>,
    inbox: Inbox,
    dispatcher: Dispatcher<S>,
    /// What all its calls have in common.
    call: Call,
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
            let (more, is_full) = self.flush()?;
            // A client that does not read gets no more answers. An honest one reads whatever we do.
            match if is_full { Poll::Pending } else { self.inbox.poll_fill(cx)? } {
                Poll::Ready(false) => return Poll::Ready(Ok(())),
                Poll::Ready(true) => self.dispatcher.note_read(),
                Poll::Pending if !more => return Poll::Pending,
                Poll::Pending => {}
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
    fn take(&mut self, message: Message, cx: &mut Context<'_>) -> io::Result<()> {
        let Message { id, kind, body } = message;
        match kind {
            Kind::Call if self.dispatcher.waiting() < usize::from(self.inbox.max_calls) => {
                let (timeout, method, body) =
                    wire::decode_call(body).ok_or_else(|| wire::broken("a call is malformed"))?;
                let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                let call = Call { deadline, ..self.call.clone() };
                self.dispatcher.offer(id, Request { method, body, call }, cx)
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

    /// A call that has ended meanwhile is left alone.
    fn cancel(&mut self, id: u16) -> io::Result<()> {
        if self.dispatcher.withdraw(id) || self.inbox.forget(id) {
            self.dispatcher.end_wait(id);
            return self.dispatcher.end(id, Err(cancelled()));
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
}

impl<S: Service<Request>> Drop for Connection<S> {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.outbox.close();
        let handlers = std::mem::take(&mut state.handlers);
        drop(state);
        handlers.values().for_each(|handler| handler.abort.abort());
    }
}
