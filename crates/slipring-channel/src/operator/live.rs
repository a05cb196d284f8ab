//! The live settings that belong to the whole process, and the limit on warnings.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use slipring_fabric::{Error, lock};

const TRACE_VARIABLE: &str = "SLIPRING_TRACE_EVERY";
const WARNING_PAUSE: Duration = Duration::from_secs(10);

pub(crate) static TRACE_EVERY: LazyLock<AtomicU32> =
    LazyLock::new(|| trace_every_at_start().unwrap_or(0).into());
/// In nanoseconds.
pub(crate) static SLOW_THRESHOLD: AtomicU64 = AtomicU64::new(100_000_000);
pub(crate) static POLL_GAP: AtomicU64 = AtomicU64::new(500_000_000);

fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned())
        .filter(|text| !text.is_empty())
}

fn trace_every_at_start() -> Result<u32, Error> {
    let Some(text) = variable(TRACE_VARIABLE) else { return Ok(1024) };
    text.parse().map_err(|_| {
        Error::setting(TRACE_VARIABLE, format_args!("{text:?}"), "a whole number, or 0 for off")
    })
}

pub(crate) fn wants_socket() -> Result<bool, Error> {
    match variable("SLIPRING_CONTROL").as_deref() {
        None | Some("on") => Ok(true),
        Some("off") => Ok(false),
        Some(text) => {
            Err(Error::setting("SLIPRING_CONTROL", format_args!("{text:?}"), "on or off"))
        }
    }
}

pub(crate) fn check_environment() -> Result<(), Error> {
    trace_every_at_start().and(wants_socket()).map(drop)
}

/// One call in this many is traced. Zero is off.
#[inline]
pub fn trace_every() -> u32 {
    TRACE_EVERY.load(Relaxed)
}

/// What takes longer than this is reported.
#[inline]
pub fn slow_threshold() -> Duration {
    Duration::from_nanos(SLOW_THRESHOLD.load(Relaxed))
}

/// A context that has channels and goes unpolled for longer than this is reported.
#[inline]
pub(crate) fn poll_gap() -> Duration {
    Duration::from_nanos(POLL_GAP.load(Relaxed))
}

/// Lets one warning of a kind through every ten seconds.
#[derive(Debug, Default)]
pub struct Warnings(Mutex<(Option<Instant>, u64)>);

impl Warnings {
    /// One that has let none through yet.
    pub const fn new() -> Self {
        Self(Mutex::new((None, 0)))
    }

    /// If one may go now, gives how many have been suppressed since the last.
    pub fn admit(&self) -> Option<u64> {
        let ((last, suppressed), now) = (&mut *lock(&self.0), Instant::now());
        if last.is_some_and(|last| now < last + WARNING_PAUSE) {
            *suppressed += 1;
            return None;
        }
        *last = Some(now);
        Some(std::mem::take(suppressed))
    }
}
