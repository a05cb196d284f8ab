//! The `slipring` command.
#![forbid(unsafe_code)]

mod far;
mod perf;
mod serve;
mod size;

use std::process::ExitCode;

use clap::Parser;

/// Measures Slipring, and serves and uses far memory.
#[derive(Debug, Parser)]
#[command(name = "slipring", version, after_help = AFTER_HELP)]
enum Command {
    /// Measure message rate or round-trip time. Every byte is written and checked.
    #[command(after_help = perf::EXAMPLES)]
    Perf(Box<perf::Arguments>),
    /// Be the far end for `slipring perf --peer`.
    Serve(serve::Arguments),
    /// Use another host's memory as a file system, or to swap on.
    #[command(subcommand, after_help = far::EXAMPLES)]
    Far(far::Command),
}

const AFTER_HELP: &str = "\
SLIPRING_TRANSPORT, SLIPRING_KEY_FILE, SLIPRING_DEVICE, SLIPRING_RAILS and SLIPRING_GID set defaults.
The exit status is 0 on success, 1 if the run failed, and 2 for bad arguments.";

fn main() -> ExitCode {
    let command = Command::parse();
    let warnings = tracing_subscriber::filter::LevelFilter::WARN;
    tracing_subscriber::fmt().with_max_level(warnings).with_writer(std::io::stderr).init();
    let result = match command {
        Command::Perf(arguments) => perf::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Far(command) => far::run(command),
    };
    result.map_or_else(
        |error| {
            eprintln!("slipring: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
