//! Names of cgroups.

use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};
use slipring_fabric::{Error, Result};

/// Where systems mount the v2 hierarchy: beside v1, or alone.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];

/// A group of the cgroup v2 hierarchy, such as `/system.slice/db.service`. `/` is the whole host.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Cgroup(String);

impl Cgroup {
    /// The whole host.
    pub(crate) fn root() -> Self {
        Self("/".into())
    }

    /// That of the process with this folder in `/proc`, as our cgroup namespace names it. With no v2 hierarchy, and
    /// outside that namespace, it is `/`.
    #[doc(hidden)]
    pub fn of(process: &Path) -> io::Result<Self> {
        fs::read(process.join("cgroup")).map(|text| Self::named_in(&text))
    }

    pub(crate) fn named_in(text: &[u8]) -> Self {
        let text = String::from_utf8_lossy(text);
        let path = text.split('\n').find_map(|line| line.strip_prefix("0::"));
        path.and_then(Self::normalized).unwrap_or_else(Self::root)
    }

    fn normalized(path: &str) -> Option<Self> {
        let names = Vec::from_iter(path.split('/').filter(|name| !name.is_empty()));
        let plain = names.iter().all(|name| ![".", ".."].contains(name));
        plain.then(|| Self(format!("/{}", names.join("/"))))
    }

    /// The folder of the v2 hierarchy, if the host has one.
    #[doc(hidden)]
    pub fn mount() -> Option<&'static Path> {
        MOUNTS.into_iter().map(Path::new).find(|mount| mount.join("cgroup.controllers").exists())
    }

    /// Whether it exists now.
    #[doc(hidden)]
    pub fn exists(&self) -> bool {
        self.0 == "/" || Self::mount().is_some_and(|mount| mount.join(&self.0[1..]).is_dir())
    }

    /// Itself, and each group above it.
    #[doc(hidden)]
    pub fn lineage(&self) -> impl Iterator<Item = Self> {
        Path::new(&self.0).ancestors().map(|path| Self(path.to_string_lossy().into()))
    }
}

impl FromStr for Cgroup {
    type Err = Error;

    /// Also takes its folder under `/sys/fs/cgroup`.
    fn from_str(text: &str) -> Result<Self> {
        let inner = MOUNTS.into_iter().find_map(|mount| Path::new(text).strip_prefix(mount).ok());
        let path = inner.and_then(Path::to_str).unwrap_or(text);
        let valid = !text.trim().is_empty() && !text.contains(['\n', '\0']);
        Self::normalized(path).filter(|_| valid).ok_or_else(|| {
            let allowed = "a path such as /system.slice/db.service, or / for the whole host";
            Error::setting("the cgroup", format_args!("{text:?}"), allowed)
        })
    }
}

impl TryFrom<String> for Cgroup {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::normalized(&text).map_or_else(|| text.parse(), Ok)
    }
}

impl fmt::Display for Cgroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_names_one_group() {
        for text in ["/a/b", "a/b/", "//a//b", "/sys/fs/cgroup/a/b", "/sys/fs/cgroup/unified/a/b"] {
            assert_eq!(text.parse::<Cgroup>().unwrap().0, "/a/b", "{text}");
        }
        assert!(
            ["", " ", "/a/../b", ".", "a\nb"].iter().all(|text| text.parse::<Cgroup>().is_err())
        );
    }

    #[test]
    fn a_process_is_under_its_v2_group_and_those_above() {
        let lineage = |text: &str| {
            Vec::from_iter(Cgroup::named_in(text.as_bytes()).lineage().map(|group| group.0))
        };
        assert_eq!(lineage("1:cpu:/x\n0::/a/b\n"), ["/a/b", "/a", "/"]);
        assert_eq!(lineage("1:cpu:/x\n"), ["/"]);
        assert_eq!(lineage("0::/../other\n"), ["/"]);
    }
}
