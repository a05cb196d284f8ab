//! Whatever comes on its socket, a connection does not panic, and holds no more than it may.
#![no_main]

use std::time::Instant;

use slipring_proto::connection::pair::check_peers_bytes;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| check_peers_bytes(Instant::now(), bytes));
