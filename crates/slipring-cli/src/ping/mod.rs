//! `slipring ping`: whether hosts reach each other as well as they should.

mod far_end;
mod hosts;
mod mesh;
mod probe;
mod report;
mod session;
mod verdict;
mod wire;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
pub(crate) use far_end::answer;
use hosts::Hosts;
use mesh::Mesh;
pub(crate) use probe::probe;
pub(crate) use report::Verdict;
use slipring_link::Options;
pub(crate) use wire::{Plan, is_request};

use crate::FOUND_PROBLEM;

pub(crate) const EXAMPLES: &str = "\
Any Slipring listener will do, and is sent nothing. `slipring serve` also echoes timed, checked messages.
For a mesh each host must run that, and they and this command need one SLIPRING_KEY_FILE.
The exit status is 3 if RDMA failed and TCP took over, if a rail is dead, or if a pair of a mesh
cannot connect. It is 1 if a lone peer does not answer.

Examples:
  slipring ping other-host:7471
  slipring ping 127.0.0.1:7471 --transport verbs --count 100 --json
  SLIPRING_KEY_FILE=slipring.key slipring ping --mesh hosts.txt";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The host to ping. The port is 7471 unless it is given.
    #[arg(value_name = "HOST:PORT", value_parser = hosts::address, required_unless_present = "mesh")]
    peer: Option<String>,
    /// Have each host in FILE ping every other. It has a HOST:PORT on each line; # starts a comment.
    #[arg(long, value_name = "FILE", conflicts_with = "peer")]
    #[arg(value_parser = clap::builder::PathBufValueParser::new().try_map(Hosts::read))]
    mesh: Option<Hosts>,
    /// Require this transport [default: the pinging host's SLIPRING_TRANSPORT, or auto].
    #[arg(long, value_parser = PossibleValuesParser::new(["auto", "shm", "verbs", "tcp"]))]
    transport: Option<String>,
    /// How many round trips to time.
    #[arg(long, value_name = "N", default_value_t = Plan::default().count)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(Plan::MAX_COUNT)))]
    count: u32,
    /// Allow a ping this long to connect, and as long again for its messages.
    #[arg(long, value_name = "SECONDS", default_value_t = Plan::default().seconds)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=Plan::MAX_SECONDS))]
    timeout: u64,
    /// In a mesh, test this many pairs at once.
    #[arg(long, value_name = "N", default_value_t = 16, conflicts_with = "peer")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    parallel: u8,
    /// In a mesh, start no pair after this long.
    #[arg(long, value_name = "SECONDS", default_value_t = 600, conflicts_with = "peer")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    deadline: u64,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { count, timeout, parallel, deadline, json, .. } = *arguments;
    let plan = Plan { transport: arguments.transport.clone(), count, seconds: timeout };
    let options = Options::from_env()?;
    let (text, status) = if let Some(hosts) = &arguments.mesh {
        ensure!(
            options.has_key(),
            "a server pings others only for a client that holds its key; set SLIPRING_KEY_FILE here \
             and for each `slipring serve`"
        );
        let mesh =
            Mesh::test(hosts, &options, &plan, parallel.into(), Duration::from_secs(deadline));
        let text = if json { serde_json::to_string(&mesh)? + "\n" } else { mesh.to_string() };
        (text, if mesh.verdict == Verdict::Ok { 0 } else { FOUND_PROBLEM })
    } else {
        let report = probe(arguments.peer.as_deref().unwrap_or_default(), &options, &plan);
        let text = if json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
        let status = match report.verdict {
            Verdict::Ok => 0,
            Verdict::Degraded => FOUND_PROBLEM,
            Verdict::Failed | Verdict::Untested => 1,
        };
        (text, status)
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(status.into())
}
