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

#[test]
fn only_the_next_whole_message_that_fits_is_read_directly() {
    let (mut inbox, mut pool) = (Inbox::new(100), HeapPool::default());
    inbox.take_acks(1 << 20);
    let record = |len: u32| [&u64::from(len).to_le_bytes()[..], b"abc\0\0\0\0\0"].concat();
    let (bytes, part) = (record(3), Part { position: 0, rest: 16, len: 16 });
    assert_eq!(inbox.read_directly(part, &bytes, 2), None);
    for other in [Part { position: 16, ..part }, Part { rest: 32, ..part }] {
        assert_eq!(inbox.read_directly(other, &bytes, 100), None);
    }
    for len in [0, 9, u32::MAX] {
        assert_eq!(inbox.read_directly(part, &record(len), usize::MAX), None);
    }
    assert_eq!(inbox.read_directly(part, &bytes, 3), Some(&b"abc"[..]));
    assert_eq!(
        (inbox.read_directly(part, &bytes, 3), inbox.unread_bytes(), inbox.owed_bytes()),
        (None, 0, 16)
    );

    inbox.copy(Part { position: 16, ..part }, &bytes, &mut pool).unwrap();
    assert_eq!(inbox.read_directly(Part { position: 32, ..part }, &bytes, 3), None);
    assert_eq!(inbox.peek(), Next::Message(3));
}
