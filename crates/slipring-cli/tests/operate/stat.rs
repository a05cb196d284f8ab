//! `slipring stat`.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use slipring_channel::control::Trouble;
use slipring_channel::{Config, Context};

use crate::common::{NOBODY, PROGRAM, Server, complaint, public_copy, report, slipring};
use crate::{Running, channels, eventually, list, names, sends_on, stat};

fn text(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

#[test]
fn loaded_server_shows_its_peer_and_rates_and_then_its_lost_peer() {
    let server = Server::start(&mut slipring(""));
    let load = Running::load(&server.address, "rate --transport tcp --size 4M");
    let flows =
        |process: &Value| process["rates"][0]["received_bytes_per_sec"].as_f64() > Some(0.0);
    let process = eventually(|| stat(server.pid()), flows);
    let channel = channels(&process).next().unwrap();
    assert_eq!(
        (&channel["transport"], &channel["local_addr"]),
        (&"tcp".into(), &server.address.as_str().into())
    );
    let shown = text(&mut slipring("stat --log --interval 10ms"));
    for part in [
        &format!("slipring ({})", server.pid()),
        channel["peer_addr"].as_str().unwrap(),
        "why tcp to",
        " s ago",
    ] {
        assert!(shown.contains(part), "{part} is not in {shown}");
    }

    drop(load);
    let process = eventually(|| stat(server.pid()), |process| names(process, "channel_failed"));
    assert_eq!(process["failed"][0]["peer_addr"], channel["peer_addr"]);
}

#[test]
fn watch_prints_a_line_each_time_and_ends_with_its_reader() {
    let server = Server::start(&mut slipring(""));
    let mut watch =
        slipring(&format!("stat --watch --json --interval 10ms --pid {}", server.pid()));
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines().take(3);
    let pids = lines.map(|line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["processes"][0]["pid"].clone()
    });
    assert_eq!(Vec::from_iter(pids), [server.pid(); 3]);
    assert!(watch.wait().unwrap().success());
}

#[test]
fn stalled_poll_loop_is_named_and_so_is_the_gap_afterwards() {
    let server = Server::start(&mut slipring(""));
    let mut context = Context::new().unwrap();
    let channel = context.connect(&server.address).unwrap();
    eventually(
        || context.poll().and(context.status(channel)).unwrap().transport.is_some(),
        |connected| *connected,
    );
    (0..100).for_each(|_| drop(context.poll()));

    eventually(|| stat(std::process::id()), |process| names(process, "stalled"));
    (0..100).for_each(|_| drop(context.poll()));
    let findings = context.report().unwrap().findings();
    assert!(findings.iter().any(|finding| finding.trouble == Trouble::PollGap), "{findings:?}");
}

#[test]
fn pause_with_no_open_channel_is_no_gap() {
    let server = Server::start(&mut slipring(""));
    let mut context = Context::new().unwrap();
    let visit = |context: &mut Context| {
        let channel = context.connect(&server.address).unwrap();
        eventually(
            || context.poll().and(context.status(channel)).unwrap().transport.is_some(),
            |connected| *connected,
        );
        context.close(channel).unwrap();
    };
    visit(&mut context);
    std::thread::sleep(Duration::from_secs(8));
    visit(&mut context);
    // A busy machine can make a shorter one.
    assert!(context.report().unwrap().summary.last_poll_gap.is_none_or(|gap| gap.seconds < 8.0));
}

#[test]
fn stopped_process_is_named() {
    let server = Server::start(&mut slipring(""));
    let signal = |signal| kill_process(Pid::from_child(&server.process), signal).unwrap();
    signal(Signal::STOP);
    let output = slipring(&format!("stat --pid {}", server.pid())).output().unwrap();
    signal(Signal::CONT);
    assert_eq!(output.status.code(), Some(3));
    assert!(String::from_utf8(output.stdout).unwrap().contains("it may be stopped"));
}

#[test]
fn leaked_buffers_are_named() {
    let mut context = Context::with(&Config::default().memory_budget(16 << 20)).unwrap();
    let leaked = Vec::from_iter((0..64).map_while(|_| context.allocate(1 << 20).ok()));
    let report = context.report().unwrap();
    assert!(report.summary.cache_bytes >= leaked.len() << 20);
    assert!(
        report.findings().iter().any(|finding| finding.trouble == Trouble::Memory),
        "{report:?}"
    );
}

#[test]
fn control_socket_is_abstract_and_can_be_turned_off() {
    let sockets = |server: &Server| {
        let table = std::fs::read_to_string("/proc/net/unix").unwrap();
        let links = std::fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().flatten();
        let owned = Vec::from_iter(links.filter_map(|link| std::fs::read_link(link.path()).ok()));
        let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let named = rows
            .filter(|row| row.len() > 7 && owned.contains(&format!("socket:[{}]", row[6]).into()));
        Vec::from_iter(named.map(|row| row[7].to_owned()))
    };
    let open = Server::start(&mut slipring(""));
    let closed = Server::start(slipring("").env("SLIPRING_CONTROL", "off"));
    assert!(sockets(&open).iter().all(|name| name.starts_with('@')));
    assert_eq!(sockets(&open).len(), sockets(&closed).len() + 1);
    let refusal = complaint(slipring(&format!("stat --pid {}", closed.pid())).output().unwrap(), 1);
    assert!(refusal.contains("has no control socket"), "{refusal}");
}

#[test]
#[ignore = "needs root"]
fn another_user_is_refused() {
    let (server, (_folder, program)) = (Server::start(&mut slipring("")), public_copy());
    for arguments in
        [format!("stat --pid {}", server.pid()), format!("adm {} filter drop", server.pid())]
    {
        let output = Command::new(&program).args(arguments.split(' ')).uid(NOBODY).output();
        assert!(complaint(output.unwrap(), 1).contains("only its own user and root"));
    }
    assert_eq!(report(&mut server.adm("filter show"))["filter"], serde_json::json!([]));
}

#[test]
#[ignore = "needs root"]
fn root_reaches_a_process_in_another_network_and_pid_namespace() {
    let script = "ip link set lo up && exec \"$0\" \"$@\"";
    let server = Server::start(
        Command::new("unshare").args(["--net", "--pid", "--fork", "sh", "-c", script, PROGRAM]),
    );
    let children = format!("/proc/{0}/task/{0}/children", server.pid());
    let pid: u32 = std::fs::read_to_string(children).unwrap().trim().parse().unwrap();
    let line = format!("slipring ({pid})");
    assert!(!text(&mut slipring("stat")).contains(&line));
    assert!(text(&mut slipring("stat --containers")).contains(&line));
    report(&mut slipring(&format!("adm {pid} set keepalive=7s")));
    assert_eq!(list(&stat(pid)["contexts"])[0]["settings"]["keepalive"], "7s");
}

#[test]
#[ignore = "needs an RDMA device"]
fn incast_is_named_beside_the_counters_of_its_port() {
    let server = Server::start(&mut slipring(""));
    let load = Running::load(
        &server.address,
        "latency --transport verbs --incast --connections 16 --size 1M",
    );
    std::thread::sleep(Duration::from_secs(1));
    let process = eventually(
        || stat(load.0.id()),
        |process| names(process, "incast") && sends_on(process, "verbs"),
    );
    assert!(
        process["counters"]
            .as_object()
            .unwrap()
            .values()
            .any(|port| port.as_object().is_some_and(|port| !port.is_empty()))
    );
}
