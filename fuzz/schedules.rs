//! Two connections under any order of sends, reads, timers and faults deliver each message once and in order.
#![no_main]

use std::time::Instant;

use slipring_proto::connection::pair::check_schedule;

libfuzzer_sys::fuzz_target!(|schedule: &[u8]| check_schedule(Instant::now(), schedule));
