//! The result of a run, for programs and for people.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::job::{Job, Test};
use super::rounds::Round;
use super::transport::{Path, TransportReport};
use super::trips::{Percentiles, Trips};
use super::units::{scaled, time};
use crate::{size, text};

/// What the flow models add.
#[derive(Debug, Default, Serialize)]
pub(super) struct Traffic {
    /// Without the elephants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) connections: Option<usize>,
    /// How many connections ended on each, with the elephants.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) transports: BTreeMap<String, usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) incast: Option<Bursts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) elephants: Option<Elephants>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) open_loop: Option<Pace>,
}

impl Traffic {
    /// What was asked for, if it was a flow model.
    pub(super) fn summary(&self) -> Option<String> {
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let mut parts = vec![counted(self.connections? as u64, "connection")];
        if let Some(Bursts { burst, .. }) = self.incast {
            parts.push(format!("incast of {} from each", counted(burst, "message")));
        }
        if let Some(Pace { rate, .. }) = self.open_loop {
            parts.push(format!("open loop at {rate} msg/s"));
        }
        if let Some(Elephants { connections, size, .. }) = self.elephants {
            let elephants = counted(connections as u64, "elephant");
            parts.push(format!("beside {elephants} with messages of {}", size::show(size)));
        }
        Some(parts.join(", "))
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Bursts {
    pub(super) bursts: u64,
    /// Messages from each connection in each.
    pub(super) burst: u64,
}

#[derive(Debug, Serialize)]
pub(super) struct Elephants {
    connections: usize,
    size: usize,
    messages: u64,
    seconds: f64,
    pub(super) bytes_per_sec: f64,
}

impl Elephants {
    pub(super) fn new(connections: usize, size: usize, messages: u64, elapsed: Duration) -> Self {
        let seconds = elapsed.as_secs_f64();
        let bytes_per_sec = messages as f64 * size as f64 / seconds;
        Self { connections, size, messages, seconds, bytes_per_sec }
    }
}

/// How well an open loop kept to its timetable.
#[derive(Debug, Serialize)]
pub(super) struct Pace {
    pub(super) rate: u64,
    pub(super) kept: bool,
    /// Messages that were abandoned, and so not timed.
    pub(super) unsent: u64,
    /// The longest that a message was due before its channel had it.
    pub(super) max_lag_ns: u64,
}

#[derive(Debug, Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) transport_report: TransportReport,
    pub(super) size: usize,
    /// For latency, replies.
    pub(super) messages: u64,
    seconds: f64,
    pub(super) msgs_per_sec: f64,
    /// Both ends together, like `work_requests`.
    cpu_seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    work_requests: Option<u64>,
    /// For an incast, of whole bursts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) rtt_ns: Option<Trips>,
    #[serde(flatten)]
    pub(super) traffic: Traffic,
    #[serde(skip)]
    pub(super) test: Test,
}

impl Report {
    pub(super) fn new(
        job: &Job,
        (transport_report, round, traffic): (TransportReport, Round, Traffic),
        percentiles: &Percentiles,
    ) -> Self {
        let seconds = round.elapsed.as_secs_f64();
        Self {
            transport_report,
            size: job.size,
            messages: round.messages,
            seconds,
            msgs_per_sec: round.messages as f64 / seconds,
            cpu_seconds: round.cost.cpu.as_secs_f64(),
            work_requests: round.cost.requests,
            rtt_ns: Trips::new(round.trips, percentiles),
            traffic,
            test: job.test,
        }
    }

    pub(super) fn bytes_per_sec(&self) -> f64 {
        self.msgs_per_sec * self.size as f64
    }

    pub(super) fn cpu_ns_each(&self) -> f64 {
        self.cpu_seconds * 1e9 / self.messages as f64
    }

    pub(super) fn fell_behind(&self) -> bool {
        self.traffic.open_loop.as_ref().is_some_and(|pace| !pace.kept)
    }

    /// What `rtt_ns` is the time of.
    pub(super) fn trip_name(&self) -> &'static str {
        if self.traffic.incast.is_some() { "whole burst" } else { "round trip" }
    }

    /// How the messages travelled.
    fn transport_lines(&self) -> Vec<(&'static str, String)> {
        let (TransportReport { reason, moves, paths, .. }, transports) =
            (&self.transport_report, &self.traffic.transports);
        let mut lines = vec![("transport", self.transport_report.to_string())];
        if transports.len() > 1 {
            let counts = transports.iter().map(|(name, count)| format!("{count} on {name}"));
            lines.push(("connections", Vec::from_iter(counts).join(", ")));
        }
        if !reason.is_empty() {
            lines.push(("passed over", reason.clone()));
        }
        for Path { port, sent_bytes, trouble } in paths {
            let trouble = trouble.as_ref().map_or(String::new(), |why| format!("; {why}"));
            let megabytes = *sent_bytes as f64 / 1e6;
            lines.push(("path", format!("{port} carried {megabytes:.1} MB{trouble}")));
        }
        if let Some(moves @ 1..) = moves {
            lines.push(("moved", format!("{moves} times between transports")));
        }
        lines
    }

    /// What was measured.
    fn figure_lines(&self) -> Vec<(&'static str, String)> {
        let Self { size, messages, seconds, traffic, .. } = self;
        let mut lines = Vec::from_iter(traffic.summary().map(|summary| ("traffic", summary)));
        let bursts = traffic.incast.as_ref().map(|incast| format!(", as {} bursts", incast.bursts));
        let bursts = bursts.unwrap_or_default();
        lines.push((
            "checked",
            format!("{messages} messages of {size} B in {seconds:.2} s{bursts}"),
        ));
        lines.extend(self.rtt_ns.iter().map(|trips| (self.trip_name(), trips.to_string())));
        if self.test == Test::Rate || traffic.connections.is_some() {
            let [rate, bytes] = [self.msgs_per_sec, self.bytes_per_sec()].map(scaled);
            lines.push(("rate", format!("{rate}msg/s, {bytes}B/s")));
        }
        if let Some(Pace { rate, kept, unsent, max_lag_ns }) = traffic.open_loop {
            let (verdict, lag) = (if kept { "kept" } else { "NOT KEPT" }, time(max_lag_ns as f64));
            lines.push(("open loop", format!("{rate} msg/s {verdict}; sent at most {lag} late")));
            if unsent > 0 {
                let warning = format!("{unsent} messages, so the true times are worse than these");
                lines.push(("never sent", warning));
            }
        }
        if let Some(Elephants { messages, bytes_per_sec, .. }) = traffic.elephants {
            let (bytes, cpu) = (scaled(bytes_per_sec), self.cpu_seconds);
            lines.push(("elephants", format!("{messages} messages checked, {bytes}B/s")));
            lines.push(("all cost", format!("{cpu:.2} s of CPU, at both ends together")));
        } else {
            let each =
                |requests| format!(" and {:.3} work requests", requests as f64 / *messages as f64);
            let (cpu, requests) =
                (time(self.cpu_ns_each()), self.work_requests.map(each).unwrap_or_default());
            lines.push(("each costs", format!("{cpu} of CPU{requests}, at both ends together")));
        }
        lines
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.transport_lines().into_iter().chain(self.figure_lines());
        let lines = lines.map(|(name, line)| format!("{name:11} {}", text::plain(&line)));
        f.write_str(&Vec::from_iter(lines).join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::plot;
    use crate::perf::sweep::Sweep;

    fn report(words: &str, size: usize) -> Report {
        let mut trips = Round::histogram().unwrap();
        trips.saturating_record(500);
        let path = Path { port: words.into(), sent_bytes: 1, trouble: Some(words.into()) };
        let [transport, reason, route] = [words; 3].map(String::from);
        Report {
            transport_report: TransportReport {
                transport,
                reason,
                route,
                moves: None,
                paths: vec![path],
            },
            size,
            messages: 1,
            seconds: 1.0,
            msgs_per_sec: 1.0,
            cpu_seconds: 1.0,
            work_requests: None,
            rtt_ns: Trips::new(trips, &Percentiles::default()),
            traffic: Traffic::default(),
            test: Test::Latency,
        }
    }

    #[test]
    fn words_of_a_peer_stay_text() {
        let outputs = |words| {
            let reports = [report(words, 0), report(words, 64)];
            let [one, both] = [&reports[..1], &reports].map(|some| plot::render("", some).unwrap());
            [reports[0].to_string(), Sweep { sweep: &reports }.to_string(), one, both]
        };
        let hostile = outputs("</text><script>&\x1b[2J\r\n\0\u{9b}\u{ffff}");
        for (hostile, tame) in hostile.iter().zip(outputs("tame")) {
            assert!(!hostile.contains(|c: char| c.is_control() && c != '\n'), "{hostile:?}");
            assert_eq!(hostile.lines().count(), tame.lines().count(), "{hostile}");
        }
        for svg in &hostile[2..] {
            assert!(svg.contains("&lt;/text&gt;&lt;script&gt;&amp;"), "{svg}");
            assert!(!svg.contains("<script") && !svg.contains('\u{ffff}'), "{svg}");
        }
    }
}
