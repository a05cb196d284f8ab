//! Bulk data on calls beside bare remote memory and `ib_read_bw`, and scattered pages beside NIXL.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::contender::{self, Sample, number, perftest};
use super::table::{Table, compare};
use crate::packages;
use crate::shell::{Run, root};

const SCATTERED: [(&str, usize, usize); 2] =
    [("2,000 pages of 32 KiB", 2000, 32 << 10), ("10,000 pages of 4 KiB", 10_000, 4 << 10)];

/// `sizes` are the count of pages, their length, and the transfers in flight.
fn ours(
    programs: &Path,
    transport: &str,
    way: &str,
    sizes: [usize; 3],
    seconds: f64,
) -> Result<Sample> {
    let [count, page_bytes, in_flight] = sizes;
    number(
        &programs.join("services"),
        &format!("bulk {transport} {way} {count} {page_bytes} {in_flight} {seconds}"),
    )
}

/// On one host UCX chooses its own transport, unless `transport` is verbs.
fn nixl(transport: &str, way: &str, sizes: [usize; 2], seconds: f64) -> Result<Sample> {
    let [count, page_bytes] = sizes;
    let mut python = Command::new(packages::nixl_python());
    if transport == "verbs" {
        // The libibverbs that comes with NIXL cannot load this host's providers.
        python.env("UCX_TLS", "rc_verbs,ud_verbs").env("LD_PRELOAD", "libibverbs.so.1");
    }
    python.arg(root().join("benches/nixl_pages.py")).arg(way.to_uppercase());
    python.args([count.to_string(), page_bytes.to_string(), seconds.to_string()]);
    Ok(python.read()?.lines().last().unwrap_or_default().parse::<f64>()?.into())
}

fn scattered<'a>(programs: &'a Path, transport: &'a str, seconds: f64) -> Vec<Table<'a>> {
    let mut tables = Vec::new();
    for (title, count, page_bytes) in SCATTERED {
        for way in ["read", "write"] {
            let table = Table::rate(&format!("{title}, {way}"))
                .peer("NIXL", move || nixl(transport, way, [count, page_bytes], seconds))
                .row("A call", move || {
                    ours(programs, transport, way, [count, page_bytes, 1], seconds)
                });
            tables.push(table);
        }
    }
    tables
}

pub(super) fn on_shm(programs: &Path, rounds: usize) -> Result<()> {
    let mut tables = scattered(programs, "shm", 0.4);
    for mebibytes in [1, 4] {
        for way in ["read", "write"] {
            let run = move |way: &str| ours(programs, "shm", way, [1, mebibytes << 20, 1], 0.2);
            let table = Table::rate(&format!("{mebibytes} MiB, {way}"))
                .peer("Bare remote memory", move || run(&format!("bare-{way}")))
                .row("A call", move || run(way));
            tables.push(table);
        }
    }
    compare(&mut tables, rounds, None)
}

pub(crate) fn on_verbs(programs: &Path, rounds: usize) -> Result<()> {
    let (device, gid_index) = &contender::device_and_gid(programs)?;
    let mut tables = Vec::new();
    for size in [1 << 20, 4 << 20] {
        let mut table = Table::rate(&format!("{} MiB", size >> 20))
            .peer("ib_read_bw", move || perftest("ib_read_bw", device, gid_index, size));
        for (way, in_flight) in
            [("bare-read", 1), ("read", 1), ("write", 1), ("read", 4), ("write", 4)]
        {
            let run = move || ours(programs, "verbs", way, [1, size, in_flight], 2.0);
            table = table.row(&format!("{way}, {in_flight} at a time"), run);
        }
        tables.push(table);
    }
    compare(&mut tables, rounds, None)?;
    compare(&mut scattered(programs, "verbs", 2.0), rounds, None)
}
