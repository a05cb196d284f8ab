//! Faults staged in running processes, and the tools that name them.

mod adm;
#[path = "../common/mod.rs"]
mod common;
mod overload;
mod policy;
mod prometheus;
mod stat;

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use common::{NOBODY, Server, public_copy, slipring};

/// A process that is killed when this is dropped.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// A checked run of `perf channel` that lasts longer than any test.
    fn load(address: &str, arguments: &str) -> Self {
        let mut perf =
            slipring(&format!("perf channel {arguments} --count 100000 --peer {address}"));
        Self::start(perf.stdout(Stdio::null()))
    }

    /// A light one that chooses `transport` and may leave it. Another user gets no shared memory.
    fn load_that_prefers(transport: &str, address: &str) -> Self {
        if transport == "shm" {
            return Self::load(address, "latency --rate 20");
        }
        let (_folder, program) = public_copy();
        let perf = format!("perf channel latency --rate 20 --count 100000 --peer {address}");
        Self::start(Command::new(program).args(perf.split(' ')).uid(NOBODY).stdout(Stdio::null()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Looks again and again until `is_done` likes what it sees.
#[track_caller]
fn eventually<T: std::fmt::Display>(
    mut look: impl FnMut() -> T,
    is_done: impl Fn(&T) -> bool,
) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        let seen = look();
        if is_done(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "it stays at {seen}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// What `stat` says of one process. Its exit status must agree.
fn stat(pid: u32) -> Value {
    let output = slipring(&format!("stat --json --interval 200ms --pid {pid}")).output().unwrap();
    let sample: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let process = &sample["processes"][0];
    if let Some(findings) = process["findings"].as_array() {
        assert_eq!(output.status.code(), Some(if findings.is_empty() { 0 } else { 3 }));
    }
    process.clone()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn channels(process: &Value) -> impl Iterator<Item = &Value> {
    list(&process["contexts"]).iter().flat_map(|context| list(&context["channels"]))
}

fn names(process: &Value, trouble: &str) -> bool {
    list(&process["findings"]).iter().any(|finding| finding["trouble"] == trouble)
}

fn sends_on(process: &Value, transport: &str) -> bool {
    channels(process).count() > 0
        && channels(process).all(|channel| channel["transport"] == transport)
}

impl Server {
    fn pid(&self) -> u32 {
        self.process.id()
    }

    fn adm(&self, arguments: &str) -> Command {
        slipring(&format!("adm {} {arguments}", self.pid()))
    }
}
