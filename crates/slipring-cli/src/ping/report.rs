//! The result of one ping.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::table;

/// From best to worst.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    #[default]
    Ok,
    /// Messages arrive, but RDMA or one of its rails has failed.
    Degraded,
    /// In a mesh: the pinging host could not be asked.
    Untested,
    Failed,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Degraded => "DEGRADED",
            Self::Untested => "UNTESTED",
            Self::Failed => "FAILED",
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Path {
    pub(super) port: String,
    pub(super) trouble: Option<String>,
}

/// Round-trip times, in nanoseconds.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct RoundTrip {
    min: u64,
    pub(super) p50: u64,
    max: u64,
}

impl RoundTrip {
    pub(super) fn of(mut times: Vec<u64>) -> Option<Self> {
        times.sort_unstable();
        Some(Self { min: *times.first()?, p50: times[times.len() / 2], max: *times.last()? })
    }
}

pub(super) fn time(nanoseconds: u64) -> String {
    match nanoseconds as f64 / 1e3 {
        micros if micros < 1e3 => format!("{micros:.1} µs"),
        micros => format!("{:.1} ms", micros / 1e3),
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(super) peer: String,
    pub(crate) verdict: Verdict,
    /// Why the verdict is not `ok`.
    pub(crate) causes: Vec<String>,
    pub(super) transport: Option<String>,
    /// Why each better transport is not in use.
    pub(super) reason: String,
    pub(super) route: String,
    pub(super) paths: Vec<Path>,
    pub(super) rtt_ns: Option<RoundTrip>,
    /// The bytes that went there and back unchanged.
    pub(crate) checked_bytes: usize,
}

impl Report {
    pub(super) fn without_result(peer: &str, verdict: Verdict, cause: String) -> Self {
        Self { peer: peer.into(), verdict, causes: vec![cause], ..Self::default() }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![
            ("peer", self.peer.clone()),
            ("transport", self.transport.clone().unwrap_or_default()),
            ("route", self.route.clone()),
            ("passed over", self.reason.clone()),
        ];
        rows.extend(self.paths.iter().map(|Path { port, trouble }| {
            (
                "path",
                format!(
                    "{port} {}",
                    trouble.as_ref().map_or("works".into(), |t| format!("is idle: {t}"))
                ),
            )
        }));
        rows.extend(self.rtt_ns.map(|rtt| {
            let [min, p50, max] = [rtt.min, rtt.p50, rtt.max].map(time);
            ("round trip", format!("min {min}, median {p50}, max {max}"))
        }));
        if self.transport.is_some() && self.rtt_ns.is_none() {
            rows.push(("round trip", "not timed, since only `slipring serve` echoes".into()));
        }
        rows.push(("verdict", self.verdict.to_string()));
        rows.extend(self.causes.iter().map(|cause| ("cause", cause.clone())));
        rows.retain(|(_, value)| !value.is_empty());
        f.write_str(&table(&[], rows.into_iter().map(|(name, value)| vec![name.into(), value])))
    }
}
