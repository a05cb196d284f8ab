//! Timing the stages of a long task.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The stages that have ended. Several may run at once.
pub(crate) struct Stages {
    started: Instant,
    ended: Mutex<Vec<String>>,
}

impl Stages {
    pub(crate) fn new() -> Self {
        Self { started: Instant::now(), ended: Mutex::default() }
    }

    /// Runs a stage, and says how long it took.
    pub(crate) fn run<T>(&self, name: &str, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        eprintln!("== {name}");
        let begin = self.started.elapsed();
        let result = stage();
        let took = self.started.elapsed() - begin;
        let outcome = if result.is_ok() { "ok" } else { "FAILED" };
        eprintln!("== {name}: {outcome} after {}", minutes(took));
        let row = format!("{:>6} {:>6}  {outcome:6}  {name}", minutes(begin), minutes(took));
        self.ended.lock().expect("a stage panicked").push(row);
        result.with_context(|| format!("in the stage \"{name}\""))
    }

    /// Prints when each stage began, and how long it took.
    pub(crate) fn summarize(self) {
        eprintln!("\n start   time  result  stage");
        for row in self.ended.into_inner().expect("a stage panicked") {
            eprintln!("{row}");
        }
        eprintln!("{:>13}          in all", minutes(self.started.elapsed()));
    }
}

fn minutes(time: Duration) -> String {
    format!("{}:{:02}", time.as_secs() / 60, time.as_secs() % 60)
}
