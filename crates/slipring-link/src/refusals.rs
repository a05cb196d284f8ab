//! How many clients this process's listeners have refused, for operators.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Instant;

use slipring_fabric::{PerProcess, lock};

use crate::Error;

const CAUSES: [&str; 4] = ["key", "version", "transport", "other"];

static TALLIES: PerProcess<Mutex<[Tally; CAUSES.len()]>> = PerProcess::new();

/// The refusals for one cause.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    /// How many there have been.
    pub count: u64,
    /// The latest one's address and error. Some of that can be the client's own text.
    pub latest: String,
    /// When that was.
    pub latest_at: Option<Instant>,
}

pub(crate) fn note(client: SocketAddr, error: &Error) {
    let index = match error {
        Error::NotAdmitted(_) => 0,
        Error::Version { .. } => 1,
        Error::NoTransport(_) => 2,
        _ => 3,
    };
    let tally = &mut lock(TALLIES.get())[index];
    tally.count += 1;
    (tally.latest, tally.latest_at) = (format!("{}: {error}", client.ip()), Some(Instant::now()));
}

/// Each cause with its tally.
pub fn refusals() -> Vec<(&'static str, Tally)> {
    CAUSES.into_iter().zip(lock(TALLIES.get()).clone()).collect()
}
