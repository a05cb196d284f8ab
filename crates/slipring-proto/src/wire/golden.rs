//! The bytes of version 2, written out from `docs/wire-format.md`. No release may change them.

use super::frame::{COMPANION, Decoder, Frame, Hints, Introduction, PairId, Welcome};
use super::packet::{self, Item, PACKET_BYTES, Packet, Remote};
use super::{Acks, Label, Part};
use crate::memory::HeapBlock;
use hex_literal::hex;
use proptest::prelude::*;
use zerocopy::IntoBytes;

const PART: Part = Part { position: 0x0102, rest: 24, len: 4 };

fn acks() -> Acks {
    Acks { landed: 3.into(), released: 2.into(), limit: 0x0400.into(), wanted: 9.into() }
}

fn frames() -> [(Frame<'static>, &'static [u8]); 12] {
    let id = PairId { generation: 0x0107, path: 2 };
    let welcome = Welcome {
        context: 5.into(),
        channel: 6.into(),
        max_message_bytes: 0x0700.into(),
        acks: acks(),
        countersign: [0xcc; 32],
    };
    let hints = Hints { insists: true, ordinal: 3 };
    [
        (Frame::AckUntil(0x0102), &hex!("0000000000000000 00000000 080000 0c 0201000000000000")),
        (Frame::Data(PART, b"data"), &hex!("0201000000000000 18000000 040000 01 64617461")),
        (
            Frame::Acks(acks()),
            &hex!("0000000000000000 00000000 200000 02"
                  "0300000000000000 0200000000000000 0004000000000000 0900000000000000"),
        ),
        (Frame::Heartbeat, &hex!("0000000000000000 00000000 000000 03")),
        (
            Frame::Welcome(welcome),
            &hex!("0000000000000000 00000000 580000 04"
                  "0500000000000000 0600000000000000 0007000000000000"
                  "0300000000000000 0200000000000000 0004000000000000 0900000000000000"
                  "cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc"),
        ),
        (
            Frame::Offer { id, hints, token: [0xdd; 16], offer: b"qp" },
            &hex!("0000000000000000 00000000 190000 05"
                  "07010000 02 01 03 dddddddddddddddddddddddddddddddd 7170"),
        ),
        (Frame::Ready(id), &hex!("0000000000000000 00000000 050000 06 07010000 02")),
        (
            Frame::Down { id, reason: b"no" },
            &hex!("0000000000000000 00000000 070000 07 07010000 02 6e6f"),
        ),
        (Frame::Hold(true), &hex!("0000000000000000 00000000 010000 08 01")),
        (
            Frame::Goodbye { acks: acks(), reason: b"no" },
            &hex!("0000000000000000 00000000 220000 09"
                  "0300000000000000 0200000000000000 0004000000000000 0900000000000000 6e6f"),
        ),
        (Frame::Companion(true), &hex!("0000000000000000 00000000 010000 0a 01")),
        (Frame::Wake, &hex!("0000000000000000 00000000 000000 0b")),
    ]
}

fn items() -> [Item<'static>; 9] {
    let at = Remote { address: 0x0a0b, key: 0x0c0d };
    [
        Item::Inline(PART, b"data"),
        Item::InRing(PART, 0x40),
        Item::Fetch(PART, at),
        Item::Proof([0xdd; 16]),
        Item::WantRing(0x10_0000),
        Item::Ring(0x08_0000, at),
        Item::RingDone,
        Item::Stripe(Label { number: 9, start: 0x0100, part: PART }),
        Item::Taken(0x0e),
    ]
}

const PACKET: &[u8] = &hex!(
    "01000000 03000000 0300000000000000 0200000000000000 0004000000000000 0900000000000000"
    "0201000000000000 18000000 040000 01 64617461"
    "0201000000000000 18000000 040000 02 4000000000000000 0000000000000000"
    "0201000000000000 18000000 040000 03 0b0a000000000000 0d0c0000 00000000"
    "0000000000000000 00000000 000000 04 dddddddddddddddddddddddddddddddd"
    "0000000000000000 00000000 000010 05 0000000000000000 0000000000000000"
    "0000000000000000 00000000 000008 06 0b0a000000000000 0d0c0000 00000000"
    "0000000000000000 00000000 000000 07 0000000000000000 0000000000000000"
    "0201000000000000 18000000 040000 08 09000000 00000000 02000000 00000000"
    "0000000000000000 00000000 000000 09 0e00000000000000 0000000000000000"
);

#[test]
fn introduction() {
    let introduction = Introduction {
        context: 1.into(),
        max_message_bytes: 2.into(),
        limit: 3.into(),
        secret: [0xee; 16],
        server_context: 4.into(),
        server_channel: 5.into(),
        attempt: 6.into(),
        prompt_until: 7.into(),
    };
    let bytes = hex!(
        "0100000000000000 0200000000000000 0300000000000000 eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee"
        "0400000000000000 0500000000000000 0600000000000000 0700000000000000"
    );
    assert_eq!(introduction.as_bytes(), bytes);
}

#[test]
fn each_frame_of_a_channel_and_of_its_companion() {
    for (tag, added) in [(0, 0), (COMPANION, 128)] {
        for (frame, bytes) in frames() {
            let (mut expected, mut written) = (bytes.to_vec(), Vec::new());
            expected[15] += added;
            frame.encode(tag, &mut written);
            assert_eq!(written, expected, "{frame:?}");

            let (mut decoder, mut rest) = (Decoder::default(), &expected[..]);
            assert_eq!(decoder.next(&mut rest).unwrap(), Some(frame));
            assert_eq!((decoder.tagged, rest.len()), (added > 0, 0));
        }
    }
}

#[test]
fn packet_with_each_item() {
    let mut written = Packet::new(HeapBlock::new(vec![0; PACKET_BYTES]));
    items().into_iter().for_each(|item| written.push(item));
    written.finish((1, 3), acks());
    assert_eq!(written.block.to_vec(0, written.len), PACKET);

    let (header, mut rest) = packet::open(PACKET).unwrap();
    assert_eq!((header.number.get(), header.grant.get(), header.acks), (1, 3, acks()));
    assert_eq!(items().map(|_| Item::next(&mut rest).unwrap()), items());
}

/// `bytes` with a few changed, and perhaps cut short.
fn damaged(bytes: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let value = prop_oneof![0..12_u8, Just(0xff), any::<u8>()];
    let changes = prop::collection::vec((0..bytes.len(), value), 1..8);
    (changes, 0..2 * bytes.len()).prop_map(move |(changes, len)| {
        let mut bytes = bytes.clone();
        changes.into_iter().for_each(|(index, value)| bytes[index] = value);
        bytes.truncate(len);
        bytes
    })
}

/// What a decoder makes of a stream that arrives in pieces: its data by position, its other frames, and whether it fails.
fn decode(stream: &[u8], piece_bytes: usize) -> (Vec<(u64, u8)>, Vec<String>, bool) {
    let (mut decoder, mut pending) = (Decoder::default(), Vec::new());
    let (mut data, mut frames) = (Vec::new(), Vec::new());
    for piece in stream.chunks(piece_bytes) {
        pending.extend(piece);
        let mut rest = &pending[..];
        loop {
            match decoder.next(&mut rest) {
                Ok(Some(Frame::Data(part, bytes))) => {
                    data.extend((part.position..).zip(bytes.iter().copied()));
                }
                Ok(Some(frame)) => frames.push(format!("{frame:?}")),
                Ok(None) => break,
                Err(_) => return (data, frames, true),
            }
        }
        pending = rest.to_vec();
    }
    (data, frames, false)
}

proptest! {
    #[test]
    fn fuzz_frames_mean_the_same_however_they_are_cut(
        stream in damaged(frames().map(|(_, bytes)| bytes).concat()),
        piece_bytes in 1..40_usize,
    ) {
        prop_assert_eq!(decode(&stream, piece_bytes), decode(&stream, usize::MAX));
    }

    #[test]
    fn fuzz_items_stay_within_their_packet(bytes in damaged(PACKET.to_vec())) {
        let Ok((_, mut rest)) = packet::open(&bytes) else { return Ok(()) };
        let mut left = rest.len();
        while let Ok(item) = Item::next(&mut rest) {
            let body = if let Item::Inline(part, _) = item { part.len } else { 16 };
            left -= Part::HEADER + body;
            prop_assert_eq!(rest.len(), left);
        }
    }
}
