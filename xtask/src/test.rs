//! Every test: on the host, in one guest, and between two.

use anyhow::Result;

use crate::shell::{Run, build, cargo, command, quote};
use crate::vm::Guests;
use crate::{mutate, packages};

/// Everything but `rdma-sys`, which replaces code that must be tested too.
const SELECTION: &str = "--workspace --features slipring-cli/numa,slipring-tests/ibverbs";

pub(crate) fn everything(on_device: bool) -> Result<()> {
    let guests = if on_device { "" } else { packages::GUESTS };
    packages::require(&[packages::NUMA, packages::BINDINGS, guests])?;
    cargo(&format!("test {SELECTION}")).run()?;
    mutate::run()?;
    with_rdma(on_device)
}

pub(crate) fn with_rdma(on_device: bool) -> Result<()> {
    packages::require(&[packages::NUMA, packages::BINDINGS])?;
    let mut script = String::from("set -e\n");
    // The default build runs only what the host could not. The linked one runs all its tests.
    for (selection, which) in [
        (SELECTION, "--ignored"),
        ("--package slipring-verbs --features rdma-sys", "--include-ignored"),
    ] {
        for test in
            build(&format!("test --no-run {selection}"))?.iter().filter(|built| built.is_test)
        {
            let listed = std::process::Command::new(&test.path).args(["--list", which]).read()?;
            if listed.contains(": test") {
                script += &format!("echo; echo {}\n{} {which}\n", test.name, quote(&test.path));
            }
        }
    }
    if on_device {
        return command("bash -c").arg(script).run();
    }
    script += include_str!("huge_pages.sh");
    crate::run_with_slipring(Guests { count: 1, seconds: 900 }, &script)?;
    crate::run_with_slipring(Guests { count: 2, seconds: 600 }, include_str!("two_guests.sh"))
}
