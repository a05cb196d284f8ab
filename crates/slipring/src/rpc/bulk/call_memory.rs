//! The memory that a server holds for one call's attachments, and taking it back from a client that stalls.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use slipring_channel::runtime::lock;
use tokio::sync::Notify;

use crate::remote::Peer;
use crate::rpc::memory::{ConnectionUsage, Reservation};
use crate::rpc::stall::StallTimer;
use crate::rpc::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(in crate::rpc) struct CallMemory {
    usage: Arc<ConnectionUsage>,
    /// Absent once the call has ended.
    #[expect(clippy::vec_box, reason = "reservations come boxed")]
    held: Mutex<Option<Vec<Box<Reservation>>>>,
    /// The call holds memory for which others can wait.
    keeps_others_out: AtomicBool,
    stalled: Notify,
}

impl CallMemory {
    /// `request` is the reservation of the call's request.
    pub(in crate::rpc) fn new(
        usage: Arc<ConnectionUsage>,
        request: Option<&Reservation>,
    ) -> Arc<Self> {
        let keeps_others_out = request.is_some_and(Reservation::has_spare_place).into();
        let held = Mutex::new(Some(Vec::new()));
        Arc::new(Self { usage, held, keeps_others_out, stalled: Notify::new() })
    }

    /// Waits for room for what the handler fetches.
    pub(super) async fn reserve(&self, bytes: usize) -> Result<()> {
        self.hold(self.usage.reserve_for_handler(bytes).await)?;
        self.keeps_others_out.store(true, Relaxed);
        Ok(())
    }

    /// Counts a part of the reply.
    pub(super) fn count(&self, bytes: usize) -> Result<()> {
        self.hold(self.usage.count_for_handler(bytes))
    }

    fn hold(&self, reservation: Box<Reservation>) -> Result<()> {
        let ended = || Error::after(ErrorKind::Failed, "the call has ended");
        lock(&self.held).as_mut().ok_or_else(ended)?.push(reservation);
        Ok(())
    }

    /// Gives it all back, though the handler may have kept a clone of its `Call`.
    pub(in crate::rpc) fn end_call(&self) {
        let held = lock(&self.held).take();
        drop(held);
    }

    /// Awaits a transfer with the client, and meanwhile watches for a [stall](Self::stalled).
    ///
    /// It never returns early, since the handler would take that to mean that its pages are free.
    pub(super) async fn transfer<T>(&self, peer: &Peer, transfer: impl Future<Output = T>) -> T {
        let mut transfer = pin!(transfer);
        if self.keeps_others_out.load(Relaxed) {
            match StallTimer::default().unless_stalled(|| moved_bytes(peer), &mut transfer).await {
                Ok(result) => return result,
                Err(_) => self.stalled.notify_one(),
            }
        }
        transfer.await
    }

    /// Waits until the client has held up a transfer while others wait for memory. The call must then be dropped.
    pub(in crate::rpc) async fn stalled(&self) -> Error {
        self.stalled.notified().await;
        let why = "the client held up its attachments while others waited for the server's memory";
        Error::after(ErrorKind::TimedOut, why)
    }
}

/// What all transfers on a connection have moved, since one can wait long behind others.
fn moved_bytes(peer: &Peer) -> u64 {
    let stats = peer.stats().unwrap_or_default();
    let started =
        stats.registered_bytes + stats.copied_bytes + stats.mapped_bytes + stats.message_bytes;
    started.saturating_sub(stats.in_flight_bytes as u64)
}
