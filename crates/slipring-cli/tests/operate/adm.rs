//! `slipring adm`.

use serde_json::{Value, json};

use crate::common::{Server, complaint, report, slipring};
use crate::{Running, channels, eventually, list, names, sends_on, stat};

#[test]
fn live_settings_change_together_and_a_fixed_one_is_refused_by_name() {
    let server = Server::start(&mut slipring(""));
    report(&mut server.adm("set keepalive=3s window_bytes=2M trace-every=16"));
    let refusal = complaint(server.adm("set keepalive=4s memory_budget=1").output().unwrap(), 1);
    assert!(refusal.contains("memory_budget is fixed at the start"), "{refusal}");

    // This brings a context that did not exist when they were set.
    let _load = Running::load(&server.address, "latency --rate 50");
    eventually(|| stat(server.pid()), |process| channels(process).count() > 0);
    let settings = report(&mut server.adm("get"));
    let values =
        ["keepalive", "window_bytes", "trace_every"].map(|name| settings["settings"][name].clone());
    assert_eq!(values, [json!(["3s"]), json!(["2097152"]), json!(["16"])]);
}

#[test]
fn bad_commands_are_named_and_change_nothing() {
    let server = Server::start(&mut slipring(""));
    for (arguments, status, cause) in [
        ("set keepalive", 2, "expected NAME=VALUE"),
        ("set window_bytes=1.5M", 2, "whole number of bytes"),
        ("get colour", 1, "colour is no live setting"),
        ("tcp --peer storage-1", 2, "expected an address"),
        ("filter drop --probability 2", 2, "expected a probability"),
        ("filter drop --probability NaN", 2, "expected a probability"),
        ("filter delay 100years", 1, "the delay"),
        ("filter break --for 0s", 1, "duration"),
        ("tcp", 3, ""),
    ] {
        let refusal = complaint(server.adm(arguments).output().unwrap(), status);
        assert!(refusal.contains(cause), "{arguments}: {refusal}");
    }
    assert_eq!(report(&mut server.adm("filter show")), json!({ "filter": [] }));
}

fn moves_to_tcp_and_back(transport: &str) {
    let server = Server::start(&mut slipring(""));
    let mut load = Running::load_that_prefers(transport, &server.address);
    let settles =
        |transport| eventually(|| stat(server.pid()), |process| sends_on(process, transport));
    // The run's own channel, and the one that has asked for it.
    eventually(
        || stat(server.pid()),
        |process| channels(process).count() == 2 && sends_on(process, transport),
    );
    assert_eq!(report(&mut server.adm("tcp --peer 127.0.0.1"))["channels"], 2);
    assert!(!names(&settles("tcp"), "fallback"));
    report(&mut server.adm("rdma"));
    settles(transport);
    assert!(load.0.try_wait().unwrap().is_none());
}

#[test]
fn channel_moves_from_shm_to_tcp_and_back() {
    moves_to_tcp_and_back("shm");
}

#[test]
#[ignore = "needs root and an RDMA device"]
fn channel_moves_from_verbs_to_tcp_and_back() {
    moves_to_tcp_and_back("verbs");
}

fn filter_strikes_and_loses_nothing(transport: &str) {
    let server = Server::start(&mut slipring(""));
    let perf = |arguments: &str| {
        report(&mut slipring(&format!(
            "perf channel {arguments} --transport {transport} --peer {}",
            server.address
        )))
    };
    let trips = |arguments, figure: &str| perf(arguments)["rtt_ns"][figure].as_f64().unwrap();

    report(&mut server.adm("filter delay 20ms --peer 127.0.0.1"));
    assert!(names(&stat(server.pid()), "filter"));
    assert!(trips("latency --count 10", "mean") >= 20e6);
    report(&mut server.adm("filter clear"));

    // Nothing would get through, if this one applied.
    report(&mut server.adm("filter drop --peer 192.0.2.1 --for 1h"));
    report(&mut server.adm("filter drop --probability 0.2"));
    assert!(trips("latency --count 80", "max") >= 200e6);
    report(&mut server.adm("filter clear"));

    let mut load = Running::load(
        &server.address,
        &format!("latency --rate 20 --size 20k --transport {transport}"),
    );
    eventually(
        || stat(server.pid()),
        |process| channels(process).count() == 2 && sends_on(process, transport),
    );
    report(&mut server.adm("filter break --probability 0.2"));
    let is_struck = |channel: &Value| {
        channel["filtered"].as_u64() >= Some(2) && list(&channel["log"]).len() > 2
    };
    eventually(|| stat(server.pid()), |process| channels(process).any(is_struck));
    report(&mut server.adm("filter clear"));
    let flows = |rate: &Value| rate["sent_bytes_per_sec"].as_f64() > Some(10e3);
    eventually(
        || stat(server.pid()),
        |process| list(&process["rates"]).iter().any(flows) && sends_on(process, transport),
    );
    assert!(load.0.try_wait().unwrap().is_none());
}

#[test]
fn filter_on_shm() {
    filter_strikes_and_loses_nothing("shm");
}

#[test]
fn filter_on_tcp() {
    filter_strikes_and_loses_nothing("tcp");
}

#[test]
#[ignore = "needs an RDMA device"]
fn filter_on_verbs() {
    filter_strikes_and_loses_nothing("verbs");
}

#[test]
fn rule_ends_by_itself_and_lets_go_of_what_it_held() {
    let server = Server::start(&mut slipring(""));
    report(&mut server.adm("filter drop --for 2s"));
    let run = report(&mut slipring(&format!(
        "perf channel latency --count 10 --peer {}",
        server.address
    )));
    assert_eq!(run["messages"], 10);
    assert_eq!(report(&mut server.adm("filter show")), json!({ "filter": [] }));
}
