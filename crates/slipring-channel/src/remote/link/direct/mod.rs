//! Posting on our queue pairs to the peer's memory.

mod lifecycle;

use std::collections::VecDeque;
use std::time::Instant;

use slipring_fabric::{Capabilities, Event as Completion, Local, Op, Remote, Work};

use super::borrower::Borrower;
use super::desk::Desk;
use super::keys::CROWDED_PAUSE;
use super::line::{Line, Role};
use crate::lane::{ONE_SIDED_DEPTHS, RETRY, Rail, RailId};
use crate::memory::Block;
use crate::remote::Environment;
use crate::remote::Local as Buffer;
use crate::remote::queue::{Piece, Run};
use crate::remote::request::Action;
use crate::remote::wire::PIECE_BYTES;
use slipring_proto::Backoff;
use slipring_proto::stripe::{RateEstimator, Sample};

/// One work request. One with no pieces is a witness.
#[derive(Debug)]
struct Flight {
    pieces: usize,
    /// Where its bytes are, unless they are in place.
    copy: Option<Block>,
    slots: usize,
    sample: Option<Sample>,
}

#[derive(Debug)]
pub(super) struct Lane {
    pub(super) line: Line,
    flights: VecDeque<Flight>,
    /// Those of the flights, in order. While the line is idle they are suspended.
    pieces: VecDeque<Piece>,
    /// What the provider has not yet taken, and whether a completion has been asked for all of it.
    unposted: Vec<Work>,
    signaled: bool,
    retired: u64,
    /// How many flights had been launched with the latest witness. Once it has retired, their bytes are in memory.
    witnessed_flights: u64,
    /// How many had been launched with the latest witness that has retired.
    placed_flights: u64,
    slots: usize,
    estimator: RateEstimator,
    /// It is to be closed when its work is done, and if it is moving then opened on another port.
    draining: bool,
    moving: bool,
    /// The latest batch needs a READ behind it.
    witnessed: bool,
    backoff: Backoff,
    retry_at: Option<Instant>,
}

impl Lane {
    fn new(index: usize) -> Self {
        let (flights, pieces, unposted, retired, slots, estimator, draining, retry_at) =
            Default::default();
        let line = Line::new(Role::Borrower, index);
        Self {
            line,
            flights,
            pieces,
            unposted,
            signaled: true,
            retired,
            witnessed_flights: 0,
            placed_flights: 0,
            slots,
            estimator,
            draining,
            moving: false,
            witnessed: false,
            backoff: RETRY,
            retry_at,
        }
    }

    fn launched(&self) -> u64 {
        self.retired + self.flights.len() as u64
    }

    /// Launches a READ behind all its flights, unless it is full. A completion then calls for another try.
    fn launch_witness(&mut self, env: &impl Environment) {
        let Some((rail, _)) = self.line.place() else { return };
        let slots = 1 + usize::from(env.rails().capabilities(rail).reads_end_early);
        if self.slots + slots <= ONE_SIDED_DEPTHS.send {
            self.unposted.push(Work { token: self.launched(), ..self.line.witness() });
            self.flights.push_back(Flight { pieces: 0, copy: None, slots, sample: None });
            (self.slots, self.signaled) = (self.slots + slots, false);
            self.witnessed_flights = self.launched();
        }
    }

    pub(super) fn takes_work(&self) -> bool {
        !self.draining && self.line.place().is_some()
    }

    /// Whether keys for it are worth waiting for.
    pub(super) fn is_promising(&self) -> bool {
        self.takes_work() || !self.draining && self.backoff.failures == 0 && !self.line.is_idle()
    }

    /// Our port and the companion's path, unless it is idle.
    fn way(&self) -> Option<(usize, usize)> {
        self.line.site.filter(|_| !self.line.is_idle()).map(|site| (site.port, self.line.path))
    }

    /// The cheapest lane gets the next batch. On one path that is the least loaded, and a full one comes last.
    /// Across paths it is the one that would finish `len` bytes first, given `timing`: the backlog, and the time.
    pub(super) fn cost(&self, len: usize, timing: Option<(u64, Instant)>) -> (bool, u64) {
        match timing {
            None => (self.slots + 2 > ONE_SIDED_DEPTHS.send, self.estimator.queued()),
            Some((backlog, now)) => {
                (false, (1e9 * self.estimator.finish(len, backlog, now)) as u64)
            }
        }
    }

    /// Whether more should wait until it has been measured with as much.
    pub(super) fn is_beyond_its_reading(&self) -> bool {
        self.estimator.is_beyond_its_reading()
    }

    /// Asks for a completion behind all that has been launched, and rings the doorbell.
    fn post(&mut self, desk: &mut Desk, env: &mut impl Environment) -> slipring_fabric::Result<()> {
        let (Some(last), Some((rail, queue))) = (self.unposted.last_mut(), self.line.place())
        else {
            return Ok(());
        };
        if !std::mem::replace(&mut self.signaled, true) {
            if last.op.fetches() || !std::mem::take(&mut self.witnessed) {
                last.signaled = true;
            } else {
                let witness = self.line.witness().signaled(last.token);
                self.unposted.push(witness);
            }
        }
        let mut rail = env.rails_mut().rail(rail);
        let domain = rail.domain();
        let before = domain.counters().requests;
        let posted = domain.post(queue, &self.unposted)?;
        desk.stats.work_requests += domain.counters().requests - before;
        desk.stats.doorbells += u64::from(posted > 0);
        if let Some(last) = self.unposted.drain(..posted).next_back().filter(|last| last.signaled) {
            desk.toll
                .checkpoint
                .posted((self.line.id.index as u64, last.token), || env.read_clock());
        }
        if !self.unposted.is_empty() {
            desk.run_again(env.now() + CROWDED_PAUSE);
        }
        Ok(())
    }
}

/// Whether only a READ behind a WRITE shows that it has landed. That is so with no acknowledgements. And an adapter
/// can acknowledge bytes that are not yet in memory, where what comes through another would pass them.
fn needs_witness(caps: &Capabilities, desk: &Desk) -> bool {
    !caps.acknowledged || desk.striped && !caps.needs_cpu
}

/// The send slots that a work request may take, with its witness.
fn slots_for(action: Action, caps: &Capabilities, desk: &Desk) -> usize {
    1 + usize::from(if action == Action::Read {
        caps.reads_end_early
    } else {
        needs_witness(caps, desk)
    })
}

impl Borrower {
    /// Whether all that has been written to a grant is in the owner's memory. If not, it sets about finding out.
    ///
    /// An adapter can acknowledge bytes that it has yet to place. A message could pass them, since any message may end
    /// up on TCP. So whatever the owner's processor is to do waits for a READ behind them.
    pub(super) fn witness_writes(&mut self, id: u64, env: &impl Environment) -> bool {
        let mut placed = true;
        for (lane, &written) in self.lanes.iter_mut().zip(&self.grants[&id].written) {
            if written > lane.witnessed_flights {
                lane.launch_witness(env);
            }
            placed &= written <= lane.placed_flights;
        }
        placed
    }

    /// Starts a batch of one grant's pieces on a lane. Returns whether any has started.
    pub(super) fn fill_lane(
        &mut self,
        index: usize,
        id: u64,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) -> bool {
        let (Some((rail, _)), Some(key)) =
            (self.lanes[index].line.place(), self.grants[&id].keys[index])
        else {
            return false;
        };
        let caps = env.rails().capabilities(rail);
        let longest = PIECE_BYTES.min(caps.max_message_bytes);
        let merge_bytes = if self.posting.merging { longest } else { 0 };
        let (mut batch, mut dearest) = (std::mem::take(&mut self.batch), 1);
        batch.clear();
        while batch.bytes() < PIECE_BYTES
            && let Some(piece) = self.next_piece(id, longest, desk)
            && self.suits(index, &piece, env)
            && self.admits(&piece, desk, env)
        {
            dearest = dearest.max(slots_for(piece.action, caps, desk));
            if !batch.add(
                piece,
                merge_bytes,
                (ONE_SIDED_DEPTHS.send - self.lanes[index].slots) / dearest,
            ) {
                break;
            }
            self.start(&piece, desk);
        }

        let (mut moved, now) = (false, if desk.striped { env.read_clock() } else { env.now() });
        for (run, pieces) in batch.runs() {
            if self.lanes[index].line.place().is_some()
                && self.launch(
                    (index, now),
                    (run, key),
                    pieces.clone(),
                    desk,
                    &mut env.rails_mut().rail(rail),
                )
            {
                moved = true;
                if !self.posting.chaining {
                    self.post_lane(index, desk, env);
                }
            } else if !run.whole.on_device && (self.is_working() || !self.witness_writes(id, env)) {
                pieces.for_each(|piece| self.repeat(piece, desk));
            } else {
                moved = true;
                pieces.for_each(|piece| self.go_without_adapter(piece, desk));
            }
        }
        self.batch = batch;
        moved
    }

    /// Makes a work request of a run. Returns `false` if there is no registered memory for it.
    fn launch(
        &mut self,
        (index, now): (usize, Instant),
        (run, key): (Run, Remote),
        pieces: impl Iterator<Item = Piece> + Clone,
        desk: &mut Desk,
        rail: &mut Rail<'_>,
    ) -> bool {
        let Run { whole: Piece { action, remote, len, .. }, .. } = run;
        let (local, copy) = if let Some(local) = self.in_place(&run, desk, rail) {
            for piece in pieces.clone().filter(|_| action == Action::Read) {
                if let Some(Buffer::Shared(shared)) = &self.jobs[piece.ticket].local {
                    shared.expose_to_adapter();
                }
            }
            desk.stats.registered_bytes += len as u64;
            (local, None)
        } else if run.whole.on_device {
            return false;
        } else if let Some(copy) = rail.spare(len.next_power_of_two()) {
            for piece in pieces.clone().filter(|_| action == Action::Write) {
                let bytes = self.memory(&piece).map(|memory| memory.view(piece.local, piece.len));
                bytes
                    .into_iter()
                    .for_each(|bytes| copy.write_view((piece.remote - remote) as usize, bytes));
            }
            desk.stats.copied_bytes += len as u64;
            (rail.name(&copy, 0, len).0, Some(copy))
        } else {
            if !self.is_working() {
                desk.explain("the budget has no registered memory left to copy through");
            }
            return false;
        };
        let at = Remote { address: key.address.wrapping_add(remote), ..key };
        let op = match action {
            Action::Write => Op::Write(at),
            Action::FetchAdd(add) => Op::FetchAdd(at, add),
            Action::CompareSwap(expect, swap) => Op::CompareSwap { at, expect, swap },
            Action::Read | Action::Notify(_) => Op::Read(at),
        };
        let caps = rail.capabilities();
        let (slots, witnessed) = (slots_for(action, caps, desk), needs_witness(caps, desk));
        let lane = &mut self.lanes[index];
        lane.unposted.push(Work { token: lane.launched(), ..Work::new(op, local) });
        lane.flights.push_back(Flight {
            pieces: run.pieces,
            copy,
            slots,
            sample: Some(lane.estimator.load(len, now)),
        });
        lane.pieces.extend(pieces);
        // A WRITE that has a witness of its own completes only when it is in memory.
        if let Some(borrowed) = self.grants.get_mut(&run.whole.grant)
            && action != Action::Read
            && !witnessed
        {
            borrowed.written[index] = lane.launched();
        }
        (lane.slots, lane.signaled, lane.witnessed) = (lane.slots + slots, false, witnessed);
        true
    }

    /// Names a run's bytes where they lie, if they are worth registering and can be.
    fn in_place(&self, run: &Run, desk: &mut Desk, rail: &mut Rail<'_>) -> Option<Local> {
        let store = self.jobs[run.whole.ticket].local.as_ref()?.place().0;
        let worth_it = store.is_pool()
            || store.is_on_device()
            || store.memory.len() >= self.posting.register_bytes;
        // There a READ would give the peer a key that writes the whole store.
        let exposes =
            run.whole.action == Action::Read && rail.capabilities().read_needs_remote_write;
        let named = (run.contiguous && worth_it && !exposes)
            .then(|| rail.name_in_store(store, run.whole.local, run.whole.len))?;
        named.inspect_err(|reason| desk.explain(reason)).ok()
    }

    fn post_lane(&mut self, index: usize, desk: &mut Desk, env: &mut impl Environment) {
        if let Err(error) = self.lanes[index].post(desk, env) {
            self.close_lane(index, &error.to_string(), desk, env);
            desk.run_again(env.now());
        }
    }

    pub(super) fn post_all(&mut self, desk: &mut Desk, env: &mut impl Environment) {
        (0..self.lanes.len()).for_each(|index| self.post_lane(index, desk, env));
    }

    pub(super) fn handle_completion(
        &mut self,
        rail: RailId,
        completion: Completion,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        let place = Some((rail, completion.queue()));
        let Some(index) = self.lanes.iter().position(|lane| lane.line.place() == place) else {
            return;
        };
        match completion {
            Completion::Completed { token, .. } => {
                desk.toll.checkpoint.completed((index as u64, token), || env.read_clock());
                let mut latest = None;
                while self.lanes[index].retired <= token
                    && let Some(flight) = self.lanes[index].flights.pop_front()
                {
                    latest = flight.sample.or(latest);
                    self.retire(index, flight, desk);
                }
                if let Some(sample) = latest.filter(|_| desk.striped) {
                    self.lanes[index].estimator.measure(sample, env.read_clock());
                }
            }
            Completion::Failed { cause, .. } | Completion::Broken { cause, .. } => {
                self.close_lane(index, &cause.to_string(), desk, env)
            }
            Completion::Received { .. } => {}
        }
    }

    /// Ends a lane's oldest flight, which has succeeded.
    fn retire(
        &mut self,
        index: usize,
        Flight { pieces, copy, slots, .. }: Flight,
        desk: &mut Desk,
    ) {
        let lane = &mut self.lanes[index];
        (lane.retired, lane.slots, lane.backoff) = (lane.retired + 1, lane.slots - slots, RETRY);
        lane.line.note_progress();
        if pieces == 0 {
            lane.placed_flights = lane.retired;
            return;
        }
        let mut offset = 0;
        for _ in 0..pieces {
            let Some(piece) = self.lanes[index].pieces.pop_front() else { return };
            let fetched = copy
                .as_ref()
                .filter(|_| piece.action != Action::Write)
                .map(|copy| copy.view(offset, piece.len));
            let previous =
                fetched.filter(|_| piece.action.is_atomic()).and_then(|word| word.read(0));
            if let Some(bytes) = fetched {
                self.deliver(&piece, bytes);
            }
            offset += piece.len;
            self.finish(&piece, Ok(previous.unwrap_or(0)), desk);
        }
        self.lanes[index].estimator.unload(offset);
    }

    /// Whether a completion, or else a review, is sure to come.
    pub(super) fn is_working(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.flights.is_empty())
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.lanes.iter().flat_map(|lane| [lane.line.due(), lane.retry_at]).flatten().min()
    }

    pub(super) fn queue_pairs(&self) -> usize {
        self.lanes.iter().filter(|lane| lane.takes_work()).count()
    }
}
