//! A sample, for people.

use std::collections::{BTreeSet, HashMap};

use slipring_channel::control::{ChannelReport, MethodReport, Summary};

use super::{ProcessSample, Rate, Sample};
use crate::text::{plain, table};

const HEADER: [&str; 12] = [
    "ID",
    "PEER",
    "TRANSPORT",
    "PATHS",
    "WINDOW",
    "UNACKED",
    "UNREAD",
    "SENT/S",
    "RECEIVED/S",
    "RESENT",
    "MOVES",
    "LENT",
];
const METHODS_HEADER: [&str; 6] = ["METHOD", "SIDE", "CALLS", "ERRORS", "UNDER WAY", "QUEUED"];

pub(super) fn sample(sample: &Sample, log: bool) -> String {
    let mut parts = Vec::from_iter(sample.processes.iter().map(|seen| process(seen, log)));
    parts.extend(
        sample.unanswered.iter().map(|one| format!("process {}: {}\n", one.pid, plain(&one.error))),
    );
    parts.extend((!sample.traffic.processes.is_empty()).then(|| sample.traffic.render()));
    if parts.is_empty() {
        return "No Slipring process is here. As root, --containers looks further.\n".into();
    }
    parts.join("\n")
}

pub(super) fn bytes(count: f64) -> String {
    let units = [(1u64 << 40, "T"), (1 << 30, "G"), (1 << 20, "M"), (1 << 10, "K")];
    let unit = units.into_iter().find(|&(scale, _)| count >= scale as f64);
    unit.map_or(format!("{count:.0}"), |(scale, unit)| format!("{:.1}{unit}", count / scale as f64))
}

fn peer(channel: &ChannelReport) -> String {
    channel.peer_addr.map_or("-".into(), |peer| peer.to_string())
}

fn row(channel: &ChannelReport, rate: Option<&Rate>) -> Vec<String> {
    let transport = match (&channel.error, &channel.transport, channel.lane.as_deref()) {
        (Some(_), ..) => "ended".into(),
        (_, Some(transport), Some(lane)) if transport == "verbs" => format!("verbs {lane}"),
        (_, transport, _) => transport.clone().unwrap_or("waiting".into()),
    };
    let working = channel.paths.iter().filter(|path| path.trouble.is_none()).count();
    let paths = if channel.paths.is_empty() {
        "-".into()
    } else {
        format!("{working}/{}", channel.paths.len())
    };
    let mut cells = vec![channel.id.to_string(), peer(channel), transport, paths];
    cells.extend(
        [channel.window_bytes, channel.unacknowledged_bytes, channel.unread_bytes]
            .map(|count| bytes(count as f64)),
    );
    let rates = rate.map(|rate| [rate.sent_bytes_per_sec, rate.received_bytes_per_sec].map(bytes));
    cells.extend(rates.unwrap_or(["-".into(), "-".into()]));
    cells.extend([
        bytes(channel.resent_bytes as f64),
        channel.moves.to_string(),
        bytes(channel.lent_bytes as f64),
    ]);
    cells
}

/// A row for each side at which the method has been called.
fn method_rows(method: &MethodReport) -> impl Iterator<Item = Vec<String>> {
    method.sides().filter(|(_, counts)| counts.is_used()).map(|(side, counts)| {
        let counts = [counts.calls, counts.errors, counts.under_way, counts.queued];
        let names = [method.name.clone(), side.into()];
        names.into_iter().chain(counts.map(|count| count.to_string())).collect()
    })
}

fn process(seen: &ProcessSample, log: bool) -> String {
    let report = &seen.report;
    let sum = |part: fn(&Summary) -> usize| {
        report.contexts.iter().map(|context| part(&context.summary) as f64).sum::<f64>()
    };
    let mut text = format!(
        "{} ({}): cache {}, locked {}, queue pairs {} and {} cached\n",
        plain(&report.program),
        report.pid,
        bytes(sum(|summary| summary.cache_bytes)),
        bytes(sum(|summary| summary.locked_bytes)),
        sum(|summary| summary.queue_pairs),
        sum(|summary| summary.cached_queue_pairs),
    );
    let mut lines = Vec::new();
    if seen.channels().next().is_some() {
        let rates = HashMap::<_, _>::from_iter(seen.rates.iter().map(|rate| (rate.channel, rate)));
        let rows = seen.channels().map(|channel| row(channel, rates.get(&channel.id).copied()));
        lines.extend(table(&HEADER, rows).lines().map(String::from));
    }
    let methods = Vec::from_iter(report.methods.iter().flat_map(method_rows));
    if !methods.is_empty() {
        lines.extend(table(&METHODS_HEADER, methods).lines().map(String::from));
    }
    if !report.refusals.is_empty() {
        let counts = report.refusals.iter().map(|it| format!("{} {}", it.cause, it.count));
        lines.push(format!("refused clients: {}", Vec::from_iter(counts).join(", ")));
    }
    let explained = seen.channels().filter(|channel| !channel.reason.is_empty());
    let reasons = explained.filter_map(|channel| {
        Some((channel.peer_addr?.ip(), channel.transport.as_ref()?, &channel.reason))
    });
    lines.extend(
        BTreeSet::from_iter(reasons)
            .into_iter()
            .map(|(ip, transport, reason)| format!("why {transport} to {ip}: {reason}")),
    );
    for (port, counters) in report.counters.iter().filter(|(_, counters)| !counters.is_empty()) {
        let raised = Vec::from_iter(
            counters
                .iter()
                .filter(|(_, count)| **count > 0)
                .map(|(name, count)| format!("{name} {count}")),
        );
        lines.push(format!(
            "{port}: {}",
            if raised.is_empty() { "no drops or congestion".into() } else { raised.join(", ") }
        ));
    }
    let remembered = report
        .failed
        .iter()
        .filter(|failed| seen.channels().all(|channel| channel.id != failed.id));
    for channel in seen.channels().chain(remembered).filter(|_| log) {
        lines.push(format!("channel {} to {}:", channel.id, peer(channel)));
        lines.extend(channel.log.iter().map(|entry| {
            let times =
                if entry.times > 1 { format!(" ({} times)", entry.times) } else { String::new() };
            format!("{:>8.1} s ago  {}{times}", entry.seconds_ago, entry.text)
        }));
    }
    lines.extend(report.findings.iter().map(|finding| format!("! {}", finding.text)));
    text.extend(lines.iter().map(|line| format!("  {}\n", plain(line))));
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_process_cannot_steer_the_terminal_or_overflow_a_sum() {
        let odd = "\x1b[2J\nforged";
        let log = json!([{ "text": odd }]);
        let channel =
            json!({ "peer_addr": "192.0.2.1:1", "transport": odd, "reason": odd, "log": log });
        let context = json!({ "summary": { "cache_bytes": usize::MAX }, "channels": [channel] });
        let report = json!({
            "program": odd,
            "contexts": [context, context],
            "methods": [{ "name": odd, "server": { "calls": 1 } }],
            "refusals": [{ "cause": odd, "count": 1 }],
            "counters": { odd: { odd: 1 } },
            "findings": [{ "trouble": "unheard_of", "text": odd }],
        });
        let seen = ProcessSample {
            report: serde_json::from_value(report).unwrap(),
            rates: Vec::new(),
            at: std::time::Instant::now(),
        };
        let text = process(&seen, true);
        assert!(
            text.contains("forged") && !text.contains('\x1b') && !text.contains("\nforged"),
            "{text}"
        );
    }
}
