//! What goes to the `metrics` facade. Nothing here runs for a message.

use metrics::{counter, describe_counter, describe_gauge, gauge};

use super::{Refusals, Summary, calls};

/// A counter's name, and what it counts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Counter(&'static str, &'static str);

pub(crate) const SENT: Counter =
    Counter("slipring_sent_bytes_total", "Bytes that peers have acknowledged.");
pub(crate) const RECEIVED: Counter =
    Counter("slipring_received_bytes_total", "Bytes that have arrived.");
pub(crate) const RESENT: Counter =
    Counter("slipring_resent_bytes_total", "Bytes that were sent again.");
pub(crate) const CONNECTED: Counter =
    Counter("slipring_connections_total", "Channels that have come to work.");
pub(crate) const FALLBACKS: Counter =
    Counter("slipring_fallbacks_total", "Channels that went to TCP since RDMA failed.");
pub(crate) const LOST_PEERS: Counter =
    Counter("slipring_lost_peers_total", "Channels whose peer died, froze or restarted.");
pub(crate) const PATH_FAILURES: Counter =
    Counter("slipring_path_failures_total", "Working queue pairs that failed.");
pub(crate) const POLL_GAPS: Counter =
    Counter("slipring_poll_gaps_total", "Pauses of a poll loop beyond poll_gap.");

impl Counter {
    pub(crate) fn add(self, count: u64) {
        counter!(self.0).increment(count);
    }
}

/// Sets the gauges. It also makes each counter exist, since an alert cannot see a first increase otherwise, and since
/// a recorder can be installed at any time.
pub(crate) fn publish(summaries: &[Summary], stalled: usize) {
    for counter in
        [SENT, RECEIVED, RESENT, CONNECTED, FALLBACKS, LOST_PEERS, PATH_FAILURES, POLL_GAPS]
    {
        describe_counter!(counter.0, counter.1);
        counter.add(0);
    }
    let sum = |part: &dyn Fn(&Summary) -> usize| summaries.iter().map(part).sum::<usize>() as f64;
    describe_gauge!("slipring_channels", "Channels, by what they send on.");
    for transport in ["shm", "verbs", "tcp"] {
        let count = sum(&|summary| summary.transports.get(transport).copied().unwrap_or(0));
        gauge!("slipring_channels", "transport" => transport).set(count);
    }
    for (name, meaning, value) in [
        (
            "slipring_fallen_back_channels",
            "Channels that are without RDMA since it failed.",
            sum(&|s| s.fallen_back),
        ),
        ("slipring_paths_down", "Paths that should work and do not.", sum(&|s| s.paths_down)),
        ("slipring_queue_pairs", "Queue pairs in use.", sum(&|s| s.queue_pairs)),
        ("slipring_cache_bytes", "The size of the memory caches.", sum(&|s| s.cache_bytes)),
        (
            "slipring_locked_bytes",
            "Memory that is registered with adapters.",
            sum(&|s| s.locked_bytes),
        ),
        (
            "slipring_waiting_for_cap",
            "Channels that have just waited for max_outstanding.",
            sum(&|s| s.waiting_for_cap),
        ),
        (
            "slipring_blocked_senders",
            "Channels whose sender was waiting for room at each look for a second or more.",
            sum(&|s| s.blocked_senders),
        ),
        ("slipring_lent_bytes", "Memory that is lent to peers.", sum(&|s| s.lent_bytes as usize)),
        (
            "slipring_rpc_full_connections",
            "Served connections that have reached max_calls.",
            calls::FULL_CONNECTIONS.get() as f64,
        ),
        (
            "slipring_stalled_contexts",
            "Contexts that have channels and are not polled.",
            stalled as f64,
        ),
    ] {
        describe_gauge!(name, meaning);
        gauge!(name).set(value);
    }
    describe_counter!("slipring_refusals_total", "Clients that listeners have refused.");
    for Refusals { cause, count, .. } in Refusals::all() {
        counter!("slipring_refusals_total", "cause" => cause).absolute(count);
    }
    publish_calls();
}

fn publish_calls() {
    describe_counter!("slipring_rpc_calls_total", "RPC calls.");
    describe_counter!("slipring_rpc_errors_total", "RPC calls that have failed.");
    describe_gauge!("slipring_rpc_calls_under_way", "RPC calls that have started and not ended.");
    describe_gauge!("slipring_rpc_calls_queued", "RPC calls that wait to start.");
    for method in calls::report() {
        for (side, counts) in method.sides() {
            let labels = [("method", method.name.clone()), ("side", side.into())];
            counter!("slipring_rpc_calls_total", &labels).absolute(counts.calls);
            counter!("slipring_rpc_errors_total", &labels).absolute(counts.errors);
            gauge!("slipring_rpc_calls_under_way", &labels).set(counts.under_way as f64);
            gauge!("slipring_rpc_calls_queued", &labels).set(counts.queued as f64);
        }
    }
}
