//! What the user has yet to be told.

use std::collections::VecDeque;

use super::grant::Grant;
use super::request::Ticket;

/// Something that has happened to a channel's remote memory. It can be out of date when it is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum News {
    /// This request has succeeded or failed.
    Completed(Ticket),
    /// The peer has sent a notice on this grant of ours, or can send no more.
    Notified(Grant),
    /// This grant of ours has been revoked.
    Revoked(Grant),
    /// The peer has needed this context's help, and may soon need it again.
    Served,
}

/// Says whether anything has happened, and for a user who has promised to take them, keeps the details.
#[derive(Debug, Default)]
pub struct NewsQueue {
    is_fresh: bool,
    kept: Option<VecDeque<News>>,
}

impl NewsQueue {
    /// Keeps all later news until it is [taken](Self::pop).
    pub fn keep(&mut self) {
        self.kept.get_or_insert_default();
    }

    /// The oldest news that has been kept.
    #[inline]
    pub fn pop(&mut self) -> Option<News> {
        self.kept.as_mut()?.pop_front()
    }

    /// Whether there has been news since the last call.
    #[inline]
    pub fn take_fresh(&mut self) -> bool {
        std::mem::take(&mut self.is_fresh)
    }

    #[inline]
    pub(super) fn push(&mut self, news: News) {
        self.is_fresh = true;
        if let Some(kept) = &mut self.kept
            && kept.back() != Some(&news)
        {
            kept.push_back(news);
        }
    }
}
