//! Building the Soft-iWARP module, which Debian's kernels leave out. Its source is unpacked beside the kernel, and thrown away.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::archive::Lists;
use crate::packages;
use crate::shell::{Run, command};

const SOURCE: &str = "drivers/infiniband/sw/siw";

/// Builds it under `scratch` for the kernel with this `release`, and returns the module's path.
pub(super) fn build(lists: &Lists, release: &str, scratch: &Path) -> Result<PathBuf> {
    packages::require(&[packages::MODULES])?;
    let series = Vec::from_iter(release.split('.').take(2)).join(".");
    let (headers, source) = (format!("linux-headers-{release}"), format!("linux-source-{series}"));
    let mut wanted = lists.dependencies(&headers, &["linux-headers-", "linux-kbuild-"]);
    wanted.extend([headers.clone(), source.clone()]);
    let tree = scratch.join("siw");
    lists.unpack(&wanted, &tree)?;

    let sources = tree.join("usr/src");
    let mut extract = command(&format!(
        "tar --extract --occurrence --use-compress-program xz --file {source}.tar.xz"
    ));
    extract.arg(format!("{source}/{SOURCE}")).current_dir(&sources).run()?;
    // The headers expect to be installed.
    let makefile = sources.join(&headers).join("Makefile");
    let sources_text = sources.to_str().context("the cache's path is not UTF-8")?;
    fs::write(&makefile, fs::read_to_string(&makefile)?.replace("/usr/src", sources_text))?;

    let module = sources.join(source).join(SOURCE);
    let mut make = command(
        "make --silent --jobs 2 CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= KCFLAGS=-g0 modules -C",
    );
    make.arg(sources.join(headers)).arg(format!("M={}", module.display())).run()?;
    Ok(module.join("siw.ko"))
}
