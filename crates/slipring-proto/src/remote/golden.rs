//! The words of version 2, written out from `docs/wire-format.md`. No release may change them.

use super::{Action, Grant, Key, Message, MirrorOffer, Operation, QueuePairId, Refusal, Rights};

fn bytes_of<const N: usize>(words: [u64; N]) -> Vec<u8> {
    words.map(u64::to_le_bytes).concat()
}

#[test]
fn grant() {
    for (rights, word) in
        [(Rights::READ, 1), (Rights::WRITE, 2), (Rights::ATOMIC, 4), (Rights::ADAPTER_ATOMIC, 12)]
    {
        let grant = Grant { incarnation: 51, id: 52, len: 53, rights: rights.bits() };
        assert_eq!(grant.to_bytes()[..], bytes_of([51, 52, 53, word]));
        assert_eq!(serde_json::to_value(grant).unwrap(), serde_json::json!(grant.to_bytes()));
        assert_eq!(Grant::from_bytes(grant.to_bytes()), grant);
    }
}

#[test]
fn each_message() {
    let (id, pair) = (51, QueuePairId { index: 7, generation: 53 });
    let operation =
        |action, offset, len| Message::Operation(Operation { action, grant: id, offset, len });
    let refused = |refusal| Message::Done(Err(refusal));
    let key = Key { address: 63, rkey: 62, atomics: false };
    for (message, words) in [
        (Message::Hello { incarnation: 55 }, [1, 55, 0, 0, 0, 0]),
        (Message::Open(Grant { incarnation: 0, id, len: 56, rights: 3 }), [2, 51, 56, 3, 0, 0]),
        (Message::Close(id), [3, 51, 0, 0, 0, 0]),
        (Message::Closed { count: 51 }, [4, 51, 0, 0, 0, 0]),
        (Message::Sync, [5, 0, 0, 0, 0, 0]),
        (Message::Synced, [6, 0, 0, 0, 0, 0]),
        (operation(Action::Read, 57, 58), [7, 51, 57, 58, 0, 0]),
        (operation(Action::Write, 57, 58), [8, 51, 57, 58, 0, 0]),
        (operation(Action::FetchAdd(59), 57, 8), [9, 51, 57, 59, 0, 0]),
        (operation(Action::CompareSwap(59, 60), 57, 8), [10, 51, 57, 59, 60, 0]),
        (operation(Action::Notify(59), 0, 0), [11, 51, 59, 0, 0, 0]),
        (Message::Done(Ok(59)), [12, 0, 59, 0, 0, 0]),
        (refused(Refusal::Revoked), [12, 1, 0, 0, 0, 0]),
        (refused(Refusal::OutOfRange), [12, 2, 0, 0, 0, 0]),
        (refused(Refusal::Forbidden), [12, 3, 0, 0, 0, 0]),
        (refused(Refusal::Misaligned), [12, 4, 0, 0, 0, 0]),
        (refused(Refusal::Unreachable), [12, 5, 0, 0, 0, 0]),
        (refused(Refusal::TooMany), [12, 6, 0, 0, 0, 0]),
        (
            Message::Map(MirrorOffer { grant: id, offset: 54, len: 56, serial: 52 }),
            [13, 51, 54, 56, 52, 0],
        ),
        (Message::MapAnswer { mapped: true }, [14, 1, 0, 0, 0, 0]),
        (Message::Offer(pair, 61), [16, 7, 53, 61, 0, 0]),
        (Message::Answer(pair, None), [17, 7, 53, 0, 0, 0]),
        (Message::Answer(pair, Some(key)), [17, 7, 53, 1, 63, 62]),
        (Message::Down(pair), [18, 7, 53, 0, 0, 0]),
        (Message::Gone(pair), [19, 7, 53, 0, 0, 0]),
        (Message::Key(id, pair, Key { atomics: true, ..key }), [20, 7, 53, 51, 63, (1 << 32) + 62]),
        (Message::NoKey(id), [21, 51, 0, 0, 0, 0]),
    ] {
        assert_eq!(message.encode()[..], bytes_of(words), "{message:?}");
        assert_eq!(Message::decode(message.encode(), 0).unwrap(), message);
    }
}
