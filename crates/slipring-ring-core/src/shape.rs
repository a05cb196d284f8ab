//! What the two ends of a ring have in common.

/// A ring's dimensions, in slots.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The length of the array: the paper's N.
    pub slots: u64,
    /// The longest message.
    pub longest: u64,
    /// The sender publishes its tail after this many: α.
    pub publish_every: u64,
    /// It transmits slots after this many, which is at most α: β.
    pub transmit_every: u64,
    /// The receiver pushes its head after this many: γ.
    pub release_every: u64,
    /// Whether a batch keeps growing while the last one's tail is on the wire.
    pub elastic: bool,
    /// The first value of every pointer.
    pub start: u64,
}

impl Shape {
    /// A ring for messages of one slot, with no batching.
    pub const fn new(slots: u64) -> Self {
        Self {
            slots,
            longest: 1,
            publish_every: 1,
            transmit_every: 1,
            release_every: 1,
            elastic: false,
            start: 0,
        }
    }
}

/// The peer's pointer went backwards, or further than it can.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the peer's pointer is outside the ring")]
pub struct BadPointer;
