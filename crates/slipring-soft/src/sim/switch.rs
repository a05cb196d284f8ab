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
    unanswered: Option<Duration>,
}

impl World {
    /// A request leaves its adapter. A READ's bytes take the place of its answer.
    pub(super) fn enter(&mut self, place: Place, index: usize) {
        let Some(peer) = self.peer_of(place) else {
            let given_up = !self.keeps_trying(place, index);
            return self.queue(place).requests[index].transit.queued = given_up;
        };
        let (now, work) = (self.now, self.queue(place).requests[index].work);
        let port = &mut self.devices[if work.op.fetches() { place.0 } else { peer.0 }];
        let switch = port.profile.switch.or(self.switch).unwrap_or_default();
        let lost = self.random.f64() < switch.loss;
        let held = port.port_busy_until.saturating_sub(now).as_secs_f64() * switch.bytes_per_second;
        let len = work.byte_count() as f64;
        let mut transit = Transit { due: now + switch.resend_after, ..Transit::default() };
        if !lost && (held == 0.0 || held + len <= switch.queue_bytes as f64) {
            port.port_busy_until = now.max(port.port_busy_until)
                + Duration::from_secs_f64(len / switch.bytes_per_second);
            (transit.queued, transit.answered) = (true, port.port_busy_until + 2 * switch.delay);
            transit.due = transit.answered - switch.delay * u32::from(!work.op.fetches());
        } else {
            self.drops += 1;
        }
        self.queue(place).requests[index].transit = transit;
    }

    /// Whether a request that has found no peer is to be sent again.
    pub(super) fn keeps_trying(&mut self, place: Place, index: usize) -> bool {
        if self.switch.is_none() {
            self.now += RETRY_TIME;
            return false;
        }
        let now = self.now;
        let transit = &mut self.queue(place).requests[index].transit;
        let again = now < *transit.unanswered.get_or_insert(now) + RETRY_TIME;
        if again {
            (transit.due, transit.queued) = (now + RETRY_TIME / 7, false);
        }
        again
    }
}
