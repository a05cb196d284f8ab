//! The messages that wait for room, and the bounds on how many a peer can cause.
//!
//! Two ends that both stopped reading because their answers had no room would wait for each other for ever. So an end
//! always reads, and what a peer can make it queue is bounded in other ways:
//!
//! - Operations, syncs and mirrors have limits on how many are unanswered. A peer that passes them is cut off.
//! - One message answers any number of closes.
//! - Messages about a queue pair are withdrawn when that is replaced.

use std::collections::VecDeque;

use super::allowance::Allowance;
use super::request::Piece;
use super::wire::{MAX_PIECES, MAX_TEXT_BYTES, Message, Operation};
use crate::memory::Budget;
use crate::{Error, Result};

/// The most that a peer may leave unanswered: its operations, a sync and a mirror.
const MAX_ANSWERS: usize = MAX_PIECES + 2;
/// An empty queue keeps room for this many messages.
const SPARE_CAPACITY: usize = 1024;

/// A message that waits for room. The user's bytes are looked up only when there is some, so they are copied once.
#[derive(Debug)]
pub enum Unsent {
    /// This message, followed by an offer, a reason or nothing.
    Message(Message, Box<[u8]>),
    /// The operation for this piece. A write's bytes follow, from its [buffer](super::Borrower::buffer).
    Operation(Piece),
    /// The answer to this read. Its bytes follow, if it still has a [target](super::Owner::target).
    ReadAnswer(Operation),
}

impl Unsent {
    fn is_answer(&self) -> bool {
        matches!(
            self,
            Self::ReadAnswer(_)
                | Self::Message(Message::Done(_) | Message::Synced | Message::MapAnswer { .. }, _)
        )
    }
}

/// One end's unsent messages, oldest first.
#[derive(Debug, Default)]
pub struct SendQueue {
    unsent: VecDeque<Unsent>,
    allowance: Allowance,
    /// How many of them are answers, and how many are operations.
    answers: usize,
    operations: usize,
    /// The count for the next [`Message::Closed`], and whether one is in the queue.
    closed_count: u64,
    has_closed: bool,
}

impl SendQueue {
    /// Queues a message that nothing follows.
    #[inline]
    pub fn push(&mut self, message: Message) {
        self.push_unsent(Unsent::Message(message, Box::default()));
    }

    /// Queues a message with an offer or a reason, which is cut to the length that the peer accepts.
    pub fn push_with_text(&mut self, message: Message, text: &[u8]) {
        self.push_unsent(Unsent::Message(message, text[..text.len().min(MAX_TEXT_BYTES)].into()));
    }

    #[inline]
    pub(super) fn push_unsent(&mut self, unsent: Unsent) {
        self.operations += usize::from(matches!(unsent, Unsent::Operation(_)));
        self.answers += usize::from(unsent.is_answer());
        self.unsent.push_back(unsent);
    }

    /// Tells the peer that we have done with the first `count` grants that it closed.
    pub(super) fn push_closed(&mut self, count: u64) {
        if count != self.closed_count && !self.has_closed {
            self.has_closed = true;
            self.push(Message::Closed { count });
        }
        self.closed_count = count;
    }

    /// Drops the unsent messages about queue pairs that are `outdated`. Returns whether there were any.
    pub fn withdraw(&mut self, outdated: impl Fn(Message) -> bool) -> bool {
        let before = self.unsent.len();
        self.unsent
            .retain(|unsent| !matches!(unsent, Unsent::Message(message, _) if outdated(*message)));
        self.unsent.len() < before
    }

    /// The message to send next.
    #[inline]
    pub fn front(&mut self) -> Option<&Unsent> {
        let front = self.unsent.front_mut()?;
        if let Unsent::Message(Message::Closed { count }, _) = front {
            *count = self.closed_count;
        }
        Some(front)
    }

    /// Removes the [front](Self::front), which has been sent.
    #[inline]
    pub fn pop(&mut self) {
        let Some(sent) = self.unsent.pop_front() else { return };
        self.answers -= usize::from(sent.is_answer());
        match sent {
            Unsent::Operation(_) => self.operations -= 1,
            Unsent::Message(Message::Closed { .. }, _) => self.has_closed = false,
            _ => {}
        }
    }

    /// Whether everything has been sent.
    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.unsent.len()
    }

    pub(super) fn operations(&self) -> usize {
        self.operations
    }

    /// Fails if the peer has asked for more answers than it may. Call it after each message that arrives.
    #[inline]
    pub fn check_backlog(&self) -> Result<()> {
        if self.answers > MAX_ANSWERS {
            return Err(Error::Protocol("it asks for answers and does not read them"));
        }
        Ok(())
    }

    /// Counts the queue against the budget.
    pub fn account(&mut self, budget: &Budget) {
        if self.unsent.is_empty() {
            self.unsent.shrink_to(SPARE_CAPACITY);
        }
        self.allowance.count(self.unsent.capacity() * size_of::<Unsent>(), budget);
    }
}
