//! Time on the wire: rate, delay, loss and a bounded queue.

use std::time::Duration;

use super::delivery::RETRY_TIME;
use super::world::{Place, World};

/// A lossy switch with one output queue for each adapter. It passes or drops a request whole.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Switch {
    /// The rate of each port.
    pub bytes_per_second: f64,
    /// What each port can hold. An empty port takes a request of any length.
    pub queue_bytes: usize,
    /// The time to cross it when it is empty.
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
    queued: bool,
    /// Since when its target has not answered.
    unanswered: Option<Duration>,
}

impl World {
    /// Whether a request for `peer` must wait before it arrives, or fails for want of a peer.
    pub(super) fn is_delayed(&mut self, place: Place, index: usize, peer: Option<Place>) -> bool {
        let Some(switch) = self.switch else {
            self.now += if peer.is_none() { RETRY_TIME } else { Duration::ZERO };
            return false;
        };
        let now = self.now;
        let request = &mut self.queue(place).requests[index];
        let (work, transit) = (request.work, &mut request.transit);
        let Some(peer) = peer else {
            transit.due = now + RETRY_TIME / 7;
            return now < *transit.unanswered.get_or_insert(now) + RETRY_TIME;
        };
        if transit.queued {
            return false;
        }

        let lost = self.random.f64() < switch.loss;
        let port = if work.op.fetches() { place.0 } else { peer.0 };
        let busy_until = &mut self.devices[port].port_busy_until;
        let held = busy_until.saturating_sub(now).as_secs_f64() * switch.bytes_per_second;
        let len = work.byte_count() as f64;
        let queued = !lost && (held == 0.0 || held + len <= switch.queue_bytes as f64);
        let due = if queued {
            *busy_until =
                now.max(*busy_until) + Duration::from_secs_f64(len / switch.bytes_per_second);
            *busy_until + switch.delay
        } else {
            self.drops += 1;
            now + switch.resend_after
        };
        self.queue(place).requests[index].transit = Transit { due, queued, unanswered: None };
        true
    }
}
