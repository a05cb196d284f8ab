//! How far a connection's bytes have come, and how long they have not moved.
//!
//! Bytes pass three marks. They are *sent* when a lane has taken them. They are *flushed* when they would survive
//! `kill -9`: they lie in shared memory, the peer's adapter has them, or our kernel has put them on the wire. They are
//! *safe* when the process may exit. On a socket that needs more, since a kernel resets the connection of a process that
//! has gone at the first byte that comes for it, and then repeats nothing that was lost.

use std::time::{Duration, Instant};

use crate::wire::Acks;

/// The times between two looks at bytes that someone waits for. No event says that a kernel has sent them, or that a
/// peer has stopped reading.
pub(super) const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(5);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A peer that acknowledges nothing for this long is not running, so we accept its host's acknowledgement instead.
const UNRESPONSIVE_AFTER: Duration = Duration::from_secs(2);

/// How far all that was given to a channel has come, the end of the stream included.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Some of it leaves only as the context is polled.
    Unsent,
    /// It is on its way.
    Sent,
    /// It would outlive this process: it is acknowledged, or the peer's host holds it for a peer that is not reading.
    Safe,
}

/// Measures how long the peer's acknowledgements have stood still.
#[derive(Debug, Default)]
pub(super) struct StallDetector {
    acknowledged: u64,
    /// Absent until the first check.
    unchanged_since: Option<Instant>,
}

/// What a check has found.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stall {
    pub(super) has_moved: bool,
    pub(super) peer_is_unresponsive: bool,
    pub(super) next_check: Duration,
}

fn sum(acks: Acks) -> u64 {
    acks.landed.get() + acks.released.get()
}

impl StallDetector {
    pub(super) fn start(acks: Acks) -> Self {
        Self { acknowledged: sum(acks), unchanged_since: None }
    }

    pub(super) fn check(&mut self, acks: Acks, now: Instant) -> Stall {
        let has_moved = std::mem::replace(&mut self.acknowledged, sum(acks)) != sum(acks);
        if has_moved {
            self.unchanged_since = None;
        }
        let stalled_for = now - *self.unchanged_since.get_or_insert(now);
        Stall {
            has_moved,
            peer_is_unresponsive: stalled_for >= UNRESPONSIVE_AFTER,
            next_check: (stalled_for / 2).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL),
        }
    }
}
