//! Every test: on the host, in one guest, and between two.

use anyhow::{Result, ensure};

use crate::shell::{Artifact, Run, build, cargo, command, path_of, quote};
use crate::vm::Guests;
use crate::{packages, torture};

/// Everything but `rdma-sys`, which replaces code that must be tested too.
pub(crate) const SELECTION: &str =
    "--workspace --features slipring-cli/numa,slipring-tests/ibverbs,slipring-benches/ibverbs";

/// Installs what [`SELECTION`] needs.
pub(crate) fn require_packages() -> Result<()> {
    packages::require(&[packages::NUMA, packages::BINDINGS])
}

/// Builds every test, example and program of [`SELECTION`].
pub(crate) fn programs() -> Result<Vec<Artifact>> {
    require_packages()?;
    build(&format!("build --lib --tests --examples {SELECTION}"))
}

/// Runs a script in guests whose `slipring` is the tests' build, which keeps its debug assertions.
pub(crate) fn in_guests(guests: Guests, script: &str) -> Result<()> {
    let mut programs = programs()?;
    programs.retain(|program| !program.is_test);
    guests.run_with(path_of(&programs, "slipring")?, script)
}

pub(crate) fn everything(on_device: bool) -> Result<()> {
    let guests = if on_device { "" } else { packages::GUESTS };
    packages::require(&[packages::NUMA, packages::BINDINGS, guests])?;
    // The gate tries the same cases each time, and `cargo xtask fuzz` new ones.
    cargo(&format!("test {SELECTION}")).env("PROPTEST_RNG_SEED", "1").run()?;
    command("bash -ec").arg(examples(&["shm", "tcp"])?).run()?;
    command("bash -ec").arg(torture::soak_script(&["shm", "tcp"], 0, 1)?).run()?;
    with_rdma(on_device)
}

/// A script that runs each example that needs no input, on each of `transports`.
fn examples(transports: &[&str]) -> Result<String> {
    let mut script = String::new();
    for example in programs()? {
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
    require_packages()?;
    let mut script = format!("set -e\nPATH=$PATH:{}\n", quote(packages::prometheus()?));
    // The default build runs only what the host could not. The linked one runs all its tests.
    let linked = build("test --no-run --package slipring-verbs --features rdma-sys")?;
    for (built, which) in [(programs()?, "--ignored"), (linked, "--include-ignored")] {
        for test in built.iter().filter(|built| built.is_test) {
            let listed = std::process::Command::new(&test.path).args(["--list", which]).read()?;
            if listed.contains(": test") {
                let (name, path) = (&test.name, quote(&test.path));
                script += &format!("echo; echo {name}\n{path} {which} || failed+=' {name}'\n");
            }
        }
    }
    script += "[ -z \"${failed-}\" ] || { echo \"tests failed in:$failed\"; exit 1; }\n";
    script += &examples(&["verbs"])?;
    script += &torture::soak_script(&["verbs"], 0, 1)?;
    if on_device {
        return command("bash -c").arg(script).run();
    }
    script += &format!("(\n{})\n", crate::policy::test_script()?);
    script += include_str!("huge_pages.sh");
    in_guests(Guests { count: 1, seconds: 1800 }, &script)?;
    crate::far::test()?;
    let programs = programs()?;
    let path = |name| path_of(&programs, name).map(quote);
    crate::two_rails(&path("two-rails")?, "flaps 2", 600)?;
    let (mesh, loss) = (include_str!("mesh.sh"), include_str!("two_guests.sh"));
    let script = format!("FAILOVER={}\n(\n{mesh})\n{loss}", path("failover")?);
    in_guests(Guests { count: 2, seconds: 600 }, &script)
}
