//! Two rings of records in shared memory, called logs, and the doorbell that wakes a reader.
//!
//! A writer never waits. Every request in flight has been promised a completion entry, so logs as deep as the
//! completion queue cannot overflow. A tenant that posts more than that loses its connection.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use slipring_fabric::{CACHE_LINE, Error, Memory, Placement, Result};
use slipring_ring_core::{ReceiveCore, SendCore, Shape, WakeRequests};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::socket::Socket;

/// The offset of the count of records ever written.
const TAIL: usize = 0;
/// The offset of the count of calls ever sent, so that a broker which spins need not ask the socket.
const CALLS: usize = 8;
/// The offset of this side's request to be woken.
const WAKE_REQUEST: usize = CACHE_LINE;
/// The offset of the count of records read from the other side's log, as it was last pushed.
const HEAD: usize = CACHE_LINE + 8;
const RECORDS: usize = 2 * CACHE_LINE;
/// Rings of the doorbell that are read in one go. The rest keep it readable.
const MAX_RINGS: usize = 16;

#[derive(Debug)]
pub(crate) struct Log<T> {
    memory: Memory,
    shape: Shape,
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
        let slots = Self::slots(completions) as u64;
        let shape = Shape { release_every: slots.div_ceil(16), ..Shape::new(slots) };
        Self { memory, shape, record: PhantomData }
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
    fn offset(index: u64) -> usize {
        RECORDS + index as usize * size_of::<T>()
    }
}

#[derive(Debug)]
pub(crate) struct Exchange<Out, In> {
    ours: Log<Out>,
    theirs: Log<In>,
    doorbell: Socket,
    sender: SendCore,
    receiver: ReceiveCore,
    wake_requests: WakeRequests,
    /// A record found no room, and is lost.
    overflowed: bool,
    calls: u64,
}

impl<Out: IntoBytes + Immutable, In: FromBytes> Exchange<Out, In> {
    pub(crate) fn new(ours: Log<Out>, theirs: Log<In>, doorbell: Socket) -> Self {
        let (sender, receiver) = (SendCore::new(ours.shape), ReceiveCore::new(theirs.shape));
        let wake_requests = WakeRequests::default();
        Self {
            ours,
            theirs,
            doorbell,
            sender,
            receiver,
            wake_requests,
            overflowed: false,
            calls: 0,
        }
    }

    /// Adds a record. If the log is full, [`backlog`](Self::backlog) fails from then on.
    #[inline]
    pub(crate) fn push(&mut self, record: Out) {
        if self.sender.room() == 0 && !self.find_room() {
            self.overflowed = true;
            return;
        }
        self.ours.memory.write(Log::<Out>::offset(self.sender.index()), record.as_bytes());
        self.sender.commit(1);
    }

    fn find_room(&mut self) -> bool {
        !self.overflowed
            && self.sender.set_head(self.theirs.memory.observe(HEAD)).is_ok()
            && self.sender.find_room() > 0
    }

    /// Shows what has been pushed, and wakes the other side if it sleeps.
    #[inline]
    pub(crate) fn publish(&mut self) {
        if self.sender.published() == self.sender.tail() {
            return;
        }
        let (ours, theirs) = (&self.ours.memory, &self.theirs.memory);
        let request = ours.publish_then_observe(TAIL, self.sender.flush(), theirs, WAKE_REQUEST);
        if self.wake_requests.answer(request) {
            // If this fails, the doorbell is readable already or the other side is gone.
            let _ = net::send(&self.doorbell, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
    }

    /// Looks for records. It returns zero only if none wait.
    #[inline]
    pub(crate) fn backlog(&mut self) -> Result<u64> {
        if self.overflowed {
            return Err(Error::Invalid("a log has overflowed, or its head is impossible"));
        }
        let tail = self.theirs.memory.observe(TAIL);
        self.receiver.set_tail(tail).map_err(|_| Error::Invalid("a log's tail is impossible"))?;
        Ok(self.receiver.find_readable())
    }

    /// The next of those that [`backlog`](Self::backlog) has found.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<In> {
        if self.receiver.readable() == 0 && self.receiver.find_readable() == 0 {
            return None;
        }
        let offset = Log::<In>::offset(self.receiver.index());
        let record = self.theirs.memory.view(offset, size_of::<In>()).read(0);
        // The writer never waits for room, so it needs no doorbell.
        if self.receiver.release(1) {
            self.ours.memory.publish(HEAD, self.receiver.push());
        }
        record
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
        let request = self.wake_requests.request();
        self.ours.memory.publish_then_observe(WAKE_REQUEST, request, &self.theirs.memory, TAIL);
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
