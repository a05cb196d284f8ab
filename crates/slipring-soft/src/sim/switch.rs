//! The network between adapters: rate, delay, loss and a bounded queue.

use std::time::Duration;

/// A lossy switch with one output queue for each adapter. It passes or drops a request whole.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Switch {
    /// The rate of each port.
    pub bytes_per_second: f64,
    /// What each port can hold. An empty port takes a request of any length.
    pub queue_bytes: usize,
    /// The time to cross it, one way, when it is empty.
    pub delay: Duration,
    /// The share of requests that it loses anyway.
    pub loss: f64,
    /// How long an adapter waits before it sends a lost request again.
    pub resend_after: Duration,
}

impl Default for Switch {
    /// 100 Gb/s, 1 MiB, 2 µs, no loss, and 1 ms.
    fn default() -> Self {
        Self {
            bytes_per_second: 12.5e9,
            queue_bytes: 1 << 20,
            delay: Duration::from_micros(2),
            loss: 0.0,
            resend_after: Duration::from_millis(1),
        }
    }
}

/// A request's way through the switch.
#[derive(Debug, Default)]
pub(super) struct Transit {
    /// Nothing happens to it before this.
    pub(super) due: Duration,
    /// The switch has taken it, so the next can follow.
    pub(super) queued: bool,
    /// When its acknowledgement is back.
    pub(super) answered: Duration,
    /// Since when its target has not answered.
    pub(super) unanswered: Option<Duration>,
}
