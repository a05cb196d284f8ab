//! What ten times the connections, message size and calls in flight cost: `scale TRANSPORT…`.
//!
//! Each run is a new process with both ends on one thread. Time is its CPU time, and memory the rise of its peak.

use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use slipring::rpc::{Client, Response, Router, Server};
use slipring::{Builder, Listener, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Barrier;

const RUNS: usize = 5;
/// Each load, and its smaller size.
const LOADS: [(&str, usize); 3] =
    [("connections", 100), ("message bytes", 6_000_000), ("calls in flight", 5000)];

async fn pair(builder: &Builder, listener: &Listener) -> Result<(Stream, Stream)> {
    let near = builder.connect(listener.local_addr()?).await?;
    Ok((near, listener.accept().await?.0))
}

/// Opens them all, and has each carry a word both ways.
async fn connections(builder: &Builder, listener: Listener, count: usize) -> Result<()> {
    let pairs = futures_util::stream::iter(0..count).then(|_| pair(builder, &listener));
    for (near, far) in &mut pairs.try_collect::<Vec<_>>().await? {
        near.write_u64(7).await?;
        let word = far.read_u64().await?;
        far.write_u64(word).await?;
        ensure!(near.read_u64().await? == 7, "a word came back wrong");
    }
    Ok(())
}

async fn message(builder: &Builder, listener: Listener, len: usize) -> Result<()> {
    let (near, far) = pair(builder, &listener).await?;
    let ((mut sender, _near), (_far, mut receiver)) = (near.into_messages()?, far.into_messages()?);
    let (sent, received) = tokio::join!(
        sender.send_with(len, |bytes| bytes.fill(7)),
        receiver.recv_with(|view| view.to_vec() == vec![7; len])
    );
    ensure!(sent.and(received)? == Some(true), "the message came wrong");
    Ok(())
}

/// No call is answered until all have arrived.
async fn calls(builder: &Builder, listener: Listener, count: usize) -> Result<()> {
    let barrier = Arc::new(Barrier::new(count));
    let router = Router::new().raw("echo", move |request| {
        let barrier = barrier.clone();
        async move {
            barrier.wait().await;
            Ok(Response::One(request.into_body()))
        }
    });
    let client = Client::lazy(listener.local_addr()?, builder.clone());
    let _server = Server::new(router).max_calls(count.try_into()?).spawn(listener);
    let calls = (0..count).map(|_| {
        let client = client.clone();
        tokio::spawn(async move { client.call_raw("echo", vec![7; 64]).await })
    });
    for reply in try_join_all(calls).await? {
        ensure!(reply? == [7; 64][..], "a reply came wrong");
    }
    Ok(())
}

/// CPU seconds so far, and the peak of resident MiB.
fn cost() -> Result<[f64; 2]> {
    let (time, status) =
        (clock_gettime(ClockId::ProcessCPUTime), std::fs::read_to_string("/proc/self/status")?);
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak")?;
    let kib: f64 = peak.trim_end_matches("kB").trim().parse()?;
    Ok([time.tv_sec as f64 + time.tv_nsec as f64 / 1e9, kib / 1024.0])
}

#[tokio::main(flavor = "current_thread")]
async fn run(transport: &str, load: &str, size: usize) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let builder = Builder::new().transport(Some(transport.parse()?));
    let listener = builder.bind("127.0.0.1:0").await?;
    let _warm = pair(&builder, &listener).await?;
    let before = cost()?;
    match load {
        "connections" => connections(&builder, listener, size).await?,
        "message bytes" => message(&builder, listener, size).await?,
        _ => calls(&builder, listener, size).await?,
    }
    let after = cost()?;
    println!("{:?}", [after[0] - before[0], after[1] - before[1]]);
    Ok(())
}

fn medians(transport: &str, load: &str, size: usize) -> Result<[f64; 2]> {
    let once = |_| {
        let mut command = Command::new(std::env::current_exe()?);
        let output = command.args(["run", transport, load, &size.to_string()]).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    let mut runs: Vec<[f64; 2]> = (0..RUNS).map(once).collect::<Result<_>>()?;
    Ok([0, 1].map(|index| {
        runs.sort_by(|a, b| a[index].total_cmp(&b[index]));
        runs[RUNS / 2][index]
    }))
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if let [first, transport, load, size] = &arguments[..]
        && first == "run"
    {
        return run(transport, load, size.parse()?);
    }
    println!("\n| Load | CPU time | At ten times | Memory | At ten times |\n|---|---|---|---|---|");
    for transport in &arguments {
        for (load, size) in LOADS {
            let ([time, memory], more) =
                (medians(transport, load, size)?, medians(transport, load, 10 * size)?);
            println!(
                "| {transport}, {size} {load} | {:.1} ms | {:.1} × | {memory:.1} MiB | {:.1} × |",
                1e3 * time,
                more[0] / time,
                more[1] / memory
            );
        }
    }
    Ok(())
}
