//! Starting the pieces that wait, each on the best path that it has: an adapter, a mirror, or a message.

use std::sync::Arc;

use slipring_fabric::{Capabilities, Op, Remote, Work};
use slipring_proto::remote::{Action, Batch, Key, PIECE_BYTES, Piece, Refusal, Run, RunLimits};
use slipring_proto::wire::FRAGMENT_BYTES;

use super::io::Environment;
use super::mirrors::Imports;
use super::output::Output;
use super::policy::PolicyCheck;
use super::posting::Posting;
use super::request::Borrower;
use super::requester::{Choice, Requester};
use super::work_queue::{SlotCosts, Staged};
use crate::lane::{RailId, Registration};
use crate::region::Store;
use crate::{Channel, View};

/// What one round may copy out of mirrors, so that the context's other channels do not wait long.
const COPY_BUDGET_BYTES: u64 = 8 << 20;

/// What one round of the [`Borrower`] works with.
pub(super) struct Round<'a, E> {
    pub(super) channel: Channel,
    pub(super) borrower: &'a mut Borrower,
    pub(super) requester: &'a mut Requester,
    pub(super) imports: &'a Imports,
    pub(super) policy: &'a mut PolicyCheck,
    pub(super) posting: Posting,
    pub(super) window_bytes: usize,
    pub(super) out: &'a mut Output,
    pub(super) env: &'a mut E,
}

impl<E: Environment> Round<'_, E> {
    /// Starts all that can start. `batch` is only room to work in.
    pub(super) fn run(mut self, batch: &mut Batch) {
        let copy_limit = self.out.stats.mapped_bytes + COPY_BUDGET_BYTES;
        while let Some(id) = self.borrower.next_turn() {
            let made_progress = self.take_turn(id, batch);
            self.borrower.end_turn(id, made_progress);
            if self.out.stats.mapped_bytes >= copy_limit {
                self.out.retry_at(self.env.now());
                break;
            }
        }
        self.post();
        self.borrower.end_round(&mut self.out.messages);
    }

    /// Starts a piece or a batch of grant `id`. Returns whether there was one.
    fn take_turn(&mut self, id: u64, batch: &mut Batch) -> bool {
        let Some(piece) = self.borrower.next_piece(id, PIECE_BYTES) else {
            // The flush for a notice goes right behind the WRITEs, which saves a round trip.
            if self.borrower.grants.has_notice_next(id) {
                self.flush_writes(id);
            }
            return false;
        };
        match self.requester.choose(&piece, self.borrower, self.env) {
            Choice::Wait => false,
            Choice::QueuePair(index, key) => self.start_batch(id, index, key, batch),
            Choice::NoAdapter if !self.flush_writes(id) => false,
            Choice::NoAdapter => {
                // What is not mirrored is copied twice, and short pieces let both ends copy at once.
                let longest = mirrored(self.imports, &piece).map_or(FRAGMENT_BYTES, View::len);
                let piece = self.borrower.next_piece(id, longest.min(PIECE_BYTES));
                let Some(piece) = piece.filter(|piece| self.admits(piece)) else { return false };
                self.start(&piece);
                self.carry_without_adapter(piece);
                true
            }
        }
    }

    fn admits(&mut self, piece: &Piece) -> bool {
        self.borrower.window.has_room(piece.len, self.window_bytes)
            && self.policy.admits(piece.len, self.env)
    }

    fn start(&mut self, piece: &Piece) {
        self.borrower.start(piece);
        self.policy.spend(piece.len);
    }

    fn flush_writes(&mut self, id: u64) -> bool {
        self.requester.flush_writes(id, self.borrower, self.env)
    }

    fn post(&mut self) {
        self.requester.post(self.policy.checkpoint(), self.borrower, self.out, self.env);
    }

    /// Carries a piece that is in flight by a mirror, or else by a message.
    fn carry_without_adapter(&mut self, piece: Piece) {
        if piece.on_device {
            self.borrower.finish(&piece, Err(Refusal::Unreachable));
        } else if let Some(bytes) =
            mirrored(self.imports, &piece).and_then(|all| all.get(0, piece.len))
            && let Some(buffer) = self.borrower.buffer(&piece)
        {
            buffer.write_view(piece.local, bytes);
            self.out.stats.mapped_bytes += piece.len as u64;
            self.borrower.finish(&piece, Ok(0));
        } else {
            if piece.action.is_transfer() {
                self.out.stats.message_bytes += piece.len as u64;
            }
            self.borrower.send_operation(piece, &mut self.out.messages);
        }
    }

    /// Starts a batch of the pieces of grant `id`, on the queue pair at `index`. Returns whether any has started.
    fn start_batch(&mut self, id: u64, index: usize, key: Key, batch: &mut Batch) -> bool {
        let Some(rail) = self.requester.rail(index) else { return false };
        let (caps, is_striped) =
            (self.env.rails().capabilities(rail).clone(), self.requester.is_striped());
        let costs = SlotCosts::new(&caps, is_striped);
        let longest = PIECE_BYTES.min(caps.max_message_bytes);
        let merge_bytes = if self.posting.merging { longest } else { 0 };
        let (free_slots, mut slots_per_run) = (self.requester.free_slots(index, self.env), 1);
        batch.clear();
        while batch.bytes() < PIECE_BYTES
            && let Some(piece) = self.next_contiguous_piece(id, longest)
            && self.requester.can_carry(index, key, piece.action, self.env)
            && self.admits(&piece)
        {
            slots_per_run = slots_per_run.max(costs.of(piece.action));
            let most_ranges =
                if piece.action == Action::Read { caps.scatter_ranges } else { caps.gather_ranges };
            let ranges =
                if self.store_to_use_in_place(&piece, &caps).is_some() { most_ranges } else { 1 };
            if !batch.add(
                piece,
                RunLimits { bytes: merge_bytes, ranges },
                free_slots / slots_per_run,
            ) {
                break;
            }
            self.start(&piece);
        }

        let now = if is_striped { self.env.read_clock() } else { self.env.now() };
        let mut made_progress = false;
        for (run, pieces) in batch.runs() {
            // Without chaining, posting an earlier run may have broken the queue pair.
            let staged =
                self.requester.rail(index).map(|rail| self.stage(run, pieces.clone(), key, rail));
            let is_pending = matches!(staged, Some(Registration::Pending));
            if let Some(Registration::Done(staged)) = staged {
                made_progress = true;
                self.requester.push(index, staged, pieces, (costs, now), self.borrower);
                if !self.posting.chaining {
                    self.post();
                }
            } else if is_pending
                || !run.whole.on_device && (self.requester.has_work() || !self.flush_writes(id))
            {
                // A callback or a completion is sure to come, and may bring registered memory.
                self.policy.refund(run.whole.len);
                pieces.for_each(|piece| self.borrower.repeat(piece));
            } else {
                made_progress = true;
                pieces.for_each(|piece| self.carry_without_adapter(piece));
            }
        }
        made_progress
    }

    /// Up to `longest` bytes that may start on grant `id`, and lie together in our store.
    fn next_contiguous_piece(&mut self, id: u64, longest: usize) -> Option<Piece> {
        let mut piece = self.borrower.next_piece(id, longest)?;
        if let Some(buffer) = self.borrower.buffer(&piece) {
            let run = buffer.run_from(piece.local);
            (piece.in_store, piece.len) = (run.start, piece.len.min(run.len()));
        }
        Some(piece)
    }

    /// Makes the work request for a run, unless there is no registered memory for it.
    fn stage(
        &mut self,
        run: Run,
        pieces: impl Iterator<Item = Piece>,
        key: Key,
        rail: RailId,
    ) -> Registration<Staged> {
        let Piece { action, remote, len, on_device, .. } = run.whole;
        let at = Remote { key: key.rkey, address: key.address.wrapping_add(remote) };
        let op = match action {
            Action::Write => Op::Write(at),
            Action::FetchAdd(add) => Op::FetchAdd(at, add),
            Action::CompareSwap(expect, swap) => Op::CompareSwap { at, expect, swap },
            Action::Read | Action::Notify(_) => Op::Read(at),
        };
        let store = self
            .store_to_use_in_place(&run.whole, self.env.rails().capabilities(rail))
            .filter(|_| run.in_place)
            .cloned();
        let mut rail = self.env.rails_mut().rail(rail);
        match store.map(|store| rail.name_in_store(&store, run.whole.in_store, len, self.channel)) {
            Some(Registration::Done(local)) => {
                for piece in pieces.filter(|_| action == Action::Read) {
                    if let Some(buffer) = self.borrower.buffer(&piece) {
                        buffer.expose_to_adapter();
                    }
                }
                self.out.stats.registered_bytes += len as u64;
                return Registration::Done(Staged { run, work: Work::new(op, local), copy: None });
            }
            Some(Registration::Pending) => return Registration::Pending,
            Some(Registration::Refused(error)) => self.out.explain(&error.to_string()),
            None => {}
        }
        if on_device {
            return Registration::Refused(slipring_fabric::Error::Invalid(
                "a dma-buf cannot be copied",
            ));
        }
        let copy = match rail.spare(len.next_power_of_two(), self.channel) {
            Registration::Done(copy) => copy,
            Registration::Pending => return Registration::Pending,
            Registration::Refused(error) => {
                if !self.requester.has_work() {
                    self.out.explain(&error.to_string());
                }
                return Registration::Refused(error);
            }
        };
        for piece in pieces.filter(|_| action == Action::Write) {
            if let Some(buffer) = self.borrower.buffer(&piece) {
                let bytes = buffer.store().memory.view(piece.in_store, piece.len);
                copy.write_view((piece.remote - remote) as usize, bytes);
            }
        }
        self.out.stats.copied_bytes += len as u64;
        Registration::Done(Staged {
            run,
            work: Work::new(op, rail.name(&copy, 0, len).0),
            copy: Some(copy),
        })
    }

    /// The store of a piece, if that is worth registering with such an adapter.
    fn store_to_use_in_place(&self, piece: &Piece, adapter: &Capabilities) -> Option<&Arc<Store>> {
        let store = self.borrower.buffer(piece).as_ref()?.store();
        let is_worthwhile = store.is_pool()
            || store.is_on_device()
            || store.memory.len() >= self.posting.register_bytes;
        // On such a device, a READ would give the peer a key that writes the whole store.
        let exposes_store = piece.action == Action::Read && adapter.read_needs_remote_write;
        (is_worthwhile && !exposes_store).then_some(store)
    }
}

/// The mirrored bytes from where `piece` starts, if it is a read.
fn mirrored<'a>(imports: &'a Imports, piece: &Piece) -> Option<View<'a>> {
    if piece.action == Action::Read { imports.view(piece.grant, piece.remote) } else { None }
}
