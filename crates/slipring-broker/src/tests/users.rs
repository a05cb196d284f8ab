//! Brokers and tenants of several users and cgroups.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use rustix::process::Uid;

use super::*;

/// Runs `body` on a thread of another user.
fn as_user<T: Send>(user: u32, body: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
            body()
        });
        thread.join().unwrap()
    })
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Runs `body` with this process in a cgroup of `owner`.
fn in_cgroup<T>(name: &str, owner: u32, body: impl FnOnce() -> T) -> T {
    let (root, pid) = (Path::new("/sys/fs/cgroup"), std::process::id().to_string());
    fs::create_dir_all(root.join(name)).unwrap();
    chown(root.join(name), Some(owner), None).unwrap();
    fs::write(root.join(name).join("cgroup.procs"), &pid).unwrap();
    let result = body();
    fs::write(root.join("cgroup.procs"), &pid).unwrap();
    result
}

/// One test, since a process is in one cgroup at a time.
#[test]
#[ignore = "needs root and cgroup v2, in a guest"]
fn quota_is_for_each_service_and_its_user_cannot_multiply_it() {
    let rig = Rig::on(Network::new(1), Limits { connections: 1, ..Limits::default() });
    set_mode(rig.socket.parent().unwrap(), 0o755);
    let (daemon, bin, nameless) = (1, 2, 1_900_000_000);
    let attempts = [
        (("quota-a", 0), daemon, true),
        (("quota-a", 0), daemon, false),
        (("quota-a", 0), bin, true),
        // The same user, in another service.
        (("quota-b", 0), daemon, true),
        // The users of a container's range.
        (("quota-c", 0), nameless, true),
        (("quota-c", 0), nameless + 1, false),
        // Groups that the user can make.
        (("quota-d", daemon), daemon, true),
        (("quota-d/own", daemon), daemon, false),
    ];
    let opened = attempts.map(|((cgroup, owner), user, _)| {
        in_cgroup(cgroup, owner, || as_user(user, || rig.open()))
    });
    assert_eq!(opened.each_ref().map(Result::is_ok), attempts.map(|attempt| attempt.2));
}

#[test]
#[ignore = "needs root"]
fn tenant_refuses_another_users_broker_unless_root_gave_it_the_folder() {
    let folder = tempfile::tempdir().unwrap();
    let (open, given) = (folder.path().join("open"), folder.path().join("given"));
    set_mode(folder.path(), 0o755);
    for (path, owner, mode) in [(&open, 0, 0o1777), (&given, 1, 0o755)] {
        fs::create_dir(path).unwrap();
        chown(path, Some(owner), None).unwrap();
        set_mode(path, mode);
        let store = Store::new(folder.path());
        let bind = || Broker::bind(&path.join("broker"), Network::new(1), store, Limits::default());
        let broker = as_user(1, bind).unwrap();
        std::thread::spawn(move || broker.run());
    }
    let survey = |folder: &Path| tenant::survey(&folder.join("broker"), &[]);
    let refusal = survey(&open).unwrap_err().to_string();
    assert!(refusal.contains("user 1 listens") && refusal.contains("open"), "{refusal}");
    let opened = tenant::open(&open.join("broker"), (None, [0; 4].into()), COMPLETIONS, false);
    assert_eq!(opened.unwrap_err().to_string(), refusal);
    as_user(1, || survey(&open)).unwrap();
    survey(&given).unwrap();
}
