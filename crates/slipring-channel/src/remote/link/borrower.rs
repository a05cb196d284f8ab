//! The peer's grants as we know them, and our requests from submission to their end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use slipring_fabric::{Memory, Remote};
use slotmap::SlotMap;

use super::allowance::Allowance;
use super::desk::Desk;
use super::direct::Lane;
use super::owner::MAX_GRANTS;
use crate::memory::Budget;
use crate::remote::Environment;
use crate::remote::posting::MAX_LANES;
use crate::remote::queue::{Batch, Piece, Queue};
use crate::remote::request::Action;
use crate::remote::wire::{LaneId, MALFORMED, Message};
use crate::remote::{
    Admission, Failed, Grant, Local, News, Outcome, Posting, Refusal, Request, Rights, Ticket,
};
use crate::{Error, Result, View};

/// What the record of a grant may take in a tree whose nodes are half full.
const GRANT_BYTES: usize = 2 * size_of::<Borrowed>();

/// A request, from its submission until nothing touches its memory and its user has done with it.
#[derive(Debug)]
pub(super) struct Job {
    pub(super) grant: Grant,
    pub(super) local: Option<Local>,
    /// Those that wait or are in flight.
    pub(super) pieces: usize,
    pub(super) started: bool,
    pub(super) previous: u64,
    pub(super) error: Option<Error>,
    pub(super) abandoned: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Terms {
    /// The user has it before the owner's word has come. If it has not by this many syncs, it never will.
    Awaited(u64),
    Open(Grant),
    Closed,
}

#[derive(Debug)]
pub(super) struct Borrowed {
    pub(super) terms: Terms,
    pub(super) queue: Queue,
    pub(super) keys: [Option<Remote>; MAX_LANES],
    /// For each lane, how many flights it had launched with this grant's latest WRITE.
    pub(super) written: [u64; MAX_LANES],
    /// The keys allow atomics.
    pub(super) atomics: bool,
    /// No more will come.
    pub(super) keyless: bool,
    /// A piece has failed or been dropped since the last notice.
    pub(super) incomplete: bool,
    pub(super) in_line: bool,
    /// Its place among the grants that the owner has closed, from one.
    close_number: u64,
}

impl Borrowed {
    fn new(terms: Terms) -> Self {
        let (queue, keys, written, atomics, keyless, incomplete, in_line) = Default::default();
        Self { terms, queue, keys, written, atomics, keyless, incomplete, in_line, close_number: 0 }
    }

    fn join_line(&mut self, id: u64, line: &mut VecDeque<u64>) {
        if !std::mem::replace(&mut self.in_line, true) {
            line.push_back(id);
        }
    }
}

#[derive(Default)]
pub(crate) struct Borrower {
    pub(super) posting: Posting,
    pub(super) admission: Option<Box<dyn Admission>>,
    pub(super) jobs: SlotMap<Ticket, Job>,
    pub(super) grants: BTreeMap<u64, Borrowed>,
    /// The grants that have pieces waiting, or are to be forgotten. They take turns.
    pub(super) line: VecDeque<u64>,
    /// The pieces that the owner has yet to answer, oldest first.
    pub(super) ordered: VecDeque<Piece>,
    pub(super) pieces_in_flight: usize,
    /// Requests submitted since the last dispatch.
    pub(super) fresh: usize,
    pub(super) lanes: Vec<Lane>,
    pub(super) batch: Batch,

    incarnation: Option<u64>,
    /// The latest grant that the owner has opened, and how many it has opened and closed.
    latest: u64,
    opens: u64,
    closes: u64,
    /// The close numbers of the grants that still have requests.
    closing: BTreeSet<u64>,
    allowance: Allowance,
    /// The latest grant that the budget had no room to record. Up to there, an unknown one may be open.
    unrecorded: u64,
    /// How many syncs are wanted, and have been answered. Each is sent when the last has been answered.
    syncs: u64,
    pub(super) synced: u64,
}

impl Borrower {
    pub(crate) fn set_admission(&mut self, admission: Option<Box<dyn Admission>>) {
        slipring_fabric::Section::drop_outside(std::mem::replace(&mut self.admission, admission));
    }

    pub(crate) fn set_posting(&mut self, posting: Posting) -> Result<()> {
        posting.check().map(|()| self.posting = posting)
    }

    pub(crate) fn submit(&mut self, request: Request, desk: &mut Desk) -> Result<Ticket, Failed> {
        let id = request.grant.id;
        if let Err(error) = desk.check_alive().and_then(|()| self.find(request.grant, desk)) {
            return Err(request.refuse(error));
        }
        let Some(borrowed) = self.grants.get_mut(&id) else {
            return Err(request.refuse(Refusal::Revoked.into()));
        };
        borrowed.join_line(id, &mut self.line);
        let Request { grant, action, ref local, ref spans } = request;
        let place = local.as_ref().map(Local::place);
        let (store, base, on_device) =
            place.map_or((0, 0, false), |(store, base)| (store.id, base, store.is_on_device()));
        let blank = Piece {
            ticket: Ticket::default(),
            grant: id,
            action,
            remote: 0,
            len: 0,
            store,
            local: 0,
            on_device,
        };

        let checked = spans.as_slice().iter().try_for_each(|span| {
            let end = span.local.checked_add(span.len);
            let inside =
                local.as_ref().is_none_or(|local| end.is_some_and(|end| end <= local.len()));
            grant
                .check(action.needs(), span.remote, span.len as u64)
                .and(inside.then_some(()).ok_or(Refusal::OutOfRange))
        });
        if let Err(refusal) = checked {
            // A later notice must not vouch for it.
            borrowed.queue.push(blank);
            return Err(request.refuse(refusal.into()));
        }
        let Request { local, spans, .. } = request;
        let spans = spans.as_slice().iter().filter(|span| span.len > 0 || !action.is_transfer());
        let pieces = spans.clone().count();
        let ticket = self.jobs.insert(Job {
            grant,
            local,
            pieces,
            started: false,
            previous: 0,
            error: None,
            abandoned: false,
        });
        for span in spans {
            borrowed.queue.push(Piece {
                ticket,
                remote: span.remote,
                len: span.len,
                local: base + span.local,
                ..blank
            });
        }
        if pieces == 0 {
            desk.tell(News::Completed(ticket));
        }
        desk.stats.requests += 1;
        self.fresh += 1;
        Ok(ticket)
    }

    /// Whether the path is idle although half of the requests that have been in use are ready for it. Waiting for the
    /// rest would merge more, but then their users and the adapter would never work at the same time.
    pub(crate) fn is_starved(&self) -> bool {
        let nothing_to_gain = !self.posting.merging && !self.posting.chaining;
        nothing_to_gain || self.pieces_in_flight == 0 && 2 * self.fresh >= self.jobs.len()
    }

    /// Refuses a grant that is known to be no good, and asks about one that is unknown.
    fn find(&mut self, grant: Grant, desk: &mut Desk) -> Result<()> {
        if self.incarnation.is_some_and(|incarnation| incarnation != grant.incarnation) {
            return Err(Refusal::Stale.into());
        }
        match self.grants.get(&grant.id).map(|borrowed| borrowed.terms) {
            Some(Terms::Closed) => return Err(Refusal::Revoked.into()),
            None if grant.id > self.latest => {
                // One that is under way may have been answered before the grant was opened.
                if self.syncs == self.synced {
                    desk.say(Message::Sync);
                }
                self.syncs = (self.syncs + 1).min(self.synced + 2);
                self.grants.insert(grant.id, Borrowed::new(Terms::Awaited(self.syncs)));
            }
            // Its keys have passed us by, and the owner checks each message anyway.
            None if grant.id <= self.unrecorded => {
                let borrowed = Borrowed { keyless: true, ..Borrowed::new(Terms::Open(grant)) };
                self.grants.insert(grant.id, borrowed);
            }
            _ => {}
        }
        Ok(())
    }

    /// Fails with [`Error::WouldBlock`] until the request has ended, and then gives its result.
    pub(crate) fn complete(&mut self, ticket: Ticket) -> Result<Result<Outcome, Failed>> {
        let unknown = || slipring_fabric::Error::Invalid("the channel has no such request");
        if self.jobs.get(ticket).filter(|job| !job.abandoned).ok_or_else(unknown)?.pieces > 0 {
            return Err(Error::WouldBlock);
        }
        let Job { local, started, previous, error, .. } =
            self.jobs.remove(ticket).ok_or_else(unknown)?;
        let region = local.and_then(Local::into_region);
        Ok(match error {
            None => Ok(Outcome { region, previous }),
            Some(error) => Err(Failed { error, started, region }),
        })
    }

    pub(crate) fn abandon(&mut self, ticket: Ticket, desk: &mut Desk) {
        match self.jobs.get_mut(ticket).filter(|job| !job.abandoned) {
            Some(job) if job.pieces > 0 => {
                job.abandoned = true;
                desk.stats.quarantined_bytes += job.local.as_ref().map_or(0, Local::len);
            }
            Some(_) => _ = self.jobs.remove(ticket),
            None => {}
        }
    }

    /// Takes a piece out of flight.
    pub(super) fn land(&mut self, piece: &Piece, desk: &mut Desk) {
        self.pieces_in_flight -= 1;
        desk.stats.in_flight_bytes -= piece.len;
        self.admission.iter_mut().for_each(|admission| admission.landed(piece.len));
        if let Some(borrowed) = self.grants.get_mut(&piece.grant) {
            borrowed.queue.finish(piece);
        }
    }

    /// Has a piece that is in flight start again.
    pub(super) fn repeat(&mut self, piece: Piece, desk: &mut Desk) {
        self.land(&piece, desk);
        if let Some(borrowed) = self.grants.get_mut(&piece.grant) {
            borrowed.queue.repeat(piece);
            borrowed.join_line(piece.grant, &mut self.line);
        }
    }

    /// Ends a piece that is in flight.
    pub(super) fn finish(&mut self, piece: &Piece, result: Result<u64, Refusal>, desk: &mut Desk) {
        self.land(piece, desk);
        match (result, self.jobs.get_mut(piece.ticket)) {
            (Ok(previous), Some(job)) => {
                job.previous = previous;
                self.count_off(piece.ticket, desk);
            }
            (result, _) => self.give_up(piece, result.err().map(Error::from), desk),
        }
    }

    /// Ends a piece that is not in flight, and has not been done.
    pub(super) fn give_up(&mut self, piece: &Piece, error: Option<Error>, desk: &mut Desk) {
        if let Some(borrowed) = self.grants.get_mut(&piece.grant) {
            borrowed.incomplete |= !matches!(piece.action, Action::Notify(_));
        }
        if let Some(job) = self.jobs.get_mut(piece.ticket) {
            job.error = job.error.take().or(error);
            self.count_off(piece.ticket, desk);
        }
    }

    fn count_off(&mut self, ticket: Ticket, desk: &mut Desk) {
        let job = &mut self.jobs[ticket];
        job.pieces -= 1;
        if job.pieces == 0 && job.abandoned {
            desk.stats.quarantined_bytes -= job.local.as_ref().map_or(0, Local::len);
            self.jobs.remove(ticket);
        } else if job.pieces == 0 {
            desk.tell(News::Completed(ticket));
        }
    }

    /// The store of a transfer's piece.
    pub(super) fn memory(&self, piece: &Piece) -> Option<&Memory> {
        Some(&self.jobs.get(piece.ticket)?.local.as_ref()?.place().0.memory)
    }

    /// Puts what a read has fetched in its place.
    pub(super) fn deliver(&self, piece: &Piece, bytes: View<'_>) {
        if let Some(local) = self.jobs.get(piece.ticket).and_then(|job| job.local.as_ref()) {
            local.write_view(piece.local, bytes);
        }
    }

    /// The bytes that must follow the order for `piece`.
    pub(super) fn payload(&self, piece: &Piece) -> Option<View<'_>> {
        let memory = self.memory(piece).filter(|_| piece.action == Action::Write)?;
        Some(memory.view(piece.local, piece.len))
    }

    pub(super) fn handle_done(
        &mut self,
        result: Result<u64, Refusal>,
        data: View<'_>,
        desk: &mut Desk,
    ) -> Result<()> {
        let piece = *self.ordered.front().ok_or(MALFORMED)?;
        let expected = if piece.action == Action::Read && result.is_ok() { piece.len } else { 0 };
        if data.len() != expected || self.ordered.len() <= desk.unsent_orders {
            return Err(MALFORMED);
        }
        self.deliver(&piece, data);
        // The close of a grant that was not recorded may have come before its first use.
        if let (Err(Refusal::Revoked), Some(borrowed)) = (result, self.grants.get_mut(&piece.grant))
            && piece.grant <= self.unrecorded
        {
            borrowed.terms = Terms::Closed;
            borrowed.join_line(piece.grant, &mut self.line);
        }
        self.ordered.pop_front();
        self.finish(&piece, result, desk);
        Ok(())
    }

    pub(super) fn handle_hello(&mut self, incarnation: u64) {
        self.incarnation.get_or_insert(incarnation);
    }

    pub(super) fn handle_open(
        &mut self,
        grant: Grant,
        desk: &mut Desk,
        budget: &Budget,
    ) -> Result<()> {
        // An owner stops counting a grant before we hear that it is closed, but never the other way round.
        if grant.id <= self.latest || self.opens - self.closes >= MAX_GRANTS as u64 {
            return Err(MALFORMED);
        }
        let terms = Terms::Open(Grant { incarnation: self.incarnation.ok_or(MALFORMED)?, ..grant });
        (self.latest, self.opens) = (grant.id, self.opens + 1);
        if let Some(awaited) = self.grants.get_mut(&grant.id) {
            awaited.terms = terms;
        } else if self.allowance.covers((self.grants.len() + 1) * GRANT_BYTES, budget) {
            self.grants.insert(grant.id, Borrowed::new(terms));
        } else {
            self.unrecorded = grant.id;
            desk.explain("memory_budget has no room for the keys of more of the peer's grants");
        }
        Ok(())
    }

    pub(super) fn handle_close(&mut self, id: u64, desk: &mut Desk) -> Result<()> {
        let known = self.grants.get_mut(&id);
        let open = match &known {
            Some(borrowed) if id <= self.unrecorded => borrowed.close_number == 0,
            Some(borrowed) => matches!(borrowed.terms, Terms::Open(_)),
            None => id <= self.unrecorded,
        };
        if !open || self.closes == self.opens {
            return Err(MALFORMED);
        }
        self.closes += 1;
        desk.imports.close(id);
        match known {
            Some(borrowed) if borrowed.in_line || borrowed.queue.has_started() => {
                (borrowed.terms, borrowed.close_number) = (Terms::Closed, self.closes);
                borrowed.join_line(id, &mut self.line);
                self.closing.insert(self.closes);
            }
            _ => self.forget(id),
        }
        Ok(())
    }

    /// Forgets a grant that is not open, once nothing of it is left.
    pub(super) fn forget(&mut self, id: u64) {
        if let Some(borrowed) = self.grants.remove(&id) {
            self.closing.remove(&borrowed.close_number);
        }
    }

    /// How many of the grants that were closed first have nothing left.
    pub(super) fn finished_closes(&self) -> u64 {
        self.closing.first().map_or(self.closes, |number| number - 1)
    }

    /// Gives back the budget of grants that have been forgotten.
    pub(super) fn account(&mut self, budget: &Budget) {
        self.allowance.covers(self.grants.len() * GRANT_BYTES, budget);
    }

    pub(super) fn handle_synced(&mut self, desk: &mut Desk) -> Result<()> {
        if self.synced == self.syncs {
            return Err(MALFORMED);
        }
        self.synced += 1;
        if self.synced < self.syncs {
            desk.say(Message::Sync);
        }
        Ok(())
    }

    pub(super) fn handle_key(
        &mut self,
        id: u64,
        lane: LaneId,
        (remote, atomics): (Remote, bool),
        desk: &mut Desk,
    ) {
        let current = self
            .lanes
            .get(lane.index)
            .is_some_and(|ours| ours.line.id == lane && !ours.line.is_idle());
        if let Some(borrowed) = self.grants.get_mut(&id).filter(|_| current) {
            (borrowed.keys[lane.index], borrowed.atomics) = (Some(remote), atomics);
            if !atomics
                && matches!(borrowed.terms, Terms::Open(grant) if grant.rights().contains(Rights::ADAPTER_ATOMIC))
            {
                desk.explain("the peer's processor does atomics, since it has several adapters or one without them");
            }
        }
    }

    pub(super) fn handle_no_key(&mut self, id: u64, reason: &str, desk: &mut Desk) {
        self.grants.entry(id).and_modify(|borrowed| borrowed.keyless = true);
        desk.explain(&format!("at the peer, {reason}"));
    }

    pub(super) fn end(&mut self, cause: &Error, desk: &mut Desk, env: &mut impl Environment) {
        self.lanes.drain(..).for_each(|mut lane| lane.line.close(env));
        (self.grants, self.line, self.ordered, self.allowance) = Default::default();
        (desk.stats.in_flight_bytes, desk.stats.quarantined_bytes) = (0, 0);
        self.jobs.retain(|_, job| !job.abandoned);
        for (ticket, job) in self.jobs.iter_mut().filter(|(_, job)| job.pieces > 0) {
            job.pieces = 0;
            job.error.get_or_insert_with(|| cause.clone());
            desk.tell(News::Completed(ticket));
        }
    }
}

impl fmt::Debug for Borrower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Borrower").field("jobs", &self.jobs.len()).finish_non_exhaustive()
    }
}

impl Drop for Borrower {
    fn drop(&mut self) {
        self.set_admission(None);
    }
}
