//! The tests that need verbs, in Soft-RoCE guests or on this host's adapter.

use anyhow::{Result, ensure};

use super::programs::{Programs, test_names};
use super::soft_iwarp;
use crate::shell::{Run, command, quote};
use crate::stages::Stages;
use crate::vm::Guests;
use crate::{far, packages, policy, torture};

/// The test programs that only the long form runs on verbs. They start many processes or move much data, which is
/// slow on an emulated CPU. The short form still runs them on shm and tcp.
const SLOW_PROGRAMS: [&str; 4] = ["operate", "perf", "processes", "promises"];

/// The same for single tests, each of which takes an emulated CPU seven seconds or more.
const SLOW_TESTS: [&str; 10] = [
    "client_reconnects_and_says_whether_a_call_may_have_run",
    "frozen_peer_is_dropped_and_one_that_does_not_poll_is_kept",
    "grants_travel_in_calls_both_ways",
    "http2_saturates_both_directions_at_once",
    "idle_channels_are_not_polled_and_a_burst_is_spun_for",
    "many_clients_are_served_at_once",
    "repeat_connection_on_verbs_makes_no_queue_pair_and_registers_nothing",
    "rolling_restart_under_load_loses_no_call",
    "stream_is_polled_only_as_it_is_read",
    "tasks_share_a_queue_and_a_counter",
];

const ONE_GUEST: Guests = Guests { count: 1, seconds: 1800 };
const TWO_GUESTS: Guests = Guests { count: 2, seconds: 600 };

pub(super) fn on_device(programs: &Programs) -> Result<()> {
    command("bash -ec").arg(one_host_script(programs, true)?).run()
}

pub(super) fn in_guests(stages: &Stages, programs: &Programs, long: bool) -> Result<()> {
    stages.run("verbs in one guest", || {
        let mut script = one_host_script(programs, long)?;
        if long {
            script += &format!("(\n{})\n", policy::test_script()?);
            script += include_str!("huge_pages.sh");
        }
        for change in ["readdress", "default-class", "remove"] {
            script += &format!("timeout 300 {} {change}\n", programs.quoted("failover")?);
        }
        script += &soft_iwarp::script(programs, long, &skip_slow_tests())?;
        programs.run_in(ONE_GUEST, &script)
    })?;
    stages.run("a failing link between two guests", || {
        let (mesh, loss) = (include_str!("mesh.sh"), include_str!("lossy_link.sh"));
        // The link is broken last, since rdma_cm does not recover from that.
        let failover = failover_script(programs)?;
        programs.run_in(TWO_GUESTS, &format!("(\n{mesh})\n(\n{loss})\n{failover}"))
    })?;
    if long {
        failover_on_soft_iwarp(stages, programs)?;
        stages.run("fast ports between two guests", || fast_ports(programs))?;
        stages.run("flapping rails between two guests", || {
            crate::two_rails(&programs.quoted("two-rails")?, "flaps 2", TWO_GUESTS.seconds)
        })?;
        stages.run("far memory in one guest", || far::test(programs))?;
    }
    Ok(())
}

/// Traffic between the guests, and then the channels' and remote memory's tests in one, on ports that claim 400 Gb/s.
pub(super) fn fast_ports(programs: &Programs) -> Result<()> {
    packages::require(&["ethtool"])?;
    let mut script = format!("(\n{})\n[ $GUEST = 1 ] || exit 0\n", include_str!("fast_ports.sh"));
    for test in programs.tests().filter(|test| ["channel", "remote"].contains(&&*test.name)) {
        script += &format!("{} --ignored {}\n", quote(&test.path), skip_slow_tests());
    }
    programs.run_in(TWO_GUESTS, &script)
}

/// Runs only what the long form runs on Soft-iWARP.
pub(super) fn on_soft_iwarp(stages: &Stages, programs: &Programs) -> Result<()> {
    stages.run("Soft-iWARP in one guest", || {
        programs.run_in(ONE_GUEST, &soft_iwarp::script(programs, true, &skip_slow_tests())?)
    })?;
    failover_on_soft_iwarp(stages, programs)
}

fn failover_on_soft_iwarp(stages: &Stages, programs: &Programs) -> Result<()> {
    stages.run("a failing link on Soft-iWARP", || {
        programs.run_in(TWO_GUESTS, &format!("use_soft_iwarp\n{}", failover_script(programs)?))
    })
}

/// A script for two guests that breaks and restores the link of their first device.
fn failover_script(programs: &Programs) -> Result<String> {
    let failover = programs.quoted("failover")?;
    Ok(format!("if [ $GUEST = 1 ]; then timeout 300 {failover} server; else {failover} client; fi"))
}

fn skip_slow_tests() -> String {
    SLOW_TESTS.map(|test| format!("--skip {test}")).join(" ")
}

/// A script that runs the ignored tests. The long form adds the examples and a round of the soak.
fn one_host_script(programs: &Programs, long: bool) -> Result<String> {
    let mut script = String::new();
    if long {
        script += &format!("PATH=$PATH:{}\n", quote(packages::prometheus()?));
    }
    // The default build runs only what the host could not. The linked one runs all its tests.
    let loaded = programs.tests().filter(|test| long || !SLOW_PROGRAMS.contains(&&*test.name));
    let loaded = loaded.map(|test| (test, "--ignored"));
    let linked = programs.linked_tests().iter().map(|test| (test, "--include-ignored"));
    let (mut count, left_out) = (0, if long { String::new() } else { skip_slow_tests() });
    for (test, flag) in loaded.chain(linked) {
        if !test_names(test, &[flag])?.is_empty() {
            let (name, path) = (&test.name, quote(&test.path));
            script +=
                &format!("echo; echo {name}\n{path} {flag} {left_out} || failed+=' {name}'\n");
            count += 1;
        }
    }
    ensure!(count > 0, "no test needs an adapter");
    script += "[ -z \"${failed-}\" ] || { echo \"tests failed in:$failed\"; exit 1; }\n";
    if long {
        for example in programs.examples()? {
            let (name, path) = (&example.name, quote(&example.path));
            script +=
                &format!("echo {name} on verbs\nSLIPRING_TRANSPORT=verbs timeout 120 {path}\n");
        }
        script += &torture::soak_script(programs, &["verbs"], 0, 1)?;
    }
    Ok(script)
}
