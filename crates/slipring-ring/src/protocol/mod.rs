//! Runs the ring's core over a wire, with no I/O and no memory access of its own.
//!
//! `slipring-ring-core` has the pointers and the batching. An [`Exchange`] carries their low bits to
//! the other end, and each end's driver joins the two.
#![forbid(unsafe_code)]

mod exchange;
#[cfg(test)]
mod model;
mod receive;
mod send;
mod word;

pub(crate) use exchange::{Exchange, Routes};
pub(crate) use receive::ReceiveDriver;
pub(crate) use send::{Goal, SendDriver};
pub(crate) use slipring_ring_core::Shape;
pub(crate) use word::seal;

use crate::Result;

/// A notice has 23 bits for a pointer, which must tell apart more than a lap.
pub(crate) const MAX_SLOTS: usize = 1 << 22;

/// How a pointer reaches the other end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    /// The other end loads it from shared memory.
    Direct,
    /// It is written into the other end's memory.
    Write,
    /// It arrives as a completion.
    Notice,
    /// The other end READs it.
    Pull,
}

/// Something for the wire to do. Operations reach the peer in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// Marks this slot as the start of padding, at once.
    Pad { index: u64 },
    /// Copies slots to the same place at the receiver.
    Slots { index: u64, count: u64 },
    /// Writes our pointer. If `settles` is given, it comes back as an event on completion.
    Pointer { word: u64, settles: Option<u64> },
    /// Gives the peer an event, which wakes it.
    Notice { value: u32, settles: Option<u64> },
    /// A notice that settles only once it has reached the peer's side.
    Farewell { value: u32, settles: u64 },
    /// Writes our request to be woken. In shared memory it is visible at once.
    Request { word: u64 },
    /// Reads the word that the peer last exposed.
    Fetch,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    Notice(u32),
    Fetched(u64),
    Settled(u64),
}

/// One end's way to the other.
pub(crate) trait Wire {
    fn queue(&mut self, op: Op);

    /// Posts what is queued, as far as there is room. Returns whether nothing is left.
    fn submit(&mut self) -> Result<bool>;

    /// Whether something is queued but not posted.
    fn is_backlogged(&self) -> bool;

    /// Whether something is posted, but cannot leave unless this end goes on polling.
    fn has_unsent(&self) -> bool;

    fn next_event(&mut self) -> Result<Option<Event>>;

    /// The peer's pointer as it stands in memory.
    fn peer_word(&self) -> u64;

    /// Stores our pointer where the peer can load or fetch it, and then loads the peer's request.
    fn expose(&mut self, word: u64) -> u64;
}

/// Checks the order of the two ends' pointers, as the wire has carried them.
#[cfg(test)]
pub(crate) fn assert_pointer_order(sender: &SendDriver, receiver: &ReceiveDriver, slots: u64) {
    let (local_head, published) = (sender.exchange.peer, sender.exchange.queued);
    let (synced_head, local_tail) = (receiver.exchange.queued, receiver.exchange.peer);
    let (esc_tail, tail) = (sender.esc_tail, sender.core.tail());
    let order = [local_head, synced_head, receiver.core.head(), local_tail, published, tail];
    assert!(order.is_sorted() && tail <= local_head + slots, "pointers out of order: {order:?}");
    assert!([published, esc_tail, tail].is_sorted(), "published what was not transmitted");
}
