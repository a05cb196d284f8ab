//! A two-way byte stream in shared memory.
//!
//! Each side writes only its own memory: the bytes that it sends, and four words. Each direction
//! is a ring whose slots are single bytes. Moving them makes no system call unless the peer is asleep.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use slipring_fabric::{CACHE_LINE, Failure, Memory, Placement, Result};
use slipring_ring_core::{ReceiveCore, SendCore, Shape, WakeRequests};

use super::socket::Socket;
use crate::engine::Wire;

/// Bytes that this side has ever written.
const TAIL: usize = 0;
/// Nonzero once this side will write no more.
const CLOSED: usize = 8;
/// Bytes that this side has ever read, as it last pushed them.
const HEAD: usize = CACHE_LINE;
/// This side's request to be woken.
const WAKE_REQUEST: usize = 2 * CACHE_LINE;
const DATA: usize = 3 * CACHE_LINE;

const TOTAL_BYTES: usize = 16 << 10;
const CAPACITY: usize = TOTAL_BYTES - DATA;
const SHAPE: Shape = Shape { release_every: CAPACITY as u64 / 4, ..Shape::new(CAPACITY as u64) };

/// A pipe whose peer has our memory, and whose own we have yet to map.
#[derive(Debug)]
pub struct HalfPipe {
    socket: Socket,
    ours: Memory,
}

impl HalfPipe {
    pub(super) fn offer(socket: OwnedFd) -> Result<Self> {
        let socket = Socket::new(socket);
        Ok(Self { ours: socket.pass(Memory::shared_sparse(TOTAL_BYTES)?)?, socket })
    }

    /// Maps the peer's memory. The peer must already have its own half.
    pub fn finish(self) -> Result<Pipe> {
        let pipe = self.finish_sparse()?;
        pipe.ours.fill_holes()?;
        pipe.theirs.fill_holes().map(|()| pipe)
    }

    /// Like [`finish`](Self::finish), for a protocol that takes the [parts](Pipe::into_parts) and fills their holes when it needs them.
    #[doc(hidden)]
    pub fn finish_sparse(self) -> Result<Pipe> {
        let Self { mut socket, ours } = self;
        let theirs = Memory::attach_sparse(socket.take_file()?, TOTAL_BYTES)?;
        Ok(Pipe::from_parts(socket, ours, theirs))
    }
}

/// A connection to another process, for [`Shm::add`](crate::Engine::add).
#[derive(Debug)]
pub struct Pipe {
    socket: Socket,
    ours: Memory,
    theirs: Memory,
    sender: SendCore,
    receiver: ReceiveCore,
    wake_requests: WakeRequests,
}

impl Pipe {
    /// Gives an unused pipe's socket, our memory and the peer's to another protocol. Each memory is
    /// 16 KiB of zeros.
    pub fn into_parts(self) -> (Socket, Memory, Memory) {
        (self.socket, self.ours, self.theirs)
    }

    /// The reverse of [`into_parts`](Self::into_parts). Each end must have zeroed its own memory.
    pub fn from_parts(socket: Socket, ours: Memory, theirs: Memory) -> Self {
        Self {
            socket,
            ours,
            theirs,
            sender: SendCore::new(SHAPE),
            receiver: ReceiveCore::new(SHAPE),
            wake_requests: WakeRequests::default(),
        }
    }

    /// Stores one of our pointers, and wakes the peer if it has asked for that.
    fn publish(&mut self, offset: usize, pointer: u64) {
        let request = self.ours.publish_then_observe(offset, pointer, &self.theirs, WAKE_REQUEST);
        if self.wake_requests.answer(request) {
            self.socket.ring();
        }
    }
}

impl Wire for Pipe {
    const SHARES_MEMORY: bool = true;

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        // In this order, so that the peer's last bytes are not missed.
        let ended = self.socket.has_hung_up() || self.theirs.observe(CLOSED) != 0;
        self.receiver.set_tail(self.theirs.observe(TAIL)).map_err(|_| Failure::Protocol)?;
        let (mut done, mut head_is_due) = (0, false);
        while let len @ 1.. = (self.receiver.find_readable() as usize).min(buffer.len() - done) {
            let bytes = self.theirs.view(DATA + self.receiver.index() as usize, len);
            bytes.copy_to(&mut buffer[done..][..len]);
            head_is_due = self.receiver.release(len as u64);
            done += len;
        }
        if head_is_due {
            let head = self.receiver.push();
            self.publish(HEAD, head);
        }
        if done == 0 && ended { Err(Failure::Disconnected) } else { Ok(done) }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<usize, Failure> {
        self.sender.set_head(self.theirs.observe(HEAD)).map_err(|_| Failure::Protocol)?;
        let mut done = 0;
        while let len @ 1.. = (self.sender.find_room() as usize).min(bytes.len() - done) {
            self.ours.write(DATA + self.sender.index() as usize, &bytes[done..][..len]);
            self.sender.commit(len as u64);
            done += len;
        }
        if done > 0 {
            let tail = self.sender.flush();
            self.publish(TAIL, tail);
        }
        Ok(done)
    }

    fn close(&mut self) {
        self.ours.publish(CLOSED, 1);
        self.socket.hang_up();
    }

    fn inspect(&mut self) {
        self.socket.drain();
    }

    fn arm(&mut self) {
        let request = self.wake_requests.request();
        // The poll that follows arming makes the load that matters; this is for the fence.
        self.ours.publish_then_observe(WAKE_REQUEST, request, &self.theirs, TAIL);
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
        liar.ours.publish(TAIL, CAPACITY as u64 + 1);
        liar.ours.publish(HEAD, 1);
        assert_eq!(honest.read(&mut [0; 8]), Err(Failure::Protocol));
        assert_eq!(honest.write(b"x"), Err(Failure::Protocol));
    }

    #[test]
    fn reader_wakes_a_writer_that_sleeps_on_a_full_pipe() {
        let (mut writer, mut reader) = pipes();
        assert_eq!(writer.write(&[1; TOTAL_BYTES]), Ok(CAPACITY));
        writer.arm();
        assert_eq!(reader.read(&mut [0; CAPACITY / 4]), Ok(CAPACITY / 4));
        assert_eq!(rustix::io::read(&writer, &mut [0; 8]), Ok(1));
        assert_eq!(writer.write(&[1; TOTAL_BYTES]), Ok(CAPACITY / 4));
    }

    #[test]
    fn bytes_cross_the_end_of_the_ring_in_one_call() {
        let (mut writer, mut reader) = pipes();
        let (mut sent, mut received) = ([0; CAPACITY * 2 / 3], [0; CAPACITY]);
        for _ in 0..5 {
            fastrand::fill(&mut sent);
            assert_eq!(writer.write(&sent), Ok(sent.len()));
            assert_eq!(reader.read(&mut received), Ok(sent.len()));
            assert_eq!(received[..sent.len()], sent);
        }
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
