//! `slipring perf`: the near end of a measurement.

mod asynchronous;
pub(crate) mod channel;
mod job;
mod payload;
mod report;
pub(crate) mod ring;
mod rounds;
mod rpc;
mod stream;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use channel::OneChannel;
use clap::ValueEnum;
pub(crate) use job::Request;
use job::{Job, Layer, Test, Tuning, Wait};
use report::Report;
use ring::Rings;
use rounds::{Ends, Length};
use slipring_ring::{Options, Transport};

use crate::serve::LISTENING;
use crate::size;

pub(crate) const EXAMPLES: &str = "\
Examples:
  slipring perf ring rate --size 4k
  slipring perf channel latency --cpus 0,1 --json
  slipring perf stream latency --plain
  slipring perf rpc rate --transport verbs --peer other-host:7471";

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Choice {
    Auto,
    Shm,
    Verbs,
    Tcp,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// What to measure.
    layer: Layer,
    test: Test,
    /// Require this transport [default: SLIPRING_TRANSPORT, or auto].
    #[arg(long, value_enum, ignore_case = true)]
    transport: Option<Choice>,
    /// The size of a message, such as 4096, 4k, 4KiB or 1M.
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = size::parse)]
    size: usize,
    /// Measure this many messages, after a warm-up.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 60))]
    count: Option<u64>,
    /// Without --count, measure for about this long.
    #[arg(long, default_value = "1", value_parser = parse_seconds, conflicts_with = "count")]
    seconds: f64,
    /// Pin this process to CPU A, and the far end to its CPU B.
    #[arg(long, value_name = "A,B", value_parser = parse_cpus)]
    cpus: Option<[usize; 2]>,
    /// Use a `slipring serve` there, instead of starting a second process.
    #[arg(long, value_name = "HOST:PORT")]
    peer: Option<String>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// How both ends wait.
    #[arg(long, value_enum, default_value_t = Wait::Adaptive)]
    wait: Wait,
    /// Copy messages in and out instead of working in place.
    #[arg(long)]
    copy: bool,
    /// How far a channel's sender may run ahead of its reader [default: 4M].
    #[arg(long, value_name = "BYTES", value_parser = size::parse)]
    window: Option<usize>,
    /// For a stream: use tokio's TcpStream instead, to compare.
    #[arg(long, conflicts_with = "transport")]
    plain: bool,
    /// For an RPC rate: keep this many calls under way [default: 64].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    in_flight: Option<u16>,
    /// For a stream or RPC: use tokio's multi-thread runtime at each end, with this many workers.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..), conflicts_with = "cpus")]
    workers: Option<u8>,
    #[command(flatten)]
    tuning: Tuning,
}

fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.ok_or("expected a number from 0.001 to 86400")
}

fn parse_cpus(text: &str) -> Result<[usize; 2], &'static str> {
    let parse = |(a, b): (&str, &str)| Some([a.trim().parse().ok()?, b.trim().parse().ok()?]);
    text.split_once(',').and_then(parse).ok_or("expected two CPU numbers, such as 0,1")
}

/// A `slipring serve` of our own. It exits when its input closes, even if we are killed.
struct FarProcess(Child);

impl FarProcess {
    /// Returns it with its address.
    fn start() -> Result<(Self, String)> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["serve", "--child", "--listen", "127.0.0.1:0"])
            .env_remove("SLIPRING_TRANSPORT");
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let (mut process, mut line) =
            (Self(spawned.context("cannot start a second process")?), String::new());
        BufReader::new(process.0.stdout.take().context("no output")?).read_line(&mut line)?;
        let address = line.trim().strip_prefix(LISTENING).context("the second process failed")?;
        Ok((process, address.to_owned()))
    }
}

impl Drop for FarProcess {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.0.wait();
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let Arguments {
        layer, test, size, cpus, wait, copy, window, plain, in_flight, workers, ..
    } = *arguments;
    let (tuning, [near, cpu]) =
        (arguments.tuning.clone(), [0, 1].map(|end| cpus.map(|cpus| cpus[end])));
    let job = Job { layer, test, size, cpu, wait, copy, window, plain, in_flight, workers, tuning };
    job.check()?;
    let options = match (Options::from_env()?, arguments.transport) {
        (options, None) => options,
        (options, Some(Choice::Auto)) => options.transport(None),
        (options, Some(Choice::Shm)) => options.transport(Transport::Shm),
        (options, Some(Choice::Verbs)) => options.transport(Transport::Verbs),
        (options, Some(Choice::Tcp)) => options.transport(Transport::Tcp),
    };
    let (_far_process, peer) = match &arguments.peer {
        Some(peer) => (None, peer.clone()),
        None => FarProcess::start().map(|(process, address)| (Some(process), address))?,
    };

    let length = arguments.count.map_or(Length::Seconds(arguments.seconds), Length::Messages);
    let report = match layer {
        Layer::Ring => measure(&job, Rings::connect(&peer, &options, &job, near)?, length),
        Layer::Channel => measure(&job, OneChannel::connect(&peer, &options, &job, near)?, length),
        Layer::Stream | Layer::Rpc => {
            let address = OneChannel::connect(&peer, &options, &job, near)?.into_address()?;
            let builder = slipring::Builder::new().transport(options.required_transport());
            asynchronous::measure(&job, address, builder, length)
        }
    }?;
    let text = if arguments.json { serde_json::to_string(&report)? } else { report.to_string() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn measure(job: &Job, layer: impl rounds::Layer, length: Length) -> Result<Report> {
    let mut ends = Ends::new(job, layer);
    let round = length.measure(|messages| ends.measure(messages))?;
    let report = Report::new(job, ends.layer.way()?, &round);
    ends.layer.close().map(|()| report)
}
