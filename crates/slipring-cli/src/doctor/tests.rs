//! Judgements on made-up hosts.

use slipring_fabric::Error;
use slipring_fabric::route::{PartitionChoice, Partitions};

use super::facts::{
    Access, Cause, Check, Device, Facts, Fault, Gid, Memory, Operation, Outcome, Port, Transfer,
};
use super::judge::{Level, findings};

fn good_port(number: u8) -> Port {
    let gid = Gid { roce_version: Some(2), local: true, ..Gid::default() };
    let (gid, interface) = (Some(gid), Some("eth2".into()));
    Port {
        number,
        active: true,
        ethernet: true,
        mtu_bytes: 4096,
        gid,
        interface,
        ..Port::default()
    }
}

fn down_port(number: u8) -> Port {
    Port { active: false, gid: None, ..good_port(number) }
}

fn set(facts: &mut Facts, name: &str, value: &str) {
    facts.settings.variables.insert(name.into(), value.into());
}

/// Each note and problem of a healthy host after `change`.
fn after(change: impl FnOnce(&mut Facts)) -> Vec<(Level, String)> {
    let device = Device {
        name: "mlx5_0".into(),
        driver: Some("mlx5_core".into()),
        listed: true,
        file: Some("/dev/infiniband/uverbs0".into()),
        access: Access::Granted,
        numa_node: Some(1),
        ports: vec![good_port(1)],
        ..Device::default()
    };
    let memory = Memory { free_huge_pages: 8, ..Memory::default() };
    let mut facts = Facts { devices: vec![device], memory, ..Facts::default() };
    set(&mut facts, "SLIPRING_TRAFFIC_CLASS", "106");
    change(&mut facts);
    let found = findings(&facts).into_iter().filter(|finding| finding.level != Level::Ok);
    found.map(|f| (f.level, format!("{} -> {}", f.text, f.remedy.unwrap()))).collect()
}

#[track_caller]
fn gives(level: Level, words: &str, change: impl FnOnce(&mut Facts)) {
    let found = after(change);
    assert!(matches!(&found[..], [(l, text)] if *l == level && text.contains(words)), "{found:?}");
}

fn unopened(facts: &mut Facts) -> &mut Device {
    let device = &mut facts.devices[0];
    (device.open_error, device.listed, device.ports) = (Some("no".into()), false, Vec::new());
    device
}

#[test]
fn healthy_host_draws_no_remark() {
    assert_eq!(after(|_| {}), []);
}

#[test]
fn having_no_rdma_is_a_problem_only_if_verbs_is_required() {
    gives(Level::Note, "shared memory or TCP", |facts| {
        facts.devices.clear();
        facts.memory.memlock_bytes = Some(64 << 10);
    });
    gives(Level::Problem, "verbs is required", |facts| {
        facts.devices.clear();
        facts.settings.required_transport = Some("verbs".into());
    });
}

#[test]
fn device_that_cannot_be_opened_is_traced_to_its_cause() {
    gives(Level::Problem, "provider library for mlx5_core", |facts| _ = unopened(facts));
    gives(Level::Problem, "modprobe ib_uverbs", |facts| unopened(facts).file = None);
    gives(Level::Problem, "uverbs0 is missing", |facts| unopened(facts).access = Access::Missing);
    gives(Level::Problem, "may not open", |facts| unopened(facts).access = Access::Denied);
    gives(Level::Problem, "cannot load", |facts| {
        unopened(facts);
        facts.library_error = Some("cannot load libibverbs.so.1".into());
    });
}

#[test]
fn port_that_is_down_is_a_problem_if_it_is_named_or_the_last() {
    gives(Level::Note, "eth2 is up", |facts| facts.devices[0].ports.push(down_port(2)));
    gives(Level::Problem, "port is down", |facts| facts.devices[0].ports = vec![down_port(1)]);
    gives(Level::Problem, "port is down", |facts| {
        facts.devices[0].ports.push(down_port(2));
        facts.settings.named = vec![("mlx5_0".into(), Some(1)), ("mlx5_0".into(), Some(2))];
    });
}

#[test]
fn mistaken_settings_are_named_with_what_would_do() {
    gives(Level::Problem, "choose from mlx5_0", |f| {
        f.settings.named = vec![("mlx5_9".into(), None)]
    });
    gives(Level::Problem, "port 2 of mlx5_0", |f| {
        f.settings.named = vec![("mlx5_0".into(), Some(2))]
    });
    gives(Level::Problem, "SLIPRING_GID names mlx0", |f| set(f, "SLIPRING_GID", "mlx0=3"));
    gives(Level::Problem, "to SLIPRING_DEVICE", |f| {
        f.settings.unknown.push("SLIPRING_DEVCIE".into())
    });
    gives(Level::Note, "not a setting", |f| f.settings.unknown.push("SLIPRING_OF_MY_OWN".into()));
    gives(Level::Note, "CLASS=104", |f| set(f, "SLIPRING_TRAFFIC_CLASS", "26"));
}

#[test]
fn memlock_is_a_problem_below_what_the_defaults_need() {
    gives(Level::Problem, "64 KiB", |facts| facts.memory.memlock_bytes = Some(64 << 10));
    gives(Level::Note, "ulimit -l", |facts| facts.memory.memlock_bytes = Some(8 << 20));
    assert_eq!(after(|facts| facts.memory.memlock_bytes = Some(1 << 30)), []);
}

#[test]
fn what_only_costs_speed_or_reach_is_a_note() {
    fn gid(facts: &mut Facts) -> &mut Gid {
        facts.devices[0].ports[0].gid.as_mut().unwrap()
    }
    gives(Level::Note, "MTU of 1024", |facts| facts.devices[0].ports[0].mtu_bytes = 1024);
    gives(Level::Note, "NUMA node 1", |facts| facts.devices[0].far_from_cpus = true);
    gives(Level::Note, "nr_hugepages", |facts| facts.memory.free_huge_pages = 0);
    gives(Level::Note, "RoCE v1", |facts| gid(facts).roce_version = Some(1));
    gives(Level::Note, "give eth2 an IP address", |facts| gid(facts).link_local = true);
    gives(Level::Note, "namespace", |facts| gid(facts).local = false);
}

#[test]
fn failed_transfer_is_a_problem() {
    let (port, error) = (Some("mlx5_0:1".into()), Some("no answer".into()));
    let transfer = Transfer { transport: "verbs".into(), port, checked_bytes: 0, error };
    gives(Level::Problem, "verbs on mlx5_0:1: no answer", |facts| facts.transfers.push(transfer));
}

#[test]
fn failed_operation_is_a_problem_with_its_own_remedy() {
    let fail = |operation, fault| {
        let check = Check { port: "mlx5_0:1".into(), operation, outcome: Outcome::Failed(fault) };
        move |facts: &mut Facts| facts.self_test.push(check)
    };
    let vague = Fault::new(Cause::Other, "memlock");
    gives(Level::Problem, "mlx5_0:1 failed READ: memlock -> update", fail(Operation::Read, vague));
    let revoked = Fault::new(Cause::RevokedKeyWorks, "");
    gives(Level::Problem, "-> lend no memory", fail(Operation::Window, revoked));
    let locked = Error::MemoryLock { need: 2, limit: 1 };
    gives(Level::Problem, "-> raise it", fail(Operation::Send, locked.into()));
    let ordered = Error::OrderRefused(Error::Full.into());
    gives(Level::Problem, "-> unset SLIPRING_ORDERED", fail(Operation::Send, ordered.into()));
}

fn unusable(error: Error) -> impl FnOnce(&mut Facts) {
    move |facts| {
        let port = &mut facts.devices[0].ports[0];
        (port.gid, port.error) = (None, Some(error.into()));
    }
}

#[test]
fn device_without_reliable_connections_is_a_note() {
    gives(Level::Note, "-> use another adapter", unusable(Error::NoReliableConnections));
}

#[test]
fn port_without_its_partition_is_told_from_one_without_its_gid() {
    for choice in [PartitionChoice::Any, PartitionChoice::Index(1), PartitionChoice::Key(1)] {
        let error = Partitions::new(&[], choice).unwrap_err();
        gives(Level::Problem, "-> correct or unset SLIPRING_PKEY", unusable(error));
    }
    let error = Error::setting("gid_index", 9, "one of [0]");
    gives(Level::Problem, "-> correct or unset SLIPRING_GID", unusable(error));
}
