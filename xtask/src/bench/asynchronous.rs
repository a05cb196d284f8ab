//! Streams and RPC beside tokio's TCP and tonic.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::build;
use super::contender::{Sample, number, sample, slipring};
use super::table::{Table, compare, plot};
use crate::shell::Run;

const SECONDS: f64 = 0.1;

/// Runs tonic. The arguments are a carrier, the calls in flight, seconds, and each end's CPU.
fn grpc(services: &Path, arguments: &str, latency: bool) -> Result<Sample> {
    sample(
        &serde_json::from_str(
            &Command::new(services).arg("grpc").args(arguments.split(' ')).read()?,
        )?,
        latency,
    )
}

pub(super) fn measure(rounds: usize, [near, far]: [usize; 2]) -> Result<()> {
    let programs = &build("slipring")?.with_file_name("");
    let peers = &build("peers")?;
    let services = &build("services")?;

    let unpinned =
        |flags: String| move || slipring(programs, &format!("{flags} --seconds {SECONDS}"));
    let on_two = |flags: &str| unpinned(format!("{flags} --cpus {near},{far}"));
    let on_one = |flags: &str| unpinned(format!("{flags} --cpus {near},{near}"));
    let tonic = |carrier: &'static str, in_flight: usize, server_cpu: usize| {
        move || {
            grpc(
                services,
                &format!("{carrier} {in_flight} {SECONDS} {near} {server_cpu}"),
                in_flight == 1,
            )
        }
    };

    let mut tables = vec![
        Table::latency("Streams, 64 B")
            .peer("tokio TCP, on one core", on_one("stream latency --plain"))
            .peer("tokio TCP", on_two("stream latency --plain"))
            .row("Channel, shm", on_two("channel latency --transport shm"))
            .row("Stream, shm", on_two("stream latency --transport shm"))
            .row(
                "Stream, shm, two workers",
                unpinned("stream latency --transport shm --workers 2".into()),
            )
            .row("Stream, shm, on one core", on_one("stream latency --transport shm"))
            .row(
                "Stream, shm, always sleeping",
                on_two("stream latency --transport shm --wait sleep"),
            )
            .row("Stream, tcp", on_two("stream latency --transport tcp")),
    ];
    for (title, size) in [("Streams, 64 KiB", "64k"), ("Streams, 1 MiB", "1M")] {
        let rate = |flags| format!("stream rate --size {size} {flags}");
        tables.push(
            Table::rate(title)
                .peer("tokio TCP", on_two(&rate("--plain")))
                .peer("tokio TCP, on one core", on_one(&rate("--plain")))
                .row("Stream, shm", on_two(&rate("--transport shm")))
                .row("Stream, tcp", on_two(&rate("--transport tcp"))),
        );
    }
    tables.push(
        Table::rate("Calls, 64 B, 64 in flight")
            .peer("tonic, TCP", tonic("plain", 64, far))
            .peer("tonic, TCP, on one core", tonic("plain", 64, near))
            .row("tonic, shm", tonic("shm", 64, far))
            .row("RPC, shm", on_two("rpc rate --transport shm"))
            .row("RPC, shm, two workers", unpinned("rpc rate --transport shm --workers 2".into()))
            .row("RPC, tcp", on_two("rpc rate --transport tcp")),
    );
    tables.push(
        Table::latency("Calls, 64 B, one in flight")
            .peer("tonic, TCP", tonic("plain", 1, far))
            .peer("tonic, TCP, on one core", tonic("plain", 1, near))
            .row("tonic, shm", tonic("shm", 1, far))
            .row("RPC, shm", on_two("rpc latency --transport shm"))
            .row("RPC, tcp", on_two("rpc latency --transport tcp")),
    );
    compare(
        &mut tables,
        rounds,
        Some(Box::new(|| number(peers, &format!("line 0 0.004 {near} {far}")))),
    )?;
    plot("tokio", &tables)?;
    for scenario in ["idle", "timers"] {
        print!("{}", Command::new(services).arg(scenario).read()?);
    }
    Ok(())
}
