//! The memory that peers make RPC hold, and waiting for it.
//!
//! A message gets its memory whole or not at all, so half-received messages never wait for each other. It comes
//! from one of four sources:
//!
//! 1. **The window** is a small allowance of each connection, for requests that come without an offer.
//! 2. **The share** is half of the process's budget, which leaves the other half to channels. A connection gets more
//!    of it only while it holds no more than would stay free, so a greedy one stops at about half.
//! 3. **The reserve** takes two messages of any size that find no room in the share, from different connections and
//!    in the order of asking. So every message gets its turn, even beside a connection that never gives anything
//!    back. Each server has a reserve, and the clients have another, so that a handler can call on.
//! 4. **An overdraft** is for a reply that finds no room in the share, since it exists before its size is known.
//!    The connection's handlers then wait until it has left.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use slipring_channel::{Budget, Charge};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::wire;
use crate::builder::Settings;

/// What all connections hold of the share.
static SHARED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Some of the share has been given back.
static RELEASED: Notify = Notify::const_new();

/// Room for two messages beyond the share.
#[derive(Debug, Clone)]
pub(super) struct Reserve(Arc<Semaphore>);

impl Reserve {
    pub(super) fn new() -> Self {
        Self(Arc::new(Semaphore::new(2)))
    }
}

/// What the connections of a server or of a client draw on.
#[derive(Debug, Clone)]
pub(super) struct Memory {
    budget: Budget,
    share_bytes: usize,
    reserve: Reserve,
}

impl Memory {
    pub(super) fn new(settings: &Settings, reserve: Reserve) -> io::Result<Self> {
        let budget = settings.config.budget()?;
        Ok(Self { share_bytes: budget.limit() / 2, budget, reserve })
    }
}

/// What one connection holds.
#[derive(Debug)]
pub(super) struct Account {
    memory: Memory,
    window_bytes: AtomicUsize,
    shared_bytes: AtomicUsize,
    overdraft_bytes: AtomicUsize,
    /// Its one permit is the right to a place in the reserve.
    reserve_turn: Arc<Semaphore>,
}

impl Account {
    pub(super) fn new(memory: Memory) -> Arc<Self> {
        let (window_bytes, shared_bytes, overdraft_bytes) = Default::default();
        let reserve_turn = Arc::new(Semaphore::new(1));
        Arc::new(Self { memory, window_bytes, shared_bytes, overdraft_bytes, reserve_turn })
    }

    fn lease(self: &Arc<Self>, bytes: usize, source: Source) -> Box<Lease> {
        let is_charged = !matches!(source, Source::Window);
        let _charge = is_charged.then(|| self.memory.budget.map_anyway(bytes));
        Box::new(Lease { account: self.clone(), bytes, source, _charge })
    }

    /// Counts more of a request that came without an offer. It fails if the client has overrun its window.
    pub(super) fn add_from_window(
        self: &Arc<Self>,
        lease: &mut Option<Box<Lease>>,
        bytes: usize,
    ) -> io::Result<()> {
        lease.get_or_insert_with(|| self.lease(0, Source::Window)).bytes += bytes;
        if self.window_bytes.fetch_add(bytes, SeqCst) + bytes > wire::UNOFFERED_BYTES {
            return Err(wire::broken("it sent more than it may without an offer"));
        }
        Ok(())
    }

    /// Memory from the share, if there is room for this connection.
    pub(super) fn try_lease(self: &Arc<Self>, bytes: usize) -> Option<Box<Lease>> {
        let limit = self.memory.share_bytes.checked_sub(self.shared_bytes.load(SeqCst))?;
        let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= limit);
        SHARED_BYTES.fetch_update(SeqCst, SeqCst, add).ok()?;
        self.shared_bytes.fetch_add(bytes, SeqCst);
        Some(self.lease(bytes, Source::Share))
    }

    /// Waits for memory from the share or the reserve.
    pub(super) async fn lease_in_turn(self: Arc<Self>, bytes: usize) -> Box<Lease> {
        let mut place = pin!(async {
            let turn = self.reserve_turn.clone().acquire_owned().await;
            let place = self.memory.reserve.0.clone().acquire_owned().await;
            [place, turn].map(|permit| permit.expect("neither semaphore is ever closed"))
        });
        loop {
            let released = RELEASED.notified();
            if let Some(lease) = self.try_lease(bytes) {
                return lease;
            }
            tokio::select! {
                biased;
                permits = &mut place => return self.lease(bytes, Source::Reserve(Some(permits))),
                () = released => {}
            }
        }
    }

    /// Counts a reply that exists already: in the share, or else as an overdraft.
    pub(super) fn lease_at_once(self: &Arc<Self>, bytes: usize) -> Box<Lease> {
        self.try_lease(bytes).unwrap_or_else(|| {
            self.overdraft_bytes.fetch_add(bytes, SeqCst);
            self.lease(bytes, Source::Overdraft)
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
    Reserve(Option<[OwnedSemaphorePermit; 2]>),
    Overdraft,
}

/// One message's memory, which counts until this is dropped.
#[derive(Debug)]
pub(super) struct Lease {
    account: Arc<Account>,
    bytes: usize,
    source: Source,
    _charge: Option<Charge>,
}

impl Lease {
    pub(super) fn is_overdraft(&self) -> bool {
        matches!(self.source, Source::Overdraft)
    }

    /// Gives its place in the reserve, if it has one, to the next in line.
    pub(super) fn leave_reserve(&mut self) {
        if let Source::Reserve(permits) = &mut self.source {
            *permits = None;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.source {
            Source::Window => _ = self.account.window_bytes.fetch_sub(self.bytes, SeqCst),
            Source::Overdraft => _ = self.account.overdraft_bytes.fetch_sub(self.bytes, SeqCst),
            Source::Reserve(_) => {}
            Source::Share => {
                self.account.shared_bytes.fetch_sub(self.bytes, SeqCst);
                SHARED_BYTES.fetch_sub(self.bytes, SeqCst);
                RELEASED.notify_waiters();
            }
        }
    }
}
