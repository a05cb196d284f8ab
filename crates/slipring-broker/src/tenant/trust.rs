//! Whether the process that listens at a broker's socket may be given our memory.
//!
//! It may if it is root or our own user. Another user is trusted if the socket's folder is that user's alone, as when
//! root has made it for a service. That also covers the host's root as a user namespace shows it, without a number.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use slipring_fabric::{Error, Result};

use crate::socket::Socket;

/// What a user namespace shows for every user that it does not map, unless the host has chosen another.
const DEFAULT_OVERFLOW_USER: u32 = 65534;
const WRITABLE_BY_OTHERS: u32 = 0o022;
const STICKY: u32 = 0o1000;

pub(super) fn check_listener(socket: &Socket, path: &Path) -> Result<()> {
    let credentials = getsockopt(socket, PeerCredentials);
    let listener = credentials
        .map_err(|e| Error::os("ask who listens at the broker's socket", std::io::Error::from(e)))?
        .uid();
    let (own, unmapped) = (rustix::process::geteuid().as_raw(), unmapped_user());
    let is_trusted = |user| (user == 0 || user == own) && Some(user) != unmapped;
    if is_trusted(listener) {
        return Ok(());
    }
    check_path(path, listener, is_trusted).map_err(|why| {
        Error::Unavailable(format!(
            "refusing the broker at {}: user {listener} listens there, who is neither root nor this process's user, \
             and {why}; run the broker as root, or in a folder that only its user can write",
            path.display()
        ))
    })
}

/// The number that stands for anyone outside our user namespace, unless that namespace has everyone.
fn unmapped_user() -> Option<u32> {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    if map.split_whitespace().eq(["0", "0", "4294967295"]) {
        return None;
    }
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    Some(overflow.trim().parse().unwrap_or(DEFAULT_OVERFLOW_USER))
}

/// Checks that nobody but `listener` and trusted users can have put a socket at `path`. The error says who can.
fn check_path(path: &Path, listener: u32, is_trusted: impl Fn(u32) -> bool) -> Result<(), String> {
    let unreadable = |error| format!("its folders cannot be examined: {error}");
    // A symbolic link can be planted too, so both the way that was named and the way that it leads count.
    for path in [std::path::absolute(path), fs::canonicalize(path)] {
        let path = path.map_err(unreadable)?;
        for (entry, folder) in path.ancestors().zip(path.ancestors().skip(1)) {
            let about = fs::metadata(folder).map_err(unreadable)?;
            if about.uid() != listener && !is_trusted(about.uid()) {
                return Err(format!("{} belongs to user {}", folder.display(), about.uid()));
            }
            // In a folder like /tmp anyone can take a free name, but nobody can replace a trusted user's.
            let is_fixed = about.mode() & STICKY != 0
                && is_trusted(fs::symlink_metadata(entry).map_err(unreadable)?.uid());
            if about.mode() & WRITABLE_BY_OTHERS != 0 && !is_fixed {
                return Err(format!("other users can write {}", folder.display()));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn path_through_a_folder_that_others_can_write_is_refused_by_name() {
        let (top, own) = (tempfile::tempdir().unwrap(), rustix::process::geteuid().as_raw());
        let check = |name| check_path(&top.path().join(name), 7, |user| user == 0 || user == own);
        for (name, mode) in
            [("", 0o755), ("closed", 0o755), ("open", 0o777), ("open/closed", 0o755)]
        {
            let folder = top.path().join(name);
            fs::create_dir_all(&folder).unwrap();
            fs::set_permissions(&folder, fs::Permissions::from_mode(mode)).unwrap();
            fs::write(folder.join("broker"), "").unwrap();
        }
        symlink("../closed/broker", top.path().join("open/link")).unwrap();
        symlink("../open/broker", top.path().join("closed/link")).unwrap();

        assert_eq!(check("closed/broker"), Ok(()));
        let refusal = format!("other users can write {}", top.path().join("open").display());
        for name in ["open/broker", "open/closed/broker", "open/link", "closed/link"] {
            assert_eq!(check(name), Err(refusal.clone()), "{name}");
        }
        let foreign = check_path(&top.path().join("closed/broker"), own + 1, |_| false);
        assert!(foreign.unwrap_err().contains("belongs to user"));
    }
}
