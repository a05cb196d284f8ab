//! Sweeps, flow models, percentiles and plots of `slipring perf`, between real processes.

mod common;

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use common::{PROGRAM, Server, complaint, report, slipring};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

fn perf(arguments: &str) -> Value {
    report(&mut slipring(&format!("perf {arguments}")))
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// Waits until a run is under way, in that the server has sent `count` messages on one of its channels.
fn await_replies(server: &Server, count: u64) {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        let mut stat =
            slipring(&format!("stat --json --interval 100ms --pid {}", server.process.id()));
        let sample: Value =
            serde_json::from_slice(&stat.output().unwrap().stdout).unwrap_or_default();
        let contexts = sample["processes"][0]["contexts"].as_array().into_iter().flatten();
        let mut channels = contexts.flat_map(|context| context["channels"].as_array().unwrap());
        if channels.any(|channel| channel["sent_messages"].as_u64().unwrap() >= count) {
            return;
        }
        assert!(Instant::now() < deadline, "the run did not begin: {sample}");
    }
}

fn runs_every_model(transport: &str) {
    let run = |arguments| perf(&format!("channel {arguments} --transport {transport}"));

    let bulk = run("rate --connections 7 --size 5000 --count 100");
    assert_eq!((&bulk["messages"], &bulk["transport"]), (&json!(100), &json!(transport)));
    assert_eq!(bulk["transports"], json!({ transport: 7 }));

    let incast = run("latency --incast --connections 12 --burst 3 --size 20k --count 5");
    assert_eq!(incast["incast"], json!({ "bursts": 5, "burst": 3 }));
    assert_eq!(incast["messages"], 12 * 3 * 5);
    // Bursts follow one another, so their times fit in that of the run.
    let timed = number(&incast["rtt_ns"]["mean"]) * 5.0 / 1e9;
    assert!(timed > 0.0 && timed <= number(&incast["seconds"]) * 1.01, "{incast}");

    let mixed = run("latency --connections 3 --elephants 2 --elephant-size 256k --count 60");
    assert_eq!((&mixed["messages"], &mixed["size"]), (&json!(60), &json!(64)));
    assert_eq!(mixed["elephants"]["size"], 256 << 10);
    assert!(number(&mixed["elephants"]["messages"]) > 0.0, "{mixed}");

    let paced = run("latency --rate 200 --connections 3 --count 40");
    assert_eq!((&paced["messages"], &paced["open_loop"]["unsent"]), (&json!(40), &json!(0)));
    assert!(number(&paced["seconds"]) >= 0.2, "{paced}");
}

#[test]
fn flow_models_run_on_shm_and_tcp() {
    runs_every_model("shm");
    runs_every_model("tcp");
}

#[test]
#[ignore = "needs an RDMA device"]
fn flow_models_run_on_verbs() {
    runs_every_model("verbs");
}

fn under_limit(limit: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit {limit} && exec \"$0\" \"$@\""), PROGRAM]);
    command.args(arguments.split_whitespace());
    command
}

#[test]
fn many_connections_outgrow_the_soft_descriptor_limit() {
    let arguments = "perf channel latency --connections 1000 --count 2000";
    let report = report(&mut under_limit("-Sn 256", arguments));
    assert_eq!((&report["connections"], &report["messages"]), (&json!(1000), &json!(2000)));
}

#[test]
fn server_short_of_descriptors_says_so_and_goes_on_serving() {
    let server = Server::start(&mut under_limit("-n 400", ""));
    let run = |connections| {
        let peer = &server.address;
        slipring(&format!("perf channel rate --connections {connections} --count 9 --peer {peer}"))
    };
    let error = complaint(run(200).output().unwrap(), 1);
    assert!(error.contains("at the server") && error.contains("the limit is 400"), "{error}");
    assert_eq!(report(&mut run(20))["messages"], 9);
}

#[test]
fn every_layer_sweeps_more_sizes_than_a_server_runs_jobs() {
    for layer in ["ring", "channel", "stream", "rpc", "channel --connections 3"] {
        let report = perf(&format!("{layer} latency --sizes 8..4k,5000 --count 5"));
        let sizes = Vec::from_iter(report["sweep"].as_array().unwrap().iter().map(|run| {
            assert_eq!(run["messages"], 5);
            run["size"].as_u64().unwrap()
        }));
        assert_eq!(sizes, [8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 5000]);
    }
}

#[test]
fn stall_shows_in_the_tail_and_not_in_the_median() {
    let server = Server::start(&mut slipring(""));
    let mut client = slipring(&format!(
        "perf channel latency --rate 500 --count 1500 --percentiles 50,98 --json --peer {}",
        server.address
    ));
    let mut client = client.stdout(Stdio::piped()).spawn().unwrap();
    // However long the set-up takes, one whole stall falls within the three seconds that count.
    let signal = |signal| kill_process(Pid::from_child(&server.process), signal).unwrap();
    loop {
        sleep(Duration::from_millis(1300));
        if client.try_wait().unwrap().is_some() {
            break;
        }
        signal(Signal::STOP);
        sleep(Duration::from_millis(300));
        signal(Signal::CONT);
    }
    let report: Value = serde_json::from_slice(&client.wait_with_output().unwrap().stdout).unwrap();
    let trips = &report["rtt_ns"];
    let [median, tail] = ["50", "98"].map(|percent| number(&trips["percentiles"][percent]));
    // A loop that waited for replies would have one slow trip for each stall, and not these thirty.
    assert!(tail >= 200e6 && number(&trips["max"]) >= tail, "{report}");
    assert!(median < tail / 2.0, "{report}");
}

#[test]
fn rate_that_cannot_be_kept_is_said_to_be_so() {
    let arguments = "channel latency --rate 100000000 --size 64k --seconds 0.05";
    let pace = &perf(arguments)["open_loop"];
    assert!(pace["kept"] == false && number(&pace["unsent"]) > 0.0, "{pace}");
    let output = slipring(&format!("perf {arguments}")).output().unwrap();
    assert!(String::from_utf8(output.stdout).unwrap().contains("NOT KEPT"));
}

#[test]
fn killed_far_end_fails_a_flow_model() {
    let mut server = Server::start(&mut slipring(""));
    let mut client =
        slipring(&format!("perf channel latency --rate 9 --seconds 600 --peer {}", server.address));
    let client = client.stderr(Stdio::piped()).spawn().unwrap();
    await_replies(&server, 3);
    server.process.kill().unwrap();
    let error = complaint(client.wait_with_output().unwrap(), 1);
    assert!(error.contains("the peer exited"), "{error}");
}

#[test]
fn plots_have_their_labels_and_a_pipe_gets_no_progress_bar() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plot.svg");
    for (arguments, labels) in [
        ("ring rate --sizes 0,64,4k", ["message size", "bytes a second", "4 KiB"]),
        ("rpc latency --sizes 64,1k --percentiles 75", ["round trip", "p75", "max"]),
        ("channel latency --incast --connections 2", ["whole burst", "percentile", "90%"]),
    ] {
        let mut command = slipring(&format!("perf {arguments} --seconds 0.1 --plot"));
        let said = complaint(command.arg(&path).output().unwrap(), 0);
        // A crowded host can pause it for long enough to be logged.
        assert!(said.lines().all(|line| line.contains("was not polled")), "{said}");
        let svg = std::fs::read_to_string(&path).unwrap();
        assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"), "{svg}");
        assert!(labels.iter().all(|label| svg.contains(label)) && !svg.contains("NaN"), "{svg}");
    }
}

#[test]
fn failed_run_leaves_the_plot_file_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = ["old.svg", "new.svg"].map(|name| folder.path().join(name));
    std::fs::write(&old, "kept").unwrap();
    for path in [&old, &new] {
        // The plot's path has been tried by the time that the run meets a peer which hangs up.
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || drop(listener.accept()));
        let mut command = slipring(&format!("perf ring latency --peer {peer} --plot"));
        let error = complaint(command.arg(path).output().unwrap(), 1);
        assert!(error.contains(&peer), "{error}");
    }
    assert_eq!((std::fs::read_to_string(old).unwrap().as_str(), new.exists()), ("kept", false));
}

#[test]
fn bad_argument_is_named_before_any_work() {
    for (arguments, status, expected) in [
        ("ring rate --sizes 1k..64", 2, "'1k..64' for '--sizes <SIZES>': expected a range that"),
        ("ring rate --sizes 64 --size 8", 2, "cannot be used with"),
        ("ring rate --sizes 64..1G", 1, "at 128 MiB of --sizes"),
        ("ring latency --percentiles 101", 2, "above 0 and at most 100"),
        ("ring rate --percentiles 50", 1, "--percentiles is for latency"),
        ("ring rate --plot x.svg", 1, "needs two or more --sizes"),
        ("ring latency --plot /", 1, "--plot / cannot be written"),
        ("ring latency --plot /no/such/x.svg", 1, "--plot /no/such/x.svg cannot be written"),
        ("rpc rate --connections 2", 1, "--connections is for a channel"),
        ("rpc rate --in-flight 9999 --size 1M", 1, "--in-flight is 9999, but must be at most 4096"),
        ("channel rate --connections 9000", 2, "9000 is not in 1..=8192"),
        ("channel rate --connections 2000 --size 1M", 1, "more than 1 GiB"),
        ("channel rate --connections 2 --copy", 1, "--copy is not for the flow models"),
        ("channel rate --window 1", 1, "--window is 1, but must be from 4k to 256M"),
        ("channel rate --rate 5", 1, "--rate times replies"),
        ("channel latency --rate 0", 2, "0 is not in 1..=100000000"),
        ("channel latency --incast", 2, "--connections <N>"),
    ] {
        // Any work would fail on this address instead.
        let output = slipring(&format!("perf {arguments} --peer nowhere")).output().unwrap();
        let error = complaint(output, status);
        assert!(error.contains(expected), "{error}");
    }
}
