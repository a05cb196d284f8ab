//! The server, and the client's handle to its process.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::carrier::Carrier;
use crate::load::Request;

/// Prints the server's address, and then its [`Cost`] for each line of input. The process exits when that ends.
pub(crate) fn announce(address: &str) {
    println!("{address}");
    std::thread::spawn(|| {
        std::io::stdin().lines().for_each(|_| println!("{}", json!(Cost::here().0)));
        std::process::exit(0);
    });
}

pub(crate) async fn serve<C: Carrier>(carrier: C) -> Result<()> {
    let (mut listener, address) = carrier.bind().await?;
    announce(&address);
    loop {
        tokio::spawn(answer::<C>(C::accept(&mut listener).await?));
    }
}

async fn answer<C: Carrier>(mut stream: C::Stream) -> std::io::Result<()> {
    let (mut bytes, mut reply) = ([0; Request::BYTES], Vec::new());
    loop {
        stream.read_exact(&mut bytes).await?;
        let Request { number, reply_bytes, work_micros } = Request::from_bytes(bytes);
        if work_micros > 0 {
            compute(Duration::from_micros(work_micros.into()));
        }
        let len = reply_bytes as usize;
        reply.resize(len.max(reply.len()), 0x5a);
        reply[..8].copy_from_slice(&number.to_le_bytes());
        reply[len - 8..len].copy_from_slice(&number.to_le_bytes());
        C::send(&mut stream, &reply[..len]).await?;
    }
}

/// Uses so much of this thread's CPU time, however long it waits for a CPU.
fn compute(time: Duration) {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let end = used() + time;
    while let Some(left) = end.checked_sub(used()) {
        let started = Instant::now();
        while started.elapsed() < left {}
    }
}

/// CPU seconds, work requests and doorbells so far.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cost([f64; 3]);

impl Cost {
    fn here() -> Self {
        let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        // Asking would start Slipring's thread in a peer's run.
        let uses_adapter = std::env::args().nth(1).is_some_and(|carrier| carrier == "verbs");
        let contexts = uses_adapter
            .then(slipring::control::report)
            .into_iter()
            .flatten()
            .flat_map(|report| report.contexts);
        Self(contexts.fold([cpu.as_secs_f64(), 0.0, 0.0], |[cpu, requests, doorbells], context| {
            [
                cpu,
                requests + context.summary.work_requests as f64,
                doorbells + context.summary.doorbells as f64,
            ]
        }))
    }

    /// A report of `count` operations in `time`, which began at the cost `before`.
    pub(crate) fn report(self, before: Self, count: u64, time: Duration) -> Value {
        let [cpu, requests, doorbells] =
            std::array::from_fn(|index| self.0[index] - before.0[index]);
        json!({
            "messages": count,
            "msgs_per_sec": count as f64 / time.as_secs_f64(),
            "cpu_seconds": cpu,
            "work_requests": (requests > 0.0).then_some(requests),
            "doorbells": (requests > 0.0).then_some(doorbells),
        })
    }
}

pub(crate) struct Process {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    pub(crate) address: String,
}

impl Process {
    pub(crate) fn start(arguments: &[&str]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let mut output = BufReader::new(child.stdout.take().context("no output")?).lines();
        let address = output.next().context("the server did not start")??;
        Ok(Self { child, output, address })
    }

    /// That of both processes together.
    pub(crate) fn cost(&mut self) -> Result<Cost> {
        let ours = Cost::here();
        writeln!(self.child.stdin.as_ref().context("no input")?)?;
        let theirs: [f64; 3] =
            serde_json::from_str(&self.output.next().context("the server has gone")??)?;
        Ok(Cost(std::array::from_fn(|index| ours.0[index] + theirs[index])))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.child.wait();
    }
}
