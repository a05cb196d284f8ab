//! Finding a kernel with Soft-RoCE in the distribution's archive.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::packages;
use crate::shell::{Run, command};

/// The kernel that the tests are known to pass on.
const TESTED: &str = "linux-image-6.12-amd64";
const DEFAULTS: [&str; 2] = ["linux-image-amd64", "linux-image-generic"];

/// Package lists: the system's, or those that a file of settings leads to.
pub(super) struct Lists(Option<PathBuf>);

impl Lists {
    /// Debian 12 has [`TESTED`] only in its security suite, which a minimal system does not list. This fetches that
    /// suite's lists from beside the system's mirror, into `folder`.
    fn of_security_suite(folder: &Path) -> Option<Self> {
        let mut mirrors = command("apt-get indextargets --format $(REPO_URI)");
        let mirrors = mirrors.arg("Codename: bookworm").read().ok()?;
        let mirror = mirrors.lines().next()?.trim_end_matches('/');
        fs::create_dir_all(folder.join("partial")).ok()?;
        let source = format!("deb {mirror}-security bookworm-security main\n");
        let (sources, settings) = (folder.join("sources"), folder.join("apt.conf"));
        let text = format!(
            "Dir::Etc::SourceList {sources:?}; Dir::Etc::SourceParts {folder:?}; \
             Dir::State::Lists {folder:?}; Dir::Cache {folder:?}; APT::Get::List-Cleanup false;\n"
        );
        fs::write(&sources, source).and_then(|()| fs::write(&settings, text)).ok()?;
        let lists = Self(Some(settings));
        lists.apt("apt-get update -qq").run().ok().map(|()| lists)
    }

    fn apt(&self, words: &str) -> Command {
        let mut apt = command(words);
        apt.args(["-o", "APT::Sandbox::User=root"]);
        if let Some(settings) = &self.0 {
            apt.arg("--config-file").arg(settings);
        }
        apt
    }

    /// Those of the packages that `package` needs whose names begin with one of `kinds`.
    pub(super) fn dependencies(&self, package: &str, kinds: &[&str]) -> Vec<String> {
        let output =
            self.apt("apt-cache depends --important").arg(package).stderr(Stdio::null()).output();
        let text = output.map(|output| output.stdout).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let names = text.lines().filter_map(|line| line.split("Depends: ").nth(1));
        names
            .filter(|name| kinds.iter().any(|kind| name.starts_with(kind)))
            .map(String::from)
            .collect()
    }

    /// The packages that hold the image and modules which `package` stands for.
    fn parts_of(&self, package: &str) -> Vec<String> {
        let mut parts =
            self.dependencies(package, &["linux-image-", "linux-modules-", "linux-binary-"]);
        for name in parts.clone().iter().filter(|name| !name.starts_with("linux-modules-")) {
            parts.extend(self.parts_of(name));
        }
        parts
    }

    /// Downloads packages, and unpacks them into `tree`.
    pub(super) fn unpack(&self, packages: &[String], tree: &Path) -> Result<()> {
        let folder = tree.with_extension("packages");
        fs::create_dir(&folder)?;
        self.apt("apt-get download -qq").args(packages).current_dir(&folder).run()?;
        fs::read_dir(folder)?.try_for_each(|package| {
            command("dpkg-deb --extract").arg(package?.path()).arg(tree).run()
        })
    }

    fn offer(self, package: &str) -> Option<(Self, Vec<String>)> {
        let parts = self.parts_of(package);
        (!parts.is_empty()).then_some((self, parts))
    }
}

/// Finds the lists that offer a kernel, and the names of its packages.
pub(super) fn find_kernel(scratch: &Path) -> Result<(Lists, Vec<String>)> {
    packages::refresh()?;
    Lists(None)
        .offer(TESTED)
        .or_else(|| Lists::of_security_suite(&scratch.join("lists"))?.offer(TESTED))
        .or_else(|| DEFAULTS.into_iter().find_map(|package| Lists(None).offer(package)))
        .with_context(|| format!("apt offers neither {TESTED} nor one of {DEFAULTS:?}"))
}
