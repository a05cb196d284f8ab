//! The inbox alone.

use super::{Inbox, Next};
use crate::memory::{Budget, HeapBlock, HeapPool, Meters};
use crate::wire::{Part, record_bytes};

#[test]
fn reading_evicted_bytes_owes_the_sender_their_room() {
    const LEN: usize = 4000;
    let (mut pool, budget) = (HeapPool::default(), Budget::new(Meters::default(), 1 << 30, None));
    let (mut inbox, bytes) = (Inbox::new(LEN), record_bytes(LEN));
    let mut record = (LEN as u64).to_le_bytes().to_vec();
    record.resize(bytes, 0);
    inbox.take_acks(1 << 20);
    let part = Part { position: 0, rest: bytes, len: bytes };
    inbox.borrow(part, &HeapBlock::new(record), 0, &mut pool).unwrap();
    inbox.evict(&mut pool, &budget).unwrap();
    assert_eq!(inbox.take_acks(1 << 20).released.get(), bytes as u64);
    assert_eq!(inbox.owed_bytes(), 0);

    inbox.tidy();
    assert_eq!(inbox.peek(), Next::Message(LEN));
    inbox.take(LEN);
    assert_eq!(inbox.owed_bytes(), bytes as u64);
}
