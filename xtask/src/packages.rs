//! The Debian and Ubuntu packages that each task needs.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail};

use crate::shell::{Run, command, root};

/// For the feature `numa`.
pub(crate) const NUMA: &str = "pkg-config libhwloc-dev libudev-dev";
/// To boot guests with Soft-RoCE.
pub(crate) const GUESTS: &str =
    "qemu-system-x86 busybox-static cpio kmod xz-utils zstd iproute2 ibverbs-providers librdmacm1";
/// To build a module for the guests' kernel.
pub(crate) const MODULES: &str = "gcc make libelf1";
/// To build rdma-sys, the ibverbs crate and our own declarations.
pub(crate) const BINDINGS: &str = "pkg-config libibverbs-dev librdmacm-dev libclang-14-dev \
    cmake make python3 libudev-dev libnl-3-dev libnl-route-3-dev";
/// To build for aarch64, and run the result.
pub(crate) const AARCH64: &str = "gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user";
/// To count system calls.
pub(crate) const STRACE: &str = "strace";
/// To use far memory in a guest.
pub(crate) const FAR: &str = "fio nbd-client";
/// To show a policy on programs that are not ours.
pub(crate) const PERFTEST: &str = "perftest";
/// The programs that the benchmarks compare with.
pub(crate) const PEERS: &str = "ucx-utils libfabric-bin perftest ibverbs-utils";

fn succeeds(command: &mut Command) -> bool {
    command.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|s| s.success())
}

fn is_installed(package: &str) -> bool {
    let status =
        command("dpkg-query --show --showformat=${db:Status-Status}").arg(package).output();
    status.is_ok_and(|output| output.stdout.starts_with(b"installed"))
}

/// What to put before a command to run it as root, if that needs no password.
fn root_prefix() -> Option<&'static str> {
    if command("id -u").read().is_ok_and(|id| id.trim() == "0") {
        return Some("");
    }
    succeeds(&mut command("sudo -n true")).then_some("sudo -n")
}

/// Fetches the package lists, if that is allowed and this process has not done so yet.
pub(crate) fn refresh() -> Result<()> {
    static IS_FRESH: AtomicBool = AtomicBool::new(false);
    if IS_FRESH.swap(true, Relaxed) {
        return Ok(());
    }
    root_prefix().map_or(Ok(()), |prefix| command(&format!("{prefix} apt-get update -qq")).run())
}

/// Installs what is missing from `lists`, or fails with the command that would.
pub(crate) fn require(lists: &[&str]) -> Result<()> {
    let mut missing: Vec<&str> = lists.iter().flat_map(|list| list.split_whitespace()).collect();
    missing.sort_unstable();
    missing.dedup();
    if !succeeds(&mut command("apt-get --version")) {
        eprintln!("Not Debian or Ubuntu; assuming the equivalents of: {}", missing.join(" "));
        return Ok(());
    }
    missing.retain(|package| !is_installed(package));
    if missing.is_empty() {
        return Ok(());
    }
    let install = format!("apt-get install -y -qq --no-install-recommends {}", missing.join(" "));
    let Some(prefix) = root_prefix() else {
        bail!("some packages are missing. Run:\n\n    sudo apt-get update && sudo {install}\n");
    };
    refresh()?;
    command(&format!("{prefix} env DEBIAN_FRONTEND=noninteractive {install}")).run()
}

/// Gives a folder for the path that has Prometheus. Installing its package would start a service, so it is only unpacked.
pub(crate) fn prometheus() -> Result<PathBuf> {
    let folder = root().join("target/prometheus");
    let programs = folder.join("usr/bin");
    if !programs.join("prometheus").exists() && !succeeds(&mut command("prometheus --version")) {
        refresh()?;
        std::fs::create_dir_all(&folder)?;
        let unpack = "apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb . && rm prometheus_*.deb";
        command("sh -c").arg(unpack).current_dir(&folder).run()?;
    }
    Ok(programs)
}

/// Gives `ucx_perftest`: conda-forge's if `micromamba` is there to install it, since Debian's is years older.
pub(crate) fn ucx_perftest() -> Result<PathBuf> {
    let folder = root().join("target/ucx");
    let program = folder.join("bin/ucx_perftest");
    if !program.exists() && succeeds(&mut command("micromamba --version")) {
        command("micromamba create --quiet --yes --channel conda-forge ucx --prefix")
            .arg(folder)
            .run()?;
    }
    Ok(if program.exists() { program } else { "ucx_perftest".into() })
}

/// The Python that has NIXL, once that has been [required](require_nixl).
pub(crate) fn nixl_python() -> PathBuf {
    root().join("target/nixl/bin/python")
}

/// Installs NIXL in an environment of its own, without the packages that only a GPU needs.
pub(crate) fn require_nixl() -> Result<()> {
    if succeeds(Command::new(nixl_python()).args(["-c", "import numpy, nixl_cu12"])) {
        return Ok(());
    }
    require(&["python3-venv"])?;
    command("python3 -m venv").arg(root().join("target/nixl")).run()?;
    // Later versions of numpy need instructions that a guest's CPU lacks.
    let install = "-m pip install --quiet --no-deps numpy<2.4 nixl-cu12";
    Command::new(nixl_python()).args(install.split(' ')).run()
}
