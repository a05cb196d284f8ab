//! What thousands of idle channels cost, and what they cost a busy one beside them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, getrlimit};
use slipring_channel::Transport;

use crate::median;
use crate::server::{Cost, Server};

const CHANNELS: usize = 5000;
const WATCH: Duration = Duration::from_secs(10);

/// The kernel's own objects on the whole host, and its pages that no process counts.
fn kernel_bytes() -> Result<f64> {
    let info = std::fs::read_to_string("/proc/meminfo")?;
    let field = |name| {
        info.lines().find_map(|line| {
            line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok()
        })
    };
    Ok(1024.0
        * ["Slab:", "PageTables:"]
            .into_iter()
            .map(field)
            .sum::<Option<f64>>()
            .context("no kernel sizes")?)
}

pub(crate) fn run(transport: Transport) -> Result<()> {
    let server = Server::start(transport, 16)?;
    let (mut lone, mut crowded) = (server.client(0)?, server.client(1)?);
    let (alone, busy) = (lone.connect(1)?[0], crowded.connect(1)?[0]);
    let (before, kernel_before) = ([Cost::here()?, crowded.server_cost(busy)?], kernel_bytes()?);
    let idle = crowded.connect(CHANNELS)?;
    crowded.rest(Duration::from_secs(5))?;

    let (start, started) = ([Cost::here()?, crowded.server_cost(busy)?], Instant::now());
    crowded.rest(WATCH)?;
    let (end, seconds) =
        ([Cost::here()?, crowded.server_cost(busy)?], started.elapsed().as_secs_f64());
    let worst = |cost: &dyn Fn(usize) -> f64| cost(0).max(cost(1));
    let cpu = 100.0 * worst(&|side| end[side].cpu - start[side].cpu) / seconds;
    let resident =
        worst(&|side| end[side].resident - before[side].resident) / CHANNELS as f64 / 1024.0;
    let kernel = (kernel_bytes()? - kernel_before) / CHANNELS as f64 / 2048.0;

    let mut count = 1000;
    while lone.burst(alone, count, 64)? < if transport == Transport::Verbs { 0.2 } else { 0.02 } {
        count *= 2;
    }
    let ratios =
        (0..61).map(|_| Ok(lone.burst(alone, count, 64)? / crowded.burst(busy, count, 64)?));
    let kept = median(ratios.collect::<Result<_>>()?);
    for channel in idle {
        let status = crowded.context.status(channel)?;
        ensure!(status.error.is_none() && status.transport == Some(transport), "{status:?}");
    }

    let [files, memlock] =
        [(Resource::Nofile, 1), (Resource::Memlock, 1 << 20)].map(|(resource, unit)| {
            getrlimit(resource)
                .current
                .map_or("unlimited".into(), |limit| (limit / unit).to_string())
        });
    println!(
        "\n| 5,000 idle channels | Share of a core | Resident each | Kernel each | A busy one keeps | Descriptors, memlock MiB |"
    );
    println!("|---|---|---|---|---|---|");
    println!(
        "| {transport} | {cpu:.2}% | {resident:.1} KiB | {kernel:.1} KiB | {kept:.2} | {files}, {memlock} |"
    );
    Ok(())
}
