//! The bytes of version 2, written out from `docs/wire-format.md`. No release may change them.

use std::time::Duration;

use bytes::Bytes;
use hex_literal::hex;
use proptest::prelude::*;

use super::bulk::wire::{CallTable, Carried, Landing, decode_reply, encode_reply};
use super::wire::{self, Header, Hello, Kind, Offer, Times};
use super::{Error, ErrorKind};
use crate::remote::Grant;

#[test]
fn header_of_each_kind() {
    use Kind::*;
    let kinds = [
        Hello, Call, Reply, Begin, Item, End, Failure, Cancel, Credit, GoAway, Ask, Times, Offer,
        Accept, BulkCall, UploadCall, Data,
    ];
    for (kind, number) in kinds.into_iter().zip(1..) {
        let bytes = [0x02, 0x01, 0, 0, 0x04, 0x03, number, 1];
        assert_eq!(Header { len: 0x0102, id: 0x0304, kind, more: true }.encode(), bytes);
        let Header { len, id, kind: read, more } = Header::decode(bytes).unwrap();
        assert_eq!((len, id, read, more), (0x0102, 0x0304, kind, true));
    }
}

#[test]
fn hello() {
    let bytes = hex!("0e000000 0000 01 00 53525043 0200 0200 0001 00000004");
    assert_eq!(Hello { max_calls: 256, max_message_bytes: 64 << 20 }.frame(), bytes);
    let hello = Hello::decode(&[&bytes[8..], b"from a later version"].concat()).unwrap();
    assert_eq!((hello.max_calls, hello.max_message_bytes), (256, 64 << 20));
}

#[test]
fn call() {
    for (timeout, prefix) in [
        (Some(Duration::from_millis(1)), hex!("e803000000000000 03")),
        (None, hex!("ffffffffffffffff 03")),
    ] {
        assert_eq!(wire::encode_call(timeout, 3), prefix);
        let call = wire::decode_call([&prefix[..], b"getkey"].concat().into());
        assert_eq!(call, Some((timeout, "get".into(), "key".into())));
    }
}

#[test]
fn times() {
    let bytes = hex!(
        "0100000000000000 0200000000000000 0300000000000000 0400000000000000 0500000000000000"
    );
    let times = Times::decode(&bytes).unwrap();
    let Times { sent, arrived, started, finished, departed } = times;
    assert_eq!([sent, arrived, started, finished, departed], [1, 2, 3, 4, 5]);
    assert_eq!(times.encode().as_flattened(), &bytes[..32]);
}

#[test]
fn failure_of_each_kind() {
    for (error, bytes) in [
        (Error::new(0x0107, "no"), hex!("00 02 07010000 6e6f")),
        (Error::after(ErrorKind::Panicked, "no"), hex!("01 00 00000000 6e6f")),
        (Error::before(ErrorKind::UnknownMethod, "no"), hex!("02 01 00000000 6e6f")),
        (Error::before(ErrorKind::Encoding, "no"), hex!("03 01 00000000 6e6f")),
        (Error::after(ErrorKind::TooLong, "no"), hex!("04 00 00000000 6e6f")),
        (Error::after(ErrorKind::TimedOut, "no"), hex!("05 00 00000000 6e6f")),
    ] {
        assert_eq!(wire::encode_failure(&error)[..], bytes);
        let facts = |e: &Error| (e.kind(), e.code(), e.may_have_run(), e.to_string());
        assert_eq!(facts(&wire::decode_failure(&bytes).unwrap()), facts(&error));
    }
}

#[test]
fn offer() {
    let (offer, bytes) = (Offer { len: 0x0403_0201, is_blocking: true }, hex!("01020304 01"));
    assert_eq!((offer.encode(), Offer::decode(&bytes)), (bytes, Some(offer)));
}

#[test]
fn tables_of_a_bulk_call_and_its_reply() {
    let mut grant = [0; 32];
    grant[8] = 9;
    let attachments = vec![Carried::Inline("ab".into()), Carried::Lent(Grant::from_bytes(grant))];
    for (landing, start) in [
        (Landing::Inline { capacity: 5 }, hex!("00 0500000000000000").to_vec()),
        (
            Landing::Lent { grant: Grant::from_bytes(grant), wants_notices: true },
            [&[2][..], &grant].concat(),
        ),
    ] {
        let table = CallTable { landing, attachments: attachments.clone() };
        let mut bytes =
            Bytes::from([&start[..], &hex!("0200 00 02000000 6162 01"), &grant, b"body"].concat());
        assert_eq!(table.encode(b"body"), bytes);
        assert_eq!((CallTable::decode(&mut bytes), bytes), (Some(table), "body".into()));
    }
    let mut reply = Bytes::from_static(&hex!("aa ff 0100000000000000 0100"));
    assert_eq!(encode_reply(vec![0xaa], &[0xff], &[1]), reply);
    assert_eq!((decode_reply(&mut reply), reply.len()), (Some(vec![1]), 2));
}

#[test]
fn typed_value() {
    #[derive(serde::Serialize)]
    struct Point {
        x: Result<(), ()>,
    }
    let value = (300_u32, "key", Some(true), vec![7_u8, 8], Point { x: Ok(()) });
    let bytes = hex!(
        "14 06 2c010000 10 03000000 6b6579 13 03 11 02000000 0708 16 17 01 78 18 02 4f6b 01 00 00"
    );
    assert_eq!(super::codec::encode(&value).unwrap()[..], bytes);
}

proptest! {
    #[test]
    fn fuzz_bodies_are_refused_or_read_whole(
        bytes in prop::collection::vec(prop_oneof![0..16_u8, any::<u8>()], 0..48),
    ) {
        if let Some((&prefix, header)) = bytes.first_chunk().and_then(|b| Some(b).zip(Header::decode(*b))) {
            prop_assert_eq!(header.encode(), prefix);
        }
        if let Some((_, name, body)) = wire::decode_call(Bytes::from(bytes.clone())) {
            prop_assert!(std::str::from_utf8(&name).is_ok());
            prop_assert_eq!(9 + name.len() + body.len(), bytes.len());
        }
        let mut rest = Bytes::from(bytes.clone());
        if let Some(table) = CallTable::decode(&mut rest) {
            prop_assert_eq!(table.encode(&rest).len(), bytes.len());
        }
        let mut rest = Bytes::from(bytes.clone());
        if let Some(lens) = decode_reply(&mut rest) {
            prop_assert_eq!(&encode_reply(Vec::new(), &rest, &lens)[..], &bytes[..]);
        }
        prop_assert_eq!(Times::decode(&bytes).is_some(), bytes.len() == 40);
        prop_assert_eq!(wire::decode_failure(&bytes).is_some(), bytes.len() >= 6);
        let hello = Hello::decode(&[b"SRPC", &bytes[..]].concat());
        prop_assert!(hello.is_err() || bytes.len() >= 10);
    }
}
