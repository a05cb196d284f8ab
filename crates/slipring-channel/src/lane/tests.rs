//! A shared-memory lane whose peer writes anything.

use proptest::prelude::*;
use slipring_fabric::{Error, Memory};

use super::{FIRST_BYTES, ShmLane};
use crate::memory::Inbox;
use crate::memory::{Budget, Meters, Pool};
use slipring_proto::stream::Next;

const LONGEST: usize = 100_000;

/// Mostly no change, so that a case gets past its first header.
fn damage() -> impl Strategy<Value = u64> {
    prop_oneof![24 => Just(0), 4 => (0..64_u32).prop_map(|bit| 1_u64 << bit), 1 => any::<u64>()]
}

proptest! {
    #[test]
    fn fuzz_damaged_words_and_headers_end_in_an_error_or_in_bounded_messages(
        parts in prop::collection::vec((0..200_u64, prop::array::uniform6(damage())), 1..12),
    ) {
        let [ours, memory] = [(); 2].map(|()| Memory::new(FIRST_BYTES).unwrap());
        let mut lane = ShmLane::new(ours, memory.clone());
        let mut inbox = Inbox::new(LONGEST);
        let mut pool = Pool::new(Budget::new(Meters::default(), 1 << 30, None));
        let (mut at, mut position, mut honest) = (256, 0, true);
        inbox.tell(256 << 10);
        for ((words, damage), count) in parts.into_iter().zip(1..) {
            let (len, bytes) = (8 * (words % 100), 8 * (words % 100) + 8);
            let header = [(at, position), (at + 8, 1 << 56 | bytes << 32 | bytes), (at + 16, len)];
            let published = [(8, count), (40, 0), (0, count)];
            for ((offset, word), damage) in header.into_iter().chain(published).zip(damage) {
                memory.publish(offset, word ^ damage);
            }
            (at, position) = ((at + 16 + bytes as usize).next_multiple_of(64), position + bytes);
            honest &= damage == [0; 6];

            if lane.read_parts(&mut inbox, &mut pool).is_err() {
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
        prop_assert!(pool.bytes() < 4 << 20);
    }
}
