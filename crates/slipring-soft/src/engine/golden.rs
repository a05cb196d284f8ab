//! The bytes of version 1, written out from `docs/wire-format.md`. No release may change them.

use hex_literal::hex;
use proptest::prelude::*;
use slipring_fabric::{Failure, Op, Remote};

use super::frame::Frame;

#[test]
#[rustfmt::skip]
fn each_frame() {
    let at = Remote { key: 0x0102, address: 0x0304 };
    let request = |op, signaled| Frame::Request { op, len: 8, signaled };
    let refusal = |cause| Frame::Refusal { number: 5, cause };
    let swap = Op::CompareSwap { at, expect: 5, swap: 6 };
    for (frame, bytes) in [
        (request(Op::Write(at), true),              hex!("01 01 000000000000 08000000 02010000 0403000000000000 0000000000000000 0000000000000000")),
        (request(Op::WriteImmediate(at, 5), false), hex!("02 00 000000000000 08000000 02010000 0403000000000000 0500000000000000 0000000000000000")),
        (request(Op::Read(at), false),              hex!("03 00 000000000000 08000000 02010000 0403000000000000 0000000000000000 0000000000000000")),
        (request(Op::Send, false),                  hex!("04 00 000000000000 08000000 00000000 0000000000000000 0000000000000000 0000000000000000")),
        (request(Op::SendImmediate(5), false),      hex!("05 00 000000000000 08000000 00000000 0000000000000000 0500000000000000 0000000000000000")),
        (request(Op::FetchAdd(at, 5), false),       hex!("06 00 000000000000 08000000 02010000 0403000000000000 0500000000000000 0000000000000000")),
        (request(swap, false),                      hex!("07 00 000000000000 08000000 02010000 0403000000000000 0500000000000000 0600000000000000")),
        (Frame::Answer { number: 5, len: 8, old: 6 }, hex!("08 00 000000000000 08000000 00000000 0000000000000000 0500000000000000 0600000000000000")),
        (refusal(Failure::RemoteAccess),            hex!("09 00 000000000000 00000000 00000000 0000000000000000 0500000000000000 0000000000000000")),
        (refusal(Failure::InvalidRequest),          hex!("09 00 000000000000 00000000 00000000 0000000000000000 0500000000000000 0100000000000000")),
        (refusal(Failure::ReceiverNotReady),        hex!("09 00 000000000000 00000000 00000000 0000000000000000 0500000000000000 0200000000000000")),
        (refusal(Failure::Protocol),                hex!("09 00 000000000000 00000000 00000000 0000000000000000 0500000000000000 0300000000000000")),
    ] {
        assert_eq!(frame.encode(), bytes, "{frame:?}");
        assert_eq!(Frame::decode(bytes), Ok(frame));
    }
}

proptest! {
    #[test]
    fn fuzz_header_is_refused_or_survives_a_round_trip(kind in 0..12_u8, mut bytes: [u8; 40]) {
        bytes[0] = kind;
        let decoded = Frame::decode(bytes);
        prop_assert_eq!(decoded.is_ok(), (1..=9).contains(&kind));
        if let Ok(frame) = decoded {
            prop_assert_eq!(Frame::decode(frame.encode()), decoded);
        }
    }
}
