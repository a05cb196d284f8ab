//! Our queue pair talks to one made with the `ibverbs` crate.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use slipring_verbs::*;

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    let mut attempts = std::iter::from_fn(|| (Instant::now() < deadline).then(&mut attempt));
    attempts.find_map(|found| found).expect("it never happened")
}

#[test]
#[ignore = "needs an RDMA device"]
fn sends_both_ways_and_one_sided_work_reach_the_ibverbs_crate() {
    let port = Port::open(&Settings::from_env().unwrap(), None).unwrap();
    let domain = ProtectionDomain::new(port.device()).unwrap();
    let mut completions = CompletionQueue::new(port.device(), 16).unwrap();
    let depths = Depths { send: 4, receive: 4 };
    let ours = UnconnectedQueuePair::new(&domain, &port, &mut completions, depths).unwrap();
    let (here, region) = (ours.address(), Memory::new(64).unwrap());
    let region = domain.register(region, Access::LOCAL_WRITE).unwrap();

    let devices = ibverbs::devices().unwrap();
    let is_ours =
        |device: &ibverbs::Device| device.name().unwrap().to_str() == Ok(port.device().name());
    let context = devices.iter().find(is_ours).unwrap().open().unwrap();
    let (their_completions, their_domain) =
        (context.create_cq(16, 0).unwrap(), context.alloc_pd().unwrap());
    let mut buffer = their_domain.allocate::<u8>(64).unwrap();
    let prepared = their_domain
        .create_qp(&their_completions, &their_completions, ibverbs::ibv_qp_type::IBV_QPT_RC)
        .set_gid_index(port.gid().entry.index.into())
        .set_path_mtu(here.mtu_bytes.ilog2() - 7)
        .set_rq_psn(here.first_packet)
        .set_timeout(16)
        .allow_remote_rw()
        .build()
        .unwrap();

    // Both are on one port. The crate starts at packet zero, and allows one READ at a time.
    let endpoint = prepared.endpoint();
    let there = Address { queue_number: endpoint.num, first_packet: 0, read_depth: 1, ..here };
    let mut theirs = prepared
        .handshake(ibverbs::QueuePairEndpoint { num: here.queue_number, ..endpoint })
        .unwrap();
    let mut ours = ours.connect(&there).unwrap();
    let their_next = || {
        let completion = eventually(|| {
            their_completions.poll(&mut [ibverbs::ibv_wc::default()]).unwrap().first().copied()
        });
        assert!(completion.is_valid());
    };
    let mut our_next = || eventually(|| completions.poll().unwrap()).outcome.unwrap();

    region.memory().write(0, b"slipring");
    // SAFETY: the buffer outlives the queue pair, and is read only after the completion.
    unsafe { theirs.post_receive(&mut buffer, 0..8, 0) }.unwrap();
    ours.post([Request::new(Op::Send, region.slice(0, 8))]).unwrap();
    their_next();
    assert_eq!(&buffer[..8], b"slipring");

    buffer[8..16].copy_from_slice(b"ibverbs!");
    ours.post_receive(region.slice(8, 8), 0).unwrap();
    // SAFETY: the buffer outlives the queue pair, and these bytes do not change again.
    unsafe { theirs.post_send(&mut buffer, 8..16, 0) }.unwrap();
    their_next();
    assert_eq!(our_next(), Outcome::Received { len: 8, immediate: None });

    let at = Remote { key: buffer.rkey().key, address: buffer.as_ptr().addr() as u64 };
    let write = Request::new(Op::Write(at.at(16)), region.slice(0, 16));
    ours.post([write, Request::new(Op::Read(at), region.slice(32, 32)).signaled(0)]).unwrap();
    assert_eq!(our_next(), Outcome::Done);
    assert_eq!(region.memory().view(32, 32).to_vec(), b"slipringibverbs!".repeat(2));
}
