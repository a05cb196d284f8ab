//! Reading what the kernel says. Whatever is absent or unreadable counts as empty.

use std::path::Path;

/// The folder of the kernel's RDMA devices, whether or not libibverbs can use them.
pub(crate) const DEVICES: &str = "/sys/class/infiniband";

/// The sorted names in `folder`.
pub(crate) fn list(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|e| e.file_name().to_string_lossy().into_owned()));
    names.sort();
    names
}

/// The text of `file`, without its line end.
pub(crate) fn read(file: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}
