//! What a link's owner and borrower share: what waits to be said, to the peer and to the user.
//!
//! Two ends that both stopped reading because their answers had no room would wait for each other for ever. So an end
//! always reads, and what a peer can make it queue is bounded in other ways:
//!
//! - Orders, syncs and mirrors have limits on how many are unanswered. A peer that passes them is cut off.
//! - One message answers any number of closes.
//! - What was to be said about a queue pair is withdrawn when that is replaced.

use std::collections::VecDeque;
use std::time::Instant;

use super::allowance::Allowance;
use super::mapping::{Exports, Imports};
use super::toll::Toll;
use crate::memory::Budget;
use crate::remote::CompanionPath;
use crate::remote::queue::Piece;
use crate::remote::wire::{MAX_PIECES, MAX_TEXT_BYTES, Message, Order};
use crate::remote::{News, Stats};
use crate::{Channel, Error, Result};

/// The most that a peer may leave unanswered: its orders, a sync and a mirror.
const MAX_ANSWERS: usize = MAX_PIECES + 2;
/// An empty queue keeps room for this many notes.
const SPARE_NOTES: usize = 1024;

/// A message that waits for room. Its data is looked up only then.
#[derive(Debug)]
pub(super) enum Note {
    Say(Message),
    Text(Message, Vec<u8>),
    Order(Order, Piece),
    /// The answer to this order.
    Read(Order),
    /// The latest [`Message::Closed`].
    Closed,
}

impl Note {
    pub(super) fn text(message: Message, text: &[u8]) -> Self {
        Self::Text(message, text[..text.len().min(MAX_TEXT_BYTES)].into())
    }

    fn is_answer(&self) -> bool {
        matches!(
            self,
            Self::Read(_)
                | Self::Say(Message::Done(_) | Message::Synced | Message::MapAnswer { .. })
        )
    }
}

#[derive(Debug)]
pub(crate) struct Desk {
    pub(super) channel: Channel,
    /// The companion's paths. Our queue pairs go beside those that are sound.
    pub(super) paths: Vec<CompanionPath>,
    /// The companion's messages can take any of them.
    pub(super) striped: bool,
    /// One of those has failed, so the companion must show again which paths work.
    pub(super) doubts: bool,
    notes: VecDeque<Note>,
    allowance: Allowance,
    /// How many of the notes are answers, and how many are orders.
    answers: usize,
    pub(super) unsent_orders: usize,
    /// What [`Note::Closed`] stands for, and whether one is among the notes.
    closed_count: u64,
    closed_is_unsent: bool,
    pub(crate) news: VecDeque<News>,
    pub(crate) reports_news: bool,
    pub(super) has_fresh_news: bool,
    pub(super) exports: Exports,
    pub(super) imports: Imports,
    pub(super) toll: Toll,
    pub(super) stats: Stats,
    /// Some work was left for later, and no event will call for it.
    pub(super) again_at: Option<Instant>,
    /// Why the link has ended.
    pub(super) fate: Option<Error>,
}

impl Desk {
    pub(super) fn new(channel: Channel, toll: Toll) -> Self {
        let (notes, allowance, news, exports, imports, stats) = Default::default();
        Self {
            channel,
            paths: Vec::new(),
            striped: false,
            doubts: false,
            notes,
            allowance,
            answers: 0,
            unsent_orders: 0,
            closed_count: 0,
            closed_is_unsent: false,
            news,
            reports_news: false,
            has_fresh_news: false,
            exports,
            imports,
            toll,
            stats,
            again_at: None,
            fate: None,
        }
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        self.fate.clone().map_or(Ok(()), Err)
    }

    pub(super) fn say(&mut self, message: Message) {
        self.push(Note::Say(message));
    }

    pub(super) fn push(&mut self, note: Note) {
        if self.fate.is_none() {
            self.unsent_orders += usize::from(matches!(note, Note::Order(..)));
            self.answers += usize::from(note.is_answer());
            self.notes.push_back(note);
        }
    }

    /// Tells the peer that we have done with the first `count` grants that it closed.
    pub(super) fn say_closed(&mut self, count: u64) {
        if std::mem::replace(&mut self.closed_count, count) != count
            && !std::mem::replace(&mut self.closed_is_unsent, true)
        {
            self.push(Note::Closed);
        }
    }

    pub(super) fn closed_message(&self) -> Message {
        Message::Closed { count: self.closed_count }
    }

    /// Drops the unsent messages about queue pairs that are `outdated`. Returns whether there were any.
    pub(super) fn withdraw(&mut self, outdated: impl Fn(Message) -> bool) -> bool {
        let before = self.notes.len();
        self.notes.retain(|note| match note {
            Note::Say(message) | Note::Text(message, _) => !outdated(*message),
            _ => true,
        });
        self.notes.len() < before
    }

    /// Counts the notes against the budget.
    pub(super) fn account(&mut self, budget: &Budget) {
        if self.notes.is_empty() {
            self.notes.shrink_to(SPARE_NOTES);
        }
        self.allowance.count(self.notes.capacity() * size_of::<Note>(), budget);
    }

    pub(super) fn check_backlog(&self) -> Result<()> {
        let unread = Error::Protocol("it asks for answers and does not read them");
        (self.answers <= MAX_ANSWERS).then_some(()).ok_or(unread)
    }

    pub(crate) fn unsent(&self) -> usize {
        self.notes.len()
    }

    pub(super) fn next_note(&self) -> Option<&Note> {
        self.notes.front()
    }

    pub(super) fn pop_note(&mut self) {
        if let Some(note) = self.notes.pop_front() {
            self.answers -= usize::from(note.is_answer());
            self.closed_is_unsent &= !matches!(note, Note::Closed);
            self.unsent_orders -= usize::from(matches!(note, Note::Order(..)));
        }
    }

    pub(super) fn tell(&mut self, news: News) {
        self.has_fresh_news = true;
        if self.reports_news && self.news.back() != Some(&news) {
            self.news.push_back(news);
        }
    }

    pub(super) fn run_again(&mut self, time: Instant) {
        self.again_at = Some(self.again_at.map_or(time, |other| other.min(time)));
    }

    /// Notes why requests take a slower path.
    pub(super) fn explain(&mut self, reason: &str) {
        if self.stats.reason != reason {
            if self.stats.reason.is_empty() {
                tracing::warn!(reason, "remote memory takes a slower path");
            }
            self.stats.reason = reason.into();
        }
    }

    pub(super) fn close(&mut self, cause: Error) {
        (self.fate, self.notes) = (Some(cause), VecDeque::new());
        (self.exports, self.imports, self.allowance) = Default::default();
    }
}
