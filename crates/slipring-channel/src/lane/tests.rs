//! A shared-memory lane beside a queue, and one whose peer writes anything.

use std::collections::VecDeque;
use std::os::fd::{BorrowedFd, OwnedFd};

use proptest::prelude::*;
use slipring_fabric::{Error, Memory};

use super::{FIRST_BYTES, ShmLane};
use crate::draft::write_record;
use crate::memory::{Budget, Cache, Inbox, Meters, Outbox, Pool};
use slipring_proto::stream::Next;
use slipring_proto::wire::{RECORD_HEADER, record_bytes};

const LONGEST: usize = 100_000;

/// Mostly no change, so that a case gets past its first header.
fn damage() -> impl Strategy<Value = u64> {
    prop_oneof![24 => Just(0), 4 => (0..64_u32).prop_map(|bit| 1_u64 << bit), 1 => any::<u64>()]
}

/// One direction of a lane, with the queue that it must behave as.
struct Pair {
    sender: ShmLane,
    receiver: ShmLane,
    outbox: Outbox,
    inbox: Inbox,
    budget: Budget,
    cache: Cache,
    /// The file of a ring that is on offer.
    offered: Option<OwnedFd>,
    expected: VecDeque<Vec<u8>>,
}

#[derive(Debug, Clone, Copy)]
enum Step {
    Send(usize, u64),
    Grow,
    Shrink,
    PollSender,
    PollReceiver,
    Read,
}

fn step() -> impl Strategy<Value = Step> {
    let len = prop_oneof![0..200_usize, 0..5000_usize, 0..=LONGEST];
    prop_oneof![
        4 => (len, any::<u64>()).prop_map(|(len, seed)| Step::Send(len, seed)),
        1 => Just(Step::Grow),
        1 => Just(Step::Shrink),
        4 => Just(Step::PollSender),
        4 => Just(Step::PollReceiver),
        4 => Just(Step::Read),
    ]
}

impl Pair {
    fn new() -> Self {
        let [near, far] = [(); 2].map(|()| Memory::new(FIRST_BYTES).unwrap());
        let budget = Budget::new(Meters::default(), 1 << 30, None);
        Self {
            sender: ShmLane::new(near.clone(), far.clone()),
            receiver: ShmLane::new(far, near),
            outbox: Outbox::default(),
            inbox: Inbox::new(LONGEST),
            cache: Cache::new(Pool::new(budget.clone()).shared(), budget.clone()),
            budget,
            offered: None,
            expected: VecDeque::new(),
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Send(len, seed) => self.send(len, seed),
            Step::Grow => {
                let pass = |file: BorrowedFd<'_>| {
                    self.offered = Some(file.try_clone_to_owned().unwrap());
                    Ok(())
                };
                self.sender.grow(0, &self.budget, pass).unwrap();
            }
            Step::Shrink => _ = self.sender.shrink(self.outbox.acks()),
            Step::PollSender => {
                self.outbox.acknowledge(self.sender.read_control().0).unwrap();
                self.sender.negotiate(|| unreachable!("the receiver offers nothing"));
                self.sender.copy_backlog(&mut self.outbox);
                self.sender.publish(Default::default());
            }
            Step::PollReceiver => {
                self.receiver.read_parts(&mut self.inbox, &mut self.cache).unwrap();
                self.receiver.negotiate(|| Ok(self.offered.take().unwrap()));
                self.receiver.publish(self.inbox.take_acks(1 << 20));
            }
            Step::Read => {
                self.inbox.tidy();
                if let Next::Message(len) = self.inbox.peek() {
                    let (block, offset) = self.inbox.take(len);
                    assert!(Some(block.view(offset, len).to_vec()) == self.expected.pop_front());
                }
            }
        }
    }

    fn send(&mut self, len: usize, seed: u64) {
        if self.outbox.has_credit_for(record_bytes(len)) && self.outbox.credit() > 0 {
            let (mut message, block) = (vec![0; len], self.cache.take(record_bytes(len)).unwrap());
            fastrand::Rng::with_seed(seed).fill(&mut message);
            block.write(RECORD_HEADER, &message);
            write_record(&block, 0, len);
            self.outbox.push(&block, 0, record_bytes(len), 1);
            self.outbox.allowed = self.outbox.end();
            self.expected.push_back(message);
        }
    }
}

proptest! {
    #[test]
    fn lane_behaves_as_a_queue_while_its_ring_wraps_grows_and_shrinks(
        steps in prop::collection::vec(step(), 0..300),
    ) {
        let mut pair = Pair::new();
        steps.into_iter().for_each(|step| pair.take(step));
        for _ in 0..1000 {
            for step in [Step::PollSender, Step::PollReceiver, Step::Read] {
                pair.take(step);
            }
        }
        prop_assert_eq!(pair.expected.len(), 0);
        prop_assert_eq!(pair.outbox.unacknowledged_bytes(), 0);
    }

    #[test]
    fn fuzz_damaged_words_and_headers_end_in_an_error_or_in_bounded_messages(
        parts in prop::collection::vec((0..200_u64, prop::array::uniform6(damage())), 1..12),
    ) {
        let [ours, memory] = [(); 2].map(|()| Memory::new(FIRST_BYTES).unwrap());
        let mut lane = ShmLane::new(ours, memory.clone());
        let mut inbox = Inbox::new(LONGEST);
        let budget = Budget::new(Meters::default(), 1 << 30, None);
        let pool = Pool::new(budget.clone()).shared();
        let mut cache = Cache::new(pool.clone(), budget);
        let (mut at, mut position, mut honest) = (256, 0, true);
        inbox.take_acks(256 << 10);
        for ((words, damage), count) in parts.into_iter().zip(1..) {
            let (len, bytes) = (8 * (words % 100), 8 * (words % 100) + 8);
            let header = [(at, position), (at + 8, 1 << 56 | bytes << 32 | bytes), (at + 16, len)];
            let end = (at + 16 + bytes as usize).next_multiple_of(64);
            let published = [(8, (end as u64 - 256) / 64), (40, 0), (0, count)];
            for ((offset, word), damage) in header.into_iter().chain(published).zip(damage) {
                memory.publish(offset, word ^ damage);
            }
            (at, position) = (end, position + bytes);
            honest &= damage == [0; 6];

            if lane.read_parts(&mut inbox, &mut cache).is_err() {
                prop_assert!(!honest);
                break;
            }
            lane.negotiate(|| Err(Error::Invalid("no file was passed")));
            let read = Vec::from_iter(std::iter::from_fn(|| {
                inbox.tidy();
                let Next::Message(len) = inbox.peek() else { return None };
                let (block, offset) = inbox.take(len);
                Some(block.view(offset, len).to_vec().len())
            }));
            prop_assert!(read.iter().all(|&len| len <= LONGEST));
            prop_assert!(!honest || read == [len as usize]);
        }
        prop_assert!(pool.lock().unwrap().bytes() < 4 << 20);
    }
}
