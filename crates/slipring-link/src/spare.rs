//! Pipes that channels have finished with, for the next between the same two processes.
//!
//! Making one costs several times as much as the rest of a connection. So after a clean close each end keeps its own for a
//! moment. A client names the oldest that it has, and the server takes that if it has it too.
//!
//! An end can still read messages where the peer wrote them after its channel has closed. So neither writes beyond the
//! pipe's [words](WORD_BYTES) until the other has said that nothing of its own uses the memory any more.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use slipring_fabric::{Memory, PerProcess, lock};
use slipring_soft::shm::{Invitation, Pipe, Socket};

/// The start of a pipe's memory, which a peer reads only while its channel is open.
pub const WORD_BYTES: usize = 256;
/// Each takes a descriptor.
const MAX_SPARES: usize = 64;
const KEEP_FOR: Duration = Duration::from_secs(1);

/// What both ends call a pipe. Nobody else knows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PipeName(pub(crate) [u8; 16]);

impl PipeName {
    /// The password with which it was made.
    pub(crate) fn of(invitation: Invitation) -> Self {
        Self(*invitation.0.last_chunk().expect("an invitation has 32 bytes"))
    }
}

/// One end of a pipe that no channel has.
#[derive(Debug)]
pub struct SparePipe {
    name: PipeName,
    pairing: u128,
    dialed: Option<SocketAddr>,
    socket: Socket,
    ours: Memory,
    theirs: Memory,
    /// Beyond these, ours is still zeros.
    written_bytes: usize,
    since: Instant,
}

/// The oldest come first.
fn spares() -> MutexGuard<'static, VecDeque<SparePipe>> {
    static SPARES: PerProcess<Mutex<VecDeque<SparePipe>>> = PerProcess::new();
    lock(SPARES.get())
}

impl SparePipe {
    /// Keeps the parts of a pipe, whose channel both ends have closed. A client says which address it has `dialed`.
    pub fn keep(
        name: PipeName,
        pairing: u128,
        dialed: Option<SocketAddr>,
        (socket, ours, theirs): (Socket, Memory, Memory),
        written_bytes: usize,
    ) {
        let mut spares = spares();
        let oldest = if spares.len() == MAX_SPARES { spares.pop_front() } else { None };
        spares.push_back(Self {
            name,
            pairing,
            dialed,
            socket,
            ours,
            theirs,
            written_bytes,
            since: Instant::now(),
        });
        drop((spares, oldest));
    }

    /// Frees those that have not been wanted. Call it about once a second.
    pub fn free_unused() {
        let mut spares = spares();
        let count = spares.partition_point(|spare| spare.since.elapsed() >= KEEP_FOR);
        let unused = Vec::from_iter(spares.drain(..count));
        drop((spares, unused));
    }

    fn take(is_wanted: impl Fn(&Self) -> bool) -> Option<Self> {
        let mut spares = spares();
        let is_free = |spare: &Self| spare.ours.is_unique() && spare.theirs.is_unique();
        let index = spares.iter().position(|spare| is_wanted(spare) && is_free(spare))?;
        // The peer reads the words as soon as it has agreed.
        spares.remove(index).inspect(|spare| spare.clear(0..WORD_BYTES))
    }

    /// For a client that calls `address`.
    pub(crate) fn take_for(address: SocketAddr) -> Option<Self> {
        Self::take(|spare| spare.dialed == Some(address))
    }

    /// For a server whose client has named one.
    pub(crate) fn take_named(name: PipeName, pairing: u128) -> Option<Self> {
        Self::take(|spare| spare.dialed.is_none() && spare.pairing == pairing && spare.name == name)
    }

    pub(crate) fn name(&self) -> PipeName {
        self.name
    }

    fn clear(&self, bytes: Range<usize>) {
        bytes.step_by(WORD_BYTES).for_each(|offset| self.ours.write(offset, &[0; WORD_BYTES]));
    }

    /// Makes it as good as new, once both ends have agreed, unless its peer is another than the one with this `pairing`.
    pub(crate) fn reopen(self, pairing: u128) -> Option<(Pipe, PipeName)> {
        self.clear(WORD_BYTES..self.written_bytes);
        (pairing == self.pairing)
            .then(|| (Pipe::from_parts(self.socket, self.ours, self.theirs), self.name))
    }
}
