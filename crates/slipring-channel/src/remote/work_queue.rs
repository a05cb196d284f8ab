//! The work requests on one of the borrower's queue pairs, from their making to their completion.
//!
//! They are numbered in order, and each bears its number as its token. An adapter can acknowledge a WRITE before its bytes
//! are in memory, so where that matters a *flush* follows: a short READ, which cannot pass the WRITE.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use slipring_fabric::{Capabilities, Checkpoint, Op, Work};
use slipring_proto::remote::{Action, Piece, Refusal, Run};
use slipring_proto::stripe::{RateEstimator, Sample};

use super::io::Environment;
use super::output::{FULL_QUEUE_PAUSE, Output};
use super::queue_pair::QueuePair;
use super::request::Borrower;
use crate::lane::ONE_SIDED_SEAT;
use crate::memory::Block;

/// Which work requests need a second slot of the send queue, for a READ behind them.
#[derive(Debug, Clone, Copy)]
pub(super) struct SlotCosts {
    reads_end_early: bool,
    /// A WRITE has landed only when a flush behind it has completed.
    flushes_writes: bool,
}

impl SlotCosts {
    /// WRITEs need a flush on a device with no acknowledgements, and where a later WRITE or what comes by another rail could
    /// pass them.
    pub(super) fn new(caps: &Capabilities, is_striped: bool) -> Self {
        let flushes_writes =
            !caps.acknowledged || !caps.ordered_placement || is_striped && !caps.needs_cpu;
        Self { reads_end_early: caps.reads_end_early, flushes_writes }
    }

    pub(super) fn of(self, action: Action) -> usize {
        1 + usize::from(if action == Action::Read {
            self.reads_end_early
        } else {
            self.flushes_writes
        })
    }

    pub(super) fn flushes_writes(self) -> bool {
        self.flushes_writes
    }
}

/// A run of pieces that is ready for an adapter.
#[derive(Debug)]
pub(super) struct Staged {
    pub(super) run: Run,
    pub(super) work: Work,
    /// The registered block that its bytes are copied through, unless they are in place.
    pub(super) copy: Option<Block>,
}

/// A work request that has not completed. One with no pieces is a flush.
#[derive(Debug)]
struct Outstanding {
    pieces: usize,
    copy: Option<Block>,
    slots: usize,
    sample: Option<Sample>,
}

#[derive(Debug, Default)]
pub(super) struct WorkQueue {
    outstanding: VecDeque<Outstanding>,
    /// Their pieces, in order. After [`suspend`](Self::suspend) these stay alone.
    pieces: VecDeque<Piece>,
    used_slots: usize,
    /// What the provider has not yet taken, and whether the last of it has yet to ask for a completion.
    unposted: Vec<Work>,
    /// The further ranges of those that have some.
    unposted_ranges: Vec<Range<usize>>,
    needs_signal: bool,
    /// That completion must come from a flush, if the last is a WRITE.
    needs_flush: bool,
    /// How many work requests have ended.
    completed: u64,
    /// How many the latest flush covers, and how many the latest that has completed does.
    flushing: u64,
    flushed: u64,
    estimator: RateEstimator,
}

impl WorkQueue {
    /// How many work requests it has ever been given.
    pub(super) fn count(&self) -> u64 {
        self.completed + self.outstanding.len() as u64
    }

    /// The room in the send queue of `pair`. Beyond its seat, that depends on the adapter's other work.
    pub(super) fn free_slots(&self, pair: &QueuePair, env: &impl Environment) -> usize {
        let Some((rail, _)) = pair.queue() else { return 0 };
        // Each request that is not yet posted may take two.
        let headroom = env.rails().free_headroom(rail).saturating_sub(2 * self.unposted.len());
        ONE_SIDED_SEAT
            .send
            .saturating_sub(self.used_slots)
            .max(headroom.min(pair.send_depth() - self.used_slots))
    }

    pub(super) fn estimator(&self) -> &RateEstimator {
        &self.estimator
    }

    pub(super) fn push(
        &mut self,
        pair: &mut QueuePair,
        Staged { run, mut work, copy }: Staged,
        pieces: impl Iterator<Item = Piece>,
        costs: SlotCosts,
        now: Instant,
    ) {
        let (slots, sample) = (costs.of(run.whole.action), self.estimator.load(run.whole.len, now));
        let first = self.pieces.len();
        self.pieces.extend(pieces);
        if copy.is_none() {
            gather(&mut work, self.pieces.range(first..), &mut self.unposted_ranges);
        }
        self.add(pair, work, Outstanding { pieces: run.pieces, copy, slots, sample: Some(sample) });
        self.needs_flush = costs.flushes_writes;
    }

    fn add(&mut self, pair: &mut QueuePair, work: Work, outstanding: Outstanding) {
        pair.note_work();
        self.unposted.push(Work { token: self.count(), ..work });
        self.used_slots += outstanding.slots;
        self.outstanding.push_back(outstanding);
        self.needs_signal = true;
    }

    /// Whether the first `count` work requests are known to be in the owner's memory. If not, it adds a flush, unless one
    /// is under way. With no room for one, the next completion leads to another call.
    pub(super) fn flush(
        &mut self,
        count: u64,
        pair: &mut QueuePair,
        env: &impl Environment,
    ) -> bool {
        if count > self.flushing && self.free_slots(pair, env) > 0 {
            // It is too short to need a second READ behind it.
            let (work, outstanding) =
                (pair.flush(), Outstanding { pieces: 0, copy: None, slots: 1, sample: None });
            self.add(pair, work, outstanding);
            self.flushing = self.count();
        }
        count <= self.flushed
    }

    /// Asks for one completion behind all that has been added, and rings the doorbell.
    pub(super) fn post(
        &mut self,
        pair: &QueuePair,
        checkpoint: &mut Checkpoint,
        out: &mut Output,
        env: &mut impl Environment,
    ) -> slipring_fabric::Result<()> {
        let (Some(last), Some((rail, queue))) = (self.unposted.last_mut(), pair.queue()) else {
            return Ok(());
        };
        if std::mem::take(&mut self.needs_signal) {
            if self.needs_flush && matches!(last.op, Op::Write(_)) {
                let flush = pair.flush().signaled(last.token);
                self.unposted.push(flush);
            } else {
                last.signaled = true;
            }
        }
        let mut rail = env.rails_mut().rail(rail);
        let domain = rail.domain();
        // One doorbell takes only so many.
        while !self.unposted.is_empty() {
            let before = domain.counters().requests;
            let posted = domain.post_gathered(queue, &self.unposted, &self.unposted_ranges)?;
            let Some(&last) = self.unposted[..posted].last() else { break };
            let ranges = self
                .unposted
                .drain(..posted)
                .map(|work| usize::from(work.more_ranges))
                .sum::<usize>();
            self.unposted_ranges.drain(..ranges);
            out.stats.work_requests += domain.counters().requests - before;
            out.stats.doorbells += 1;
            if last.signaled {
                checkpoint.posted((pair.id().index as u64, last.token), || domain.now());
            }
        }
        if !self.unposted.is_empty() {
            out.retry_at(env.now() + FULL_QUEUE_PAUSE);
        }
        Ok(())
    }

    /// Finishes the work requests up to the one with `token`. `clock` gives the time, if the rate is to be measured.
    pub(super) fn complete(
        &mut self,
        token: u64,
        pair: &mut QueuePair,
        borrower: &mut Borrower,
        clock: impl FnOnce() -> Option<Instant>,
    ) {
        let mut latest_sample = None;
        while self.completed <= token
            && let Some(done) = self.outstanding.pop_front()
        {
            pair.note_completion();
            self.completed += 1;
            self.used_slots -= done.slots;
            latest_sample = done.sample.or(latest_sample);
            if done.pieces == 0 {
                self.flushed = self.completed;
            }
            let mut offset = 0;
            for piece in self.pieces.drain(..done.pieces) {
                let mut previous = 0;
                if let Some(copy) = done.copy.as_ref().filter(|_| piece.action != Action::Write) {
                    let fetched = copy.view(offset, piece.len);
                    match borrower.buffer(&piece) {
                        Some(buffer) => buffer.write_view(piece.local, fetched),
                        // Only an atomic has no buffer.
                        None => previous = fetched.read(0).unwrap_or(0),
                    }
                }
                offset += piece.len;
                borrower.finish(&piece, Ok(previous));
            }
            self.estimator.unload(offset);
        }
        if let Some(sample) = latest_sample
            && let Some(now) = clock()
        {
            self.estimator.measure(sample, now);
        }
    }

    /// Drops the work of a queue pair whose end here is destroyed. Its pieces stay in flight, since they may still land.
    pub(super) fn suspend(&mut self) {
        let (pieces, count) = (std::mem::take(&mut self.pieces), self.count());
        *self = Self {
            pieces,
            completed: count,
            flushing: count,
            flushed: self.flushed,
            ..Self::default()
        };
    }

    /// Repeats the suspended reads and writes, now that the owner's end is destroyed too. An atomic is never repeated.
    pub(super) fn resume(&mut self, borrower: &mut Borrower) {
        // Destroying that end has put the WRITEs in memory.
        self.flushed = self.completed;
        while let Some(piece) = self.pieces.pop_back() {
            if piece.action.is_atomic() {
                borrower.finish(&piece, Err(Refusal::OutcomeUnknown));
            } else {
                borrower.repeat(piece);
            }
        }
    }
}

/// Has a request name `pieces` where they lie in their store. It is given as if they lay together, from the first on.
fn gather<'a>(
    work: &mut Work,
    pieces: impl Iterator<Item = &'a Piece>,
    more: &mut Vec<Range<usize>>,
) {
    let Some(first) = &mut work.local else { return };
    first.len = 0;
    for piece in pieces {
        match more.last_mut().filter(|_| work.more_ranges > 0) {
            None if first.offset + first.len == piece.in_store => first.len += piece.len,
            Some(last) if last.end == piece.in_store => last.end += piece.len,
            _ => {
                more.push(piece.in_store..piece.in_store + piece.len);
                work.more_ranges += 1;
            }
        }
    }
}
