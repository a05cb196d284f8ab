//! Runs that go on for as long as they are asked to. `cargo xtask test` has a short, seeded one of most.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};

use crate::packages;
use crate::shell::{Run, build, cargo, command, path_of, quote};
use crate::test::{self, Programs, SELECTION};
use crate::vm::Guests;

/// Test programs, and the filters that pick their tests of shared memory and of verbs. Valgrind runs one thread at a
/// time, so tests that wait for a timeout are left out.
const ON_SHM: [(&str, &str); 4] = [
    ("memory", ""),
    ("ring", "::shm"),
    ("channel", "wait::shm nothing::shm through_it::shm arrives::shm"),
    ("remote", "::shm --skip field::"),
];
const ON_VERBS: [(&str, &str); 4] = [
    ("device", "--ignored"),
    ("conformance", "--ignored"),
    ("ring", "--ignored whole_ring held_message dropped_sender"),
    ("channel", "--ignored data_sent_before_a_drop"),
];

fn fresh_seed() -> Result<u64> {
    Ok(1_000_000 * SystemTime::UNIX_EPOCH.elapsed()?.as_secs())
}

#[derive(Debug, clap::Args)]
pub(crate) struct Schedules {
    /// Run schedules of 16 disturbances on one channel, in place of 300 on six.
    #[arg(long)]
    short: bool,
    /// Start at this seed, in place of a new one.
    #[arg(long)]
    seed: Option<u64>,
    /// Run this many. The default is one from a given seed, and otherwise a few minutes' worth.
    #[arg(long)]
    count: Option<u64>,
}

/// Runs the channel's simulation on every CPU, until a seed fails.
pub(crate) fn simulate(&Schedules { short, seed, count }: &Schedules) -> Result<()> {
    let (name, batch) = if short { ("short_schedules", 5000) } else { ("long_schedules", 50) };
    let first = seed.map_or_else(fresh_seed, Ok)?;
    let end = first.saturating_add(count.unwrap_or(if seed.is_some() { 1 } else { 20 * batch }));
    let tests = build("test --release --no-run --package slipring-channel --test simulation")?;
    let (simulation, next) = (path_of(&tests, "simulation")?, AtomicU64::new(first));
    let work = || loop {
        let start = next.fetch_add(batch, Relaxed);
        if start >= end {
            return Ok(());
        }
        let seeds = format!("{start}..{}", end.min(start + batch));
        let output = Command::new(simulation).arg(name).env("SLIPRING_SEEDS", &seeds).output()?;
        if !output.status.success() {
            next.store(end, Relaxed);
            bail!("{}", String::from_utf8_lossy(&output.stdout));
        }
        println!("seeds {seeds} passed");
    };
    let cpus = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..cpus).map(|_| scope.spawn(work)));
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker only waits"))
    })
}

pub(crate) fn fuzz_guided(seconds: u32) -> Result<()> {
    cargo("fuzz --version").read().context("this needs `cargo install --locked cargo-fuzz`")?;
    for target in cargo("fuzz list --fuzz-dir fuzz").read()?.lines() {
        // The code under test has no `unsafe`, so a sanitizer would only slow it.
        let run = format!(
            "+nightly fuzz run --fuzz-dir fuzz --features libfuzzer --sanitizer none {target}"
        );
        cargo(&format!("{run} -- -max_total_time={seconds} -max_len=8192")).run()?;
    }
    Ok(())
}

pub(crate) fn fuzz(cases: u32) -> Result<()> {
    test::require_packages()?;
    cargo(&format!("test --quiet --tests {SELECTION} fuzz_"))
        .env("PROPTEST_CASES", cases.to_string())
        .run()
}

/// A script that soaks each of `transports` for at least one round.
pub(crate) fn soak_script(
    programs: &Programs,
    transports: &[&str],
    seconds: u64,
    seed: u64,
) -> Result<String> {
    let soak = programs.quoted("soak")?;
    Ok(transports.iter().map(|name| format!("{soak} {name} {seconds} {seed}\n")).collect())
}

pub(crate) fn soak(seconds: u64, seed: Option<u64>, on_device: bool) -> Result<()> {
    let seed = seed.map_or_else(fresh_seed, Ok)?;
    let programs = Programs::build()?;
    command("bash -ec").arg(soak_script(&programs, &["shm", "tcp"], seconds, seed)?).run()?;
    let script = soak_script(&programs, &["verbs"], seconds, seed)?;
    if on_device {
        return command("bash -ec").arg(script).run();
    }
    Guests { count: 1, seconds: u32::try_from(seconds)? + 600 }.run(&script)
}

/// Runs the paths with `unsafe` under valgrind: shared memory on the host, and verbs in a guest.
pub(crate) fn memcheck() -> Result<()> {
    // It cannot see what an adapter or a peer writes, so it would take all that for uninitialized.
    const VALGRIND: &str = "valgrind --quiet --error-exitcode=99 --fair-sched=yes \
        --suppressions=xtask/src/valgrind.supp \
        --undef-value-errors=no --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite";
    packages::require(&["valgrind"])?;
    let programs = Programs::build()?;
    let script = |chosen: &[(&str, &str)]| {
        let lines = chosen.iter().flat_map(|&(name, filters)| {
            let tests = programs.tests().filter(move |test| test.name == name);
            tests.map(move |test| {
                format!("{VALGRIND} {} --skip fork {filters}\n", quote(&test.path))
            })
        });
        lines.collect::<String>()
    };
    command("bash -ec").arg(script(&ON_SHM)).run()?;
    Guests { count: 1, seconds: 1800 }.run(&script(&ON_VERBS))
}
