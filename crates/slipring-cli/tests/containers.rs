//! Two processes as two containers have them: each in its own network namespace, and as its own user.

mod common;

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use common::{complaint, public_copy, report, slipring};

/// A network namespace, which lasts as long as its sleeping process.
struct Namespace(Child);

impl Namespace {
    fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--net", "sh", "-c", "echo; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = unshare.spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        Self(child)
    }

    fn enter(&self, user: u32) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(
            format!("--net --target {} --setuid {user} --setgid {user}", self.0.id()).split(' '),
        );
        nsenter
    }

    fn ip(&self, arguments: &str) {
        assert!(self.enter(0).arg("ip").args(arguments.split(' ')).status().unwrap().success());
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

fn file_count(folder: &Path) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[test]
#[ignore = "needs root"]
fn containers_that_mount_one_folder_share_memory_and_others_are_told_what_to_mount() {
    let (near, far) = (Namespace::new(), Namespace::new());
    near.ip(&format!("link add pod0 type veth peer name pod0 netns {}", far.0.id()));
    for (namespace, address) in [(&near, "192.0.2.1/24"), (&far, "192.0.2.2/24")] {
        namespace.ip(&format!("address add {address} dev pod0"));
        namespace.ip("link set pod0 up");
    }
    let ((_copy, program), [folder, other]) =
        (public_copy(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    for folder in [&folder, &other] {
        std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o777)).unwrap();
    }
    let mut serve = far.enter(1001);
    serve
        .arg(&program)
        .args("serve --child --listen 192.0.2.2:7471".split(' '))
        .env("SLIPRING_SOCKET_DIR", folder.path());
    let mut server = serve.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(server.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let client = |folder: &Path, arguments: &str| {
        let mut client = near.enter(1002);
        client.arg(&program).args(arguments.split(' ')).env("SLIPRING_SOCKET_DIR", folder);
        client
    };

    for layer in ["ring", "stream"] {
        let perf = format!("perf {layer} rate --size 64k --count 50 --peer 192.0.2.2:7471");
        assert_eq!(report(&mut client(folder.path(), &perf))["transport"], "shm");
    }
    for elsewhere in [other.path(), Path::new("")] {
        let output = client(elsewhere, "ping 192.0.2.2:7471 --transport shm").output().unwrap();
        let said = String::from_utf8(output.stdout).unwrap();
        assert!(
            said.contains("mount one folder in both containers and name it in SLIPRING_SOCKET_DIR"),
            "{said}"
        );
    }
    assert_eq!([file_count(folder.path()), file_count(other.path())], [0, 0]);
    server.wait().unwrap();
}

#[test]
fn socket_of_a_client_that_was_killed_while_connecting_is_removed_by_the_next() {
    let (folder, silent) =
        (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let mut ping = slipring(&format!("ping {}", silent.local_addr().unwrap()));
    let mut client = ping.env("SLIPRING_SOCKET_DIR", folder.path()).spawn().unwrap();
    // It makes the socket before it sends anything.
    let mut socket = silent.accept().unwrap().0;
    std::io::Read::read_exact(&mut socket, &mut [0]).unwrap();
    client.kill().and_then(|()| client.wait()).unwrap();
    assert_eq!(file_count(folder.path()), 1);

    std::thread::sleep(std::time::Duration::from_millis(1100));
    let mut perf = slipring("perf stream latency --count 1");
    assert_eq!(report(perf.env("SLIPRING_SOCKET_DIR", folder.path()))["transport"], "shm");
    assert_eq!(file_count(folder.path()), 0);
}

#[test]
fn folder_that_is_not_mounted_is_named() {
    let output = slipring("serve --listen 127.0.0.1:0")
        .env("SLIPRING_SOCKET_DIR", "/no/such/folder")
        .output();
    let said = complaint(output.unwrap(), 1);
    assert!(said.contains("SLIPRING_SOCKET_DIR") && said.contains("is it mounted?"), "{said}");
}
