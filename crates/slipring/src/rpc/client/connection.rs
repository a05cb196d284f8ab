//! One connection of a client, and starting calls on it.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use bytes::Bytes;
use slab::Slab;
use slipring_channel::runtime::{CallCounters, DeferDrops};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::OwnedWriteHalf;
use crate::rpc::lock::{Locked, lock};
use crate::rpc::memory::Reservation;
use crate::rpc::outbox::{Outbox, Parcel};
use crate::rpc::trace::Sample;
use crate::rpc::wire::{self, Hello, Kind};
use crate::rpc::{Error, ErrorKind, Result};

pub(super) fn too_late() -> Error {
    Error::before(ErrorKind::TimedOut, "the deadline passed before the call could be sent")
}

/// A call that has yet to be sent.
#[derive(Debug)]
pub(super) struct Outgoing<'a> {
    pub(super) kind: Kind,
    pub(super) method: &'a str,
    pub(super) counters: &'static CallCounters,
    pub(super) body: Cow<'a, Bytes>,
    pub(super) deadline: Option<Instant>,
    pub(super) sample: Option<Box<Sample>>,
}

impl Outgoing<'_> {
    /// Counts it as a call that has failed.
    pub(super) fn count_unsent(&self) {
        drop(self.counters.start());
        self.counters.count_error();
    }
}

/// A call, from when it is sent until both its caller and the server have finished with it.
#[derive(Debug, Default)]
pub(super) struct Entry {
    pub(super) waker: Option<Waker>,
    /// Present once the server has begun a stream.
    pub(super) items: Option<VecDeque<Bytes>>,
    /// How much more the stream may send.
    pub(super) credit: i64,
    /// The single reply, the end of the stream, or a failure.
    pub(super) end: Option<Result<Option<Bytes>>>,
    pub(super) abandoned: bool,
    /// Present if it has a stream of requests.
    pub(super) upload: Option<Box<UploadState>>,
    /// What its request takes of the window.
    pub(super) window_bytes: usize,
    /// For a long reply that the caller has yet to take. It uses up a stream's credit, so it is the last of `items`.
    pub(super) reservation: Option<Box<Reservation>>,
    /// The connection's task takes it when the answer begins, or the connection ends.
    pub(super) sample: Option<Box<Sample>>,
}

/// The sending of a stream of requests.
#[derive(Debug)]
pub(super) struct UploadState {
    /// Tells it from later calls with the same number.
    pub(super) serial: u64,
    /// How many more bytes it may send.
    pub(super) credit: usize,
    /// Its sender waits for credit, or for the outbox.
    pub(super) waker: Option<Waker>,
}

impl Entry {
    #[inline]
    pub(super) fn take_senders_waker(&mut self) -> Option<Waker> {
        self.upload.as_mut()?.waker.take()
    }
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) outbox: Outbox,
    pub(super) calls: Slab<Entry>,
    /// Calls that the server has not ended.
    pub(super) unanswered: usize,
    /// What those calls take of the window for requests that are not offered.
    pub(super) window_bytes: usize,
    /// Some replies are on offer. A caller that starts to wait may make one of them needed.
    pub(super) has_offers: bool,
    /// A stream of requests waits for room in the outbox.
    pub(super) has_held_up_senders: bool,
    upload_count: u64,
}

impl State {
    /// Adds a request to the outbox, or only an offer of it if the window has no room.
    #[inline]
    fn push_request(&mut self, id: u16, kind: Kind, prefix: [&[u8]; 2], body: &Bytes) {
        let cost = wire::window_cost(prefix[0].len() + prefix[1].len() + body.len());
        if self.window_bytes + cost <= wire::UNOFFERED_BYTES {
            self.window_bytes += cost;
            self.calls[id.into()].window_bytes = cost;
            self.outbox.push(id, kind, &prefix, body);
        } else {
            let (prefix, rest) = (prefix.concat(), body.clone());
            self.outbox.offer(Parcel { id, kind, prefix, rest, reservation: None });
        }
    }
}

#[derive(Debug)]
pub(super) struct Connection {
    state: Mutex<State>,
    /// Whether it takes calls. It changes only while the state is locked.
    is_open: AtomicBool,
    /// One for each call that may still start. It is closed when the connection takes no more.
    /// Closing it or adding to it wakes callers, so the state must not be locked then.
    pub(super) places: Semaphore,
    pub(super) max_message_bytes: usize,
    pub(super) handle: crate::Connection,
}

impl Connection {
    /// `hello` holds the limits that both ends allow.
    pub(super) fn new(writer: OwnedWriteHalf, hello: Hello, handle: crate::Connection) -> Self {
        Self {
            state: Mutex::new(State {
                outbox: Outbox::new(writer),
                calls: Slab::new(),
                unanswered: 0,
                window_bytes: 0,
                has_offers: false,
                has_held_up_senders: false,
                upload_count: 0,
            }),
            is_open: AtomicBool::new(true),
            places: Semaphore::new(hello.max_calls.into()),
            max_message_bytes: hello.max_message_bytes,
            handle,
        }
    }

    #[inline]
    pub(super) fn state(&self) -> Locked<'_, State> {
        lock(&self.state)
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    /// Takes no more calls, and ends when those under way have.
    pub(super) fn retire(self: &Arc<Self>) {
        self.stop_taking_calls(&mut self.state());
    }

    pub(super) fn stop_taking_calls(self: &Arc<Self>, state: &mut State) {
        self.is_open.store(false, SeqCst);
        let connection = self.clone();
        DeferDrops::outside(move || connection.places.close());
        state.outbox.call_task();
    }

    /// Sends a call that has taken one of the `places`, and gives its number. It gives none if the connection has closed.
    #[inline]
    pub(super) fn send(&self, request: &mut Outgoing<'_>) -> Option<Result<u16>> {
        let prefix = match self.check(request) {
            Ok(prefix) => prefix,
            Err(error) => {
                self.places.add_permits(1);
                return Some(Err(error));
            }
        };
        let mut state = Some(self.state()).filter(|_| self.is_open())?;
        // A slab uses no key beyond the most entries that it has held.
        let id = state.calls.insert(Entry::default()) as u16;
        state.unanswered += 1;
        if let Some(mut sample) = request.sample.take() {
            sample.note_queued(self.handle.peer_addr());
            state.calls[id.into()].sample = Some(sample);
            state.outbox.push_stamped(id, Kind::Ask, &[]);
        }
        if request.kind == Kind::UploadCall {
            state.upload_count += 1;
            let upload = UploadState {
                serial: state.upload_count,
                credit: wire::FIRST_UPLOAD_WINDOW,
                waker: None,
            };
            state.calls[id.into()].upload = Some(Box::new(upload));
        }
        state.push_request(id, request.kind, [&prefix, request.method.as_bytes()], &request.body);
        let alone = state.calls.len() == 1;
        state.outbox.send(alone);
        // It then polls for the reply.
        state.outbox.call_task();
        Some(Ok(id))
    }

    /// What precedes the name of a request that may be sent.
    #[inline]
    fn check(&self, request: &Outgoing<'_>) -> Result<[u8; 9]> {
        let too_long = |why| Error::before(ErrorKind::TooLong, why);
        let name_len = request.method.len().try_into();
        let name_len =
            name_len.map_err(|_| too_long("a method's name may have up to 255 bytes".into()))?;
        wire::check_len("request", request.body.len(), self.max_message_bytes).map_err(too_long)?;
        match request.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(left) if left.is_zero() => Err(too_late()),
            left => Ok(wire::encode_call(left, name_len)),
        }
    }
}
