//! Traffic by cgroup, process and thread.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;
use slipring_channel::policy::{Cgroup, Rate, traffic};

use super::render::bytes;
use crate::text::table;

#[derive(Debug, Default, Serialize)]
pub(super) struct Traffic {
    /// Those that have a process that has sent, and those above them that have a rule. Each includes all below it.
    cgroups: BTreeMap<Cgroup, Group>,
    pub(super) processes: Vec<Process>,
    #[serde(skip)]
    at: Option<Instant>,
}

#[derive(Debug, Default, Serialize)]
struct Group {
    bytes_per_sec: f64,
    #[serde(rename = "limit_bits_per_sec")]
    limit: Option<Rate>,
}

#[derive(Debug, Serialize)]
pub(super) struct Process {
    #[serde(flatten)]
    counts: traffic::Process,
    bytes_per_sec: f64,
    /// By thread id.
    thread_bytes_per_sec: BTreeMap<u32, f64>,
}

impl Traffic {
    pub(super) fn take(pid: Option<u32>, before: &Self) -> Self {
        let (mut all, at) = (traffic::read(), Instant::now());
        all.retain(|process| pid.is_none_or(|pid| pid == process.pid));
        all.sort_by_key(|process| (process.pid, process.broker));
        let seconds = before.at.map_or(f64::INFINITY, |then| (at - then).as_secs_f64());
        let rate = |now: u64, then: Option<u64>| {
            (now.saturating_sub(then.unwrap_or(0)) as f64 / seconds).round()
        };
        let measure = |counts: traffic::Process| {
            let mut earlier = before.processes.iter().map(|process| &process.counts);
            let then = earlier.find(|then| (then.pid, then.broker) == (counts.pid, counts.broker));
            let threads = counts.threads.iter().map(|now| {
                let then =
                    then.and_then(|then| then.threads.iter().find(|then| then.tid == now.tid));
                (now.tid, rate(now.bytes, then.map(|then| then.bytes)))
            });
            let bytes_per_sec = rate(counts.bytes, then.map(|then| then.bytes));
            Process { thread_bytes_per_sec: threads.collect(), bytes_per_sec, counts }
        };
        let processes = Vec::from_iter(all.into_iter().map(measure));

        let rules = crate::policy::store().ok().map(|store| store.rules()).transpose();
        let rules = rules
            .inspect_err(|error| eprintln!("limits are not shown: {error}"))
            .ok()
            .flatten()
            .unwrap_or_default();
        let occupied =
            |cgroup: &Cgroup| processes.iter().any(|process| process.counts.cgroup == *cgroup);
        let mut cgroups = BTreeMap::<_, Group>::new();
        // A tenant counts what its broker counts too.
        for views in processes.chunk_by(|a, b| a.counts.pid == b.counts.pid) {
            let most = views.iter().map(|view| view.bytes_per_sec).fold(0.0, f64::max);
            for cgroup in views[0]
                .counts
                .cgroup
                .lineage()
                .filter(|above| occupied(above) || rules.contains_key(above))
            {
                let limit = rules.get(&cgroup).and_then(|rule| rule.rate);
                cgroups
                    .entry(cgroup)
                    .or_insert(Group { limit, ..Group::default() })
                    .bytes_per_sec += most;
            }
        }
        Self { cgroups, processes, at: Some(at) }
    }

    pub(super) fn render(&self) -> String {
        let row = |name: String, rate: f64, sent: u64, posts: u64| {
            vec![name, bytes(rate), bytes(sent as f64), posts.to_string()]
        };
        let mut rows = Vec::new();
        for (cgroup, Group { bytes_per_sec, limit }) in &self.cgroups {
            let used = |limit: Rate| 800.0 * bytes_per_sec / limit.bits_per_second() as f64;
            let limit =
                limit.map_or(String::new(), |limit| format!("{:.0}% of {limit}", used(limit)));
            rows.push(vec![
                cgroup.to_string(),
                bytes(*bytes_per_sec),
                String::new(),
                String::new(),
                limit,
            ]);
            for process in self.processes.iter().filter(|process| process.counts.cgroup == *cgroup)
            {
                let traffic::Process { pid, program, broker, bytes, posts, threads, .. } =
                    &process.counts;
                let by = broker.map_or(String::new(), |broker| format!(" by broker {broker}"));
                rows.push(row(
                    format!("  {program} ({pid}){by}"),
                    process.bytes_per_sec,
                    *bytes,
                    *posts,
                ));
                rows.extend(threads.iter().map(|thread| {
                    let rate = process.thread_bytes_per_sec[&thread.tid];
                    row(
                        format!("    {} ({})", thread.name, thread.tid),
                        rate,
                        thread.bytes,
                        thread.posts,
                    )
                }));
            }
        }
        table(&["CGROUP, PROCESS, THREAD", "SENT/S", "SENT", "POSTS", "LIMIT"], rows)
    }
}
