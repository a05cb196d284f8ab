//! Each operation moves the right bytes, in the promised order.
#![expect(missing_docs, reason = "each name states its test")]

use super::{Pair, contents, pattern};
use crate::{Access, Error, Event, Op, Provider, Remote, Work};

const READ_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

pub fn writes_and_reads_move_every_byte_both_ways<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    for _direction in 0..2 {
        let longest = pair.near.domain.capabilities().max_message_bytes.min(1 << 20);
        for len in [1, 64, 1024, 1025, longest] {
            let read = longest.min(len + 2);
            let source = pair.near.region(&pattern(len), Access::empty());
            let target = pair.far.region(&vec![0; len + 2], READ_WRITE);
            let copy = pair.near.region(&vec![0; len + 2], Access::REMOTE_WRITE);
            pair.run(Work::new(Op::Write(target.remote().at(1)), source.local(0, len))).unwrap();
            pair.run(Work::new(Op::Read(target.remote()), copy.local(0, read))).unwrap();
            let expected = [&[0][..], &pattern(len), &[0]].concat();
            assert!(contents(&target) == expected, "WRITE of {len} bytes");
            assert!(contents(&copy)[..read] == expected[..read], "READ of {read} bytes");
        }
        std::mem::swap(&mut pair.near, &mut pair.far);
    }
}

pub fn ranges_are_gathered_and_scattered_or_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let (caps, bytes) = (pair.near.domain.capabilities().clone(), pattern(9000));
    let source = pair.near.region(&bytes, Access::empty());
    let target = pair.far.region(&[0; 3030], READ_WRITE);
    let copy = pair.near.region(&[0; 9000], Access::REMOTE_WRITE);
    let (ranges, gathered) =
        ([100..3100, 8980..9000], [&bytes[5000..5010], &bytes[100..3100], &bytes[8980..]].concat());
    let mut run = |op, first, ranges: &[_]| {
        let work = Work { more_ranges: ranges.len() as u8, ..Work::new(op, first).signaled(1) };
        pair.near.domain.post_gathered(pair.near.queue, &[work], ranges)?;
        pair.poll_until(|pair| !pair.near.events.is_empty());
        let event = pair.near.events.drain(..).next_back();
        assert!(matches!(event, Some(Event::Completed { token: 1, .. })), "{event:?}");
        Ok::<_, Error>(())
    };
    assert!(run(Op::Write(target.remote()), source.local(0, 1), &[0..1, 8999..9001]).is_err());
    assert!(
        run(Op::Write(target.remote()), source.local(0, 1), &vec![0..1; caps.gather_ranges])
            .is_err()
    );

    assert_eq!(
        run(Op::Write(target.remote()), source.local(5000, 10), &ranges).is_ok(),
        caps.gather_ranges >= 3
    );
    // A plain READ behind it shows that it has landed.
    run(Op::Read(target.remote()), copy.local(4000, 1), &[]).unwrap();
    assert!(
        contents(&target) == if caps.gather_ranges >= 3 { gathered.clone() } else { vec![0; 3030] }
    );

    target.memory().write(0, &gathered);
    copy.memory().write(4000, &[0]);
    assert_eq!(
        run(Op::Read(target.remote()), copy.local(5000, 10), &ranges).is_ok(),
        caps.scatter_ranges >= 3
    );
    let mut scattered = vec![0; 9000];
    for range in ranges.into_iter().chain(Some(5000..5010)).filter(|_| caps.scatter_ranges >= 3) {
        scattered[range.clone()].copy_from_slice(&bytes[range]);
    }
    assert!(contents(&copy) == scattered);
}

pub fn sends_fill_receives_in_order<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let source = pair.near.region(&pattern(5000), Access::empty());
    let target = pair.far.region(&[0; 15_000], Access::LOCAL_WRITE);
    let queue = pair.far.queue;
    for index in 0..3 {
        let buffer = target.local(index * 5000, 5000);
        pair.far.domain.post_receive(queue, buffer, index as u64).unwrap();
    }
    let lengths = [5000, 0, 7];
    pair.near.post(&lengths.map(|len| Work::new(Op::Send, source.local(0, len))));
    pair.poll_until(|pair| pair.far.events.len() == 3);
    for (index, len) in lengths.into_iter().enumerate() {
        let expected = Event::Received { queue, token: index as u64, len, immediate: None };
        assert_eq!(pair.far.events[index], expected);
        assert_eq!(target.memory().view(index * 5000, len).to_vec(), pattern(len));
    }
}

pub fn immediate_data_arrives_or_is_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let source = pair.near.region(&pattern(100), Access::empty());
    let target = pair.far.region(&[0; 200], Access::REMOTE_WRITE);
    let works = [
        Work::new(Op::WriteImmediate(target.remote(), 0x0102_0304), source.local(0, 100)),
        Work::new(Op::SendImmediate(0x0506_0708), source.local(0, 100)),
    ];
    if !pair.near.domain.capabilities().immediate_data {
        assert!(matches!(pair.near.domain.post(pair.near.queue, &works), Err(Error::Invalid(_))));
        return;
    }
    let queue = pair.far.queue;
    pair.far.domain.post_receive(queue, target.local(100, 1), 9).unwrap();
    pair.far.domain.post_receive(queue, target.local(100, 100), 9).unwrap();
    pair.near.post(&works);
    pair.poll_until(|pair| pair.far.events.len() == 2);
    let received = |value| Event::Received { queue, token: 9, len: 100, immediate: Some(value) };
    assert_eq!(pair.far.events, [received(0x0102_0304), received(0x0506_0708)]);
    assert_eq!(contents(&target), pattern(100).repeat(2));
}

pub fn atomics_return_the_old_value_or_are_refused<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let old = pair.near.region(&[0; 8], Access::LOCAL_WRITE);
    let word = pair.far.region(&40_u64.to_ne_bytes(), Access::REMOTE_ATOMIC);
    let at = word.remote();
    if !pair.near.domain.capabilities().atomics {
        let work = Work::new(Op::FetchAdd(at, 1), old.local(0, 8));
        assert!(matches!(pair.near.domain.post(pair.near.queue, &[work]), Err(Error::Invalid(_))));
        return;
    }
    for (op, before, after) in [
        (Op::FetchAdd(at, 2), 40, 42),
        (Op::CompareSwap { at, expect: 41, swap: 7 }, 42, 42),
        (Op::CompareSwap { at, expect: 42, swap: 7 }, 42, 7),
        (Op::FetchAdd(at, u64::MAX), 7, 6),
    ] {
        pair.run(Work::new(op, old.local(0, 8))).unwrap();
        assert_eq!((old.memory().observe(0), word.memory().observe(0)), (before, after));
    }
}

pub fn read_sees_an_earlier_write<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let source = pair.near.region(&pattern(9000), Access::empty());
    let copy = pair.near.region(&[0; 9000], Access::REMOTE_WRITE);
    let target = pair.far.region(&[0; 9000], READ_WRITE);
    pair.near.post(&[Work::new(Op::Write(target.remote()), source.local(0, 9000))]);
    pair.run(Work::new(Op::Read(target.remote()), copy.local(0, 9000))).unwrap();
    assert_eq!(contents(&copy), pattern(9000));
}

pub fn fenced_write_waits_for_a_read<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    const LEN: usize = 200_000;
    let mut pair = connect();
    let zeros = pair.near.region(&[0; 64], Access::empty());
    let copy = pair.near.region(&vec![0; LEN], Access::REMOTE_WRITE);
    let target = pair.far.region(&pattern(LEN), READ_WRITE);
    pair.near.post(&[Work::new(Op::Read(target.remote()), copy.local(0, LEN))]);
    let erase = Work::new(Op::Write(target.remote().at(LEN - 64)), zeros.local(0, 64));
    pair.run(Work { fenced: true, ..erase }).unwrap();
    assert!(contents(&copy) == pattern(LEN));
}

pub fn receive_covers_earlier_writes<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    let source = pair.near.region(&pattern(8000), Access::empty());
    let target = pair.far.region(&[0; 8000], Access::REMOTE_WRITE | Access::RELAXED_ORDER);
    pair.far.domain.post_receive(pair.far.queue, target.local(0, 1), 0).unwrap();
    for offset in (0..8000).step_by(1000) {
        let write = Work::new(Op::Write(target.remote().at(offset)), source.local(offset, 1000));
        pair.near.post(&[write]);
    }
    pair.near.post(&[Work::new(Op::Send, None)]);
    pair.poll_until(|pair| !pair.far.events.is_empty());
    assert_eq!(contents(&target), pattern(8000));
}

pub fn empty_write_needs_no_key<P: Provider>(connect: &impl Fn() -> Pair<P>) {
    let mut pair = connect();
    assert_eq!(pair.run(Work::new(Op::Write(Remote::default()), None)), Ok(()));
    assert_eq!(pair.far.events, []);
}
