//! The `slipring` command, between real processes.

mod common;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use common::{NOBODY, PROGRAM, Server, complaint, public_copy, report, slipring};

const LAYERS: [&str; 4] = ["ring", "channel", "stream", "rpc"];

impl Server {
    fn perf(&self, arguments: &str) -> Command {
        slipring(&format!("perf ring {arguments} --peer {}", self.address))
    }
}

fn measures(transport: &str) {
    let runs = [("rate", "0", 0), ("rate", "4KiB", 4096), ("latency", "100", 100)];
    for (layer, (test, size, bytes)) in LAYERS.iter().flat_map(|layer| runs.map(|run| (layer, run)))
    {
        let (size, bytes) = if (*layer, bytes) == ("stream", 0) { ("1", 1) } else { (size, bytes) };
        let arguments =
            format!("perf {layer} {test} --transport {transport} --size {size} --count 500");
        let report = report(&mut slipring(&arguments));
        assert_eq!((&report["transport"], &report["size"]), (&transport.into(), &bytes.into()));
        assert_eq!(report["messages"], 500);
        let mut figures =
            ["seconds", "msgs_per_sec", "cpu_seconds"].map(|key| &report[key]).to_vec();
        if test == "latency" {
            figures.extend(["mean", "p50", "p99", "p999"].map(|key| &report["rtt_ns"][key]));
        }
        assert!(figures.iter().all(|figure| figure.as_f64().unwrap() > 0.0), "{report}");
    }
}

#[test]
fn perf_measures_shm_and_tcp() {
    measures("shm");
    measures("tcp");
}

#[test]
#[ignore = "needs an RDMA device"]
fn perf_measures_verbs() {
    measures("verbs");
}

#[test]
fn perf_measures_tokio_tcp_and_the_multi_thread_runtime() {
    let plain = report(&mut slipring("perf stream latency --plain --count 50"));
    assert_eq!(plain["route"], "tokio's TcpStream");
    let workers = report(&mut slipring("perf rpc rate --workers 2 --in-flight 300 --count 999"));
    assert_eq!(workers["messages"], 999);
}

#[test]
fn bad_argument_is_named() {
    for (arguments, status, expected) in [
        ("--size 4KB", 2, "invalid value '4KB' for '--size <BYTES>'"),
        ("--count 0", 2, "invalid value '0' for '--count <N>'"),
        ("--cpus 0", 2, "expected two CPU numbers"),
        ("--transport udp", 2, "possible values: auto, shm, verbs, tcp"),
        ("--size 2G", 1, "--size is 2147483648, but must be at most"),
        ("--cpus 0,99999", 1, "cpu is 99999, but must be one of"),
        ("--slots 1", 1, "slots is 1, but must be from 2 to"),
        ("--window 1M", 1, "--window is for a channel"),
        ("--plain", 1, "--plain is for a stream"),
        ("--peer nowhere", 1, "reaching nowhere: cannot resolve the address"),
    ] {
        let error =
            complaint(slipring(&format!("perf ring rate {arguments}")).output().unwrap(), status);
        assert!(error.contains(expected), "{error}");
    }
    let output = slipring("perf ring rate").env("SLIPRING_TRANSPORT", "rdma").output().unwrap();
    assert!(
        complaint(output, 1).contains("SLIPRING_TRANSPORT is \"rdma\", but must be auto, shm,")
    );
}

fn key_file(folder: &Path) -> std::path::PathBuf {
    let path = folder.join("key");
    std::fs::write(&path, "sixteen or more random bytes\n").unwrap();
    path
}

#[test]
fn server_with_a_key_refuses_others_and_goes_on_serving() {
    let folder = tempfile::tempdir().unwrap();
    let key = key_file(folder.path());
    let server = Server::start(slipring("").env("SLIPRING_KEY_FILE", &key));
    assert!(complaint(server.perf("rate").output().unwrap(), 1).contains("not admitted"));
    assert_eq!(report(server.perf("rate --count 9").env("SLIPRING_KEY_FILE", key))["messages"], 9);
}

fn survives_a_kill(transport: &str) {
    for wait in ["spin", "sleep"] {
        let mut server = Server::start(&mut slipring(""));
        let mut client = server
            .perf(&format!("latency --transport {transport} --wait {wait} --count 1000000000000"));
        let client = client.stderr(Stdio::piped()).spawn().unwrap();
        // Once the server has done some work, the two are past their set-up.
        let busy = || {
            let stat =
                std::fs::read_to_string(format!("/proc/{}/stat", server.process.id())).unwrap();
            stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
        };
        let enough = busy() + if transport == "verbs" { 200 } else { 100 };
        let pause = || std::thread::sleep(std::time::Duration::from_millis(20));
        assert!((0..3000).inspect(|_| pause()).any(|_| busy() >= enough));
        server.process.kill().unwrap();
        let error = complaint(client.wait_with_output().unwrap(), 1);
        assert!(error.contains("the peer went away"), "{error}");
    }
}

#[test]
fn killed_peer_is_an_error_on_shm_and_tcp() {
    survives_a_kill("shm");
    survives_a_kill("tcp");
}

#[test]
#[ignore = "needs an RDMA device"]
fn killed_peer_is_an_error_on_verbs() {
    survives_a_kill("verbs");
}

#[test]
#[ignore = "needs root"]
fn another_user_gets_shared_memory_only_with_a_key() {
    let (folder, program) = public_copy();
    let server = Server::start(Command::new(&program).uid(NOBODY));
    let report_without = report(&mut server.perf("rate --count 9"));
    assert_ne!(report_without["transport"], "shm");
    assert!(report_without["reason"].as_str().unwrap().contains("another user (uid 65534)"));

    let key = key_file(folder.path());
    let server = Server::start(Command::new(&program).uid(NOBODY).env("SLIPRING_KEY_FILE", &key));
    assert_eq!(
        report(server.perf("rate --count 9").env("SLIPRING_KEY_FILE", key))["transport"],
        "shm"
    );
}

#[test]
#[ignore = "needs root"]
fn shared_memory_works_across_pid_mount_and_ipc_namespaces() {
    let server = Server::start(
        Command::new("unshare").args(["--pid", "--mount", "--ipc", "--fork", PROGRAM]),
    );
    assert_eq!(report(&mut server.perf("rate --count 9"))["transport"], "shm");
}

#[test]
#[ignore = "needs root and an RDMA device"]
fn unprivileged_user_fits_the_usual_memlock_limit_and_is_told_of_a_lower_one() {
    let (_folder, program) = public_copy();
    let under = |kibibytes: u32, layer: &str, size: &str| {
        let perf = format!("perf {layer} rate --transport verbs --count 9 --size {size}");
        let script = format!("ulimit -l {kibibytes} && exec \"$0\" {perf}");
        Command::new("sh").args(["-c", &script]).arg(&program).uid(NOBODY).output().unwrap()
    };
    for layer in LAYERS {
        for size in ["64", "1M"] {
            assert!(under(8192, layer, size).status.success());
        }
        let error = complaint(under(16, layer, "64"), 1);
        assert!(error.contains("memlock limit") && error.contains("`ulimit -l`"), "{error}");
    }
    let error = complaint(under(64, "ring", "64"), 1);
    assert!(
        error.contains("the memlock limit is 65536 bytes; raise it with `ulimit -l`"),
        "{error}"
    );
}
