//! What the tenants of one [`Holder`](super::holder::Holder) may hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use slipring_fabric::{Error, Result};

use super::Limits;

/// About what an adapter pins for an entry of any queue.
pub(super) const ENTRY_BYTES: usize = 128;
/// Each is a mapping, of which the kernel allows the broker 65,530 by default.
const REGIONS: usize = 4096;

#[derive(Debug)]
pub(super) struct Stock {
    what: &'static str,
    limit: usize,
    used: AtomicUsize,
}

/// It is given back when it is dropped.
#[derive(Debug)]
pub(super) struct Share(Arc<Stock>, usize);

impl Stock {
    pub(super) fn take(self: &Arc<Self>, count: usize) -> Result<Share> {
        let add = |used: usize| used.checked_add(count).filter(|&sum| sum <= self.limit);
        let (Self { what, limit, .. }, taken) =
            (&**self, self.used.fetch_update(Relaxed, Relaxed, add));
        taken.map(|_| Share(self.clone(), count)).map_err(|_| {
            Error::Unavailable(format!("one user in one cgroup may have at most {limit} {what}"))
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}

#[derive(Debug)]
pub(super) struct Quota {
    pub(super) connections: Arc<Stock>,
    pub(super) queue_pairs: Arc<Stock>,
    pub(super) protection_domains: Arc<Stock>,
    pub(super) regions: Arc<Stock>,
    pub(super) bytes: Arc<Stock>,
}

impl Quota {
    pub(super) fn new(limits: &Limits) -> Self {
        let stock = |what, limit| Arc::new(Stock { what, limit, used: 0.into() });
        Self {
            connections: stock("connections to the broker", limits.connections),
            queue_pairs: stock("queue pairs", limits.queue_pairs),
            // One is of no use without a queue pair.
            protection_domains: stock("protection domains", limits.queue_pairs),
            regions: stock("regions", REGIONS),
            bytes: stock("bytes of pinned memory", limits.memory_bytes),
        }
    }
}
