//! What a request asks for, and the pieces that it is cut into.

use super::grant::Rights;

slotmap::new_key_type! {
    /// Names a request on one channel, until it is completed or abandoned.
    pub struct Ticket;
}

/// One entry of a scatter list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// Where the bytes start in our memory.
    pub local: usize,
    /// Where they start in the grant.
    pub remote: u64,
    /// How many there are.
    pub len: usize,
}

/// Where some of the caller's memory lies.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Location {
    /// Names the allocation that it is a part of. One work request can cover neighbours in the same store.
    pub store: u64,
    /// The number of bytes.
    pub len: usize,
    /// It is a device's memory, which only an adapter can reach.
    pub on_device: bool,
    /// Other bytes of the store lie between its parts, so no key can cover it.
    pub is_scattered: bool,
}

/// What a request does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Copies bytes from the grant.
    Read,
    /// Copies bytes to the grant.
    Write,
    /// Adds this to a word.
    FetchAdd(u64),
    /// If a word holds the first value, replaces it by the second.
    CompareSwap(u64, u64),
    /// Gives the owner this value, once all earlier requests on the grant have landed.
    Notify(u64),
}

impl Action {
    pub(super) fn needs(self) -> Rights {
        match self {
            Self::Read => Rights::READ,
            Self::Write => Rights::WRITE,
            Self::FetchAdd(_) | Self::CompareSwap(..) => Rights::ATOMIC,
            Self::Notify(_) => Rights::empty(),
        }
    }

    /// Whether it is a read or a write.
    #[inline]
    pub fn is_transfer(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }

    /// Whether it changes one word atomically.
    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd(_) | Self::CompareSwap(..))
    }

    pub(super) fn is_notice(self) -> bool {
        matches!(self, Self::Notify(_))
    }

    /// What an atomic leaves in a word that held `old`.
    pub fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd(add) => old.wrapping_add(add),
            Self::CompareSwap(expect, swap) if old == expect => swap,
            _ => old,
        }
    }
}

/// Bytes of a request that are contiguous in the grant.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    /// Its request.
    pub ticket: Ticket,
    /// The id of its grant.
    pub grant: u64,
    /// What its request does.
    pub action: Action,
    /// Where it starts in the grant.
    pub remote: u64,
    /// The number of bytes.
    pub len: usize,
    /// Where it starts in its request's buffer.
    pub local: usize,
    /// The [store](Location::store) of that buffer.
    pub store: u64,
    /// Where it starts in that store. It means nothing until the caller sets it, for a piece that lies together there and joins a
    /// [`Batch`](super::Batch).
    pub in_store: usize,
    /// Our side is a device's memory.
    pub on_device: bool,
}
