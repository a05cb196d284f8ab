//! The peer's grants as we know them, each with the pieces that wait on it.
//!
//! A grant reaches the user by any way, so it can overtake the owner's [`Message::Open`]. Requests on it then wait for
//! the answer to a [`Message::Sync`]. If it has not been opened by then, it never will be.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::requests::Requests;
use crate::Result;
use crate::memory::Budget;
use crate::remote::allowance::Allowance;
use crate::remote::grant::Grant;
use crate::remote::merge::MergeQueue;
use crate::remote::refusal::Refusal;
use crate::remote::request::Piece;
use crate::remote::send_queue::SendQueue;
use crate::remote::wire::{Key, MALFORMED, MAX_GRANTS, MAX_QUEUE_PAIRS, Message};

/// What an entry may take in a tree whose nodes are half full.
const ENTRY_BYTES: usize = 2 * size_of::<Entry>();

/// How our adapters can reach one of the peer's grants. The caller keeps it, by the index of each queue pair.
#[derive(Debug, Default)]
pub struct GrantKeys {
    /// The keys that the owner has given.
    pub keys: [Option<Key>; MAX_QUEUE_PAIRS],
    /// How many work requests each queue pair had been given with the grant's latest WRITE.
    pub latest_write: [u64; MAX_QUEUE_PAIRS],
    /// No further key will come.
    pub is_final: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    /// The user has it, but the owner has not opened it. It is stale once this many syncs have been answered.
    Awaited(u64),
    Open(Grant),
    Closed,
}

#[derive(Debug)]
struct Entry {
    state: State,
    pieces: MergeQueue,
    keys: GrantKeys,
    /// A piece has failed or been dropped since the last notice.
    incomplete: bool,
    /// It is waiting for a turn, or taking one.
    has_turn: bool,
    /// Its place among the owner's closes, from one.
    close_number: Option<u64>,
}

impl Entry {
    fn new(state: State) -> Self {
        let (pieces, keys) = Default::default();
        Self { state, pieces, keys, incomplete: false, has_turn: false, close_number: None }
    }

    fn queue_turn(&mut self, id: u64, turns: &mut VecDeque<u64>) {
        if !std::mem::replace(&mut self.has_turn, true) {
            turns.push_back(id);
        }
    }
}

/// The peer's grants.
#[derive(Debug, Default)]
pub struct Grants {
    entries: BTreeMap<u64, Entry>,
    allowance: Allowance,
    /// The grants that have pieces waiting, or are to be forgotten.
    turns: VecDeque<u64>,
    incarnation: Option<u64>,
    latest_id: u64,
    /// The latest grant that the budget had no room to record. Up to there, an unknown one may be open.
    latest_unrecorded_id: u64,
    open_count: u64,
    close_count: u64,
    /// The numbers of the closes whose grants still have pieces.
    unfinished_closes: BTreeSet<u64>,
    /// Each sync is sent when the one before has been answered.
    syncs_wanted: u64,
    syncs_answered: u64,
}

impl Grants {
    /// The queue for a new request's pieces. It refuses a grant that is known to be no good, and asks about an unknown one.
    pub(super) fn queue_for(
        &mut self,
        grant: Grant,
        queue: &mut SendQueue,
    ) -> Result<&mut MergeQueue, Refusal> {
        use std::collections::btree_map::Entry::{Occupied, Vacant};

        if self.incarnation.is_some_and(|incarnation| incarnation != grant.incarnation) {
            return Err(Refusal::Stale);
        }
        let entry = match self.entries.entry(grant.id) {
            Occupied(known) if known.get().state != State::Closed => known.into_mut(),
            Vacant(unknown) if grant.id > self.latest_id => {
                if self.syncs_wanted == self.syncs_answered {
                    queue.push(Message::Sync);
                }
                // A sync that is under way may have been answered before the grant was opened, so it takes one more.
                self.syncs_wanted = (self.syncs_wanted + 1).min(self.syncs_answered + 2);
                unknown.insert(Entry::new(State::Awaited(self.syncs_wanted)))
            }
            // We have dropped its keys. It works by operations, each of which the owner checks.
            Vacant(unknown) if grant.id <= self.latest_unrecorded_id => {
                let entry = unknown.insert(Entry::new(State::Open(grant)));
                entry.keys.is_final = true;
                entry
            }
            _ => return Err(Refusal::Revoked),
        };
        entry.queue_turn(grant.id, &mut self.turns);
        Ok(&mut entry.pieces)
    }

    /// The grant whose turn it is, unless all have been tried in the last `idle_turns`.
    pub(super) fn next_turn(&mut self, idle_turns: usize) -> Option<u64> {
        if idle_turns < self.turns.len() { self.turns.pop_front() } else { None }
    }

    /// Returns whether the grant waits for another turn.
    pub(super) fn end_turn(&mut self, id: u64) -> bool {
        let Some(entry) = self.entries.get_mut(&id) else { return false };
        let is_open = matches!(entry.state, State::Open(_));
        if entry.pieces.front().is_some() || !is_open && entry.pieces.has_started() {
            self.turns.push_back(id);
            return true;
        }
        entry.has_turn = false;
        if !is_open {
            self.forget(id);
        }
        false
    }

    /// Up to `longest` bytes of a grant that may start. It first ends the pieces that never will.
    pub(super) fn next_piece<B>(
        &mut self,
        id: u64,
        longest: usize,
        requests: &mut Requests<B>,
    ) -> Option<Piece> {
        let entry = self.entries.get_mut(&id)?;
        // Even a piece that is to be dropped waits, or the grant would be forgotten together with `incomplete`.
        if matches!(entry.state, State::Awaited(syncs) if syncs > self.syncs_answered) {
            return None;
        }
        loop {
            let grant = requests.live_grant(entry.pieces.front()?.ticket);
            let refusal = match entry.state {
                State::Open(open) if grant == Some(open) => {
                    let piece = entry.pieces.next(longest)?;
                    if !(piece.action.is_notice() && std::mem::take(&mut entry.incomplete)) {
                        return Some(piece);
                    }
                    Refusal::Incomplete
                }
                State::Closed => Refusal::Revoked,
                // Or else its request has already failed or been abandoned, and this refusal is never seen.
                _ => Refusal::Stale,
            };
            let piece = entry.pieces.skip()?;
            entry.incomplete |= !piece.action.is_notice();
            requests.end_piece(piece.ticket, Err(refusal));
        }
    }

    /// Whether the first piece that waits on grant `id` is a notice.
    pub fn has_notice_next(&self, id: u64) -> bool {
        let front = self.entries.get(&id).and_then(|entry| entry.pieces.front());
        front.is_some_and(|piece| piece.action.is_notice())
    }

    /// Returns whether starting `piece` has cut it from a longer one.
    pub(super) fn start(&mut self, piece: &Piece) -> bool {
        self.entries.get_mut(&piece.grant).is_some_and(|entry| entry.pieces.start(piece))
    }

    pub(super) fn finish(&mut self, piece: &Piece, has_failed: bool) {
        if let Some(entry) = self.entries.get_mut(&piece.grant) {
            entry.pieces.finish(piece);
            entry.incomplete |= has_failed && !piece.action.is_notice();
        }
    }

    pub(super) fn repeat(&mut self, piece: Piece) {
        if let Some(entry) = self.entries.get_mut(&piece.grant) {
            entry.pieces.finish(&piece);
            entry.pieces.repeat(piece);
            entry.queue_turn(piece.grant, &mut self.turns);
        }
    }

    /// Learns the owner's incarnation.
    pub fn handle_hello(&mut self, incarnation: u64) {
        self.incarnation.get_or_insert(incarnation);
    }

    /// Records a new grant. Returns `false` if the budget has no room for that, so that it will work without keys.
    pub fn handle_open(&mut self, grant: Grant, budget: &Budget) -> Result<bool> {
        // An owner stops counting a grant before we hear that it is closed, but never the other way round.
        if grant.id <= self.latest_id || self.open_count - self.close_count >= MAX_GRANTS as u64 {
            return Err(MALFORMED);
        }
        let state = State::Open(Grant { incarnation: self.incarnation.ok_or(MALFORMED)?, ..grant });
        self.latest_id = grant.id;
        self.open_count += 1;
        if let Some(awaited) = self.entries.get_mut(&grant.id) {
            awaited.state = state;
        } else if self.allowance.covers((self.entries.len() + 1) * ENTRY_BYTES, budget) {
            self.entries.insert(grant.id, Entry::new(state));
        } else {
            self.latest_unrecorded_id = grant.id;
            return Ok(false);
        }
        Ok(true)
    }

    /// Starts nothing more on grant `id`.
    pub fn handle_close(&mut self, id: u64) -> Result<()> {
        let known = self.entries.get_mut(&id);
        let may_be_unrecorded = id <= self.latest_unrecorded_id;
        let is_open = match &known {
            Some(entry) if may_be_unrecorded => entry.close_number.is_none(),
            Some(entry) => matches!(entry.state, State::Open(_)),
            None => may_be_unrecorded,
        };
        if !is_open || self.close_count == self.open_count {
            return Err(MALFORMED);
        }
        self.close_count += 1;
        match known {
            Some(entry) if entry.has_turn || entry.pieces.has_started() => {
                entry.state = State::Closed;
                entry.close_number = Some(self.close_count);
                entry.queue_turn(id, &mut self.turns);
                self.unfinished_closes.insert(self.close_count);
            }
            _ => self.forget(id),
        }
        Ok(())
    }

    /// The owner has refused an operation as revoked. The close of an unrecorded grant may have come before its first use.
    pub(super) fn handle_revoked(&mut self, id: u64) {
        if id <= self.latest_unrecorded_id
            && let Some(entry) = self.entries.get_mut(&id)
        {
            entry.state = State::Closed;
            entry.queue_turn(id, &mut self.turns);
        }
    }

    /// Learns that every grant which was made before the latest sync has been opened.
    pub fn handle_synced(&mut self, queue: &mut SendQueue) -> Result<()> {
        if self.syncs_answered == self.syncs_wanted {
            return Err(MALFORMED);
        }
        self.syncs_answered += 1;
        if self.syncs_answered < self.syncs_wanted {
            queue.push(Message::Sync);
        }
        Ok(())
    }

    /// How many of the grants that were closed first have nothing left.
    pub(super) fn finished_closes(&self) -> u64 {
        self.unfinished_closes.first().map_or(self.close_count, |number| number - 1)
    }

    /// Grant `id` as its owner described it, while it is open.
    pub fn open_grant(&self, id: u64) -> Option<Grant> {
        if let State::Open(grant) = self.entries.get(&id)?.state { Some(grant) } else { None }
    }

    /// The keys of grant `id`, if that is known. One that has pieces always is.
    pub fn keys(&mut self, id: u64) -> Option<&mut GrantKeys> {
        self.entries.get_mut(&id).map(|entry| &mut entry.keys)
    }

    /// Forgets every key for the queue pair at `index`.
    pub fn forget_keys(&mut self, index: usize) {
        self.entries.values_mut().for_each(|entry| entry.keys.keys[index] = None);
    }

    /// Whether it knows of no grant.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Gives back the budget of grants that have been forgotten.
    pub fn account(&mut self, budget: &Budget) {
        self.allowance.covers(self.entries.len() * ENTRY_BYTES, budget);
    }

    /// Has it believe in `forged` in place of `real`, so that a test meets the owner's checks.
    #[cfg(any(test, feature = "testing"))]
    pub fn forge(&mut self, real: Grant, forged: Grant) {
        let entry = self.entries.remove(&real.id).expect("the real grant is known");
        self.entries.insert(forged.id, Entry { state: State::Open(forged), ..entry });
    }

    fn forget(&mut self, id: u64) {
        if let Some(Entry { close_number: Some(number), .. }) = self.entries.remove(&id) {
            self.unfinished_closes.remove(&number);
        }
    }
}
