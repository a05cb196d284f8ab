//! What goes into a queue pair, and what comes out.

use crate::{Failure, QueueId, RegionId};

bitflags::bitflags! {
    /// What an adapter may do to a region, beyond reading it for local work.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, READs and atomics may land here. Remote writes and atomics imply it.
        const LOCAL_WRITE = 1;
        /// A peer may WRITE.
        const REMOTE_WRITE = 1 << 1;
        /// A peer may READ.
        const REMOTE_READ = 1 << 2;
        /// A peer may use atomics.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound to it.
        const BIND = 1 << 4;
        /// WRITEs may land in any order. Never set this on memory that is polled.
        const RELAXED_ORDER = 1 << 5;
    }
}

impl Access {
    /// Whether the adapter may change the region.
    pub fn writes(self) -> bool {
        self.intersects(Self::LOCAL_WRITE | Self::REMOTE_WRITE | Self::REMOTE_ATOMIC)
    }
}

/// Bytes in a local region.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Local {
    /// The region.
    pub region: RegionId,
    /// Where the bytes start in it.
    pub offset: usize,
    /// How many there are.
    pub len: usize,
}

/// A place in a peer's region.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Remote {
    /// The region's key.
    pub key: u32,
    /// The address, as the peer's adapter counts it.
    pub address: u64,
}

impl Remote {
    /// The place `offset` bytes further on. The peer's adapter checks the bounds.
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

/// An operation on a reliable queue pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// Copies the local bytes to the peer's memory. The peer is not told.
    Write(Remote),
    /// A WRITE that also consumes a receive, and reports this value there.
    WriteImmediate(Remote, u32),
    /// Copies the peer's memory to the local bytes.
    Read(Remote),
    /// Copies the local bytes into the peer's oldest posted receive.
    Send,
    /// A SEND that also reports this value.
    SendImmediate(u32),
    /// Adds to an aligned 64-bit word. The old value lands in the 8 local bytes.
    FetchAdd(Remote, u64),
    /// Replaces an aligned 64-bit word if it matches. The old value lands in the 8 local bytes.
    CompareSwap {
        /// The word.
        at: Remote,
        /// The value that it must hold.
        expect: u64,
        /// The value that replaces it.
        swap: u64,
    },
}

impl Op {
    /// Whether the peer answers with data: a READ or an atomic.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read(_)) || self.is_atomic()
    }

    /// Whether this is one of the two atomics.
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd(..) | Self::CompareSwap { .. })
    }

    /// The immediate data, if there is any.
    pub fn immediate(self) -> Option<u32> {
        match self {
            Self::WriteImmediate(_, value) | Self::SendImmediate(value) => Some(value),
            _ => None,
        }
    }

    /// The place in the peer's memory, unless this is a SEND.
    pub fn remote(self) -> Option<Remote> {
        match self {
            Self::Write(at)
            | Self::WriteImmediate(at, _)
            | Self::Read(at)
            | Self::FetchAdd(at, _)
            | Self::CompareSwap { at, .. } => Some(at),
            Self::Send | Self::SendImmediate(_) => None,
        }
    }
}

/// One work request.
///
/// Its local bytes belong to the queue until it, or a later request on that queue, completes.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    /// What to do.
    pub op: Op,
    /// The source or destination. `None` moves no bytes.
    pub local: Option<Local>,
    /// In a READ or WRITE, so many further ranges of the same region follow those bytes. They are posted beside it.
    pub more_ranges: u8,
    /// Comes back in the request's [`Event`].
    pub token: u64,
    /// Whether success is reported. Failure always is.
    pub signaled: bool,
    /// Whether to wait for earlier READs and atomics, which it could otherwise overtake.
    pub fenced: bool,
}

impl Work {
    /// A request whose success is not reported.
    pub fn new(op: Op, local: impl Into<Option<Local>>) -> Self {
        Self { op, local: local.into(), more_ranges: 0, token: 0, signaled: false, fenced: false }
    }

    /// Asks for [`Event::Completed`] with this token.
    #[must_use]
    pub fn signaled(self, token: u64) -> Self {
        Self { token, signaled: true, ..self }
    }

    /// The bytes that it moves, without those of further ranges.
    pub fn byte_count(&self) -> usize {
        self.local.map_or(0, |local| local.len)
    }
}

/// Something that happened on a queue pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// A signaled request succeeded, and so did all before it. Their local bytes are free.
    ///
    /// This does not mean that the peer's program has seen anything.
    Completed {
        /// The queue pair.
        queue: QueueId,
        /// The request's token.
        token: u64,
    },
    /// A posted receive was consumed. Everything that the peer wrote earlier has landed.
    Received {
        /// The queue pair.
        queue: QueueId,
        /// The receive's token.
        token: u64,
        /// The length of the SEND or WRITE.
        len: usize,
        /// Its immediate data.
        immediate: Option<u32>,
    },
    /// A request or receive failed, and the queue pair with it.
    ///
    /// A failed WRITE may have landed wholly, partly or not at all.
    Failed {
        /// The queue pair.
        queue: QueueId,
        /// The token of the request or receive.
        token: u64,
        /// What went wrong.
        cause: Failure,
    },
    /// The queue pair failed for a reason that belongs to no request.
    Broken {
        /// The queue pair.
        queue: QueueId,
        /// What went wrong.
        cause: Failure,
    },
}

impl Event {
    /// The queue pair that it happened on.
    pub fn queue(&self) -> QueueId {
        match *self {
            Self::Completed { queue, .. }
            | Self::Received { queue, .. }
            | Self::Failed { queue, .. }
            | Self::Broken { queue, .. } => queue,
        }
    }
}

/// How much work a queue pair holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Depths {
    /// Requests whose completion has not been polled.
    pub send: usize,
    /// Posted receives.
    pub receive: usize,
}
