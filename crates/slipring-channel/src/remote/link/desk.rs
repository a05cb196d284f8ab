//! What a link's owner and borrower share: what waits to be said, to the peer and to the user.

use std::collections::VecDeque;
use std::time::Instant;

use super::mapping::Maps;
use super::toll::Toll;
use crate::connection::Beside;
use crate::remote::queue::Piece;
use crate::remote::wire::{MAX_TEXT_BYTES, Message, Order};
use crate::remote::{News, Stats};
use crate::{Channel, Error, Result};

/// More answers than an honest peer can leave unread.
const MAX_ANSWERS: usize = 3 << 18;

/// A message that waits for room. Its data is looked up only then.
#[derive(Debug)]
pub(super) enum Note {
    Say(Message),
    Text(Message, Vec<u8>),
    Order(Order, Piece),
    /// The answer to this order.
    Read(Order),
}

impl Note {
    pub(super) fn text(message: Message, text: &[u8]) -> Self {
        Self::Text(message, text[..text.len().min(MAX_TEXT_BYTES)].into())
    }
}

#[derive(Debug)]
pub(crate) struct Desk {
    pub(super) channel: Channel,
    /// The companion's paths. Our queue pairs go beside those that are sound.
    pub(super) paths: Vec<Beside>,
    /// The companion's messages can take any of them.
    pub(super) striped: bool,
    /// One of those has failed, so the companion must show again which paths work.
    pub(super) doubts: bool,
    /// Each with whether the peer asked for it.
    notes: VecDeque<(Note, bool)>,
    answers: usize,
    /// How many of them are orders.
    pub(super) unsent_orders: usize,
    pub(crate) news: VecDeque<News>,
    pub(crate) reports_news: bool,
    pub(super) has_fresh_news: bool,
    pub(super) maps: Maps,
    pub(super) toll: Toll,
    pub(super) stats: Stats,
    /// Some work was left for later, and no event will call for it.
    pub(super) again_at: Option<Instant>,
    /// Why the link has ended.
    pub(super) fate: Option<Error>,
}

impl Desk {
    pub(super) fn new(channel: Channel, toll: Toll) -> Self {
        let (notes, news, maps, stats) = Default::default();
        Self {
            channel,
            paths: Vec::new(),
            striped: false,
            doubts: false,
            notes,
            answers: 0,
            unsent_orders: 0,
            news,
            reports_news: false,
            has_fresh_news: false,
            maps,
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
            self.notes.push_back((note, false));
        }
    }

    pub(super) fn answer(&mut self, note: Note) {
        if self.fate.is_none() {
            self.notes.push_back((note, true));
            self.answers += 1;
        }
    }

    pub(super) fn check_backlog(&self) -> Result<()> {
        let unread = Error::Protocol("it asks for answers and does not read them");
        (self.answers <= MAX_ANSWERS).then_some(()).ok_or(unread)
    }

    pub(crate) fn unsent(&self) -> usize {
        self.notes.len()
    }

    pub(super) fn next_note(&self) -> Option<&Note> {
        self.notes.front().map(|(note, _)| note)
    }

    pub(super) fn pop_note(&mut self) {
        if let Some((note, is_answer)) = self.notes.pop_front() {
            self.answers -= usize::from(is_answer);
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
        self.maps.close();
    }
}
