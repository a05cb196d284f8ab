//! Runs all that needs no device, each test in a process of its own.
//!
//! `cargo test` runs one test program at a time, and in it one test for each CPU. Most of our slow tests wait for a
//! timeout, so that leaves the CPUs idle.

use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::programs::{Programs, test_names};
use crate::shell::{Run, command};

const JOBS_PER_CPU: usize = 4;
/// The tests' own deadlines are shorter, and say more.
const TIMEOUT: &str = "timeout --foreground --verbose --kill-after 10 400";
/// Jobs that take this long are named.
const SLOW: Duration = Duration::from_secs(20);

/// Only the long form runs the tests whose names end so. Each takes much CPU time, and has a sibling that is always run.
const COSTLY_TESTS: [&str; 7] = [
    "every_message_arrives_once_and_in_order_on_long_schedules",
    "message_larger_than_the_budget_streams_through_it::shm",
    "message_larger_than_the_budget_streams_through_it::tcp",
    "model::completion_and_pull",
    "model::completion_and_push",
    "model::write_twice_and_pull",
    "nine_hundred_connections_fit_1024_descriptors::tcp",
];

pub(super) struct Job {
    pub(super) name: String,
    command: Command,
}

impl Job {
    pub(super) fn is_costly(&self) -> bool {
        COSTLY_TESTS.iter().any(|end| self.name.ends_with(end))
    }
}

pub(super) fn run(programs: &Programs, long: bool) -> Result<()> {
    let (costly, others): (Vec<_>, Vec<_>) = jobs(programs)?.into_iter().partition(Job::is_costly);
    let cpus = thread::available_parallelism()?.get();
    run_jobs(others, JOBS_PER_CPU * cpus)?;
    if long {
        // With a part of a CPU each, these could miss their deadlines.
        return run_jobs(costly, cpus.div_ceil(2));
    }
    for job in costly {
        println!("left to --long: {}", job.name);
    }
    Ok(())
}

pub(super) fn run_jobs(mut jobs: Vec<Job>, workers: usize) -> Result<()> {
    // The slowest sleepers should not be the last to start.
    jobs.sort_by_key(|job| !job.name.starts_with("promises "));
    let count = jobs.len();
    let (queue, failed) = (Mutex::new(jobs.into_iter()), Mutex::new(Vec::new()));
    let next_job = || queue.lock().expect("a worker panicked").next();
    let work = || {
        while let Some(Job { name, mut command }) = next_job() {
            let started = Instant::now();
            if let Err(error) = command.run_quietly() {
                eprintln!("FAILED {name}: {error:#}");
                failed.lock().expect("a worker panicked").push(name);
            } else if started.elapsed() >= SLOW {
                println!("{name} took {} s", started.elapsed().as_secs());
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(work);
        }
    });
    let failed = failed.into_inner()?;
    ensure!(
        failed.is_empty(),
        "{} of {count} failed:\n    {}",
        failed.len(),
        failed.join("\n    ")
    );
    println!("{count} passed");
    Ok(())
}

pub(super) fn jobs(programs: &Programs) -> Result<Vec<Job>> {
    let mut jobs = Vec::new();
    for transport in ["shm", "tcp"] {
        let mut soak = command(TIMEOUT);
        soak.arg(programs.path("soak")?).args([transport, "0", "1"]);
        jobs.push(Job { name: format!("a round of soak on {transport}"), command: soak });
    }
    for program in programs.tests() {
        let ignored = test_names(program, &["--ignored"])?;
        for test in test_names(program, &[])?.iter().filter(|test| !ignored.contains(test)) {
            let mut command = command(TIMEOUT);
            command.arg(&program.path).args(["--exact", test]).current_dir(&program.package_folder);
            // These are the same cases each time. `cargo xtask fuzz` tries new ones.
            command.env("PROPTEST_RNG_SEED", "1");
            jobs.push(Job { name: format!("{} {test}", program.name), command });
        }
    }
    for example in programs.examples()? {
        for transport in ["shm", "tcp"] {
            let mut command = command(TIMEOUT);
            command.arg(&example.path).env("SLIPRING_TRANSPORT", transport);
            jobs.push(Job {
                name: format!("the example {} on {transport}", example.name),
                command,
            });
        }
    }
    Ok(jobs)
}
