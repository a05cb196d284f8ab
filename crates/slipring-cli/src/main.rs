//! The `slipring` command.

mod adm;
mod announce;
mod broker;
mod completions;
mod doctor;
mod exporter;
mod far;
mod perf;
mod ping;
mod policy;
mod run;
mod serve;
mod size;
mod stat;
mod sysfs;
mod text;

use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::filter::LevelFilter;

/// Checks, watches, steers and measures Slipring, and serves and uses far memory.
#[derive(Debug, Parser)]
#[command(name = "slipring", version, after_help = AFTER_HELP)]
enum Command {
    /// Check this host's adapters, limits and settings, and say how to mend what is wrong.
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(doctor::Arguments),
    /// List this host's channels and its traffic by cgroup, and say what looks wrong.
    #[command(after_help = stat::EXAMPLES)]
    Stat(stat::Arguments),
    /// Change a running process: its settings, its channels' transport, or its filter.
    #[command(after_help = adm::EXAMPLES)]
    Adm(adm::Arguments),
    /// Test the way to one host, or between all hosts of a list, on the real transport.
    #[command(after_help = ping::EXAMPLES)]
    Ping(ping::Arguments),
    /// Measure message rate or round-trip time. Every byte is written and checked.
    #[command(after_help = perf::EXAMPLES)]
    Perf(Box<perf::Arguments>),
    /// Be the far end for `slipring ping` and `slipring perf --peer`.
    #[command(after_help = serve::EXAMPLES)]
    Serve(serve::Arguments),
    /// Limit the traffic of cgroups and processes.
    #[command(after_help = policy::EXAMPLES)]
    Policy(policy::Arguments),
    /// Own the adapters, and relay under the policy for processes that are not trusted with them.
    #[command(after_help = broker::EXAMPLES)]
    Broker(broker::Arguments),
    /// Run an unmodified libibverbs program under the policy.
    #[command(after_help = run::EXAMPLES)]
    Run(run::Arguments),
    /// Use another host's memory as a file system, or to swap on.
    #[command(after_help = far::EXAMPLES)]
    Far(far::Arguments),
    /// Print a script that makes a shell complete this command.
    #[command(after_help = completions::EXAMPLES)]
    Completions(completions::Arguments),
}

const AFTER_HELP: &str = "\
SLIPRING_TRANSPORT, SLIPRING_KEY_FILE, SLIPRING_DEVICE, SLIPRING_RAILS and SLIPRING_GID set defaults.

Exit status:
  0  fine
  1  it failed
  2  bad arguments
  3  it ran, and found a problem or a degraded connection";

/// The exit status of a command that ran, and found something wrong.
const FOUND_PROBLEM: u8 = 3;

fn main() -> ExitCode {
    let command = Command::parse();
    let level = match command {
        // Their reports say what the warnings would.
        Command::Doctor(_) | Command::Ping(_) => LevelFilter::ERROR,
        Command::Broker(_) => LevelFilter::INFO,
        _ => LevelFilter::WARN,
    };
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .init();
    let fine = |()| ExitCode::SUCCESS;
    let result = match command {
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Stat(arguments) => stat::run(&arguments),
        Command::Adm(arguments) => adm::run(&arguments),
        Command::Ping(arguments) => ping::run(&arguments),
        Command::Perf(arguments) => perf::run(&arguments).map(fine),
        Command::Serve(arguments) => serve::run(&arguments).map(fine),
        Command::Policy(arguments) => policy::run(arguments).map(fine),
        Command::Broker(arguments) => broker::run(&arguments).map(fine),
        Command::Run(arguments) => run::run(arguments),
        Command::Far(arguments) => far::run(arguments).map(fine),
        Command::Completions(arguments) => completions::run(&arguments).map(fine),
    };
    result.unwrap_or_else(|error| {
        eprintln!("slipring: {}", text::plain(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}
