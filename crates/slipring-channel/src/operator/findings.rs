//! What a report's figures mean.

use std::collections::BTreeMap;

use super::{ChannelReport, ContextReport, Finding, MethodReport, Refusals, Report, Trouble};

/// For this many seconds, what is over is still worth a mention.
const RECENT: f64 = 60.0;
/// So many channels that wait for the cap at once are an incast.
const CROWD: usize = 4;

impl ContextReport {
    /// What looks wrong with it.
    pub fn findings(&self) -> Vec<Finding> {
        let (summary, mut findings) = (&self.summary, Vec::new());
        let mut note = |trouble, text| findings.push(Finding { trouble, text });
        if let Some(seconds) = self.stalled_seconds {
            let remedy = "its thread is blocked or busy elsewhere, so take a stack trace";
            note(
                Trouble::Stalled,
                format!("a poll loop has been stalled for about {seconds} s; {remedy}"),
            );
        } else if let Some(super::PollGap { seconds: gap, seconds_ago: ago }) =
            summary.last_poll_gap.filter(|gap| gap.seconds_ago < RECENT)
        {
            let text = format!(
                "a poll loop paused for {gap:.3} s, {ago:.0} s ago ({} such gaps in all)",
                summary.poll_gaps
            );
            note(Trouble::PollGap, text);
        }
        if summary.waiting_for_cap >= CROWD {
            let (count, remedy) =
                (summary.waiting_for_cap, "raise it only if the port's drop counters stay still");
            note(
                Trouble::Incast,
                format!("incast: {count} channels at once wait for max_outstanding; {remedy}"),
            );
        }
        if summary.short_of_memory {
            let (bytes, remedy) = (
                summary.cache_bytes,
                "if that only grows, buffers are leaking or messages go unread",
            );
            note(
                Trouble::Memory,
                format!(
                    "the memory budget is nearly spent, with {bytes} bytes in this cache; {remedy}"
                ),
            );
        }
        findings
    }
}

fn trouble_of(channel: &ChannelReport) -> Option<(Trouble, String)> {
    let is_recent = channel.log.last().is_some_and(|entry| entry.seconds_ago < RECENT);
    let mut paths = channel
        .paths
        .iter()
        .filter_map(|path| Some(format!("{}: {}", path.port, path.trouble.as_ref()?)));
    match &channel.error {
        Some(error) => is_recent.then(|| (Trouble::ChannelFailed, format!("failed: {error}"))),
        None if channel.peer_silent_seconds.is_some() => {
            let text =
                "with a silent peer: its process is paused, or its host is becoming unreachable";
            Some((Trouble::SilentPeer, text.into()))
        }
        None if channel.fallen_back => {
            Some((Trouble::Fallback, format!("without RDMA: {}", paths.next()?)))
        }
        None if channel.paths_down > 0 => Some((
            Trouble::PathDown,
            format!("with a path down: {}", Vec::from_iter(paths).join("; ")),
        )),
        None if channel.blocked_seconds.is_some() => {
            let text = "with a blocked sender: the peer reads more slowly than this process writes, or the link is full";
            Some((Trouble::BlockedSender, text.into()))
        }
        None => None,
    }
}

/// What the counts of calls and of refusals show.
fn find_in_counts(report: &Report) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut note = |trouble, text| findings.push(Finding { trouble, text });
    for MethodReport { name, client, server } in &report.methods {
        if client.queued > 0 {
            let (queued, remedy) =
                (client.queued, "make fewer at once, or raise the server's max_calls");
            note(
                Trouble::Overload,
                format!("{queued} calls of {name:?} wait for a place; {remedy}"),
            );
        }
        if server.queued > 0 {
            let (queued, cause) = (
                server.queued,
                "the service is not ready, or their client does not read its replies",
            );
            note(
                Trouble::Overload,
                format!("{queued} calls of {name:?} wait to be answered; {cause}"),
            );
        }
    }
    if report.full_connections > 0 {
        let (count, effect) = (report.full_connections, "further calls wait at their clients");
        note(
            Trouble::Overload,
            format!("max_calls is reached on {count} of its connections; {effect}"),
        );
    }
    for Refusals { count, latest, seconds_ago, .. } in &report.refusals {
        if *seconds_ago < RECENT {
            note(
                Trouble::Refused,
                format!("refused {latest} ({seconds_ago:.0} s ago, and {count} such in all)"),
            );
        }
    }
    findings
}

pub(crate) fn find(report: &Report) -> Vec<Finding> {
    let mut findings = Vec::from_iter(report.contexts.iter().flat_map(ContextReport::findings));
    // Channels to one host mostly suffer together.
    let mut groups = BTreeMap::<_, usize>::new();
    let living = report
        .contexts
        .iter()
        .flat_map(|context| &context.channels)
        .filter(|channel| channel.error.is_none());
    for channel in living.chain(&report.failed) {
        let peer = channel.peer_addr.map_or("an unknown peer".into(), |peer| peer.ip().to_string());
        trouble_of(channel)
            .into_iter()
            .for_each(|trouble| *groups.entry((trouble, peer.clone())).or_default() += 1);
    }
    findings.extend(groups.into_iter().map(|(((trouble, text), peer), count)| {
        let channels = if count == 1 { "1 channel".into() } else { format!("{count} channels") };
        Finding { trouble, text: format!("{channels} to {peer} {text}") }
    }));
    findings.extend(find_in_counts(report));
    let rules = report.filter.iter().map(|rule| format!("the filter is on: {rule}"));
    findings.extend(rules.map(|text| Finding { trouble: Trouble::Filter, text }));
    findings
}
