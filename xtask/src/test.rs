//! Every test: on the host, in one guest, and between two.

use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, build, cargo, command, quote};
use crate::vm::Guests;
use crate::{mutate, packages};

/// Everything but `rdma-sys`, which replaces code that must be tested too.
const SELECTION: &str = "--workspace --features slipring-cli/numa,slipring-tests/ibverbs";

pub(crate) fn everything(on_device: bool) -> Result<()> {
    let guests = if on_device { "" } else { packages::GUESTS };
    packages::require(&[packages::NUMA, packages::BINDINGS, guests])?;
    cargo(&format!("test {SELECTION}")).run()?;
    command("bash -ec").arg(examples(&["shm", "tcp"])?).run()?;
    mutate::run()?;
    with_rdma(on_device)
}

/// A script that runs each example that needs no input, on each of `transports`.
fn examples(transports: &[&str]) -> Result<String> {
    let mut script = String::new();
    for example in build(&format!("test --no-run {SELECTION}"))? {
        if example.path.with_file_name("").ends_with("examples") && example.name != "lines" {
            for transport in transports {
                let (name, path) = (&example.name, quote(&example.path));
                script += &format!(
                    "echo {name} on {transport}\nSLIPRING_TRANSPORT={transport} timeout 120 {path}\n"
                );
            }
        }
    }
    ensure!(!script.is_empty(), "no example was built");
    Ok(script)
}

pub(crate) fn with_rdma(on_device: bool) -> Result<()> {
    packages::require(&[packages::NUMA, packages::BINDINGS])?;
    let mut script = format!("set -e\nPATH=$PATH:{}\n", quote(packages::prometheus()?));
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
    script += &examples(&["verbs"])?;
    if on_device {
        return command("bash -c").arg(script).run();
    }
    script += &format!("(\n{})\n", crate::policy::test_script()?);
    script += include_str!("huge_pages.sh");
    crate::run_with_slipring(Guests { count: 1, seconds: 1800 }, &script)?;
    crate::far::test()?;
    let programs = build(&format!("test --no-run {SELECTION}"))?;
    let path = |name| {
        let built = programs.iter().find(|built| built.name == name);
        built.map(|built| quote(&built.path)).with_context(|| format!("{name} was not built"))
    };
    crate::two_rails(&path("two-rails")?, "flaps 4", 600)?;
    let (mesh, loss) = (include_str!("mesh.sh"), include_str!("two_guests.sh"));
    let script = format!("FAILOVER={}\n(\n{mesh})\n{loss}", path("failover")?);
    crate::run_with_slipring(Guests { count: 2, seconds: 600 }, &script)
}

/// Runs the channel's simulation on one seed, or on new ones for about `seconds`.
pub(crate) fn simulate(seed: Option<u64>, seconds: u64) -> Result<()> {
    const BATCH: u64 = 50;
    let tests = build("test --release --no-run --package slipring-channel --test simulation")?;
    let test = tests.iter().find(|built| built.is_test).context("the simulation was not built")?;
    let run = |first: u64, count: u64| {
        let mut simulation = std::process::Command::new(&test.path);
        let output = simulation
            .arg("every_message")
            .env("SLIPRING_SEEDS", format!("{first}..{}", first + count))
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        println!("seeds {first} to {} passed", first + count - 1);
        Ok(())
    };
    if let Some(seed) = seed {
        return run(seed, 1);
    }
    let (started, now) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?);
    let batches = (1000 * now.as_secs()..).step_by(BATCH as usize);
    batches
        .take_while(|_| started.elapsed().as_secs() < seconds)
        .try_for_each(|first| run(first, BATCH))
}
