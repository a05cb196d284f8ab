//! Our requests on the peer's grants.

mod grants;
mod requests;
mod window;

use std::collections::VecDeque;

pub use grants::{GrantKeys, Grants};
pub use requests::{Failure, Finished, Requests};
pub use window::{Admission, Window};

use super::grant::Grant;
use super::refusal::Refusal;
use super::request::{Action, Location, Piece, Span, Ticket};
use super::send_queue::{SendQueue, Unsent};
use super::wire::MALFORMED;
use crate::Result;

/// The requests of one end of a channel. `B` is the caller's handle to the buffer of one.
///
/// It decides which pieces may start, and the caller decides how each travels. After any event the caller runs a round,
/// in which the grants that have work take turns:
///
/// 1. [`next_turn`](Self::next_turn) names a grant, until none can make progress.
/// 2. The caller may [`start`](Self::start) its [`next_piece`](Self::next_piece), if that [has room](Window::has_room).
///    It [sends](Self::send_operation) the piece to the owner, or else carries it itself and later
///    [finishes](Self::finish) or [repeats](Self::repeat) it. Then it calls [`end_turn`](Self::end_turn).
/// 3. [`end_round`](Self::end_round) answers the owner's closes.
#[derive(Debug)]
pub struct Borrower<B> {
    /// The peer's grants, which take its messages about them.
    pub grants: Grants,
    /// Where the user takes or abandons requests.
    pub requests: Requests<B>,
    /// What is in flight.
    pub window: Window,
    /// The pieces whose operations the owner has yet to answer, oldest first.
    unanswered: VecDeque<Piece>,
    /// The turns of this round since a piece last started.
    idle_turns: usize,
    /// The requests that have been submitted since the last round.
    new_requests: usize,
}

impl<B> Default for Borrower<B> {
    fn default() -> Self {
        Self {
            grants: Grants::default(),
            requests: Requests::new(),
            window: Window::default(),
            unanswered: VecDeque::new(),
            idle_turns: 0,
            new_requests: 0,
        }
    }
}

impl<B> Borrower<B> {
    /// Queues a request whose `buffer` lies at `location`. A refusal gives the buffer back.
    pub fn submit(
        &mut self,
        grant: Grant,
        action: Action,
        spans: &[Span],
        (buffer, location): (B, Location),
        queue: &mut SendQueue,
    ) -> Result<Ticket, (Refusal, B)> {
        let pieces = match self.grants.queue_for(grant, queue) {
            Ok(pieces) => pieces,
            Err(refusal) => return Err((refusal, buffer)),
        };
        let blank = Piece {
            ticket: Ticket::default(),
            grant: grant.id,
            action,
            remote: 0,
            len: 0,
            store: location.store,
            local: 0,
            in_store: 0,
            on_device: location.on_device,
        };
        if let Err(refusal) = spans.iter().try_for_each(|span| check(span, grant, action, location))
        {
            // This piece has no request, so it is dropped in its turn. A later notice then does not vouch for it.
            pieces.push(blank);
            return Err((refusal, buffer));
        }
        let spans = spans.iter().filter(|span| span.len > 0 || !action.is_transfer());
        let ticket = self.requests.insert(grant, buffer, location.len, spans.clone().count());
        for &Span { local, remote, len } in spans {
            pieces.push(Piece { ticket, remote, len, local, ..blank });
        }
        self.new_requests += 1;
        Ok(ticket)
    }

    /// Whether nothing is in flight, although half of the requests are new. Waiting for the rest to be replaced would merge
    /// more, but then their users and the adapter would never work at the same time.
    pub fn is_starved(&self) -> bool {
        self.window.is_empty() && 2 * self.new_requests >= self.requests.len()
    }

    /// The id of the grant whose turn it is.
    pub fn next_turn(&mut self) -> Option<u64> {
        self.grants.next_turn(self.idle_turns)
    }

    /// Ends the turn of grant `id`, in which the caller has made progress or not.
    pub fn end_turn(&mut self, id: u64, made_progress: bool) {
        let waits = self.grants.end_turn(id);
        self.idle_turns = if made_progress { 0 } else { self.idle_turns + usize::from(waits) };
    }

    /// Ends a round, and tells the owner which of its closed grants have nothing left.
    pub fn end_round(&mut self, queue: &mut SendQueue) {
        (self.idle_turns, self.new_requests) = (0, 0);
        queue.push_closed(self.grants.finished_closes());
    }

    /// Up to `longest` bytes on grant `id` that no earlier piece holds up.
    pub fn next_piece(&mut self, id: u64, longest: usize) -> Option<Piece> {
        self.grants.next_piece(id, longest, &mut self.requests)
    }

    /// Puts in flight what [`next_piece`](Self::next_piece) has just given.
    pub fn start(&mut self, piece: &Piece) {
        let was_cut = self.grants.start(piece);
        self.requests.start_piece(piece.ticket, was_cut);
        self.window.add(piece.len);
    }

    /// Has the owner carry out a piece that is in flight. Its answer finishes the piece.
    pub fn send_operation(&mut self, piece: Piece, queue: &mut SendQueue) {
        queue.push_unsent(Unsent::Operation(piece));
        self.unanswered.push_back(piece);
    }

    /// Ends a piece that is in flight, and can no longer touch its buffer.
    pub fn finish(&mut self, piece: &Piece, result: Result<u64, Refusal>) {
        self.window.remove(piece.len);
        self.grants.finish(piece, result.is_err());
        self.requests.end_piece(piece.ticket, result);
    }

    /// Has a piece that is in flight start again. Its earlier try must be unable to land any more.
    pub fn repeat(&mut self, piece: Piece) {
        self.window.remove(piece.len);
        self.grants.repeat(piece);
    }

    /// The buffer of a piece that is in flight.
    pub fn buffer(&self, piece: &Piece) -> &B {
        self.requests.buffer(piece.ticket)
    }

    /// Takes the answer to the oldest operation, which `payload_len` bytes follow. If there are any, `deliver` copies them
    /// to the buffer and the offset that it is given.
    pub fn handle_done(
        &mut self,
        result: Result<u64, Refusal>,
        payload_len: usize,
        queue: &SendQueue,
        deliver: impl FnOnce(&B, usize),
    ) -> Result<()> {
        let piece = *self.unanswered.front().ok_or(MALFORMED)?;
        let expected = if piece.action == Action::Read && result.is_ok() { piece.len } else { 0 };
        let is_unsent = self.unanswered.len() <= queue.operations();
        if payload_len != expected || is_unsent {
            return Err(MALFORMED);
        }
        if payload_len > 0 {
            deliver(self.buffer(&piece), piece.local);
        }
        if result == Err(Refusal::Revoked) {
            self.grants.handle_revoked(piece.grant);
        }
        self.unanswered.pop_front();
        self.finish(&piece, result);
        Ok(())
    }

    /// Fails every unfinished request. The channel has ended, and the caller has destroyed every queue pair.
    pub fn end(&mut self) {
        self.grants = Grants::default();
        self.unanswered = VecDeque::new();
        self.window.clear();
        self.requests.end();
    }
}

/// Whether a span is allowed, and lies within both the grant and our buffer.
fn check(span: &Span, grant: Grant, action: Action, buffer: Location) -> Result<(), Refusal> {
    grant.check(action.needs(), span.remote, span.len as u64)?;
    let end = span.local.checked_add(span.len);
    if action.is_transfer() && end.is_none_or(|end| end > buffer.len) {
        return Err(Refusal::OutOfRange);
    }
    Ok(())
}
