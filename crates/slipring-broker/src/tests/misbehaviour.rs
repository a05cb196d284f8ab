//! A tenant that goes round the library harms only itself.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use serde_json::{Value, json};
use slipring_fabric::conformance::contents;
use slipring_fabric::{Memory, Placement, Provider};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::*;
use crate::calls::Call;
use crate::records::Request;
use crate::socket::Socket;

fn register(
    tenant: &mut Brokered,
    file: BorrowedFd<'_>,
    (offset, len): (usize, usize),
    access: Access,
) -> bool {
    let call = Call::Register { protection_domain: 0, offset, len, access: access.bits() };
    tenant.calls.send(&call, &[file]).unwrap();
    tenant.exchange.announce_call();
    tenant.calls.answer::<Value>().is_ok()
}

fn is_dropped(tenant: &mut Brokered) -> bool {
    tenant.inspect().unwrap();
    std::iter::from_fn(|| tenant.poll().transpose()).any(|event| event.is_err())
}

fn another_tenants_key_opens_nothing(rig: &Rig) {
    let (mut victims, mut thieves) = (rig.pair().unwrap(), rig.pair().unwrap());
    let secret = victims.far.region(b"a secret", Access::REMOTE_WRITE);
    let source = thieves.near.region(b"mischief", Access::empty());
    let result = thieves.run(Work::new(Op::Write(secret.remote()), source.local(0, 8)));
    assert_eq!((result, contents(&secret)), (Err(Failure::RemoteAccess), b"a secret".into()));
    write(&mut victims, 8).unwrap();
}

#[test]
fn tenants_are_kept_apart_on_sim() {
    another_tenants_key_opens_nothing(&Rig::new());
}

#[test]
#[ignore = "needs an RDMA device"]
fn tenants_are_kept_apart_on_verbs() {
    another_tenants_key_opens_nothing(&Rig::on(
        slipring_verbs::Settings::from_env().unwrap(),
        Limits::default(),
    ));
}

#[test]
fn damaged_requests_end_at_most_their_own_connection() {
    let rig = Rig::new();
    let (mut honest, mut dropped) = (rig.pair().unwrap(), 0);
    for seed in 0..60 {
        let (mut random, mut pair) = (fastrand::Rng::with_seed(seed), rig.pair().unwrap());
        let target = pair.far.region(&[0; 64], Access::REMOTE_WRITE).remote();
        pair.near.region(&[1; 64], Access::LOCAL_WRITE);
        let (queue, tenant) = (pair.near.queue, pair.near.domain.provider_mut());
        for _ in 0..random.usize(1..40) {
            let work = Work::new(Op::Write(target), None).signaled(0);
            let mut bytes = Request::for_work(queue, &work, Some((0, 0, 64))).as_bytes().to_vec();
            let reach = random.choice([1, 2, 64]).unwrap();
            bytes[random.usize(..reach)] = if reach == 1 { random.u8(..12) } else { random.u8(..) };
            tenant.exchange.push(Request::read_from_bytes(&bytes).unwrap());
        }
        tenant.exchange.publish();
        let drained =
            tenant.calls.send(&Call::Drain, &[]).and_then(|()| tenant.calls.answer::<()>());
        dropped += usize::from(drained.is_err());
        write(&mut honest, 8).unwrap();
    }
    assert!(dropped > 30, "{dropped}");
}

#[test]
fn an_impossible_tail_or_a_malformed_call_ends_the_connection() {
    let rig = Rig::new();
    let [(mut liar, _), (mut babbler, _)] = [(); 2].map(|()| rig.open().unwrap());
    liar.exchange.memory().publish(0, 1 << 40);
    babbler.calls.send(&json!({ "Register": -1 }), &[]).unwrap();
    eventually(|| is_dropped(&mut liar) && is_dropped(&mut babbler));
    write(&mut rig.pair().unwrap(), 8).unwrap();
}

#[test]
fn a_tenant_that_overfills_its_log_is_told_so() {
    let rig = Rig::new();
    let (mut tenant, _) = rig.open().unwrap();
    let slots = tenant.exchange.memory().len() / size_of::<Request>();
    // Nothing is published, so the broker frees nothing.
    (0..slots).for_each(|_| tenant.exchange.push(Request::new_zeroed()));
    assert!(tenant.poll().unwrap_err().to_string().contains("overflowed"));
    write(&mut rig.pair().unwrap(), 8).unwrap();
}

#[test]
fn a_bad_hello_is_told_why() {
    let rig = Rig::new();
    let open = |completions: u64| json!({ "Open": { "local_ip": "::1", "completions": completions, "shared_receives": false } });
    let _silent = Socket::connect(&rig.socket).unwrap();
    for (version, purpose, why) in [
        (1, json!("Survey"), "version 1"),
        (9, json!("Later"), "version 9"),
        (2, json!("Later"), "malformed"),
        (2, open(u64::MAX), "depth"),
        (2, open(64), "log of requests"),
    ] {
        let socket = Socket::connect(&rig.socket).unwrap();
        socket.send(&json!({ "version": version, "wish": purpose }), &[]).unwrap();
        let error = socket.answer::<Value>().unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn memory_that_could_fault_or_be_read_by_peers_is_refused() {
    let rig = Rig::new();
    let (mut tenant, _) = rig.open().unwrap();
    let (good, (_memory, read_only)) =
        (Memory::lendable(4096).unwrap(), Memory::shared(4096, Placement::default()).unwrap());
    let (good, shrinkable) =
        (good.as_loan().unwrap().0, memfd_create("x", MemfdFlags::CLOEXEC).unwrap());
    ftruncate(&shrinkable, 4096).unwrap();
    assert!(!register(&mut tenant, read_only.as_fd(), (0, 4096), Access::LOCAL_WRITE));
    for file in [shrinkable.as_fd(), tempfile::tempfile().unwrap().as_fd()] {
        assert!(!register(&mut tenant, file, (0, 4096), Access::empty()));
    }
    for range in [(0, 0), (1, 4096), (usize::MAX, 2), (2, usize::MAX)] {
        assert!(!register(&mut tenant, good, range, Access::empty()));
    }
    assert!(!register(&mut tenant, good, (0, 4096), Access::REMOTE_READ));
    assert!(register(&mut tenant, good, (8, 4088), Access::REMOTE_WRITE));
}

#[test]
fn quotas_refuse_by_name_and_come_back_when_a_tenant_vanishes() {
    let rig = Rig::on(
        Network::new(1),
        Limits { connections: 2, queue_pairs: 1, memory_bytes: 1 << 20, ..Limits::default() },
    );
    let (memory, mut seen) = (Memory::lendable(600 << 10).unwrap(), None);
    for _ in 0..3 {
        eventually(|| {
            seen = rig.open().and_then(|first| Ok([first, rig.open()?])).ok();
            seen.is_some()
        });
        let [(mut first, maker), (mut second, other)] = seen.take().unwrap();
        let pending = maker.make_queue(DEPTHS, None).unwrap();
        first.register(ProtectionDomainId::FIRST, &memory, Access::empty()).unwrap();
        let refusals = [
            rig.open().err(),
            other.make_queue(DEPTHS, None).err(),
            second.register(ProtectionDomainId::FIRST, &memory, Access::empty()).err(),
        ];
        for (refusal, what) in
            refusals.into_iter().zip(["2 connections", "1 queue pairs", "1048576 bytes"])
        {
            assert!(refusal.is_some_and(|error| error.to_string().contains(what)), "{what}");
        }
        // As when it is killed: nothing is given back first.
        first.calls.hang_up();
        eventually(|| is_dropped(&mut first));
        drop(pending);
    }
}

#[test]
fn a_removed_protection_domain_gives_back_its_quota() {
    let limits = Limits { queue_pairs: 2, memory_bytes: 1 << 20, ..Limits::default() };
    let (rig, memory) = (Rig::on(Network::new(1), limits), Memory::lendable(600 << 10).unwrap());
    let (mut tenant, _) = rig.open().unwrap();
    for _ in 0..3 {
        let ids = [(); 2].map(|()| tenant.add_protection_domain().unwrap());
        let refusal = tenant.add_protection_domain().unwrap_err().to_string();
        assert!(refusal.contains("2 protection domains"), "{refusal}");
        tenant.register(ids[0], &memory, Access::empty()).unwrap();
        let makers = ids.map(|id| tenant.queue_maker(id).unwrap());
        for pending in connect(&makers, DEPTHS).unwrap() {
            tenant.add_queue(pending).unwrap();
        }
        ids.into_iter().for_each(|id| tenant.remove_protection_domain(id));
    }
    for call in [
        Call::AddProtectionDomain(0),
        Call::RemoveProtectionDomain(0),
        Call::RemoveProtectionDomain(7),
    ] {
        tenant.calls.send(&call, &[]).unwrap();
        tenant.exchange.announce_call();
        assert!(tenant.calls.answer::<()>().is_err(), "{call:?}");
    }
    tenant.register(ProtectionDomainId::FIRST, &memory, Access::empty()).unwrap();
}

#[test]
fn a_second_broker_replaces_only_a_dead_one() {
    let rig = Rig::new();
    let bind = |path: &PathBuf| {
        Broker::bind(path, Network::new(2), rig.store.clone(), Limits::default()).map(drop)
    };
    let (dead, file) = (rig.socket.with_file_name("dead"), rig.socket.with_file_name("file"));
    std::fs::write(&file, "precious").unwrap();
    assert!(bind(&rig.socket).is_err() && bind(&file).is_err());
    assert!(bind(&dead).is_ok() && bind(&dead).is_ok());
}
