//! The task that reads a connection's replies.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use slipring_channel::runtime::DeferDrops;

use super::connection::{Connection, Entry, State};
use crate::rpc::inbox::{Inbox, Message};
use crate::rpc::text::printable;
use crate::rpc::trace::{Estimator, Outcome, Sample};
use crate::rpc::wire::{self, Kind, Times};
use crate::rpc::{Error, ErrorKind};

/// Dropping it fails the calls that are left.
#[derive(Debug)]
pub(super) struct Task {
    connection: Arc<Connection>,
    inbox: Inbox,
    woken: Vec<Waker>,
    /// To be reported once the state is unlocked.
    samples: Vec<Sample>,
    estimator: Estimator,
    cause: Option<io::Error>,
}

/// What it means that the answer to a call begins with `kind`.
fn outcome(kind: Kind, abandoned: bool) -> Outcome {
    match kind {
        Kind::Reply | Kind::Begin | Kind::Failure if abandoned => Outcome::Cancelled,
        Kind::Reply => Outcome::Replied,
        Kind::Begin => Outcome::Streaming,
        Kind::Failure => Outcome::Failed,
        _ => Outcome::Lost,
    }
}

impl Task {
    pub(super) fn new(connection: Arc<Connection>, inbox: Inbox) -> Self {
        let (woken, samples, estimator, cause) = Default::default();
        Self { connection, inbox, woken, samples, estimator, cause }
    }

    pub(super) async fn run(mut self) {
        self.cause = poll_fn(|cx| self.poll(cx)).await.err();
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let connection = self.connection.clone();
        loop {
            let mut state = connection.state();
            state.outbox.attend(cx.waker());
            let taken = self.take_messages(&mut state);
            self.accept_offers(cx, &mut state);
            let done = !connection.is_open() && state.unanswered == 0;
            // Callers often call again, and their calls can then leave together.
            let comes_back = self.woken.len() > 1;
            let flushed = if comes_back { Ok(false) } else { state.outbox.flush() };
            if state.has_held_up_senders && !state.outbox.is_full() {
                state.has_held_up_senders = false;
                self.woken.extend(
                    state.calls.iter_mut().filter_map(|(_, entry)| entry.take_senders_waker()),
                );
            }
            if self.woken.len() == 1 || state.unanswered == 0 {
                self.inbox.make_way();
            }
            drop(state);
            self.woken.drain(..).for_each(Waker::wake);
            self.samples.clear();
            taken?;
            if done {
                return Poll::Ready(Ok(()));
            } else if comes_back {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            // Replies that have arrived come before a failure to write.
            match self.inbox.poll_fill(cx)? {
                Poll::Ready(true) => {}
                Poll::Ready(false) => {
                    return Poll::Ready(Err(io::Error::other("the server closed it")));
                }
                Poll::Pending if flushed.as_ref().is_ok_and(|more| *more) => {}
                Poll::Pending if !tokio::task::coop::has_budget_remaining() => {
                    return Poll::Pending;
                }
                Poll::Pending => {
                    return flushed.map_or_else(|error| Poll::Ready(Err(error)), |_| Poll::Pending);
                }
            }
        }
    }

    /// A reply that nobody waits for stays with the server while memory is short.
    #[inline]
    fn accept_offers(&mut self, cx: &mut Context<'_>, state: &mut State) {
        let State { outbox, calls, has_offers, .. } = state;
        if self.inbox.has_offers() {
            // Only the server's answer frees the number of a call that was abandoned.
            let is_awaited = |entry: &Entry| entry.waker.is_some() || entry.abandoned;
            self.inbox.accept_offers(cx, outbox, |id, offer| {
                calls.get(id.into()).is_some_and(is_awaited)
                    || offer.is_blocking && calls.iter().any(|(_, entry)| is_awaited(entry))
            });
        }
        *has_offers = self.inbox.has_offers();
    }

    fn take_messages(&mut self, state: &mut State) -> io::Result<()> {
        while let Some(Message { id, kind, body, reservation }) = self.inbox.next()? {
            if kind == Kind::GoAway {
                tracing::debug!(target: "slipring::rpc", "the server is draining");
                self.connection.stop_taking_calls(state);
                continue;
            }
            let entry = state.calls.get_mut(id.into()).filter(|entry| entry.end.is_none());
            let entry = entry.ok_or_else(|| wire::broken("it answered no call"))?;
            if kind == Kind::Accept {
                state.outbox.note_accepted(id);
                continue;
            } else if kind == Kind::Credit {
                let (Some(upload), Ok(more)) = (&mut entry.upload, body[..].try_into()) else {
                    return Err(wire::broken(
                        "a credit is malformed, or not for a stream of requests",
                    ));
                };
                upload.credit = upload.credit.saturating_add(u32::from_le_bytes(more) as usize);
                self.woken.extend(upload.waker.take());
                continue;
            } else if kind == Kind::Offer {
                if self.inbox.note_offer(id, &body)?.len <= wire::UNOFFERED_BYTES {
                    return Err(wire::broken("it offered a short reply"));
                }
                continue;
            } else if kind == Kind::Times {
                let times =
                    Times::decode(&body).ok_or_else(|| wire::broken("its times are malformed"))?;
                let sample = entry.sample.as_mut();
                sample.ok_or_else(|| wire::broken("it sent times unasked"))?.times = Some(times);
                continue;
            } else if let Some(mut sample) = entry.sample.take() {
                sample.note_answer(outcome(kind, entry.abandoned), &mut self.estimator);
                self.samples.push(*sample);
            }
            if let Some(mut reservation) = reservation {
                // Its caller may await another reply before it takes this one.
                reservation.leave_spare_place();
                entry.reservation = Some(reservation);
            }
            self.woken.extend(entry.waker.take());
            entry.end = match (kind, &mut entry.items) {
                (Kind::Reply, None) => Some(Ok(Some(body))),
                (Kind::Begin, None) => {
                    (entry.items, entry.credit) = (Some(VecDeque::new()), wire::STREAM_WINDOW);
                    continue;
                }
                (Kind::Item, Some(items)) if entry.credit > 0 => {
                    entry.credit -= wire::cost(&body);
                    items.push_back(body);
                    continue;
                }
                (Kind::End, Some(_)) => Some(Ok(None)),
                (Kind::Failure, _) => {
                    self.inbox.forget(id);
                    Some(Err(wire::decode_failure(&body)
                        .ok_or_else(|| wire::broken("a failure is malformed"))?))
                }
                _ => return Err(wire::broken("it sent a frame out of turn")),
            };
            self.woken.extend(entry.take_senders_waker());
            state.unanswered -= 1;
            state.window_bytes -= entry.window_bytes;
            if entry.abandoned {
                state.calls.remove(id.into());
                let connection = self.connection.clone();
                DeferDrops::outside(move || connection.places.add_permits(1));
            }
            if state.outbox.holds(id) {
                if kind != Kind::Failure {
                    return Err(wire::broken("it answered before the request was whole"));
                }
                // The server skips the request's frames until it sees this.
                state.outbox.abandon(id);
                state.outbox.push(id, Kind::Cancel, &[], &Bytes::new());
            }
        }
        let is_awaited =
            |id: u16| state.calls.get(id.into()).is_some_and(|entry| entry.end.is_none());
        if self.inbox.begun().all(is_awaited) {
            Ok(())
        } else {
            Err(wire::broken("it answered no call"))
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let cause = self.cause.as_ref().map_or("it was closed here".into(), io::Error::to_string);
        tracing::debug!(target: "slipring::rpc", cause = printable(&cause), "closed");
        let error =
            Error::after(ErrorKind::Unavailable, format_args!("the connection was lost: {cause}"));
        let mut state = self.connection.state();
        self.connection.stop_taking_calls(&mut state);
        let State { outbox, calls, .. } = &mut *state;
        for (id, entry) in calls {
            let mut error = error.clone();
            error.0.may_have_run = !outbox.holds(id as u16);
            entry.end.get_or_insert(Err(error));
            self.samples.extend(entry.sample.take().map(|sample| *sample));
            self.woken.extend(entry.waker.take().into_iter().chain(entry.take_senders_waker()));
        }
        outbox.close();
        drop(state);
        self.woken.drain(..).for_each(Waker::wake);
    }
}
