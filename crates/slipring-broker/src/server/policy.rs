//! The host's policy, made stricter for tenants. They are not trusted, so even an empty request has a cost.

use std::time::{Duration, Instant};

use slipring_policy::{Batch, Gate, Policy, Verdict};

/// The least that a request counts for, since even an empty one has headers.
const REQUEST_BYTES: usize = 32;
/// Lone empty requests that are free in each second, so that keepalives never wait.
const KEEPALIVES: u32 = 16;

#[derive(Debug)]
pub(super) struct TenantPolicy {
    gate: Gate,
    /// When this second began, and how many it has had.
    keepalives: (Instant, u32),
}

impl TenantPolicy {
    pub(super) fn new(gate: Gate) -> Self {
        Self { gate, keepalives: (Instant::now(), 0) }
    }

    fn admits_keepalive(&mut self) -> bool {
        if self.keepalives.0.elapsed() >= Duration::from_secs(1) {
            self.keepalives = (Instant::now(), 0);
        }
        self.keepalives.1 = self.keepalives.1.saturating_add(1);
        self.keepalives.1 <= KEEPALIVES
    }
}

impl Policy for TenantPolicy {
    fn admit(&mut self, mut batch: Batch) -> Verdict {
        if (batch.requests, batch.bytes) != (1, 0) || !self.admits_keepalive() {
            batch.bytes = batch.bytes.max(batch.requests * REQUEST_BYTES);
        }
        self.gate.admit(batch)
    }

    fn wants_delays(&self) -> bool {
        self.gate.wants_delays()
    }

    fn completed(&mut self, posted: Instant, polled: Instant) {
        self.gate.completed(posted, polled);
    }
}
