//! Each request, from its submission until nothing touches its buffer and its user has done with it.

use slotmap::SlotMap;

use crate::remote::grant::Grant;
use crate::remote::news::{News, NewsQueue};
use crate::remote::refusal::Refusal;
use crate::remote::request::Ticket;

/// Why a request failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// The channel lives.
    Refused(Refusal),
    /// The channel ended first.
    Ended,
}

/// A request that has succeeded or failed.
#[derive(Debug)]
pub struct Finished<B> {
    /// Its buffer, which nothing touches any more.
    pub buffer: B,
    /// Its first failure, or else what the word of an atomic held.
    pub result: Result<u64, Failure>,
    /// Some of it has started, and so may have landed.
    pub started: bool,
}

#[derive(Debug)]
struct Request<B> {
    grant: Grant,
    so_far: Finished<B>,
    buffer_bytes: usize,
    /// Those that wait or are in flight.
    pieces: usize,
    abandoned: bool,
}

/// The requests that the user has not taken.
#[derive(Debug)]
pub struct Requests<B> {
    requests: SlotMap<Ticket, Request<B>>,
    /// The buffers of abandoned requests.
    quarantined_bytes: usize,
    news: NewsQueue,
}

impl<B> Requests<B> {
    pub(super) fn new() -> Self {
        Self { requests: SlotMap::with_key(), quarantined_bytes: 0, news: NewsQueue::default() }
    }

    pub(super) fn insert(
        &mut self,
        grant: Grant,
        buffer: B,
        buffer_bytes: usize,
        pieces: usize,
    ) -> Ticket {
        let so_far = Finished { buffer, result: Ok(0), started: false };
        let ticket =
            self.requests.insert(Request { grant, so_far, buffer_bytes, pieces, abandoned: false });
        if pieces == 0 {
            self.news.push(News::Completed(ticket));
        }
        ticket
    }

    /// The grant of a request whose pieces should still start: one that has neither failed nor been abandoned.
    pub(super) fn live_grant(&self, ticket: Ticket) -> Option<Grant> {
        let request = self.requests.get(ticket)?;
        (!request.abandoned && request.so_far.result.is_ok()).then_some(request.grant)
    }

    pub(super) fn buffer(&self, ticket: Ticket) -> &B {
        &self.requests[ticket].so_far.buffer
    }

    /// Notes that a piece has started. If it `was_cut` from a longer one, the request has one more.
    pub(super) fn start_piece(&mut self, ticket: Ticket, was_cut: bool) {
        let request = &mut self.requests[ticket];
        request.pieces += usize::from(was_cut);
        request.so_far.started = true;
    }

    pub(super) fn end_piece(&mut self, ticket: Ticket, result: Result<u64, Refusal>) {
        let Some(request) = self.requests.get_mut(ticket) else { return };
        if request.so_far.result.is_ok() {
            request.so_far.result = result.map_err(Failure::Refused);
        }
        request.pieces -= 1;
        if request.pieces == 0 && request.abandoned {
            self.quarantined_bytes -= request.buffer_bytes;
            self.requests.remove(ticket);
        } else if request.pieces == 0 {
            self.news.push(News::Completed(ticket));
        }
    }

    /// Whether `ticket` names a request that has been neither taken nor abandoned.
    pub fn contains(&self, ticket: Ticket) -> bool {
        self.requests.get(ticket).is_some_and(|request| !request.abandoned)
    }

    /// Takes a request, if it has finished.
    pub fn take_finished(&mut self, ticket: Ticket) -> Option<Finished<B>> {
        if self.requests.get(ticket)?.pieces > 0 {
            return None;
        }
        self.requests.remove(ticket).map(|request| request.so_far)
    }

    /// Gives up on a request. No more of it starts, and its buffer is dropped once none of it is in flight.
    pub fn abandon(&mut self, ticket: Ticket) {
        if self.take_finished(ticket).is_none()
            && let Some(request) = self.requests.get_mut(ticket)
            && !request.abandoned
        {
            request.abandoned = true;
            self.quarantined_bytes += request.buffer_bytes;
        }
    }

    /// Fails all that are unfinished, and drops those that were abandoned.
    pub(super) fn end(&mut self) {
        self.requests.retain(|_, request| !request.abandoned);
        self.quarantined_bytes = 0;
        for (ticket, request) in self.requests.iter_mut().filter(|(_, request)| request.pieces > 0)
        {
            request.pieces = 0;
            request.so_far.result = request.so_far.result.and(Err(Failure::Ended));
            self.news.push(News::Completed(ticket));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    /// The bytes of the buffers that abandoned requests still hold.
    pub fn quarantined_bytes(&self) -> usize {
        self.quarantined_bytes
    }

    /// What has happened to its requests.
    pub fn news(&mut self) -> &mut NewsQueue {
        &mut self.news
    }
}
