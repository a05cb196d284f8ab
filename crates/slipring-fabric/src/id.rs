//! The names of a provider's queue pairs, regions and protection domains.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Error;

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
