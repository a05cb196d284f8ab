//! `slipring policy`, and what it does to running processes.

use serde_json::json;

use super::common::{complaint, report};
use super::*;

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn slipring(&self, arguments: &str) -> Command {
        let mut command = slipring(arguments);
        command.env("SLIPRING_POLICY", self.0.path());
        command
    }

    fn policy(&self, arguments: &str) -> Value {
        report(&mut self.slipring(&format!("policy {arguments}")))["rules"].take()
    }

    fn traffic(&self, pid: u32) -> Value {
        let output =
            self.slipring(&format!("stat --json --interval 500ms --pid {pid}")).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()["traffic"].clone()
    }
}

fn rate(traffic: &Value) -> f64 {
    traffic["processes"][0]["bytes_per_sec"].as_f64().unwrap_or(0.0)
}

#[test]
fn set_changes_only_what_it_is_given_and_show_gives_what_binds_a_group() {
    let host = Host::new();
    host.policy("set / --rate 500MB/s --deny 10.0.0.0/8,fd00::1");
    host.policy("set /sys/fs/cgroup/a/b/ --in-advance --delay 4us --rate-per-process 1Gbit");
    host.policy("set other --in-advance --delay auto");
    let rules = host.policy("set a/b --rate-per-process none");
    assert_eq!(
        (&rules["/"]["rate"], &rules["/"]["deny"]),
        (&json!(4_000_000_000_u64), &json!(["10.0.0.0/8", "fd00::1"]))
    );
    assert_eq!(
        (&rules["/a/b"]["delay"]["nanoseconds"], &rules["/a/b"]["rate_per_process"]),
        (&json!(4000), &Value::Null)
    );
    let groups = |rules: Value| Vec::from_iter(rules.as_object().unwrap().keys().cloned());
    assert_eq!(groups(host.policy("show /a/b/c")), ["/", "/a/b"]);
    assert_eq!(groups(host.policy("set other --delay none")), ["/", "/a/b"]);
    assert_eq!(groups(host.policy("clear /")), ["/a/b"]);
    assert!(groups(host.policy("clear --all")).is_empty());
}

#[test]
fn bad_commands_are_refused_and_change_nothing() {
    let host = Host::new();
    let before = host.policy("set / --rate 4Gbit");
    for (arguments, status, why) in [
        ("policy set / --rate 4G", 2, "bits or bytes"),
        ("policy set / --rate 100mbps", 2, "bits or bytes"),
        ("policy set / --rate 1bit", 2, "from 100kbit"),
        ("policy set / --delay 4", 2, "such as 4us"),
        ("policy set / --delay 2s", 2, "at most 1s"),
        ("policy set / --rate 1Gbit --allow db-1", 2, "IP address"),
        ("policy set /", 2, "--rate"),
        ("policy set /no/such/group --rate 1Gbit", 1, "--in-advance"),
        ("policy clear /no/such/group", 1, "no rule"),
        ("policy clear", 2, "CGROUP"),
        ("run --library /dev/null -- true", 1, "not a shared library"),
    ] {
        let text = complaint(host.slipring(arguments).output().unwrap(), status);
        assert!(text.contains(why), "{arguments}: {text}");
    }
    assert_eq!(host.policy("show"), before);
}

#[test]
fn a_running_sender_follows_its_rules() {
    let (host, server) = (Host::new(), Server::start(&mut Command::new(common::PROGRAM)));
    for layer in ["ring rate --slots 4", "channel rate", "stream rate"] {
        host.policy("clear --all");
        // A channel's bytes pass 64 KiB at a time, so a look must span many such pieces.
        host.policy("set / --rate 4MB/s");
        let perf = format!("perf {layer} --size 4k --count 1000000000 --peer {}", server.address);
        let start =
            || Running::start(host.slipring(&perf).stdout(Stdio::null()).stderr(Stdio::null()));
        let (mut sender, rival) = (start(), start());
        let look = || host.traffic(sender.0.id());
        let traffic = eventually(look, |traffic| (1.6e6..2.4e6).contains(&rate(traffic)));
        assert_eq!(traffic["cgroups"]["/"]["limit_bits_per_sec"], 32_000_000);
        assert!(traffic["processes"][0]["threads"][0]["posts"].as_u64() > Some(0));
        drop(rival);
        eventually(look, |traffic| (3.4e6..4.6e6).contains(&rate(traffic)));
        host.policy("set / --rate 10MB/s");
        eventually(look, |traffic| (8.5e6..11.5e6).contains(&rate(traffic)));
        host.policy("set / --deny 127.0.0.0/8");
        eventually(|| sender.0.try_wait().unwrap().is_some(), |ended| *ended);
        assert!(complaint(host.slipring(&perf).output().unwrap(), 1).contains("the policy denied"));
    }
}
