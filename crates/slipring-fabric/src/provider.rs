use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::{Access, Error, Event, Local, Memory, Placement, Remote, Result, Work};

slotmap::new_key_type! {
/// Names a queue pair of one provider. The name of a destroyed one is not given out again.
pub struct QueueId;
}

/// Names a region. No two in a process have the same name, so one provider cannot mistake another's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RegionId(u64);

impl RegionId {
    /// A name that has not been used.
    pub fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Names a protection domain. A region's key and bytes serve only the queue pairs of its own.
///
/// No two added ones in a process have the same name, even after a removal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProtectionDomainId(u64);

impl ProtectionDomainId {
    /// The one that every provider starts with. It cannot be removed.
    pub const FIRST: Self = Self(0);

    /// The most shared receives that an added one holds. An adapter pins 32 to 64 KiB for a queue of that many.
    pub const MAX_SHARED_RECEIVES: usize = 1023;

    /// The error for a name that a provider does not have.
    pub const UNKNOWN: Error =
        Error::Invalid("the protection domain has been removed, or is another provider's");

    /// A name that has not been used.
    pub fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The name as a number, for a broker.
    pub fn number(self) -> u64 {
        self.0
    }

    /// How many shared receives it holds, on a provider whose first protection domain holds `first_depth`.
    pub fn shared_receive_depth(self, first_depth: usize) -> usize {
        if self == Self::FIRST { first_depth } else { first_depth.min(Self::MAX_SHARED_RECEIVES) }
    }
}

/// What a provider can do.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// A peer can map our memory: see [`Provider::share`].
    pub direct_mapping: bool,
    /// A WRITE lands only after all earlier ones on its queue pair. Its own bytes have no order.
    pub ordered_placement: bool,
    /// A WRITE or SEND completes only once the peer's adapter has it. On iWARP it completes when
    /// TCP takes the bytes, and only a READ behind it shows that it arrived.
    pub acknowledged: bool,
    /// WRITE and SEND can carry immediate data.
    pub immediate_data: bool,
    /// The two atomics work.
    pub atomics: bool,
    /// It has memory windows: see [`Provider::bind`].
    pub memory_windows: bool,
    /// A window's key reaches all of its region. Soft-RoCE does not check the bounds.
    pub windows_overreach: bool,
    /// A peer's work proceeds only while this side polls, and all of it wakes [`Provider::fd`].
    pub polled_target: bool,
    /// The local destination of a READ needs [`Access::REMOTE_WRITE`], as on iWARP.
    pub read_needs_remote_write: bool,
    /// A READ of several packets can be reported as a success with bytes missing, just before its queue
    /// pair fails. Soft-RoCE does that when packets are lost. A [`Domain`](crate::Domain) makes up for it.
    pub reads_end_early: bool,
    /// The kernel does its work in software, so spinning without yielding can hold that up.
    pub needs_cpu: bool,
    /// A region can have [`Access::REMOTE_READ`].
    pub remote_reads: bool,
    /// Another process drives the adapter. So it registers only [`Memory::lendable`] and
    /// [`Memory::lendable_read_only`], and a receive that replaces a consumed one is sure to be in place only once a later request has left.
    pub relayed: bool,
    /// Sources up to this long are copied into the request, which saves the adapter a fetch.
    pub inline_bytes: usize,
    /// The longest request.
    pub max_message_bytes: usize,
    /// The largest region.
    pub max_region_bytes: usize,
    /// How many completions can wait to be polled.
    pub completion_depth: usize,
    /// The NUMA node of the adapter.
    pub numa_node: Option<u32>,
}

impl Capabilities {
    /// A provider with nothing optional.
    pub fn new(completion_depth: usize) -> Self {
        Self {
            direct_mapping: false,
            ordered_placement: false,
            acknowledged: false,
            immediate_data: false,
            atomics: false,
            memory_windows: false,
            windows_overreach: false,
            polled_target: false,
            read_needs_remote_write: false,
            reads_end_early: false,
            needs_cpu: false,
            remote_reads: true,
            relayed: false,
            inline_bytes: 0,
            max_message_bytes: 1 << 30,
            max_region_bytes: usize::MAX,
            completion_depth,
            numa_node: None,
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

const NO_WINDOWS: Error = Error::Invalid("this provider has no memory windows");

/// A list of requests that was not wholly accepted.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{error} (after {accepted} accepted requests)")]
pub struct Refused {
    /// The requests before the refused one. They are in flight.
    pub accepted: usize,
    /// Why the next was refused.
    pub error: Error,
}

/// An adapter, real or imitated: one completion queue, one or more protection domains, many queue pairs.
///
/// This is the raw interface, with the sharp edges of verbs. Unsignaled work holds its slot until a
/// later completion is polled, the completion queue can overrun, and events for a destroyed queue
/// pair may still appear. A [`Domain`](crate::Domain) deals with all that. Misuse may break a queue
/// pair, but never memory safety: a provider holds each [`Memory`] for as long as it can touch it.
///
/// Each provider has its own way to make a queue pair.
pub trait Provider: Send {
    /// What this provider can do.
    fn capabilities(&self) -> &Capabilities;

    /// Adds an empty protection domain, which shares the completion queue and the descriptor with the others.
    fn add_protection_domain(&mut self) -> Result<ProtectionDomainId> {
        Err(Error::Invalid("this provider has only one protection domain"))
    }

    /// Removes an added protection domain, with its queue pairs, regions and shared receives. No peer can then reach
    /// its memory. Its events may still appear, until [`poll`](Self::poll) next finds nothing.
    fn remove_protection_domain(&mut self, _id: ProtectionDomainId) {}

    /// The protection domain that a queue pair was made in.
    fn protection_domain_of(&self, _queue: QueueId) -> ProtectionDomainId {
        ProtectionDomainId::FIRST
    }

    /// Lets work in the first protection domain use `memory`. Returns its name, and its first byte as a peer
    /// addresses it.
    fn register(&mut self, memory: &Memory, access: Access) -> Result<(RegionId, Remote)>;

    /// Like [`register`](Self::register), in any protection domain.
    fn register_in(
        &mut self,
        id: ProtectionDomainId,
        memory: &Memory,
        access: Access,
    ) -> Result<(RegionId, Remote)> {
        if id != ProtectionDomainId::FIRST {
            return Err(ProtectionDomainId::UNKNOWN);
        }
        self.register(memory, access)
    }

    /// Revokes a region. Once this succeeds, no peer can reach the memory.
    fn deregister(&mut self, region: RegionId) -> Result<()>;

    /// Posts a signaled request that opens `range` to the peer of `queue` alone. Its region needs
    /// [`Access::BIND`]. The returned place works from the request's completion, until it is unbound or the
    /// queue pair ends.
    fn bind(
        &mut self,
        _queue: QueueId,
        _range: Local,
        _access: Access,
        _token: u64,
    ) -> Result<Remote> {
        Err(NO_WINDOWS)
    }

    /// Posts a signaled request that revokes a key from [`bind`](Self::bind). A later one may have that key.
    fn unbind(&mut self, _queue: QueueId, _key: u32, _token: u64) -> Result<()> {
        Err(NO_WINDOWS)
    }

    /// Posts `works` in order, behind one doorbell.
    fn post(&mut self, queue: QueueId, works: &[Work]) -> Result<(), Refused>;

    /// Posts a buffer for one SEND or immediate from the peer.
    fn post_receive(&mut self, queue: QueueId, buffer: Local, token: u64) -> Result<()>;

    /// Destroys a queue pair, which gives back every buffer that it held.
    fn destroy(&mut self, queue: QueueId);

    /// Like [`destroy`](Self::destroy), but the provider may keep the queue pair for another
    /// connection. Both ends must have finished with it.
    fn recycle(&mut self, queue: QueueId) {
        self.destroy(queue);
    }

    /// Posts a buffer for any queue pair of the buffer's protection domain that was made with no receives of its own.
    ///
    /// Its event comes even if that queue pair has been destroyed. But a queue pair that ends in the
    /// middle of a SEND may take one buffer with it.
    fn post_shared_receive(&mut self, _buffer: Local, _token: u64) -> Result<()> {
        Err(Error::Invalid("this provider has no shared receive queue"))
    }

    /// Makes progress, and returns the next event. An error means that the whole provider failed.
    fn poll(&mut self) -> Result<Option<Event>>;

    /// Looks for trouble that only a system call can reveal. [`poll`](Self::poll) reports it.
    fn inspect(&mut self) -> Result<()>;

    /// Inspects, clears [`fd`](Self::fd), and asks that the next event make it readable.
    ///
    /// Earlier events do not count, so poll until empty after this and before sleeping.
    fn arm(&mut self) -> Result<()>;

    /// The descriptor to sleep on. It may become readable for nothing.
    fn fd(&self) -> BorrowedFd<'_>;

    /// The time, if it runs on a simulation's clock.
    fn virtual_time(&self) -> Option<Instant> {
        None
    }

    /// Whether posted work still needs this side to poll before it can leave.
    fn has_unsent(&self, _queue: QueueId) -> bool {
        false
    }

    /// Makes memory that only this side can write, and sends it to the peer of `queue`.
    fn share(&mut self, _queue: QueueId, _len: usize, _placement: Placement) -> Result<Memory> {
        Err(Error::Invalid("this provider cannot share memory"))
    }

    /// Maps, read-only, the next memory that the peer has already shared. It must be `len` long.
    fn attach(&mut self, _queue: QueueId, _len: usize) -> Result<Memory> {
        Err(Error::Invalid("this provider cannot share memory"))
    }
}
