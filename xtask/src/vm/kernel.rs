//! A distribution's kernel with Soft-RoCE and Soft-iWARP, unpacked into a cache and never installed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{archive, soft_iwarp};
use crate::shell::{Run, command};

const MODULES: [&str; 15] = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "virtio_net",
    "dummy",
    "veth",
    "sch_netem",
    // The software devices ask for these by algorithm, not as dependencies.
    "crc32_generic",
    "crc32c_generic",
    "libcrc32c",
    "rdma_rxe",
    "rdma_ucm",
    "siw",
    "fuse",
    "nbd",
];

/// A kernel image, and the modules that a guest loads, numbered in loading order.
pub(super) struct Kernel {
    pub(super) image: PathBuf,
    pub(super) modules: PathBuf,
}

impl Kernel {
    pub(super) fn fetch() -> Result<Self> {
        let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let cache = cache.context("neither XDG_CACHE_HOME nor HOME is set")?.join("slipring");
        let folder = cache.join(format!("guest-kernel-with-{}-modules", MODULES.len()));
        if !folder.exists() {
            fs::create_dir_all(&cache)?;
            let scratch = tempfile::tempdir_in(&cache)?;
            let ready = scratch.path().join("ready");
            unpack(scratch.path(), &ready)?;
            fs::rename(ready, &folder)?;
        }
        Ok(Self { image: folder.join("vmlinuz"), modules: folder.join("modules") })
    }
}

fn unpack(scratch: &Path, ready: &Path) -> Result<()> {
    let tree = scratch.join("tree");
    let (lists, packages) = archive::find_kernel(scratch)?;
    lists.unpack(&packages, &tree)?;
    if !tree.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", tree.join("lib"))?;
    }
    let release =
        fs::read_dir(tree.join("lib/modules"))?.next().context("no modules")??.file_name();
    let release = release.to_string_lossy();
    command("depmod --basedir").arg(&tree).arg(&*release).run()?;

    fs::create_dir_all(ready.join("modules"))?;
    fs::copy(tree.join(format!("boot/vmlinuz-{release}")), ready.join("vmlinuz"))?;
    let mut resolve =
        command(&format!("modprobe --show-depends --set-version {release} --dirname"));
    // Newer kernels have no separate crc32 module, so a missing name is no error here.
    let plan = resolve.arg(&tree).arg("--all").args(MODULES).output()?.stdout;
    let plan = String::from_utf8_lossy(&plan);
    let mut files: Vec<&str> = Vec::new();
    for file in plan.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next()) {
        if !files.contains(&file) {
            files.push(file);
        }
    }
    let has_soft_iwarp = files.iter().any(|file| file.contains("/siw.ko"));
    let built =
        (!has_soft_iwarp).then(|| soft_iwarp::build(&lists, &release, scratch)).transpose()?;
    for (order, file) in files.into_iter().map(PathBuf::from).chain(built).enumerate() {
        let tool = if file.extension().is_some_and(|kind| kind == "zst") {
            "zstd -dcq"
        } else {
            "xz -dcf"
        };
        let plain = fs::File::create(ready.join(format!("modules/{order:03}.ko")))?;
        command(tool).arg(file).stdout(plain).read()?;
    }
    Ok(())
}
