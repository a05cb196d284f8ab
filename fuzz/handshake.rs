//! Whatever the peer says, either end of a handshake comes to a result by its deadline, and does not panic.
#![no_main]

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use slipring_link::{Call, Meeting, Options};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((role, bytes)) = bytes.split_first() else { return };
    let ((ours, mut theirs), now) = (UnixStream::pair().unwrap(), Instant::now());
    theirs.write_all(&[b"SLIPRING", bytes].concat()).unwrap();
    // A simulated end dials no Unix socket that these bytes might name.
    let (socket, call) =
        ((ours.into(), ([127, 0, 0, 1], 1).into()), (role % 2 == 0).then(Call::default));
    let mut meeting = Meeting::simulated(socket, &Options::default(), call, (1, true), now);
    assert!((0..=10).any(|second| meeting.poll(now + Duration::from_secs(second)).is_some()));
});
