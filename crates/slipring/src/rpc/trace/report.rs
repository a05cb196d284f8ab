//! The events and metrics that come of timing.

use std::net::SocketAddr;
use std::time::Duration;

use slipring_channel::control::{Warnings, slow_threshold};
use tracing::{Level, Span};

use super::clock::nanos;
use super::parts::{Away, Parts};
use crate::rpc::text::printable;

const TARGET: &str = "slipring::trace";

static SLOW_CALLS: Warnings = Warnings::new();
static SLOW_SECTIONS: Warnings = Warnings::new();

/// Reports a sampled call.
pub(super) fn note_call(span: &Span, method: &str, peer: &str, outcome: &str, parts: Parts) {
    for (part, nanos) in parts.named() {
        metrics::histogram!("slipring_rpc_seconds", "part" => part)
            .record(Duration::from_nanos(nanos));
    }
    let Parts { client_queue, away, total } = parts;
    let offset = |away: Away| away.offset.nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
    macro_rules! emit {
        ($level:expr, $($rest:tt)*) => {
            tracing::event!(
                target: TARGET,
                parent: span,
                $level,
                method = printable(method),
                peer,
                outcome,
                dominant = parts.dominant(),
                total_ns = total,
                client_queue_ns = client_queue,
                network_ns = away.map(Away::network),
                server_queue_ns = away.map(|away| away.server_queue),
                handling_ns = away.map(|away| away.handling),
                request_ns = away.map(|away| away.request),
                reply_ns = away.map(|away| away.reply),
                offset_ns = away.map(offset),
                offset_error_ns = away.map(|away| away.offset.error),
                $($rest)*
            )
        };
    }
    emit!(Level::INFO, "sampled call");
    let threshold_ns = nanos(slow_threshold());
    if total > threshold_ns
        && let Some(suppressed) = SLOW_CALLS.admit()
    {
        emit!(Level::WARN, threshold_ns, suppressed, "slow call");
    }
}

/// Warns if a handler that ran for `time` on its connection's task took too long.
#[inline]
pub(in crate::rpc) fn note_section(method: &[u8], peer: SocketAddr, time: Duration) {
    let threshold = slow_threshold();
    if time > threshold {
        warn_of_section(method, peer, time, threshold);
    }
}

#[cold]
fn warn_of_section(method: &[u8], peer: SocketAddr, time: Duration, threshold: Duration) {
    let Some(suppressed) = SLOW_SECTIONS.admit() else { return };
    tracing::warn!(
        target: TARGET,
        method = printable(&String::from_utf8_lossy(method)),
        %peer,
        blocked_ns = nanos(time),
        threshold_ns = nanos(threshold),
        suppressed,
        "slow handler blocked its connection; use spawn_blocking"
    );
}
