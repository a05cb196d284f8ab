//! A two-way byte stream in shared memory.
//!
//! Each side writes only its own memory: the bytes that it sends, and four words. Moving bytes
//! makes no system call unless the peer is asleep.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use slipring_fabric::{CACHE_LINE, Failure, Memory, Placement, Result};

use super::socket::Socket;
use crate::engine::Wire;

/// Bytes that this side has ever written.
const WRITTEN: usize = 0;
/// Nonzero once this side will write no more.
const CLOSED: usize = 8;
/// Bytes that this side has ever read.
const READ: usize = CACHE_LINE;
/// Goes up each time this side wants its doorbell rung.
const ASLEEP: usize = 2 * CACHE_LINE;
const DATA: usize = 3 * CACHE_LINE;

const TOTAL_BYTES: usize = 16 << 10;
const CAPACITY: usize = TOTAL_BYTES - DATA;

/// A pipe whose peer has our memory, and whose own we have yet to map.
#[derive(Debug)]
pub struct HalfPipe {
    socket: Socket,
    ours: Memory,
}

impl HalfPipe {
    pub(super) fn offer(socket: OwnedFd) -> Result<Self> {
        let socket = Socket::new(socket);
        Ok(Self { ours: socket.share(TOTAL_BYTES, Placement::default())?, socket })
    }

    /// Maps the peer's memory. The peer must already have its own half.
    pub fn finish(self) -> Result<Pipe> {
        let Self { mut socket, ours } = self;
        let theirs = socket.attach(TOTAL_BYTES)?;
        Ok(Pipe { socket, ours, theirs, written: 0, read: 0, naps: 0, rung_for: 0 })
    }
}

/// A connection to another process, for [`Shm::add`](crate::Engine::add).
#[derive(Debug)]
pub struct Pipe {
    socket: Socket,
    ours: Memory,
    theirs: Memory,
    written: u64,
    read: u64,
    naps: u64,
    /// The peer's nap for which we last rang.
    rung_for: u64,
}

impl Pipe {
    /// Gives an unused pipe's socket, our memory and the peer's to another protocol. Each memory is
    /// 16 KiB of zeros.
    pub fn into_parts(self) -> (Socket, Memory, Memory) {
        (self.socket, self.ours, self.theirs)
    }

    fn wake(&mut self, nap: u64) {
        if std::mem::replace(&mut self.rung_for, nap) != nap {
            self.socket.ring();
        }
    }
}

/// The bytes between two counts, one of which came from the peer.
fn backlog(written: u64, read: u64) -> Result<usize, Failure> {
    let bytes = written.wrapping_sub(read);
    if bytes <= CAPACITY as u64 { Ok(bytes as usize) } else { Err(Failure::Protocol) }
}

/// Where `len` bytes from `position` start, and how many of them come before the end.
fn locate(position: u64, len: usize) -> (usize, usize) {
    let start = (position % CAPACITY as u64) as usize;
    (DATA + start, len.min(CAPACITY - start))
}

impl Wire for Pipe {
    const SHARES_MEMORY: bool = true;

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        // In this order, so that the peer's last bytes are not missed.
        let ended = self.socket.has_hung_up() || self.theirs.observe(CLOSED) != 0;
        let len = backlog(self.theirs.observe(WRITTEN), self.read)?.min(buffer.len());
        if len == 0 {
            return if ended { Err(Failure::Disconnected) } else { Ok(0) };
        }
        let (start, first) = locate(self.read, len);
        self.theirs.view(start, first).copy_to(&mut buffer[..first]);
        self.theirs.view(DATA, len - first).copy_to(&mut buffer[first..len]);

        let before = self.read;
        self.read += len as u64;
        let written = self.ours.publish_then_observe(READ, self.read, &self.theirs, WRITTEN);
        if backlog(written, before) == Ok(CAPACITY) {
            self.wake(self.theirs.observe(ASLEEP));
        }
        Ok(len)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<usize, Failure> {
        let len = bytes.len().min(CAPACITY - backlog(self.written, self.theirs.observe(READ))?);
        if len > 0 {
            let (start, first) = locate(self.written, len);
            self.ours.write(start, &bytes[..first]);
            self.ours.write(DATA, &bytes[first..len]);
            self.written += len as u64;
            self.wake(self.ours.publish_then_observe(WRITTEN, self.written, &self.theirs, ASLEEP));
        }
        Ok(len)
    }

    fn close(&mut self) {
        self.ours.publish(CLOSED, 1);
        self.socket.hang_up();
    }

    fn inspect(&mut self) {
        self.socket.drain();
    }

    fn arm(&mut self) {
        self.naps += 1;
        // The poll that follows arming makes the load that matters; this is for the fence.
        self.ours.publish_then_observe(ASLEEP, self.naps, &self.theirs, WRITTEN);
    }

    fn share(&mut self, len: usize, placement: Placement) -> Result<Memory> {
        self.socket.share(len, placement)
    }

    fn attach(&mut self, len: usize) -> Result<Memory> {
        self.socket.attach(len)
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::{Admit, Invitation, Rendezvous};

    fn pipes() -> (Pipe, Pipe) {
        let invitation = Invitation(std::array::from_fn(|_| fastrand::u8(..)));
        let rendezvous = Rendezvous::open(invitation).unwrap();
        let mut forged = invitation;
        forged.0[31] ^= 1;
        let stranger = forged.dial(Admit::SameUser).unwrap();
        let guest = invitation.dial(Admit::SameUser).unwrap();
        let host = rendezvous.accept(Admit::SameUser).unwrap();
        assert!(stranger.finish().is_err(), "a wrong password must get no memory");
        (host.finish().unwrap(), guest.finish().unwrap())
    }

    #[test]
    fn impossible_count_from_the_peer_is_a_protocol_error() {
        let (mut honest, liar) = pipes();
        liar.ours.publish(WRITTEN, CAPACITY as u64 + 1);
        liar.ours.publish(READ, 1);
        assert_eq!(honest.read(&mut [0; 8]), Err(Failure::Protocol));
        assert_eq!(honest.write(b"x"), Err(Failure::Protocol));
    }

    #[test]
    fn reader_wakes_a_writer_that_sleeps_on_a_full_pipe() {
        let (mut writer, mut reader) = pipes();
        assert_eq!(writer.write(&[1; TOTAL_BYTES]), Ok(CAPACITY));
        writer.arm();
        assert_eq!(reader.read(&mut [0; 8]), Ok(8));
        assert_eq!(rustix::io::read(&writer, &mut [0; 8]), Ok(1));
    }

    #[test]
    fn last_bytes_of_a_dead_peer_come_before_its_death() {
        let (mut dying, mut reader) = pipes();
        dying.write(b"last").unwrap();
        drop(dying);
        reader.inspect();
        assert_eq!(reader.read(&mut [0; 8]), Ok(4));
        assert_eq!(reader.read(&mut [0; 8]), Err(Failure::Disconnected));
    }
}
