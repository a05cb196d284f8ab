//! Whose quota a tenant counts against.
//!
//! Only root can make a new owner. Whatever a user can make for itself, be it a cgroup, a login session or a user
//! number, counts as the owner that it came from.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use nix::unistd::{Uid, User};
use slipring_fabric::{Error, Result};
use slipring_policy::Cgroup;

const WRITABLE_BY_OTHERS: u32 = 0o022;

/// One user in one service or container.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QuotaOwner {
    /// `None` stands for all the users that the host has no name for, since a container can have thousands.
    user: Option<u32>,
    cgroup: PathBuf,
}

impl QuotaOwner {
    pub(super) fn of(pid: u32, user: u32) -> Result<Self> {
        let cgroup = Cgroup::of(Path::new(&format!("/proc/{pid}")))
            .map_err(|e| Error::os("find the tenant's process", e))?;
        let cgroup =
            Cgroup::mount().map(|mount| granted_cgroup(mount, cgroup.to_string().as_ref()));
        let ranges = fs::read_to_string("/etc/subuid").unwrap_or_default();
        Ok(Self { user: named_user(user, &ranges), cgroup: cgroup.unwrap_or_default() })
    }
}

/// The deepest group on the way to `cgroup` that its processes cannot have made themselves.
fn granted_cgroup(mount: &Path, cgroup: &Path) -> PathBuf {
    let broker = rustix::process::geteuid().as_raw();
    let mut granted = PathBuf::new();
    for component in cgroup.components().skip(1) {
        let Component::Normal(name) = component else { break };
        let Ok(folder) = fs::metadata(mount.join(&granted).join(name)) else { break };
        granted.push(name);
        let is_delegated =
            ![0, broker].contains(&folder.uid()) || folder.mode() & WRITABLE_BY_OTHERS != 0;
        // systemd makes a group in here for each login.
        let is_users_slice =
            name.to_str().is_some_and(|name| name.starts_with("user-") && name.ends_with(".slice"));
        if is_delegated || is_users_slice {
            break;
        }
    }
    granted
}

/// The user to whom `ranges`, the text of `/etc/subuid`, gives this number, or else the user itself if it has a name.
fn named_user(user: u32, ranges: &str) -> Option<u32> {
    match ranges.lines().find_map(|line| owner_of_range(line, user)) {
        Some(owner) => {
            owner.parse().ok().or_else(|| Some(User::from_name(owner).ok()??.uid.as_raw()))
        }
        None => User::from_uid(Uid::from_raw(user)).ok()?.map(|_| user),
    }
}

/// The owner in a line such as `alice:100000:65536`, if its range has `user`.
fn owner_of_range(line: &str, user: u32) -> Option<&str> {
    let mut fields = line.trim().split(':');
    let (owner, first, count) = (fields.next()?, fields.next()?, fields.next()?);
    let (first, count) = (first.parse().ok()?, count.parse::<u64>().ok()?);
    (u64::from(user.checked_sub(first)?) < count).then_some(owner)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn subordinate_users_count_as_their_owner() {
        let ranges = "nonsense\nroot:1900000000:10\n1234:1900000010:10\n";
        let users = [0, 1_900_000_000, 1_900_000_009, 1_900_000_010, 1_900_000_020];
        assert_eq!(
            users.map(|user| named_user(user, ranges)),
            [Some(0), Some(0), Some(0), Some(1234), None]
        );
    }

    #[test]
    fn groups_that_a_user_can_make_count_as_the_one_above() {
        let mount = tempfile::tempdir().unwrap();
        for name in
            ["a", "a/b", "a/given", "a/given/own", "user-7.slice", "user-7.slice/session-1.scope"]
        {
            let (folder, mode) =
                (mount.path().join(name), if name == "a/given" { 0o777 } else { 0o755 });
            fs::create_dir(&folder).unwrap();
            fs::set_permissions(folder, fs::Permissions::from_mode(mode)).unwrap();
        }
        for (cgroup, granted) in [
            ("/", ""),
            ("/a/b", "a/b"),
            ("/a/given/own", "a/given"),
            ("/a/gone (deleted)", "a"),
            ("/user-7.slice/session-1.scope", "user-7.slice"),
            ("/../a", ""),
        ] {
            assert_eq!(
                granted_cgroup(mount.path(), Path::new(cgroup)),
                Path::new(granted),
                "{cgroup}"
            );
        }
    }
}
