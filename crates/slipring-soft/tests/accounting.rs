//! A `Domain` keeps a strict adapter within its limits.

use slipring_fabric::conformance::{DEPTHS, End, Pair, contents, pattern};
use slipring_fabric::*;
use slipring_soft::sim::{Adapter, Fault, Network, Profile};

fn pair(near: Profile, far: Profile) -> (Network, Pair<Adapter>) {
    let network = Network::new(3);
    let (mut near, mut far) = (network.adapter(near), network.adapter(far));
    let (a, b) = near.connect_to(&mut far, DEPTHS).unwrap();
    (network, Pair { near: End::new(near, a), far: End::new(far, b) })
}

fn probe() -> Work {
    Work::new(Op::Write(Remote::default()), None)
}

/// 64 queue pairs on a completion queue of 32 entries.
fn crowd() -> (Network, Domain<Adapter>, Adapter, Vec<QueueId>) {
    let network = Network::new(3);
    network.set_manual(true);
    let mut small = Profile::roce();
    small.capabilities.completion_depth = 32;
    let (mut domain, mut far) =
        (Domain::new(network.adapter(small)), network.adapter(Profile::roce()));
    let connect = |_| {
        let (queue, _) = domain.provider_mut().connect_to(&mut far, DEPTHS).unwrap();
        domain.adopt(queue, DEPTHS);
        queue
    };
    let queues = (0..64).map(connect).collect();
    (network, domain, far, queues)
}

#[test]
fn failing_every_queue_pair_at_once_cannot_overrun_the_completion_queue() {
    let (network, mut domain, _far, queues) = crowd();
    let inbox = domain.register(Memory::new(8).unwrap(), Access::LOCAL_WRITE).unwrap();
    let mut admitted = 0;
    for &queue in &queues {
        admitted += usize::from(domain.post_receive(queue, inbox.local(0, 8), 0).is_ok());
        admitted += domain.post(queue, &[probe(); 3]).unwrap();
    }
    network.inject(0, Fault::QueuePairsFatal);
    assert_eq!(network.violations(), [""; 0]);
    assert_eq!((admitted, std::iter::from_fn(|| domain.poll().unwrap()).count()), (32, 32));
}

#[test]
fn completions_left_by_closed_queue_pairs_keep_their_space_until_polled() {
    let (network, mut domain, _far, queues) = crowd();
    for &queue in &queues {
        domain.post(queue, &[probe().signaled(0); 8]).unwrap();
        network.settle();
        domain.close(queue);
    }
    assert_eq!(network.violations(), [""; 0]);
    assert_eq!(domain.poll().unwrap(), None);
}

#[test]
fn quiet_queue_pairs_with_unsignaled_work_do_not_starve_the_rest() {
    let (network, mut domain, _far, queues) = crowd();
    for queue in queues {
        assert_eq!(domain.post(queue, &[probe()]).unwrap(), 1);
        network.settle();
        assert_eq!(domain.poll().unwrap(), None);
    }
}

#[test]
fn list_refused_midway_is_back_pressure_and_only_its_start_is_in_flight() {
    let (network, mut pair) = pair(Profile::roce(), Profile::roce());
    let source = pair.near.region(&pattern(4), Access::empty());
    let target = pair.far.region(&[0; 4], Access::REMOTE_WRITE);
    let works = [0, 1, 2, 3]
        .map(|at| Work::new(Op::Write(target.remote().at(at)), source.local(at, 1)).signaled(0));
    network.inject(0, Fault::FullAfter(2));
    assert_eq!(pair.near.domain.post(pair.near.queue, &works).unwrap(), 2);
    pair.poll_until(|pair| pair.near.events.len() == 2);
    assert_eq!(contents(&target), [1, 2, 0, 0]);
    pair.near.post(&works[2..]);
    pair.poll_until(|pair| pair.near.events.len() == 4);
    assert_eq!(contents(&target), pattern(4));
    pair.near.domain.deregister(&source).unwrap();
}

#[test]
fn full_queue_with_no_completion_to_come_is_an_error_and_not_a_hang() {
    let (network, mut pair) = pair(Profile::roce(), Profile::roce());
    network.inject(0, Fault::FullAfter(0));
    assert!(pair.near.domain.post(pair.near.queue, &[probe()]).is_err());
}

#[test]
fn unequal_mtus_carry_every_size_both_ways() {
    let mut wide = Profile::roce();
    wide.mtu_bytes = 4096;
    wide.capabilities.max_message_bytes = 1 << 20;
    let mut narrow = wide.clone();
    narrow.mtu_bytes = 1024;
    let connect = || pair(wide.clone(), narrow.clone()).1;
    conformance::transfers::writes_and_reads_move_every_byte_both_ways(&connect);
}

#[test]
fn region_or_request_over_the_device_limit_is_refused_and_never_truncated() {
    let mut profile = Profile::roce();
    profile.capabilities.max_region_bytes = 1 << 20;
    let (_, Pair { mut near, .. }) = pair(profile.clone(), profile);
    let error = near.domain.register(Memory::new(5 << 20).unwrap(), Access::empty()).unwrap_err();
    assert_eq!(error.to_string(), "a region's length is 5242880, but must be from 1 to 1048576");
    let region = near.region(&vec![0; 1 << 20], Access::empty());
    let work = Work::new(Op::Send, region.local(0, (256 << 10) + 1));
    let error = near.domain.post(near.queue, &[work]).unwrap_err();
    assert_eq!(error.to_string(), "a request's length is 262145, but must be from 0 to 262144");
}
