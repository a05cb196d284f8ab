//! What a process holds, by the kernel's account and the allocator's.
#![allow(unsafe_code)]

use std::fs;
use std::time::{Duration, Instant};

use slipring::control;
use tokio::time::sleep;

use crate::PATIENCE;
use crate::traffic::{Server, Traffic};

/// What tables and tokio's queues may have grown by.
const HEAP_SLACK_BYTES: usize = 512 << 10;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Resources {
    descriptors: usize,
    /// Of memfds and device files: rings, pools, and an adapter's queues.
    mappings: usize,
    pinned_kib: usize,
    heap_bytes: usize,
}

/// Waits until `look` has no complaint.
async fn settle(mut look: impl AsyncFnMut() -> Option<String>) {
    let started = Instant::now();
    while let Some(complaint) = look().await {
        assert!(started.elapsed() < PATIENCE / 2, "something was left behind: {complaint}");
        sleep(Duration::from_millis(200)).await;
    }
}

async fn contexts() -> Vec<control::ContextReport> {
    tokio::task::spawn_blocking(control::report).await.unwrap().unwrap().contexts
}

impl Resources {
    fn now() -> Self {
        let [maps, status] = ["maps", "status"]
            .map(|name| fs::read_to_string(format!("/proc/self/{name}")).unwrap());
        let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
        // SAFETY: it takes nothing, and only reads the allocator's counters under the allocator's locks.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            mappings: maps.matches("/memfd:").count() + maps.matches("/dev/infiniband").count(),
            pinned_kib: pinned.trim_end_matches("kB").trim().parse().unwrap(),
            heap_bytes: heap.uordblks + heap.hblkhd,
        }
    }

    /// What is held after one conversation, which starts all that a process keeps for good.
    pub(crate) async fn baseline(traffic: &Traffic) -> Self {
        let server = traffic.serve().await;
        traffic.until_one_is_whole(server.address).await;
        server.stop().await;
        settle(async || contexts().await.first().map(|context| format!("{context:?}"))).await;
        Self::now()
    }

    /// Requires that an idle server holds nothing, and that the process then returns to this baseline.
    pub(crate) async fn await_return(self, server: Server) {
        settle(async || {
            let busy = contexts().await.into_iter().find(|context| {
                let control::Summary { queue_pairs, cache_bytes, locked_bytes, .. } =
                    context.summary;
                context.channels.len() + queue_pairs + cache_bytes + locked_bytes > 0
            });
            busy.map(|context| format!("{context:#?}"))
        })
        .await;
        server.stop().await;
        settle(async || {
            let now = Self::now();
            let grown = now.descriptors > self.descriptors
                || now.mappings > self.mappings
                || now.pinned_kib > self.pinned_kib
                || now.heap_bytes > self.heap_bytes + HEAP_SLACK_BYTES;
            grown.then(|| format!("{now:?}, from {self:?}"))
        })
        .await;
    }
}
