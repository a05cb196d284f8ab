//! The clock of timestamps: nanoseconds since 1970.
//!
//! It is set from the wall clock once, and then follows the monotonic one, so setting the time does not move it.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

static ORIGIN: LazyLock<(Instant, u64)> =
    LazyLock::new(|| (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().map_or(0, nanos)));

pub(in crate::rpc) fn now() -> u64 {
    at(Instant::now())
}

pub(in crate::rpc) fn at(instant: Instant) -> u64 {
    let (origin, wall) = *ORIGIN;
    match instant.checked_duration_since(origin) {
        Some(after) => wall.saturating_add(nanos(after)),
        None => wall.saturating_sub(nanos(origin - instant)),
    }
}

pub(super) fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
