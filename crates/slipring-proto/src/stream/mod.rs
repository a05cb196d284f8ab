//! The two ends of one direction of a channel: an [`Outbox`] at the sender, and an [`Inbox`] at the receiver.

mod inbox;
mod outbox;
#[cfg(test)]
mod tests;
mod window;

pub(crate) use inbox::SKIPPED;
pub use inbox::{Inbox, Next, Target, Unfinished};
pub use outbox::{Outbox, Piece};
