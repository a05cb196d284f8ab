//! One-sided access to a peer's memory: who may touch which bytes, and when they are safe to use again.
//!
//! Each end of a channel has an [`Owner`] for the memory that it lends, a [`Borrower`] for its requests on the peer's,
//! and one [`SendQueue`] for the messages of both. The caller carries those to the peer once and in order, and gives each
//! [`Message`] that arrives to the `handle_` method of the same name.
//!
//! | Word | Meaning |
//! |---|---|
//! | grant | Memory that is lent to the peer, with rights. |
//! | request | What the user asks of a grant: a read, a write, an atomic or a notice. |
//! | piece | Contiguous bytes of a request, which travel together. |
//! | operation | A piece that travels as a message, for the owner's processor to carry out. |
//! | key | What lets the borrower's adapter reach a grant through one queue pair, with no operation. |
//!
//! Both state machines hold the caller's handles to memory, and never look inside them. They give a handle back only when
//! nothing that the peer does can touch its bytes any more.

mod allowance;
mod borrower;
#[cfg(test)]
mod golden;
mod grant;
mod merge;
mod news;
mod owner;
mod refusal;
mod request;
mod send_queue;
#[cfg(test)]
mod tests;
mod wire;

pub use borrower::{Admission, Borrower, Failure, Finished, GrantKeys, Grants, Requests, Window};
pub use grant::{Grant, Rights};
pub use merge::{Batch, Run, RunLimits};
pub use news::{News, NewsQueue};
pub use owner::{KeyOutcome, KeyTask, Owner};
pub use refusal::Refusal;
pub use request::{Action, Location, Piece, Span, Ticket};
pub use send_queue::{SendQueue, Unsent};
pub use wire::{
    FLUSH_BYTES, HEADER_BYTES, Key, MALFORMED, MAX_MESSAGE_BYTES, MAX_MIRROR_BYTES,
    MAX_QUEUE_PAIRS, Message, MirrorOffer, Operation, PIECE_BYTES, QueuePairId,
};
