//! Having each host of a list ping every other.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use slipring_channel::{ConnectError, Error, Options, Transport};

use super::hosts::Hosts;
use super::report::{Report, Verdict, time};
use super::session::Session;
use super::wire::{Plan, Request};
use crate::text::table;

#[derive(Debug, Serialize)]
struct Pair {
    from: String,
    #[serde(flatten)]
    report: Report,
}

#[derive(Debug, Serialize)]
pub(super) struct Mesh {
    /// The worst of the pairs'.
    pub(super) verdict: Verdict,
    hosts: Vec<String>,
    /// Row by row, with no host paired with itself.
    pairs: Vec<Pair>,
}

impl Mesh {
    /// Tests `parallel` pairs at a time, and starts none after `limit`.
    pub(super) fn test(
        Hosts(hosts): &Hosts,
        options: &Options,
        plan: &Plan,
        parallel: usize,
        limit: Duration,
    ) -> Self {
        let (count, started, next) = (hosts.len(), Instant::now(), AtomicUsize::new(0));
        // Why a host could not be asked, so that we wait for it only once.
        let silent = vec![OnceLock::<String>::new(); count];
        let test = |from: usize, to: usize| {
            let untested =
                |cause: &str| Report::without_result(&hosts[to], Verdict::Untested, cause.into());
            if let Some(cause) = silent[from].get() {
                return untested(cause);
            } else if started.elapsed() >= limit {
                return untested("time ran out; raise --deadline or --parallel");
            }
            match ask(&hosts[from], &hosts[to], options, plan) {
                Ok(report) => Report { peer: hosts[to].clone(), ..report },
                Err(error) => {
                    untested(silent[from].get_or_init(|| format!("cannot ask it: {error:#}")))
                }
            }
        };
        // In each round every host pings once and is pinged once, so that none is crowded.
        let take = || {
            let turn = next.fetch_add(1, Relaxed);
            let (from, step) = (turn % count, turn / count + 1);
            let to = (from + step) % count;
            (step < count).then(|| (from, to, test(from, to)))
        };
        let mut results: Vec<_> = std::thread::scope(|scope| {
            let work = || Vec::from_iter(std::iter::from_fn(take));
            let workers = Vec::from_iter((0..parallel).map(|_| scope.spawn(work)));
            workers
                .into_iter()
                .flat_map(|worker| worker.join().expect("a ping does not panic"))
                .collect()
        });
        results.sort_by_key(|&(from, to, _)| (from, to));
        let pair =
            |(from, _, report): (usize, usize, Report)| Pair { from: hosts[from].clone(), report };
        let pairs = Vec::from_iter(results.into_iter().map(pair));
        let verdict = pairs.iter().map(|pair| pair.report.verdict).max().unwrap_or_default();
        Self { verdict, hosts: hosts.clone(), pairs }
    }

    fn rows(&self) -> impl Iterator<Item = &[Pair]> {
        self.pairs.chunks(self.hosts.len() - 1)
    }
}

/// Has `from` ping `to`. The request goes by TCP if `from` allows that, so that no RDMA fault delays it.
fn ask(from: &str, to: &str, options: &Options, plan: &Plan) -> Result<Report> {
    let request = Request::Probe { peer: to.into(), plan: plan.clone() };
    let send = |transport: Option<Transport>| -> Result<Session> {
        let options = options.clone().transport(transport).connect_timeout(plan.timeout());
        let mut session = Session::open(from, &options)?;
        session.request(&request).map(|()| session)
    };
    let mut session = send(Some(Transport::Tcp)).or_else(|error| match error.downcast_ref() {
        Some(Error::Connect(ConnectError::NoTransport(_))) => send(None),
        _ => Err(error),
    })?;
    session.allow(2 * plan.timeout() + Duration::from_secs(5));
    let report = session.answer()?;
    session.close();
    Ok(report)
}

fn cell(report: &Report) -> String {
    let transport = report.transport.as_deref().unwrap_or_default();
    match (report.verdict, report.rtt_ns) {
        (Verdict::Ok, Some(rtt)) => format!("{transport} {}", time(rtt.p50)),
        (verdict, _) => format!("{transport} {verdict}").trim_start().into(),
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = Vec::from_iter((1..=self.hosts.len()).map(|number| number.to_string()));
        let header = ["", "FROM \\ TO"].into_iter().chain(numbers.iter().map(String::as_str));
        let matrix = self.rows().enumerate().map(|(index, row)| {
            let mut cells = Vec::from_iter(row.iter().map(|pair| cell(&pair.report)));
            cells.insert(index, "-".into());
            [vec![numbers[index].clone(), self.hosts[index].clone()], cells].concat()
        });
        writeln!(f, "{}", table(&Vec::from_iter(header), matrix))?;

        let mut faults = Vec::new();
        for row in self.rows() {
            let alike =
                row.len() > 1 && row.iter().all(|pair| pair.report.causes == row[0].report.causes);
            for Pair { from, report } in if alike { &row[..1] } else { row } {
                let to = if alike { "all" } else { &report.peer };
                faults.extend(
                    report.causes.iter().map(|cause| vec![from.clone(), to.into(), cause.clone()]),
                );
            }
        }
        if !faults.is_empty() {
            writeln!(f, "{}", table(&["FROM", "TO", "CAUSE"], faults))?;
        }
        let good = self.pairs.iter().filter(|pair| pair.report.verdict == Verdict::Ok).count();
        writeln!(f, "{good} of {} pairs are healthy", self.pairs.len())
    }
}
