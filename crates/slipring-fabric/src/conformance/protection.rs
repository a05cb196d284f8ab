//! Keys, bounds and rights are checked before any byte moves.
#![expect(missing_docs, reason = "each name states its test")]

use super::{Pair, contents, pattern};
use crate::{Access, Error, Failure, Op, Provider, Remote, Work};

const LEN: usize = 4096;
const EVERY_RIGHT: Access =
    Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);

/// Aims `op` at a region with `access`, and requires that it fails and that no byte moves.
fn require_refusal<P: Provider>(
    mut pair: Pair<P>,
    access: Access,
    len: usize,
    op: impl Fn(Remote) -> Op,
) {
    let local = pair.near.region(&[0; 2 * LEN], Access::REMOTE_WRITE);
    let target = pair.far.region(&pattern(LEN), access);
    let op = op(target.remote());
    pair.assert_refused(Work::new(op, local.local(0, len)), Failure::RemoteAccess);
    assert_eq!(contents(&target), pattern(LEN), "{op:?} changed the target");
    assert_eq!(contents(&local), [0; 2 * LEN], "{op:?} revealed the target");
}

pub fn unknown_key_is_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    for op in [Op::Write, Op::Read] {
        let forged = |at: Remote| op(Remote { key: at.key ^ 0x40_0001, ..at });
        require_refusal(connect(), EVERY_RIGHT, 8, forged);
    }
}

pub fn range_outside_the_region_is_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    for op in [Op::Write, Op::Read] {
        for (offset, len) in [(LEN - 7, 8), (LEN, 1), (0, LEN + 1), (usize::MAX, 8), (1 << 32, 8)] {
            require_refusal(connect(), EVERY_RIGHT, len, |at| op(at.at(offset)));
        }
        let wrapping = |at| op(Remote { address: u64::MAX - (1 << 40), ..at });
        require_refusal(connect(), EVERY_RIGHT, 8, wrapping);
    }
}

pub fn missing_right_is_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let without = |right| EVERY_RIGHT.difference(right);
    require_refusal(connect(), without(Access::REMOTE_WRITE), 8, Op::Write);
    require_refusal(connect(), without(Access::REMOTE_READ), 8, Op::Read);
    let pair = connect();
    if pair.near.domain.capabilities().atomics {
        require_refusal(pair, without(Access::REMOTE_ATOMIC), 8, |at| Op::FetchAdd(at, 1));
    }
}

pub fn revoked_key_is_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let source = pair.near.region(&[1; 8], Access::empty());
    let target = pair.far.region(&[0; 8], Access::REMOTE_WRITE);
    pair.far.domain.deregister(&target).unwrap();
    let late = Work::new(Op::Write(target.remote()), source.local(0, 8));
    pair.assert_refused(late, Failure::RemoteAccess);
    assert_eq!(contents(&target), [0; 8]);
}

pub fn misaligned_atomic_is_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let old = pair.near.region(&[0; 8], Access::LOCAL_WRITE);
    let target = pair.far.region(&[0; 16], EVERY_RIGHT);
    let work = Work::new(Op::FetchAdd(target.remote().at(4), 1), old.local(0, 8)).signaled(0);
    // A provider may notice at either end.
    if pair.near.domain.post(pair.near.queue, &[work]).is_ok() {
        pair.poll_until(|pair| pair.near.failure().is_some());
    }
    assert_eq!(contents(&target), [0; 16]);
}

pub fn send_longer_than_its_receive_fails<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let source = pair.near.region(&[1; 64], Access::empty());
    let target = pair.far.region(&[0; 64], Access::LOCAL_WRITE);
    pair.far.domain.post_receive(pair.far.queue, target.local(0, 8), 0).unwrap();
    assert!(pair.run(Work::new(Op::Send, source.local(0, 9))).is_err());
    pair.poll_until(|pair| pair.far.failure().is_some());
    assert_eq!(contents(&target)[8..], [0; 56]);
}

pub fn send_without_a_receive_fails<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    connect().assert_refused(Work::new(Op::Send, None), Failure::ReceiverNotReady);
}

pub fn bad_local_range_posts_nothing<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let source = pair.near.region(&[1; 8], Access::empty());
    let target = pair.far.region(&[0; 8], EVERY_RIGHT);
    let write = |offset, len| Work::new(Op::Write(target.remote()), source.local(offset, len));
    let read_into_source = Work::new(Op::Read(target.remote()), source.local(0, 8));
    let foreign = Work::new(Op::Write(target.remote()), target.local(0, 8));
    let lengths = [9, 1 << 31, (1 << 32) + 8, usize::MAX].map(|len| write(0, len));
    for bad in lengths.into_iter().chain([write(usize::MAX, 2), read_into_source, foreign]) {
        let result = pair.near.domain.post(pair.near.queue, &[write(0, 8), bad]);
        assert!(matches!(result, Err(Error::Invalid(_))), "{bad:?} gave {result:?}");
    }
    assert_eq!(pair.near.domain.counters().requests, 0);
    assert_eq!(pair.run(write(0, 8)), Ok(()));
}

/// A window holds its region, and a late WRITE changes nothing.
pub fn window_opens_a_range_until_it_is_unbound_or_is_refused<P: Provider>(
    connect: &impl Fn() -> Pair<P>,
) {
    let mut pair = connect();
    let (source, queue) = (pair.near.region(&[1, 2], Access::empty()), pair.far.queue);
    let target = pair.far.region(&[0; 64], Access::LOCAL_WRITE | Access::BIND);
    let bound = pair.far.domain.bind(queue, target.local(8, 8), Access::REMOTE_WRITE, 1);
    assert_eq!(bound.is_ok(), pair.far.domain.capabilities().memory_windows);
    let Ok(window) = bound else { return };
    pair.poll_until(|pair| pair.far.events.len() == 1);
    assert_eq!(pair.run(Work::new(Op::Write(window), source.local(0, 1))), Ok(()));
    assert!(matches!(pair.far.domain.deregister(&target), Err(Error::RegionBusy)));

    pair.far.domain.unbind(queue, window.key, 2).unwrap();
    pair.poll_until(|pair| pair.far.events.len() == 2);
    assert_eq!(
        pair.run(Work::new(Op::Write(window), source.local(1, 1))),
        Err(Failure::RemoteAccess)
    );
    assert_eq!(contents(&target)[7..10], [0, 1, 0]);
    pair.far.domain.deregister(&target).unwrap();
}
