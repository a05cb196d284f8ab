//! The memory that peers make RPC hold, and waiting for it.
//!
//! A message gets its memory whole or not at all, so half-received messages never wait for each other. It comes
//! from one of five sources:
//!
//! 1. **The window** is a small allowance of each connection, for requests that come without an offer.
//! 2. **The share** is half of the process's budget, which leaves the other half to channels. A connection gets more
//!    of it only while it holds no more than would stay free, so a greedy one stops at about half.
//! 3. **Two spare places** take messages of any size that find no room in the share, from different connections and
//!    in the order of asking. So every message gets its turn, even beside a connection that never gives anything
//!    back. Each server has two, and the clients have two more, so that a handler can call on. What running
//!    handlers fetch has two of its own, since a request that holds a place may be waiting for those handlers to end.
//! 4. **An overdraft** is for a reply that finds no room in the share, since it exists before its size is known.
//!    The connection starts no more work until it has left.
//! 5. **The handler's own memory** holds a reply that it is still making. That only counts against the budget.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use slipring_channel::runtime::{Budget, Charge};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::wire;
use crate::builder::Settings;

/// What all connections hold of the share.
static SHARED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Some of the share has been given back.
static RELEASED: Notify = Notify::const_new();

/// How many messages wait for memory, in all connections.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// A message counts as waiting for memory while this exists.
pub(super) struct Waiting(());

impl Waiting {
    pub(super) fn join() -> Self {
        WAITING.fetch_add(1, SeqCst);
        Self(())
    }

    pub(super) fn count() -> usize {
        WAITING.load(SeqCst)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        WAITING.fetch_sub(1, SeqCst);
    }
}

/// Room beyond the share: for two messages, and for what two running handlers fetch.
#[derive(Debug, Clone)]
pub(super) struct SparePlaces {
    for_messages: Arc<Semaphore>,
    for_handlers: Arc<Semaphore>,
}

impl SparePlaces {
    pub(super) fn new() -> Self {
        Self::with(2)
    }

    fn with(count: usize) -> Self {
        let places = || Arc::new(Semaphore::new(count));
        Self { for_messages: places(), for_handlers: places() }
    }
}

/// What the connections of a server or of a client draw on.
#[derive(Debug, Clone)]
pub(super) struct MemoryLimits {
    budget: Budget,
    share_bytes: usize,
    spare_places: SparePlaces,
}

impl MemoryLimits {
    pub(super) fn new(settings: &Settings, spare_places: SparePlaces) -> io::Result<Self> {
        let budget = settings.config.budget()?;
        Ok(Self { share_bytes: budget.limit() / 2, budget, spare_places })
    }
}

/// What one connection holds.
#[derive(Debug)]
pub(super) struct ConnectionUsage {
    limits: MemoryLimits,
    window_bytes: AtomicUsize,
    shared_bytes: AtomicUsize,
    overdraft_bytes: AtomicUsize,
    /// Its right to one spare place of each kind.
    spare_turns: SparePlaces,
}

impl ConnectionUsage {
    pub(super) fn new(limits: MemoryLimits) -> Arc<Self> {
        let (window_bytes, shared_bytes, overdraft_bytes) = Default::default();
        let spare_turns = SparePlaces::with(1);
        Arc::new(Self { limits, window_bytes, shared_bytes, overdraft_bytes, spare_turns })
    }

    fn record(self: &Arc<Self>, bytes: usize, source: Source) -> Box<Reservation> {
        let is_charged = !matches!(source, Source::Window);
        let _charge = is_charged.then(|| self.limits.budget.map_anyway(bytes));
        Box::new(Reservation { usage: self.clone(), bytes, source, _charge })
    }

    /// Counts more of a request that came without an offer. It fails if the client has overrun its window.
    pub(super) fn add_from_window(
        self: &Arc<Self>,
        reservation: &mut Option<Box<Reservation>>,
        bytes: usize,
    ) -> io::Result<()> {
        reservation.get_or_insert_with(|| self.record(0, Source::Window)).bytes += bytes;
        if self.window_bytes.fetch_add(bytes, SeqCst) + bytes > wire::UNOFFERED_BYTES {
            return Err(wire::broken("it sent more than it may without an offer"));
        }
        Ok(())
    }

    /// Memory from the share, if there is room for this connection.
    pub(super) fn try_reserve(self: &Arc<Self>, bytes: usize) -> Option<Box<Reservation>> {
        let limit = self.limits.share_bytes.checked_sub(self.shared_bytes.load(SeqCst))?;
        let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= limit);
        SHARED_BYTES.fetch_update(SeqCst, SeqCst, add).ok()?;
        self.shared_bytes.fetch_add(bytes, SeqCst);
        Some(self.record(bytes, Source::Share))
    }

    /// Waits for memory from the share, or for a spare place.
    pub(super) async fn reserve_in_turn(self: Arc<Self>, bytes: usize) -> Box<Reservation> {
        self.wait_for(bytes, |places| &places.for_messages).await
    }

    async fn wait_for(
        self: &Arc<Self>,
        bytes: usize,
        kind: fn(&SparePlaces) -> &Arc<Semaphore>,
    ) -> Box<Reservation> {
        let mut place = pin!(async {
            let turn = kind(&self.spare_turns).clone().acquire_owned().await;
            let place = kind(&self.limits.spare_places).clone().acquire_owned().await;
            [place, turn].map(|permit| permit.expect("neither semaphore is ever closed"))
        });
        loop {
            let released = RELEASED.notified();
            if let Some(reservation) = self.try_reserve(bytes) {
                return reservation;
            }
            tokio::select! {
                biased;
                permits = &mut place => return self.record(bytes, Source::SparePlace(Some(permits))),
                () = released => {}
            }
        }
    }

    /// Like [`reserve_in_turn`](Self::reserve_in_turn), for a handler. It counts as waiting, so that clients that have stalled make way.
    pub(super) async fn reserve_for_handler(self: &Arc<Self>, bytes: usize) -> Box<Reservation> {
        if let Some(reservation) = self.try_reserve(bytes) {
            return reservation;
        }
        let _waiting = Waiting::join();
        self.wait_for(bytes, |places| &places.for_handlers).await
    }

    /// Counts a part of a reply that its handler is still making.
    pub(super) fn count_for_handler(self: &Arc<Self>, bytes: usize) -> Box<Reservation> {
        self.record(bytes, Source::Handler)
    }

    /// Counts a reply that exists already: in the share, or else as an overdraft.
    pub(super) fn reserve_at_once(self: &Arc<Self>, bytes: usize) -> Box<Reservation> {
        self.try_reserve(bytes).unwrap_or_else(|| {
            self.overdraft_bytes.fetch_add(bytes, SeqCst);
            self.record(bytes, Source::Overdraft)
        })
    }

    #[inline]
    pub(super) fn is_overdrawn(&self) -> bool {
        self.overdraft_bytes.load(SeqCst) > 0
    }
}

#[derive(Debug)]
enum Source {
    Window,
    Share,
    /// The permits are absent once it has left its place.
    SparePlace(Option<[OwnedSemaphorePermit; 2]>),
    Overdraft,
    Handler,
}

/// One message's memory, which counts until this is dropped.
#[derive(Debug)]
pub(super) struct Reservation {
    usage: Arc<ConnectionUsage>,
    bytes: usize,
    source: Source,
    _charge: Option<Charge>,
}

impl Reservation {
    pub(super) fn is_overdraft(&self) -> bool {
        matches!(self.source, Source::Overdraft)
    }

    pub(super) fn has_spare_place(&self) -> bool {
        matches!(self.source, Source::SparePlace(Some(_)))
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives its spare place, if it has one, to the next in line.
    pub(super) fn leave_spare_place(&mut self) {
        if let Source::SparePlace(permits) = &mut self.source {
            *permits = None;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        match self.source {
            Source::Window => _ = self.usage.window_bytes.fetch_sub(self.bytes, SeqCst),
            Source::Overdraft => _ = self.usage.overdraft_bytes.fetch_sub(self.bytes, SeqCst),
            Source::SparePlace(_) | Source::Handler => {}
            Source::Share => {
                self.usage.shared_bytes.fetch_sub(self.bytes, SeqCst);
                SHARED_BYTES.fetch_sub(self.bytes, SeqCst);
                RELEASED.notify_waiters();
            }
        }
    }
}
