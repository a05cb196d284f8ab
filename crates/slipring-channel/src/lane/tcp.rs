//! What the kernel knows of a TCP connection, and what it can do for one while its process is paused.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use slipring_proto::connection::TcpState;

/// As much as Linux's defaults let a sender have on its way.
const RECEIVE_BYTES: libc::c_int = 4 << 20;

/// How a connection fares. It says nothing of a socket that is not TCP.
pub(crate) fn tcp_state(socket: impl AsFd) -> TcpState {
    // SAFETY: the structure is plain integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the descriptor is open, and `info` has room for `len` bytes.
    let status = unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    };
    if status != 0 {
        return TcpState::default();
    }
    let repeats = info.tcpi_retransmits.max(info.tcpi_probes) > 1;
    let knows_room = len as usize > offset_of!(libc::tcp_info, tcpi_snd_wnd);
    TcpState {
        unanswered_for: repeats.then(|| Duration::from_millis(info.tcpi_last_ack_recv.into())),
        has_unsent: info.tcpi_notsent_bytes > 0,
        is_acknowledged: info.tcpi_notsent_bytes == 0 && info.tcpi_unacked == 0,
        room: knows_room.then_some(info.tcpi_snd_wnd as usize),
    }
}

/// Lets our kernel take a peer's last bytes while this process is paused.
///
/// The peer's kernel cannot keep them after it has exited: our first acknowledgement would reset the connection. Asking
/// to be woken only for so many bytes makes Linux widen the receive buffer for good. Unlike `SO_RCVBUF`, that is not
/// capped at a few hundred kilobytes and leaves the kernel's own tuning on. It takes no memory until bytes wait there.
pub(crate) fn widen_receive_buffer(socket: impl AsFd) {
    for bytes in [RECEIVE_BYTES, 1] {
        let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(&bytes) as libc::socklen_t);
        // SAFETY: the descriptor is open, and the value is `len` bytes long. If it fails, nothing changes.
        unsafe {
            libc::setsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_RCVLOWAT,
                (&raw const bytes).cast(),
                len,
            )
        };
    }
}
