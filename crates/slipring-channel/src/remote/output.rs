//! What the parts of remote memory produce: messages for the peer, counts for the user, and a time to run again.

use std::time::{Duration, Instant};

use slipring_proto::remote::SendQueue;

use super::posting::Stats;

/// How soon to try again when the completion queue had no room.
pub(super) const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct Output {
    pub(super) messages: SendQueue,
    pub(super) stats: Stats,
    retry_at: Option<Instant>,
}

impl Output {
    /// Asks for a run at `time`, for work that no event will call for.
    pub(super) fn retry_at(&mut self, time: Instant) {
        self.retry_at = Some(self.retry_at.map_or(time, |other| other.min(time)));
    }

    pub(super) fn take_retry(&mut self) -> Option<Instant> {
        self.retry_at.take()
    }

    /// Notes why requests take a slower path.
    pub(super) fn explain(&mut self, reason: &str) {
        if self.stats.reason != reason {
            if self.stats.reason.is_empty() {
                tracing::warn!(reason, "remote memory takes a slower path");
            }
            self.stats.reason = reason.into();
        }
    }
}
