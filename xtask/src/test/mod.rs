//! `cargo xtask test`: the tests on the host, in one guest, and between two.

pub(crate) mod aarch64;
mod host;
mod programs;
mod rdma;
mod soft_iwarp;
pub(crate) mod tokio_suite;

use std::thread;

use anyhow::Result;
pub(crate) use programs::Programs;

use crate::shell::{Run, cargo, with_low_priority};
use crate::stages::Stages;
use crate::{check, cycles, packages, vm};

/// Everything but `rdma-sys`, which replaces code that must be tested too.
pub(crate) const SELECTION: &str =
    "--workspace --features slipring-cli/numa,slipring-tests/ibverbs,slipring-benches/ibverbs";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Also run the tests that take the most CPU time, on the host and in guests.
    #[arg(long)]
    long: bool,
    /// Use this host's adapter instead of guests, and run every test that can use it.
    #[arg(long)]
    on_device: bool,
    /// Meanwhile run rustfmt, clippy and rustdoc, on the CPU time that the tests leave.
    #[arg(long)]
    check: bool,
}

/// Installs what [`SELECTION`] needs.
pub(crate) fn require_packages() -> Result<()> {
    packages::require(&[packages::NUMA, packages::BINDINGS, packages::STRACE])
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let stages = Stages::new();
    let result = run_stages(arguments, &stages);
    stages.summarize();
    result
}

/// Runs only the tests that need RDMA, and all of them.
pub(crate) fn with_rdma() -> Result<()> {
    let stages = Stages::new();
    let result = stages
        .run("build", || Programs::build()?.with_linked_tests())
        .and_then(|programs| rdma::in_guests(&stages, &programs, true));
    stages.summarize();
    result
}

/// Runs only the tests on ports that claim to be fast.
pub(crate) fn on_fast_ports() -> Result<()> {
    rdma::fast_ports(&Programs::build()?)
}

/// Runs only the tests on Soft-iWARP, and all of them.
pub(crate) fn on_soft_iwarp() -> Result<()> {
    let stages = Stages::new();
    let result = stages
        .run("build", Programs::build)
        .and_then(|programs| rdma::on_soft_iwarp(&stages, &programs));
    stages.summarize();
    result
}

fn run_stages(&Arguments { long, on_device, check }: &Arguments, stages: &Stages) -> Result<()> {
    stages.run("packages", require_packages)?;
    let build = || {
        let programs = Programs::build()?;
        if long || on_device { programs.with_linked_tests() } else { Ok(programs) }
    };
    let programs = at_once(
        || stages.run("build", build),
        || if on_device { Ok(()) } else { stages.run("QEMU and a kernel", vm::prepare) },
    )?;
    stages.run("doctests", || cargo(&format!("test --quiet --doc {SELECTION}")).run())?;

    // From here on no test may call cargo, since it would wait for the lints to unlock the target folder.
    let tests = || {
        stages.run("tests on the host", || host::run(&programs, long))?;
        if on_device {
            return stages.run("tests on the adapter", || rdma::on_device(&programs));
        }
        rdma::in_guests(stages, &programs, long)
    };
    let lints = || {
        cycles::run(&[])?;
        let commands = check::commands(long);
        commands.iter().try_for_each(|command| with_low_priority(command).run_quietly())
    };
    at_once(tests, || if check { stages.run("rustfmt, clippy and rustdoc", lints) } else { Ok(()) })
}

/// Runs two things to their ends, and returns the first one's value.
fn at_once<T>(
    first: impl FnOnce() -> Result<T>,
    second: impl FnOnce() -> Result<()> + Send,
) -> Result<T> {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        match (first(), second.join().expect("a stage panicked")) {
            (Err(first), Err(second)) => anyhow::bail!("{first:#}\nand {second:#}"),
            (first, second) => second.and(first),
        }
    })
}
