//! Handshakes in a test that has paused tokio's clock.
//!
//! A paused runtime with nothing to do jumps to its next timer. A handshake runs on another thread, so the runtime would
//! seem idle, and every timeout around `connect` would expire. The clock does not jump while a blocking task runs.

use std::sync::mpsc;
use std::time::{Duration, Instant};

/// Far more than a handshake on one host takes. After it, a test of a silent server sees its timeout.
const MAX_HOLD: Duration = Duration::from_secs(2);

/// Keeps a paused clock from jumping until the result is dropped.
pub(super) fn hold_paused_clock() -> Option<impl Send + use<>> {
    is_paused().then(|| {
        let (hold, released) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv_timeout(MAX_HOLD));
        hold
    })
}

/// Tokio does not say, so this looks whether its clock moves when the system's does.
fn is_paused() -> bool {
    let (tokios, systems) = (tokio::time::Instant::now(), Instant::now());
    while Instant::now() == systems {}
    tokio::time::Instant::now() == tokios
}
