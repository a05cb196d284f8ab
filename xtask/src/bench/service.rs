//! An ordinary service on Slipring, beside the same on tokio's TCP and on Unix sockets.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::build;
use super::contender::{Sample, number, sample};
use super::table::{Table, compare, plot};
use crate::shell::{Run, cargo};

/// Each load's name in the program, and its title.
const LOADS: [(&str, &str); 12] = [
    ("one", "1 connection"),
    ("busy-64", "64 busy connections"),
    ("busy-1000", "1,000 busy connections"),
    ("quiet", "8 busy among 2,000 quiet"),
    ("compute", "16 connections, 50 µs handlers"),
    ("crowded", "8 connections, a crowded host"),
    ("replies-16k", "32 connections, 16 KiB replies"),
    ("replies-1m", "32 connections, 1 MiB replies"),
    ("mixed", "32 connections, mixed replies"),
    ("sparse", "A request every 2 ms"),
    ("paced", "1,000 connections, a request each every 50 ms"),
    ("connect", "Connect, request, close"),
];
/// shmipc's streams are not connections, and its default memory does not hold the longest replies.
const SHMIPC_LOADS: [&str; 5] = ["one", "busy-64", "busy-1000", "replies-16k", "sparse"];
const SECONDS: f64 = 0.3;
const RUAPC: &str = "ruapc-peer";

fn run<'a>(service: &'a Path, arguments: String) -> impl Fn() -> Result<Sample> + 'a {
    move || {
        sample(
            &serde_json::from_str(&Command::new(service).args(arguments.split(' ')).read()?)?,
            false,
        )
    }
}

fn echoes<'a>(service: &'a Path, transport: &str, seconds: f64) -> Table<'a> {
    let echo = |kind| run(service, format!("{transport} echo {kind} 1048576 1 {seconds}"));
    let table = Table::rate(&format!("1 MiB echoes on {transport}")).row("Stream", echo("stream"));
    table.row("Raw call", echo("raw")).row("Typed call", echo("typed"))
}

/// Short calls through each framework: on TCP, and on each of `transports`.
fn calls<'a>(
    service: &'a Path,
    ruapc: &'a Path,
    transports: &[&str],
    seconds: f64,
) -> Vec<Table<'a>> {
    let tables = [(64, "64 in flight"), (1, "one in flight")].map(|(in_flight, title)| {
        let echo = |carrier: &str, kind| {
            run(service, format!("{carrier} echo {kind} 64 {in_flight} {seconds}"))
        };
        let mut table = Table::rate(&format!("Calls, 64 B, {title}"));
        for framework in ["tonic", "axum"] {
            table = table.peer(&format!("{framework}, TCP"), echo("tokio-tcp", framework));
            table = table
                .row(&format!("{framework}, {}", transports[0]), echo(transports[0], framework));
        }
        let peers_way = if transports == ["verbs"] { "rdma" } else { "tcp" };
        let peer = move || number(ruapc, &format!("{peers_way} {in_flight} {seconds}"));
        table = table.peer(&format!("ruapc, {}", peers_way.to_uppercase()), peer);
        transports.iter().fold(table, |table, transport| {
            table.row(&format!("RPC, {transport}"), echo(transport, "raw"))
        })
    });
    tables.into()
}

/// Builds the program for ruapc beside the others. That crate uses an unstable feature.
pub(super) fn build_ruapc(programs: &Path) -> Result<PathBuf> {
    let (folder, program) = (programs.with_file_name("ruapc"), programs.join(RUAPC));
    let mut build =
        cargo("build --release --locked --manifest-path benches/ruapc/Cargo.toml --target-dir");
    build.arg(&folder).env("RUSTC_BOOTSTRAP", "1").run()?;
    std::fs::copy(folder.join("release").join(RUAPC), &program)?;
    Ok(program)
}

pub(super) fn measure(rounds: usize, [near, far]: [usize; 2]) -> Result<()> {
    let (service, peers) = (&build("service")?, &build("peers")?);
    let ruapc = &build_ruapc(&service.with_file_name(""))?;
    let mut tables = Vec::from_iter(LOADS.map(|(load, title)| {
        let on = |carrier| run(service, format!("{carrier} {load} {SECONDS}"));
        let table =
            Table::rate(title).peer("tokio TCP", on("tokio-tcp")).peer("Unix socket", on("unix"));
        let table =
            if SHMIPC_LOADS.contains(&load) { table.peer("shmipc", on("shmipc")) } else { table };
        table.row("Stream, shm", on("shm")).row("Stream, tcp", on("tcp"))
    }));
    let on_cpus = |cpus: String, carrier: &str| {
        let arguments =
            format!("--cpu-list {cpus} {} {carrier} busy-64 {SECONDS}", service.display());
        run(Path::new("taskset"), arguments)
    };
    let mut cores = Table::rate("64 busy connections, by the cores of both processes");
    for (label, carrier) in
        [("tokio TCP", "tokio-tcp"), ("Stream, shm", "shm"), ("Stream, tcp", "tcp")]
    {
        cores = cores.row(&format!("{label}, one core"), on_cpus(format!("{near}"), carrier));
        cores = cores.row(&format!("{label}, two"), on_cpus(format!("{near},{far}"), carrier));
    }
    tables.push(cores);
    tables.extend(calls(service, ruapc, &["shm", "tcp"], SECONDS));
    tables.extend(["shm", "tcp"].map(|transport| echoes(service, transport, SECONDS)));
    compare(
        &mut tables,
        rounds,
        Some(Box::new(|| number(peers, &format!("line 0 0.004 {near} {far}")))),
    )?;
    plot("service", &tables)
}

/// The loads that an emulated CPU can carry, on an adapter.
pub(super) fn measure_verbs(service: &Path, rounds: usize) -> Result<()> {
    let ruapc = &service.with_file_name(RUAPC);
    let loads = LOADS.into_iter().filter(|(load, _)| ["one", "busy-64", "connect"].contains(load));
    let mut tables = Vec::from_iter(loads.map(|(load, title)| {
        let on = |carrier| run(service, format!("{carrier} {load} 2"));
        Table::rate(title).peer("tokio TCP", on("tokio-tcp")).row("Stream, verbs", on("verbs"))
    }));
    tables.extend(calls(service, ruapc, &["verbs"], 2.0));
    tables.push(echoes(service, "verbs", 2.0));
    compare(&mut tables, rounds, None)
}
