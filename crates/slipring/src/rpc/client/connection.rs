//! One connection of a client, and starting calls on it.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::Waker;

use bytes::Bytes;
use slab::Slab;
use slipring_channel::Section;
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tracing::Instrument;

use super::pending::{Pending, too_late};
use super::task::Task;
use crate::Builder;
use crate::reactor::Pool;
use crate::remote::WeakPeer;
use crate::rpc::inbox::{Inbox, Sender};
use crate::rpc::lock::{Locked, lock};
use crate::rpc::memory::{ConnectionUsage, MemoryLimits, Reservation, SparePlaces};
use crate::rpc::outbox::{Outbox, Parcel};
use crate::rpc::trace::Sample;
use crate::rpc::wire::{self, Hello, Kind};
use crate::rpc::{Error, ErrorKind, Result};

/// For the replies to all of the process's clients.
static SPARE_PLACES: LazyLock<SparePlaces> = LazyLock::new(SparePlaces::new);

/// A call that has yet to be sent.
#[derive(Debug)]
pub(super) struct Outgoing<'a> {
    pub(super) method: &'a str,
    pub(super) body: &'a Bytes,
    pub(super) deadline: Option<Instant>,
    pub(super) sample: Option<Box<Sample>>,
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
    /// What its request takes of the window.
    pub(super) window_bytes: usize,
    /// For a long reply that the caller has yet to take. It uses up a stream's credit, so it is the last of `items`.
    pub(super) reservation: Option<Box<Reservation>>,
    /// The connection's task takes it when the answer begins, or the connection ends.
    pub(super) sample: Option<Box<Sample>>,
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
}

impl State {
    /// Adds a request to the outbox, or only an offer of it if the window has no room.
    #[inline]
    fn push_request(&mut self, id: u16, prefix: [&[u8]; 2], body: &Bytes) {
        let cost = wire::window_cost(prefix[0].len() + prefix[1].len() + body.len());
        if self.window_bytes + cost <= wire::UNOFFERED_BYTES {
            self.window_bytes += cost;
            self.calls[id.into()].window_bytes = cost;
            self.outbox.push(id, Kind::Call, &prefix, body);
        } else {
            let (prefix, rest) = (prefix.concat(), body.clone());
            self.outbox.offer(Parcel { id, kind: Kind::Call, prefix, rest, reservation: None });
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
    max_message_bytes: usize,
    pub(super) peer: WeakPeer,
    peer_addr: SocketAddr,
}

impl Connection {
    pub(super) async fn open(address: &str, builder: &Builder) -> io::Result<Arc<Self>> {
        let pool = Pool::current(builder)?;
        let (limit, max_message_bytes) =
            (pool.settings.options.time_limit(), pool.settings.max_message_bytes);
        let stream = builder.connect(address).await?;
        let (span, peer) = (stream.about().span.clone(), stream.weak_peer());
        let peer_addr = stream.about().peer_addr;
        let (reader, mut writer) = stream.into_split();
        let usage = ConnectionUsage::new(MemoryLimits::new(&pool.settings, SPARE_PLACES.clone())?);
        let mut inbox = Inbox::new(reader, Sender::Server, usage, max_message_bytes);
        writer.write_all(&Hello { max_calls: 0, max_message_bytes }.frame()).await?;
        let silent = || {
            io::Error::new(
                io::ErrorKind::TimedOut,
                format!("no RPC server answered within {limit:?}"),
            )
        };
        let hello = crate::reactor::within(limit, inbox.hello()).await?.ok_or_else(silent)??;
        if hello.max_calls == 0 {
            return Err(wire::foreign());
        }
        inbox.max_calls = hello.max_calls;
        let connection = Arc::new(Self {
            state: Mutex::new(State {
                outbox: Outbox::new(writer),
                calls: Slab::new(),
                unanswered: 0,
                window_bytes: 0,
                has_offers: false,
            }),
            is_open: AtomicBool::new(true),
            places: Semaphore::new(hello.max_calls.into()),
            max_message_bytes: max_message_bytes.min(hello.max_message_bytes),
            peer,
            peer_addr,
        });
        tokio::spawn(Task::new(connection.clone(), inbox).run().instrument(span));
        Ok(connection)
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
        Section::outside(move || connection.places.close());
        state.outbox.call_task();
    }

    /// Sends a call, unless it would have to wait or go elsewhere.
    #[inline]
    pub(super) fn try_start(
        self: Arc<Self>,
        request: &mut Outgoing<'_>,
    ) -> Option<Result<Pending>> {
        self.places.try_acquire().ok()?.forget();
        self.start_in_place(request)
    }

    /// Sends a call when its turn comes, unless the connection has closed by then.
    pub(super) async fn start(
        self: Arc<Self>,
        request: &mut Outgoing<'_>,
    ) -> Option<Result<Pending>> {
        self.places.acquire().await.ok()?.forget();
        self.start_in_place(request)
    }

    #[inline]
    fn start_in_place(self: Arc<Self>, request: &mut Outgoing<'_>) -> Option<Result<Pending>> {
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
            sample.note_queued(self.peer_addr);
            state.calls[id.into()].sample = Some(sample);
            state.outbox.push_stamped(id, Kind::Ask, &[]);
        }
        state.push_request(id, [&prefix, request.method.as_bytes()], request.body);
        let alone = state.calls.len() == 1;
        state.outbox.send(alone);
        // It then polls for the reply.
        state.outbox.call_task();
        drop(state);
        Some(Ok(Pending::new(self, id, request.deadline)))
    }

    /// What precedes the name of a request that may be sent.
    #[inline]
    fn check(&self, request: &Outgoing<'_>) -> Result<[u8; 9]> {
        let too_long = |why| Error::before(ErrorKind::TooLong, why);
        let name_len = request.method.len().try_into();
        let name_len =
            name_len.map_err(|_| too_long("a method's name may have up to 255 bytes".into()))?;
        wire::check_len("request", request.body, self.max_message_bytes).map_err(too_long)?;
        match request.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(left) if left.is_zero() => Err(too_late()),
            left => Ok(wire::encode_call(left, name_len)),
        }
    }
}
