//! Giving a [`View`] to a socket, with no copy on the way.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::View;

impl View<'_> {
    /// Sends `head` and then these bytes, as far as `socket` has room. Returns how many of both it took.
    #[doc(hidden)]
    pub fn send_behind(self, head: &[u8], socket: BorrowedFd<'_>) -> io::Result<usize> {
        let mut vectors = [(head.as_ptr(), head.len()), (self.as_ptr(), self.len())]
            .map(|(start, iov_len)| libc::iovec { iov_base: start.cast_mut().cast(), iov_len });
        // SAFETY: zeroes are a valid `msghdr`, with no address and no control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: both ranges are readable throughout the call, and the kernel only copies from them.
        let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &raw const message, flags) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }
}
