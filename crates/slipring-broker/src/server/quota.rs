//! What the tenants of one [`QuotaOwner`](super::owner::QuotaOwner) may hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use slipring_fabric::{Error, Result};

use super::Limits;

/// About what an adapter pins for an entry of any queue.
pub(super) const ENTRY_BYTES: usize = 128;
/// The most regions for one owner. Each is a mapping, and by default the kernel allows the broker 65,530 of those.
const REGIONS: usize = 4096;

#[derive(Debug)]
pub(super) struct Limit {
    what: &'static str,
    limit: usize,
    used: AtomicUsize,
}

/// An amount taken from a [`Limit`]. Dropping it gives the amount back.
#[derive(Debug)]
pub(super) struct Permit(Arc<Limit>, usize);

impl Limit {
    pub(super) fn take(self: &Arc<Self>, count: usize) -> Result<Permit> {
        let add = |used: usize| used.checked_add(count).filter(|&sum| sum <= self.limit);
        if self.used.fetch_update(Relaxed, Relaxed, add).is_err() {
            let Self { what, limit, .. } = &**self;
            return Err(Error::Unavailable(format!(
                "one user in one cgroup may have at most {limit} {what}"
            )));
        }
        Ok(Permit(self.clone(), count))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}

#[derive(Debug)]
pub(super) struct Quota {
    pub(super) connections: Arc<Limit>,
    pub(super) queue_pairs: Arc<Limit>,
    pub(super) protection_domains: Arc<Limit>,
    pub(super) regions: Arc<Limit>,
    pub(super) bytes: Arc<Limit>,
}

impl Quota {
    pub(super) fn new(limits: &Limits) -> Self {
        let limit_of = |what, limit| Arc::new(Limit { what, limit, used: 0.into() });
        Self {
            connections: limit_of("connections to the broker", limits.connections),
            queue_pairs: limit_of("queue pairs", limits.queue_pairs),
            // A protection domain is of no use without a queue pair, so the two have the same limit.
            protection_domains: limit_of("protection domains", limits.queue_pairs),
            regions: limit_of("regions", REGIONS),
            bytes: limit_of("bytes of pinned memory", limits.memory_bytes),
        }
    }
}
