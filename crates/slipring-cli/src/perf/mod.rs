//! `slipring perf`: the near end of a measurement.

mod asynchronous;
pub(crate) mod channel;
mod flows;
mod job;
mod payload;
mod plot;
mod progress;
mod report;
pub(crate) mod ring;
mod rounds;
mod rpc;
mod stream;
mod sweep;
mod transport;
mod trips;
mod units;

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use channel::OneChannel;
use clap::ValueEnum;
pub(crate) use job::Request;
use job::{Flows, Job, Layer, Test, Tuning, Wait};
use progress::Progress;
use report::{Report, Traffic};
use ring::Rings;
use rounds::{Endpoint, Length, Round};
use slipring_ring::{Options, Transport};
use sweep::Sweep;
use transport::TransportReport;
use trips::Percentiles;

use crate::announce::LISTENING;
use crate::size::{self, Sizes};
use crate::text;

pub(crate) const EXAMPLES: &str = "\
Examples:
  slipring perf ring rate --size 4k
  slipring perf channel latency --cpus 0,1 --json
  slipring perf stream latency --plain
  slipring perf rpc rate --transport verbs --peer other-host:7471
  slipring perf ring rate --sizes 64..1M --plot rate.svg
  slipring perf channel rate --connections 2000
  slipring perf channel latency --incast --connections 256 --size 64k
  slipring perf channel latency --connections 8 --elephants 2
  slipring perf channel latency --rate 50000 --percentiles 50,99,99.99 --plot tail.svg";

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
    /// Measure several sizes: a list such as 64,1500,4k, or a range that doubles such as 64..1M.
    #[arg(long, value_name = "SIZES", value_parser = Sizes::parse, conflicts_with = "size")]
    sizes: Option<Sizes>,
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
    /// Report these percentiles, beside the mean and the maximum [default: 50,99,99.9].
    #[arg(long, value_name = "LIST", value_parser = Percentiles::parse)]
    percentiles: Option<Percentiles>,
    /// Write an SVG plot: against size with --sizes, and otherwise of the latency distribution.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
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
    flows: Flows,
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

impl Arguments {
    /// A job for each size. It refuses whatever can be known to fail before measuring.
    fn jobs(&self) -> Result<Vec<Job>> {
        let Self { layer, test, wait, copy, window, plain, in_flight, workers, flows, .. } = *self;
        let cpu = self.cpus.map(|[_, far]| far);
        let job = |&size: &usize| {
            let tuning = self.tuning.clone();
            let job = Job {
                layer,
                test,
                size,
                cpu,
                wait,
                copy,
                window,
                plain,
                in_flight,
                workers,
                tuning,
                flows,
            };
            match self.sizes {
                Some(_) => {
                    job.check().with_context(|| format!("at {} of --sizes", size::show(size)))
                }
                None => job.check(),
            }
            .map(|()| job)
        };
        let sizes = self.sizes.as_ref().map_or(std::slice::from_ref(&self.size), Sizes::as_slice);
        let jobs = sizes.iter().map(job).collect::<Result<Vec<_>>>()?;

        let is_timed = test == Test::Latency || layer == Layer::Rpc;
        ensure!(is_timed || self.percentiles.is_none(), "--percentiles is for latency, or for RPC");
        if let Some(path) = &self.plot {
            ensure!(is_timed || jobs.len() > 1, "--plot of a rate needs two or more --sizes");
            plot::check(path)?;
        }
        flows.reserve_descriptors().map(|()| jobs)
    }

    fn options(&self) -> Result<Options> {
        Ok(match (Options::from_env()?, self.transport) {
            (options, None) => options,
            (options, Some(Choice::Auto)) => options.transport(None),
            (options, Some(Choice::Shm)) => options.transport(Transport::Shm),
            (options, Some(Choice::Verbs)) => options.transport(Transport::Verbs),
            (options, Some(Choice::Tcp)) => options.transport(Transport::Tcp),
        })
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    // An error may quote the peer.
    measure_and_report(arguments).map_err(|error| anyhow!(text::plain(&format!("{error:#}"))))
}

fn measure_and_report(arguments: &Arguments) -> Result<()> {
    let (jobs, options) = (arguments.jobs()?, arguments.options()?);
    let (_far_process, peer) = match &arguments.peer {
        Some(peer) => (None, peer.clone()),
        None => FarProcess::start().map(|(process, address)| (Some(process), address))?,
    };
    let run = Run {
        peer,
        options,
        cpu: arguments.cpus.map(|[near, _]| near),
        length: arguments.count.map_or(Length::Seconds(arguments.seconds), Length::Messages),
        progress: Progress::start(jobs.len()),
    };
    let (percentiles, mut reports) =
        (arguments.percentiles.clone().unwrap_or_default(), Vec::new());
    for job in &jobs {
        run.progress.begin(reports.len(), job.size);
        let measured = match arguments.sizes {
            Some(_) => run.measure(job).with_context(|| format!("at {}", size::show(job.size))),
            None => run.measure(job),
        };
        reports.push(Report::new(job, measured?, &percentiles));
    }
    drop(run);

    let text = match (arguments.sizes.is_some(), arguments.json) {
        (true, true) => serde_json::to_string(&Sweep { sweep: &reports })?,
        (true, false) => Sweep { sweep: &reports }.to_string(),
        (false, true) => serde_json::to_string(&reports[0])?,
        (false, false) => reports[0].to_string(),
    };
    writeln!(std::io::stdout(), "{text}")?;
    let title = format!("slipring perf {:?} {:?}", arguments.layer, arguments.test).to_lowercase();
    arguments.plot.iter().try_for_each(|path| plot::write(path, &title, &reports))
}

/// What is the same for every size.
struct Run {
    peer: String,
    options: Options,
    /// The CPU for this end.
    cpu: Option<usize>,
    length: Length,
    progress: Progress,
}

impl Run {
    fn measure(&self, job: &Job) -> Result<(TransportReport, Round, Traffic)> {
        let Self { peer, options, cpu, length, progress } = self;
        let channel = || OneChannel::connect(peer, options, job, *cpu);
        let (transport_report, round) = match job.layer {
            Layer::Ring => self.measure_layer(job, Rings::connect(peer, options, job, *cpu)?),
            Layer::Channel if job.flows.is_used() => {
                return flows::measure(job, channel()?.into_address()?, options, *length, progress);
            }
            Layer::Channel => self.measure_layer(job, channel()?),
            Layer::Stream | Layer::Rpc => {
                let builder = slipring::Builder::new().transport(options.required_transport());
                asynchronous::measure(job, channel()?.into_address()?, builder, *length, progress)
            }
        }?;
        Ok((transport_report, round, Traffic::default()))
    }

    fn measure_layer(
        &self,
        job: &Job,
        layer: impl rounds::Layer,
    ) -> Result<(TransportReport, Round)> {
        let mut endpoint = Endpoint::new(job, layer);
        let round = self.length.measure(&self.progress, |messages| endpoint.measure(messages))?;
        let transport_report = endpoint.layer.transport_report()?;
        endpoint.layer.close().map(|()| (transport_report, round))
    }
}
