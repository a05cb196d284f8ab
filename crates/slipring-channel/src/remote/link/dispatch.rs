//! Starting the pieces that wait, each on the best path that it has.

use super::borrower::{Borrower, Terms};
use super::desk::{Desk, Note};
use crate::View;
use crate::remote::Environment;
use crate::remote::queue::Piece;
use crate::remote::request::Action;
use crate::remote::wire::{MAX_PIECES, Order, PIECE_BYTES};
use crate::remote::{Refusal, Rights};
use slipring_proto::wire::FRAGMENT_BYTES;

/// What one call may copy out of mappings, so that the context's other channels do not wait long.
const COPY_BUDGET_BYTES: usize = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Path {
    Wait,
    Lane(usize),
    Owner,
}

impl Borrower {
    pub(super) fn dispatch(&mut self, desk: &mut Desk, env: &mut impl Environment) {
        let (budget, mut idle_turns) = (desk.stats.mapped_bytes + COPY_BUDGET_BYTES as u64, 0);
        while idle_turns < self.line.len()
            && let Some(id) = self.line.pop_front()
        {
            let moved = self.take_turn(id, desk, env);
            let Some(borrowed) = self.grants.get_mut(&id) else { continue };
            let done = borrowed.queue.front().is_none();
            match borrowed.terms {
                Terms::Open(_) if done => borrowed.in_line = false,
                _ if done && !borrowed.queue.has_started() => self.forget(id),
                _ => {
                    self.line.push_back(id);
                    idle_turns += 1;
                }
            }
            if moved {
                idle_turns = 0;
            }
            if desk.stats.mapped_bytes >= budget {
                desk.run_again(env.now());
                break;
            }
        }
        self.fresh = 0;
        self.post_all(desk, env);
    }

    /// Starts a piece or a batch of one grant. Returns whether there was one.
    fn take_turn(&mut self, id: u64, desk: &mut Desk, env: &mut impl Environment) -> bool {
        let Some(piece) = self.next_piece(id, PIECE_BYTES, desk) else {
            // A notice's witness goes right behind the WRITEs, which saves a round trip.
            let front = self.grants.get(&id).and_then(|borrowed| borrowed.queue.front());
            if front.is_some_and(|piece| matches!(piece.action, Action::Notify(_))) {
                self.witness_writes(id, env);
            }
            return false;
        };
        match self.choose_path(&piece, desk, env) {
            Path::Wait => false,
            Path::Lane(index) => self.fill_lane(index, id, desk, env),
            Path::Owner if !self.witness_writes(id, env) => false,
            Path::Owner => {
                let piece = self.next_piece(id, Self::longest_without_adapter(&piece, desk), desk);
                let Some(piece) = piece.filter(|piece| self.admits(piece, desk, env)) else {
                    return false;
                };
                self.start(&piece, desk);
                self.go_without_adapter(piece, desk);
                true
            }
        }
    }

    /// What is not mapped is copied twice, and short pieces let both ends copy at once.
    fn longest_without_adapter(piece: &Piece, desk: &Desk) -> usize {
        Self::mapped(piece, desk).map_or(FRAGMENT_BYTES, |bytes| bytes.len().min(PIECE_BYTES))
    }

    /// The mapped bytes from where `piece` starts, if it is a read.
    fn mapped<'a>(piece: &Piece, desk: &'a Desk) -> Option<View<'a>> {
        if piece.action == Action::Read {
            desk.imports.view(piece.grant, piece.remote)
        } else {
            None
        }
    }

    /// Up to `longest` bytes of a grant that may start. It first drops the pieces that never will.
    pub(super) fn next_piece(&mut self, id: u64, longest: usize, desk: &mut Desk) -> Option<Piece> {
        loop {
            let borrowed = self.grants.get_mut(&id)?;
            let job = self
                .jobs
                .get(borrowed.queue.front()?.ticket)
                .filter(|job| !job.abandoned && job.error.is_none());
            let refusal = match (job, borrowed.terms) {
                // Even a piece that is to be dropped waits, or the grant would be forgotten with that mark.
                (_, Terms::Awaited(syncs)) if syncs > self.synced => return None,
                (None, _) => None,
                (_, Terms::Closed) => Some(Refusal::Revoked),
                (Some(job), Terms::Open(grant)) if job.grant == grant => {
                    let piece = borrowed.queue.next(longest)?;
                    if !(matches!(piece.action, Action::Notify(_))
                        && std::mem::take(&mut borrowed.incomplete))
                    {
                        return Some(piece);
                    }
                    Some(Refusal::Incomplete)
                }
                _ => Some(Refusal::Stale),
            };
            let piece = borrowed.queue.skip()?;
            self.give_up(&piece, refusal.map(Into::into), desk);
        }
    }

    fn choose_path(&self, piece: &Piece, desk: &Desk, env: &impl Environment) -> Path {
        let borrowed = &self.grants[&piece.grant];
        let wants_adapter = piece.action.is_transfer()
            || piece.action.is_atomic()
                && self.jobs[piece.ticket].grant.rights().contains(Rights::ADAPTER_ATOMIC);
        if !wants_adapter || self.lanes.is_empty() {
            return Path::Owner;
        }
        let keyed = self
            .lanes
            .iter()
            .zip(&borrowed.keys)
            .filter(|(lane, key)| key.is_some() && lane.takes_work());
        let timing = desk.striped.then(|| (desk.stats.in_flight_bytes as u64, env.read_clock()));
        match keyed.map(|(lane, _)| lane).min_by_key(|lane| lane.cost(piece.len, timing)) {
            Some(lane) if desk.striped && lane.is_beyond_its_reading() => Path::Wait,
            Some(lane) if self.suits(lane.line.id.index, piece, env) => {
                Path::Lane(lane.line.id.index)
            }
            None if !borrowed.keyless && self.lanes.iter().any(|lane| lane.is_promising()) => {
                Path::Wait
            }
            _ => Path::Owner,
        }
    }

    /// Whether a connected lane can carry `piece`.
    pub(super) fn suits(&self, index: usize, piece: &Piece, env: &impl Environment) -> bool {
        let has_atomics = || {
            self.lanes[index]
                .line
                .place()
                .is_some_and(|(rail, _)| env.rails().capabilities(rail).atomics)
        };
        piece.action.is_transfer()
            || piece.action.is_atomic() && self.grants[&piece.grant].atomics && has_atomics()
    }

    pub(super) fn admits(
        &mut self,
        piece: &Piece,
        desk: &mut Desk,
        env: &impl Environment,
    ) -> bool {
        self.has_room(piece, desk.stats.in_flight_bytes) && desk.toll.covers(piece.len, env)
    }

    fn has_room(&mut self, piece: &Piece, in_flight: usize) -> bool {
        self.pieces_in_flight == 0
            || self.pieces_in_flight < MAX_PIECES
                && match &mut self.admission {
                    Some(admission) => admission.admits(in_flight, piece.len),
                    None => in_flight + piece.len <= self.posting.window_bytes,
                }
    }

    /// Puts in flight what [`next_piece`](Self::next_piece) has given.
    pub(super) fn start(&mut self, piece: &Piece, desk: &mut Desk) {
        let cut =
            self.grants.get_mut(&piece.grant).is_some_and(|borrowed| borrowed.queue.start(piece));
        let job = &mut self.jobs[piece.ticket];
        (job.pieces, job.started) = (job.pieces + usize::from(cut), true);
        self.pieces_in_flight += 1;
        desk.toll.spend(piece.len);
        desk.stats.in_flight_bytes += piece.len;
    }

    /// Carries a piece that is in flight by a mapping, or else by a message.
    pub(super) fn go_without_adapter(&mut self, piece: Piece, desk: &mut Desk) {
        if piece.on_device {
            return self.finish(&piece, Err(Refusal::Unreachable), desk);
        } else if let Some(bytes) = Self::mapped(&piece, desk).and_then(|all| all.get(0, piece.len))
        {
            self.deliver(&piece, bytes);
            desk.stats.mapped_bytes += piece.len as u64;
            return self.finish(&piece, Ok(0), desk);
        } else if piece.action.is_transfer() {
            desk.stats.message_bytes += piece.len as u64;
        }
        let order =
            Order { action: piece.action, id: piece.grant, offset: piece.remote, len: piece.len };
        desk.push(Note::Order(order, piece));
        self.ordered.push_back(piece);
    }
}
