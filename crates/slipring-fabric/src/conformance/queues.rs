//! Queue slots, buffer ownership, failure, sleeping and policy.
#![expect(missing_docs, reason = "each name states its test")]

use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::pair::TIMEOUT;
use super::{DEPTHS, Pair, contents, pattern};
use crate::{Access, Batch, Error, Event, Failure, Op, Placement, Provider, Remote, Verdict, Work};

fn probe() -> Work {
    Work::new(Op::Write(Remote::default()), None)
}

pub fn full_queue_pushes_back_and_recovers_without_signals<P: Provider>(
    connect: &impl Fn() -> Pair<P>,
) {
    let mut pair = connect();
    let source = pair.near.region(&pattern(200), Access::empty());
    let target = pair.far.region(&[0; 200], Access::REMOTE_WRITE);
    let write = |at| Work::new(Op::Write(target.remote().at(at)), source.local(at, 1));
    let works: Vec<Work> = (0..200).map(write).collect();
    let mut posted = pair.near.domain.post(pair.near.queue, &works).unwrap();
    assert_eq!(posted, DEPTHS.send);
    assert_eq!(pair.near.domain.post(pair.near.queue, &works[posted..]).unwrap(), 0);

    let deadline = Instant::now() + TIMEOUT;
    while contents(&target) != pattern(200) {
        assert!(Instant::now() < deadline, "stalled after {posted} requests");
        pair.near.drain();
        pair.far.drain();
        posted += pair.near.domain.post(pair.near.queue, &works[posted..]).unwrap();
    }
    assert_eq!(pair.near.events, [], "nothing was signaled");
}

pub fn failure_flushes_unsignaled_work_and_is_remembered<P: Provider>(
    connect: &impl Fn() -> Pair<P>,
) {
    let mut pair = connect();
    let source = pair.near.region(&[1; 8], Access::REMOTE_WRITE);
    let bad = Work::new(Op::Read(Remote { key: 0x7654_3210, address: 0 }), source.local(0, 8));
    pair.near.post(&[1, 2, 3].map(|token| Work { token, ..bad }));
    let failures = |pair: &Pair<P>| -> Vec<(u64, Failure)> {
        let failed = pair.near.events.iter().filter_map(|event| match *event {
            Event::Failed { token, cause, .. } => Some((token, cause)),
            _ => None,
        });
        failed.collect()
    };
    pair.poll_until(|pair| failures(pair).len() == 3);
    let first = failures(&pair)[0].1;
    pair.assert_cause(first, Failure::RemoteAccess);
    assert_eq!(failures(&pair), [(1, first), (2, Failure::Flushed), (3, Failure::Flushed)]);
    let again = pair.near.domain.post(pair.near.queue, &[probe()]);
    assert!(matches!(again, Err(Error::Broken(cause)) if cause == first), "{again:?}");
    pair.near.domain.deregister(&source).unwrap();
}

pub fn region_in_flight_stays_registered<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let source = pair.near.region(&pattern(4096), Access::empty());
    let inbox = pair.near.region(&[0; 8], Access::LOCAL_WRITE);
    let target = pair.far.region(&[0; 8192], Access::REMOTE_WRITE);
    pair.near.domain.post_receive(pair.near.queue, inbox.local(0, 8), 0).unwrap();
    pair.near.post(&[Work::new(Op::Write(target.remote()), source.local(0, 4096))]);
    assert!(matches!(pair.near.domain.deregister(&source), Err(Error::RegionBusy)));

    // Dropping the last handle frees nothing that work still needs.
    let dropped = pair.near.region(&pattern(4096), Access::empty()).local(0, 4096);
    pair.run(Work::new(Op::Write(target.remote().at(4096)), dropped)).unwrap();
    pair.poll_until(|_| contents(&target) == pattern(4096).repeat(2));
    pair.near.domain.deregister(&source).unwrap();

    assert!(matches!(pair.near.domain.deregister(&inbox), Err(Error::RegionBusy)));
    pair.near.domain.close(pair.near.queue);
    pair.near.domain.deregister(&inbox).unwrap();
}

pub fn closed_queue_reports_nothing_more<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let inbox = pair.far.region(&[0; 8], Access::LOCAL_WRITE);
    pair.far.domain.post_receive(pair.far.queue, inbox.local(0, 8), 0).unwrap();
    pair.near.post(&[probe().signaled(1), Work::new(Op::Send, None).signaled(2)]);
    pair.far.poll_until_event();
    pair.near.domain.close(pair.near.queue);
    pair.near.drain();
    assert_eq!(pair.near.events, []);
    assert!(matches!(pair.near.domain.post(pair.near.queue, &[probe()]), Err(Error::Invalid(_))));
}

pub fn work_for_a_closed_peer_fails<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    pair.far.domain.close(pair.far.queue);
    let failure = pair.run(probe()).unwrap_err();
    assert!(matches!(failure, Failure::Unreachable | Failure::Disconnected), "{failure:?}");
}

pub fn armed_descriptor_wakes_for_a_message<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let inbox = pair.far.region(&[0; 8], Access::LOCAL_WRITE);
    for round in 0..20 {
        pair.far.domain.post_receive(pair.far.queue, inbox.local(0, 8), 0).unwrap();
        if pair.far.domain.capabilities().relayed {
            pair.far.post(&[probe().signaled(0)]);
            pair.poll_until(|pair| pair.far.events.len() > round);
            pair.far.events.pop();
        }
        // Odd rounds send between the last empty poll and arming, and nothing follows.
        let early = round % 2 == 1;
        if early {
            pair.near.post(&[Work::new(Op::Send, None)]);
        }
        pair.far.domain.arm().unwrap();
        pair.far.drain();
        if !early {
            pair.near.post(&[Work::new(Op::Send, None)]);
        }
        while pair.far.events.len() == round {
            let timeout = Timespec::try_from(TIMEOUT).unwrap();
            let mut sleeper = [PollFd::new(&pair.far.domain, PollFlags::IN)];
            assert_eq!(poll(&mut sleeper, Some(&timeout)), Ok(1), "the wake-up was lost");
            pair.far.domain.arm().unwrap();
            pair.far.drain();
        }
        pair.run(probe()).unwrap();
    }
    assert_eq!(pair.far.failure(), None);
}

pub fn policy_allows_holds_and_denies<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let Pair { mut near, mut far } = connect();
    let source = near.region(&[1; 8], Access::empty());
    let target = far.region(&[0; 8], Access::REMOTE_WRITE);
    let works = [Work::new(Op::Write(target.remote()), source.local(0, 8)), probe()];
    let later = Instant::now() + TIMEOUT;
    let mut verdicts = [Verdict::NotBefore(later), Verdict::Deny, Verdict::Allow].into_iter();
    near.domain.set_policy(move |batch: Batch| {
        assert_eq!((batch.requests, batch.bytes), (2, 8));
        verdicts.next().unwrap()
    });
    assert_eq!(near.domain.post(near.queue, &works).unwrap(), 0);
    assert_eq!(near.domain.held_until(), Some(later));
    assert!(matches!(near.domain.post(near.queue, &works), Err(Error::Denied)));
    assert_eq!(near.domain.counters().requests, 0);
    assert_eq!(near.domain.post(near.queue, &works).unwrap(), 2);
    assert_eq!(near.domain.held_until(), None);
}

pub fn shared_memory_is_seen_or_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let Pair { mut near, mut far } = connect();
    let shared = near.domain.share(near.queue, 4096, Placement::default());
    assert_eq!(shared.is_ok(), near.domain.capabilities().direct_mapping);
    let Ok(written) = shared else { return };
    let read = far.domain.attach(far.queue, 4096).unwrap();
    written.write(4090, b"direct");
    assert_eq!(read.view(4090, 6).to_vec(), b"direct");
    assert!(far.domain.register(read, Access::REMOTE_WRITE).is_err(), "only its maker writes it");
    assert!(far.domain.attach(far.queue, 4096).is_err(), "nothing more was shared");
}
