//! A header of remote memory is refused, or means the same when it has been encoded again.
#![no_main]

use slipring_proto::remote::{HEADER_BYTES, Message};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&header, payload)) = bytes.split_first_chunk::<HEADER_BYTES>() else { return };
    if let Ok(message) = Message::decode(header, payload.len()) {
        assert_eq!(Message::decode(message.encode(), payload.len()).ok(), Some(message));
    }
});
