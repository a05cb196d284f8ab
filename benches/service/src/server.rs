//! The server, and the client's handle to its process.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::carrier::Carrier;
use crate::load::Request;

/// Prints the server's address, and then its CPU time for each line of input. The process exits when that ends.
pub(crate) fn announce(address: &str) {
    println!("{address}");
    std::thread::spawn(|| {
        std::io::stdin().lines().for_each(|_| println!("{}", cpu_seconds()));
        std::process::exit(0);
    });
}

pub(crate) async fn serve<C: Carrier>(carrier: C) -> Result<()> {
    let (listener, address) = carrier.bind().await?;
    announce(&address);
    loop {
        tokio::spawn(answer(C::accept(&listener).await?));
    }
}

async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<()> {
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
        stream.write_all(&reply[..len]).await?;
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

pub(crate) fn cpu_seconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default().as_secs_f64()
}

pub(crate) struct Process {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    pub(crate) address: String,
}

impl Process {
    pub(crate) fn start(carrier: &str, role: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([carrier, role]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let mut output = BufReader::new(child.stdout.take().context("no output")?).lines();
        let address = output.next().context("the server did not start")??;
        Ok(Self { child, output, address })
    }

    pub(crate) fn cpu_seconds(&mut self) -> Result<f64> {
        writeln!(self.child.stdin.as_ref().context("no input")?)?;
        Ok(self.output.next().context("the server has gone")??.parse()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.child.wait();
    }
}
