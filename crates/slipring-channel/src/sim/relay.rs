//! A TCP connection: two socket pairs, and bytes that cross between them in pieces of any length.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Weak;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::fstat;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::World;

/// It joins two processes of type `P`.
#[derive(Debug)]
pub(super) struct Relay<P> {
    inner: [UnixStream; 2],
    pub(super) processes: [Weak<P>; 2],
    /// The inodes of the two ends that the processes hold.
    ends: [u64; 2],
    /// Since when nothing has been able to cross.
    cut_since: Option<Instant>,
}

impl<P> Relay<P> {
    /// Returns it with the two ends.
    pub(super) fn new(processes: [Weak<P>; 2]) -> std::io::Result<(Self, [OwnedFd; 2])> {
        let ((near, a), (far, b)) = (UnixStream::pair()?, UnixStream::pair()?);
        let ends = [fstat(&near)?.st_ino, fstat(&far)?.st_ino];
        Ok((Self { inner: [a, b], processes, ends, cut_since: None }, [near.into(), far.into()]))
    }

    /// Since when the socket with this inode has had no answer, if it is one of the ends.
    pub(super) fn cut_since(&self, inode: u64) -> Option<Instant> {
        self.cut_since.filter(|_| self.ends.contains(&inode))
    }

    /// Which of `relays` have bytes to carry, or an end that has closed. One system call finds them all.
    pub(super) fn find_busy(relays: &[Self]) -> Vec<bool> {
        let sockets = relays.iter().flat_map(|relay| &relay.inner);
        let mut fds = Vec::from_iter(sockets.map(|socket| PollFd::new(socket, PollFlags::IN)));
        let has_failed = poll(&mut fds, Some(&Timespec::default())).is_err();
        fds.chunks(2)
            .map(|pair| has_failed || pair.iter().any(|fd| !fd.revents().is_empty()))
            .collect()
    }

    /// Returns whether bytes crossed, or `None` once the connection has ended.
    pub(super) fn step(
        &mut self,
        world: &World,
        is_busy: bool,
        is_isolated: fn(&P) -> bool,
    ) -> Option<bool> {
        if self.processes.iter().filter_map(Weak::upgrade).any(|process| is_isolated(&process)) {
            self.cut_since.get_or_insert(world.now());
            return Some(false);
        }
        self.cut_since = None;
        if !is_busy {
            return Some(false);
        }
        let mut moved = false;
        for (from, to) in [(&self.inner[0], &self.inner[1]), (&self.inner[1], &self.inner[0])] {
            let mut bytes = [std::mem::MaybeUninit::uninit(); 32 << 10];
            let len = if world.below(4) == 0 { 1 + world.below(100) } else { bytes.len() };
            let waiting = match recv(from, &mut bytes[..len], RecvFlags::DONTWAIT | RecvFlags::PEEK)
            {
                Err(Errno::AGAIN) => continue,
                Ok((_, 0)) | Err(_) => return None,
                Ok(((waiting, _), _)) => waiting,
            };
            let sent = match send(to, waiting, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => continue,
                // What the closed end had sent must still arrive.
                sent => sent.unwrap_or(waiting.len()),
            };
            moved |= recv(from, &mut waiting[..sent], RecvFlags::DONTWAIT).is_ok();
        }
        Some(moved)
    }
}
