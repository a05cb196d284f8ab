//! Other processes of this program.

use std::fmt::Display;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

/// It exits when its input closes, even if we are killed.
#[derive(Debug)]
pub(crate) struct Child {
    process: std::process::Child,
    /// What it gave to [`ready`].
    pub(crate) address: String,
}

impl Child {
    pub(crate) fn start(arguments: &[&str]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let (mut process, mut line) = (
            command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?,
            String::new(),
        );
        BufReader::new(process.stdout.take().context("no output")?).read_line(&mut line)?;
        Ok(Self { process, address: line.trim().into() })
    }

    /// The CPU seconds so far of this process and of the child.
    pub(crate) fn cpu_seconds(&self) -> Result<[f64; 2]> {
        Ok([cpu_seconds(std::process::id())?, cpu_seconds(self.process.id())?])
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.process.wait();
    }
}

fn cpu_seconds(process: u32) -> Result<f64> {
    let mut nanoseconds = 0.0;
    for thread in std::fs::read_dir(format!("/proc/{process}/task"))? {
        let figures = std::fs::read_to_string(thread?.path().join("schedstat"))?;
        nanoseconds += figures.split(' ').next().context("no CPU time")?.parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}

/// In a child: lets the parent go on.
pub(crate) fn ready(address: impl Display) {
    println!("{address}");
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0);
    });
}
