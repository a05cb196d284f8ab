//! Who is at the other end of a control socket.

use std::io;
use std::os::unix::net::UnixStream;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

/// What a user namespace shows for every user that it does not map.
const UNMAPPED: u32 = 65534;

#[derive(Debug, Clone, Copy)]
pub(super) struct Peer {
    /// There is none for a process outside our PID namespace, which rustix's own call cannot express.
    pub(super) pid: Option<u32>,
    user: u32,
}

impl Peer {
    pub(super) fn of(stream: &UnixStream) -> io::Result<Self> {
        let peer = getsockopt(stream, PeerCredentials)?;
        Ok(Self { pid: peer.pid().try_into().ok().filter(|&pid| pid > 0), user: peer.uid() })
    }

    /// Whether it is root, or our own user.
    pub(super) fn is_trusted(self) -> bool {
        let maps_everyone = || {
            let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
            map.split_whitespace().eq(["0", "0", "4294967295"])
        };
        let is_ours = self.user == rustix::process::geteuid().as_raw();
        self.user == 0 || is_ours && (self.user != UNMAPPED || maps_everyone())
    }
}
