//! Two logs in shared memory, and the doorbell that wakes a reader.
//!
//! A writer never waits. Every request in flight has been promised a completion entry, so logs as deep as the
//! completion queue cannot overflow. A tenant that posts more than that loses only its own.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use slipring_fabric::{CACHE_LINE, Error, Memory, Placement, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::socket::Socket;

/// The offset of the count of records ever written.
const TAIL: usize = 0;
/// The offset of the count of calls ever sent, so that a broker which spins need not ask the socket.
const CALLS: usize = 8;
/// The offset of the count of times that this side has prepared to sleep. The other side rings the doorbell once for
/// each new value.
const SLEEPS: usize = CACHE_LINE;
const RECORDS: usize = 2 * CACHE_LINE;
/// Rings of the doorbell that are read in one go. The rest keep it readable.
const MAX_RINGS: usize = 16;

#[derive(Debug)]
pub(crate) struct Log<T> {
    memory: Memory,
    slots: u64,
    /// Records that this side has written or read.
    count: u64,
    record: PhantomData<T>,
}

impl<T> Log<T> {
    /// Beside completions there are events that belong to no request.
    fn slots(completions: usize) -> usize {
        (2 * completions).next_power_of_two()
    }

    pub(crate) fn bytes(completions: usize) -> usize {
        RECORDS + Self::slots(completions) * size_of::<T>()
    }

    fn over(memory: Memory, completions: usize) -> Self {
        Self { memory, slots: Self::slots(completions) as u64, count: 0, record: PhantomData }
    }

    pub(crate) fn create(completions: usize) -> Result<(Self, OwnedFd)> {
        let (memory, file) = Memory::shared(Self::bytes(completions), Placement::default())?;
        Ok((Self::over(memory, completions), file))
    }

    pub(crate) fn attach(file: impl AsFd, completions: usize) -> Result<Self> {
        Memory::attach_lazily(file, Self::bytes(completions))
            .map(|memory| Self::over(memory, completions))
    }

    #[inline]
    fn advance(&mut self) -> usize {
        self.count += 1;
        RECORDS + ((self.count - 1) & (self.slots - 1)) as usize * size_of::<T>()
    }
}

#[derive(Debug)]
pub(crate) struct Exchange<Out, In> {
    ours: Log<Out>,
    theirs: Log<In>,
    doorbell: Socket,
    published: u64,
    /// The other side's tail, as it was last read.
    cached_tail: u64,
    calls: u64,
    sleeps: u64,
    /// The other side's count of sleeps when we last rang its doorbell.
    last_woken_sleep: u64,
}

impl<Out: IntoBytes + Immutable, In: FromBytes> Exchange<Out, In> {
    pub(crate) fn new(ours: Log<Out>, theirs: Log<In>, doorbell: Socket) -> Self {
        Self {
            ours,
            theirs,
            doorbell,
            published: 0,
            cached_tail: 0,
            calls: 0,
            sleeps: 0,
            last_woken_sleep: 0,
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, record: Out) {
        let offset = self.ours.advance();
        self.ours.memory.write(offset, record.as_bytes());
    }

    /// Shows what has been pushed, and wakes the other side if it sleeps.
    #[inline]
    pub(crate) fn publish(&mut self) {
        if self.published == self.ours.count {
            return;
        }
        self.published = self.ours.count;
        let sleep = self.ours.memory.publish_then_observe(
            TAIL,
            self.published,
            &self.theirs.memory,
            SLEEPS,
        );
        if sleep != self.last_woken_sleep {
            self.last_woken_sleep = sleep;
            // If this fails, the doorbell is readable already or the other side is gone.
            let _ = net::send(&self.doorbell, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
    }

    /// Reads the other side's tail, and returns how many records wait.
    #[inline]
    pub(crate) fn backlog(&mut self) -> Result<u64> {
        self.cached_tail = self.theirs.memory.observe(TAIL);
        let backlog = self.cached_tail.wrapping_sub(self.theirs.count);
        if backlog > self.theirs.slots {
            self.cached_tail = self.theirs.count;
            return Err(Error::Invalid("a log's tail is impossible"));
        }
        Ok(backlog)
    }

    /// The next of those that [`backlog`](Self::backlog) has found.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<In> {
        let offset = (self.theirs.count != self.cached_tail).then(|| self.theirs.advance())?;
        self.theirs.memory.view(offset, size_of::<In>()).read(0)
    }

    pub(crate) fn announce_call(&mut self) {
        self.calls += 1;
        self.ours.memory.publish(CALLS, self.calls);
    }

    /// Whether the other side has announced a call since this was last asked.
    #[inline]
    pub(crate) fn is_called(&mut self) -> bool {
        let calls = self.theirs.memory.observe(CALLS);
        let is_new = calls != self.calls;
        self.calls = calls;
        is_new
    }

    /// Asks the other side to ring the doorbell when it next publishes. Look at the backlog after this and before
    /// sleeping, since earlier records ring nothing.
    pub(crate) fn prepare_to_sleep(&mut self) {
        self.sleeps += 1;
        self.ours.memory.publish_then_observe(SLEEPS, self.sleeps, &self.theirs.memory, TAIL);
    }

    /// Empties the doorbell. Returns whether the other side is still there.
    pub(crate) fn drain_doorbell(&self) -> bool {
        for _ in 0..MAX_RINGS {
            match net::recv(&self.doorbell, &mut [0], RecvFlags::DONTWAIT) {
                Ok((1.., _)) => {}
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok(_) | Err(_) => return false,
            }
        }
        true
    }

    pub(crate) fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    #[cfg(test)]
    pub(crate) fn memory(&self) -> &Memory {
        &self.ours.memory
    }
}
