//! What tracing and the host's policy cost a whole program on shared memory, where they would show most.

use std::process::Command;

use anyhow::Result;

use super::build;
use super::contender::{number, slipring};
use super::table::{Table, compare};
use crate::shell::Run;

pub(super) fn measure(rounds: usize, [near, far]: [usize; 2]) -> Result<()> {
    let programs = &build("slipring")?.with_file_name("");
    let peers = &build("peers")?;
    let (empty, limited) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let mut set = Command::new(programs.join("slipring"));
    set.args(["policy", "set", "/", "--rate", "1Tbit"])
        .env("SLIPRING_POLICY", limited.path())
        .read()?;
    let run = |flags: String| {
        move || {
            slipring(
                programs,
                &format!("{flags} --transport shm --seconds 0.05 --cpus {near},{far}"),
            )
        }
    };

    let policies = |flags| {
        let under = |folder: &tempfile::TempDir| {
            format!("{flags} SLIPRING_POLICY={}", folder.path().display())
        };
        [
            ("No hook", format!("{flags} SLIPRING_POLICY=off")),
            ("No rule", under(&empty)),
            ("An unreached limit", under(&limited)),
        ]
    };
    let mut tables = Vec::new();
    for (table, flags) in [
        (Table::latency("Channel, 64 B"), "channel latency"),
        (Table::rate("Channel, 64 B"), "channel rate"),
        (Table::latency("Ring, 64 B"), "ring latency"),
    ] {
        tables.push(
            policies(flags)
                .into_iter()
                .fold(table, |table, (label, flags)| table.row(label, run(flags))),
        );
    }
    tables.push(
        Table::rate("RPC, 64 in flight")
            .row("Tracing off", run("rpc rate SLIPRING_TRACE_EVERY=0".into()))
            .row("One call in 1,024", run("rpc rate".into())),
    );
    compare(
        &mut tables,
        rounds,
        Some(Box::new(|| number(peers, &format!("line 0 0.004 {near} {far}")))),
    )
}
