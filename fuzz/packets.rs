//! Whatever comes on a queue pair, its decoder does not panic, and comes to an end.
#![no_main]

use slipring_proto::wire::packet::{self, Item};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok((_, mut items)) = packet::open(bytes) else { return };
    while !items.is_empty() {
        let before = items.len();
        if Item::next(&mut items).is_err() {
            break;
        }
        assert!(items.len() < before);
    }
});
