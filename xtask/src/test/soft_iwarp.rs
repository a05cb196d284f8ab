//! The tests that run again on Soft-iWARP, a second real provider.

use anyhow::Result;

use super::programs::Programs;
use crate::packages;
use crate::shell::quote;

const SHORT_PROGRAMS: [&str; 5] = ["slipring_verbs", "device", "conformance", "doctor", "ring"];
const LONG_PROGRAMS: [&str; 3] = ["channel", "remote", "asynchronous"];

/// Parts of the names of tests that need what Soft-iWARP does not have.
const LEFT_OUT: [&str; 13] = [
    // iWARP connects only through rdma_cm, and such queue pairs are not cached.
    "by_address::",
    "cache_makes_room_for_another_domain",
    "real_lane_is_promoted_demoted_and_cached",
    // It cannot pass for InfiniBand.
    "infiniband_router_between",
    // Its packets are TCP's.
    "differ_in_flow_label",
    "traffic_class_reaches_the_device",
    "unequal_mtus_settle",
    // It has no windows, no atomics, and no event for a queue pair's last shared receive.
    "bound_window_keeps",
    "window_opens_part_of_a_region",
    "grants_come_and_go_without_registering_more",
    "owner_need_not_poll",
    "shared_receives_serve_two_queue_pairs",
    // It never completes work that is posted after the connection has ended. A channel notices that by its own clock.
    "work_for_a_closed_peer_fails",
];

/// A script for a lone guest, which gives up its Soft-RoCE devices. `skips` are further arguments for each test program.
pub(super) fn script(programs: &Programs, long: bool, skips: &str) -> Result<String> {
    let left_out = LEFT_OUT.map(|name| format!("--skip {name}")).join(" ");
    let is_chosen =
        |name: &str| SHORT_PROGRAMS.contains(&name) || long && LONG_PROGRAMS.contains(&name);
    let mut script = String::from("use_soft_iwarp\n");
    for test in programs.tests().filter(|test| is_chosen(&test.name)) {
        script += &format!(
            "echo; echo {} on Soft-iWARP\n{} --ignored {left_out} {skips}\n",
            test.name,
            quote(&test.path)
        );
    }
    if long {
        packages::require(&[packages::PERFTEST, "valgrind"])?;
        script += include_str!("preloaded_on_iwarp.sh");
        script += &format!("timeout 300 {} remove\n", programs.quoted("failover")?);
    }
    Ok(script)
}
