//! The result of a run, for programs and for people.

use std::fmt;

use serde::Serialize;
use slipring::PathStatus;

use super::job::{Job, Test};
use super::rounds::Round;

/// How the messages travelled at the end.
#[derive(Debug, Serialize)]
pub(super) struct Way {
    pub(super) transport: String,
    /// Why each better transport was not used.
    pub(super) reason: String,
    pub(super) route: String,
    /// How often a channel changed transport.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) moves: Option<u64>,
    /// Its paths through adapters, if it has several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) paths: Vec<Path>,
}

#[derive(Debug, Serialize)]
pub(super) struct Path {
    port: String,
    sent_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    trouble: Option<String>,
}

impl Path {
    pub(super) fn list(paths: Vec<PathStatus>) -> Vec<Self> {
        let several = paths.len() > 1;
        let paths = paths.into_iter().filter(|_| several);
        paths
            .map(|PathStatus { port, sent_bytes, trouble, .. }| Self { port, sent_bytes, trouble })
            .collect()
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    way: Way,
    size: usize,
    /// For latency, round trips.
    messages: u64,
    seconds: f64,
    msgs_per_sec: f64,
    /// Both ends together, like `work_requests`.
    cpu_seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    work_requests: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rtt_ns: Option<Trips>,
    #[serde(skip)]
    test: Test,
}

#[derive(Debug, Serialize)]
struct Trips {
    mean: f64,
    p50: u64,
    p99: u64,
    p999: u64,
}

impl Report {
    pub(super) fn new(job: &Job, way: Way, round: &Round) -> Self {
        let (seconds, at) = (round.elapsed.as_secs_f64(), |q| round.trips.value_at_quantile(q));
        let trips =
            Trips { mean: round.trips.mean(), p50: at(0.5), p99: at(0.99), p999: at(0.999) };
        Self {
            way,
            size: job.size,
            messages: round.messages,
            seconds,
            msgs_per_sec: round.messages as f64 / seconds,
            cpu_seconds: round.cost.cpu.as_secs_f64(),
            work_requests: round.cost.requests,
            rtt_ns: (!round.trips.is_empty()).then_some(trips),
            test: job.test,
        }
    }
}

/// Three digits, with k, M or G.
fn scaled(value: f64) -> String {
    let (value, prefix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|&(scale, _)| value >= scale)
        .map_or((value, ""), |(scale, prefix)| (value / scale, prefix));
    let decimals = 2 - usize::from(value >= 10.0) - usize::from(value >= 100.0);
    format!("{value:.decimals$} {prefix}")
}

fn time(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e4 => format!("{nanoseconds:.0} ns"),
        ..1e7 => format!("{:.1} µs", nanoseconds / 1e3),
        _ => format!("{:.1} ms", nanoseconds / 1e6),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            way: Way { transport, reason, route, moves, paths },
            size,
            messages,
            seconds,
            ..
        } = self;
        writeln!(f, "transport   {transport} ({route})")?;
        if !reason.is_empty() {
            writeln!(f, "passed over {reason}")?;
        }
        for Path { port, sent_bytes, trouble } in paths {
            let trouble = trouble.as_ref().map_or(String::new(), |why| format!("; {why}"));
            writeln!(f, "path        {port} carried {:.1} MB{trouble}", *sent_bytes as f64 / 1e6)?;
        }
        if let Some(moves @ 1..) = moves {
            writeln!(f, "moved       {moves} times between transports")?;
        }
        writeln!(f, "checked     {messages} messages of {size} B in {seconds:.2} s")?;
        if let Some(Trips { mean, p50, p99, p999 }) = self.rtt_ns {
            let [mean, p50, p99, p999] = [mean, p50 as f64, p99 as f64, p999 as f64].map(time);
            writeln!(f, "round trip  mean {mean}, p50 {p50}, p99 {p99}, p99.9 {p999}")?;
        }
        if self.test == Test::Rate {
            let [rate, bytes] = [1, *size].map(|size| scaled(self.msgs_per_sec * size as f64));
            writeln!(f, "rate        {rate}msg/s, {bytes}B/s")?;
        }
        let cpu = time(self.cpu_seconds * 1e9 / *messages as f64);
        let each =
            |requests| format!(" and {:.3} work requests", requests as f64 / *messages as f64);
        let requests = self.work_requests.map(each).unwrap_or_default();
        write!(f, "each costs  {cpu} of CPU{requests}, at both ends together")
    }
}
