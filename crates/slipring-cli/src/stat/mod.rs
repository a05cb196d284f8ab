//! `slipring stat`: the channels of every Slipring process on the host.

mod render;
mod traffic;

use std::io::{ErrorKind, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use slipring_channel::control::{self, ChannelReport, Process, Report};
use traffic::Traffic;

pub(crate) const EXAMPLES: &str = "\
It shows your own processes, or everyone's to root. It exits with 3 if something looks wrong.

Examples:
  slipring stat
  slipring stat --pid 4211 --log
  slipring stat --watch --interval 2s
  sudo slipring stat --containers --json";

/// Processes asked at once. One that is stopped takes seconds to give up on.
const PARALLEL: usize = 32;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Only this process. For root it can be in a container.
    #[arg(long, short)]
    pid: Option<u32>,
    /// Also look in other network namespaces, which takes root.
    #[arg(long, conflicts_with = "pid")]
    containers: bool,
    /// Show each channel's last events, and the channels that have failed.
    #[arg(long)]
    log: bool,
    /// Refresh until interrupted. With --json, print a line each time.
    #[arg(long)]
    watch: bool,
    /// The time over which rates are measured.
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    let time = control::parse_time(text).filter(|time| allowed.contains(time));
    time.ok_or("expected a time from 10ms to 1h")
}

/// One look at the host.
#[derive(Debug, Default, Serialize)]
struct Sample {
    processes: Vec<ProcessSample>,
    unanswered: Vec<Unanswered>,
    traffic: Traffic,
}

#[derive(Debug, Serialize)]
struct ProcessSample {
    #[serde(flatten)]
    report: Report,
    /// Of the channels that the sample before had too.
    rates: Vec<Rate>,
    #[serde(skip)]
    at: Instant,
}

#[derive(Debug, Serialize)]
struct Rate {
    channel: u64,
    sent_bytes_per_sec: f64,
    received_bytes_per_sec: f64,
}

#[derive(Debug, Serialize)]
struct Unanswered {
    pid: u32,
    error: String,
    /// It is another user's, which is no fault.
    refused: bool,
}

impl ProcessSample {
    fn channels(&self) -> impl Iterator<Item = &ChannelReport> {
        self.report.contexts.iter().flat_map(|context| &context.channels)
    }

    fn measure_since(&mut self, before: &Self) {
        let seconds = (self.at - before.at).as_secs_f64();
        let rate = |now: u64, then: u64| (now.saturating_sub(then) as f64 / seconds).round();
        let old = std::collections::HashMap::<_, _>::from_iter(
            before.channels().map(|old| (old.id, old)),
        );
        let rates = self.channels().filter_map(|now| {
            let then = old.get(&now.id)?;
            Some(Rate {
                channel: now.id,
                sent_bytes_per_sec: rate(now.sent_bytes, then.sent_bytes),
                received_bytes_per_sec: rate(now.received_bytes, then.received_bytes),
            })
        });
        self.rates = rates.collect();
    }
}

impl Sample {
    fn take(processes: &[Process], before: &Self) -> Self {
        let mut sample = Self::default();
        let ask = |process: &Process| {
            process.report().map(|report| ProcessSample {
                report,
                rates: Vec::new(),
                at: Instant::now(),
            })
        };
        for group in processes.chunks(PARALLEL) {
            std::thread::scope(|scope| {
                let askers = Vec::from_iter(
                    group.iter().map(|process| (process.pid(), scope.spawn(move || ask(process)))),
                );
                for (pid, asker) in askers {
                    match asker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                        Ok(seen) => sample.processes.push(seen),
                        Err(error)
                            if matches!(
                                error.kind(),
                                ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset
                            ) => {}
                        Err(error) => {
                            let refused = error.kind() == ErrorKind::PermissionDenied;
                            sample.unanswered.push(Unanswered {
                                pid,
                                error: error.to_string(),
                                refused,
                            });
                        }
                    }
                }
            });
        }
        for seen in &mut sample.processes {
            if let Some(old) = before.processes.iter().find(|old| old.report.pid == seen.report.pid)
            {
                seen.measure_since(old);
            }
        }
        sample
    }

    fn shows_trouble(&self) -> bool {
        self.processes.iter().any(|seen| !seen.report.findings.is_empty())
            || self.unanswered.iter().any(|process| !process.refused)
    }
}

impl Arguments {
    fn sample(&self, before: &Sample) -> Result<Sample> {
        let traffic = Traffic::take(self.pid, &before.traffic);
        let processes = match self.pid {
            // One that has only rings, or is under `slipring run`, has no control socket.
            Some(pid) if !traffic.processes.is_empty() => Vec::from_iter(Process::find(pid)),
            Some(pid) => vec![Process::find(pid)?],
            None if self.containers => Process::list_everywhere().context("listing processes")?,
            None => Process::list().context("listing processes")?,
        };
        let sample = Sample { traffic, ..Sample::take(&processes, before) };
        match sample.unanswered.first() {
            Some(one) if self.pid.is_some() && one.refused => {
                anyhow::bail!("process {}: {}", one.pid, one.error)
            }
            _ => Ok(sample),
        }
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (mut sample, mut output) = (arguments.sample(&Sample::default())?, std::io::stdout());
    loop {
        let has_rates = !sample.traffic.processes.is_empty()
            || sample.processes.iter().any(|seen| seen.channels().next().is_some());
        if arguments.watch || has_rates {
            std::thread::sleep(arguments.interval);
            sample = arguments.sample(&sample)?;
        }
        let text = match (arguments.json, arguments.watch) {
            (true, _) => serde_json::to_string(&sample)? + "\n",
            (false, true) if output.is_terminal() => {
                format!("\x1b[H\x1b[J{}", render::sample(&sample, arguments.log))
            }
            (false, true) => render::sample(&sample, arguments.log) + "\n",
            (false, false) => render::sample(&sample, arguments.log),
        };
        match output.write_all(text.as_bytes()) {
            Ok(()) if arguments.watch => {}
            Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
            _ => return Ok(if sample.shows_trouble() { crate::FOUND_PROBLEM } else { 0 }.into()),
        }
    }
}
