//! Asking the kernel how a TCP connection fares.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// If the kernel is repeating itself on `socket`, how long it has had no answer. A peer that merely does
/// not read still answers.
pub(crate) fn unanswered_for(socket: &impl AsFd) -> Option<Duration> {
    // SAFETY: the structure is plain integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the descriptor is open, and `info` has room for `len` bytes.
    let status = unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    };
    let repeats = status == 0 && info.tcpi_retransmits.max(info.tcpi_probes) > 1;
    repeats.then(|| Duration::from_millis(info.tcpi_last_ack_recv.into()))
}
