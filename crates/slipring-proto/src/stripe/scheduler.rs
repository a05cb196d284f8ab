//! Cutting a stream into numbered stripes, assigning them to lanes, and assigning again those that are lost.
//!
//! Each lane delivers in order, so its other end need only say how many stripes it has taken there. Those counts are
//! the selective acknowledgements. Every number is delivered in the end: one whose bytes the peer has got in another
//! way goes as an empty stripe.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slipring_reorder::Scoreboard;

use super::queue::{LaneQueue, NEVER_SENT};
use crate::Result;
use crate::memory::Block;
use crate::stream::Outbox;
use crate::wire::frame::MAX_PATHS;
use crate::wire::packet::WHOLE_BYTES;
use crate::wire::{FRAGMENT_BYTES, Label, Part, STRIPE_WINDOW};

/// A last piece that is shorter than this waits while its lane is held up, and grows meanwhile.
const SHORT_BYTES: usize = 16 << 10;
/// Lanes report completions in steps of about this much.
const STEP_BYTES: u64 = 4 * FRAGMENT_BYTES as u64;
/// The least and most time between two looks at the lanes, and that for one that has not been measured.
const LEAST_ROUND: Duration = Duration::from_millis(10);
const MOST_ROUND: Duration = Duration::from_millis(500);
const UNMEASURED: Duration = Duration::from_millis(100);

// A set of paths fits a word.
const _: () = assert!(MAX_PATHS <= 64);

/// What a lane shows of itself: its count of events, and whether it has work in flight.
pub type Activity = (u64, bool);

/// Decides which lane carries each stripe of one stream.
#[derive(Debug)]
pub struct Scheduler<B> {
    board: Scoreboard,
    /// Where each stripe lies in the stream, from the oldest that is not confirmed.
    ranges: VecDeque<(u64, usize)>,
    /// One for each path that has a proven lane.
    queues: Vec<Option<LaneQueue<B>>>,
    /// The lane that the peer last sent on. An answer there carries its acknowledgement.
    pub preferred_lane: usize,
    /// Looks at the lanes since a stripe was last taken.
    idle_rounds: u32,
    /// The bytes that it has assigned more than once.
    pub resent_bytes: u64,
}

impl<B> Default for Scheduler<B> {
    fn default() -> Self {
        let (ranges, queues, preferred_lane, idle_rounds, resent_bytes) = Default::default();
        Self {
            board: Scoreboard::new(0, STRIPE_WINDOW),
            ranges,
            queues,
            preferred_lane,
            idle_rounds,
            resent_bytes,
        }
    }
}

impl<B: Block> Scheduler<B> {
    /// Starts to use the lane on path `index`.
    pub fn add_lane(&mut self, index: usize) {
        self.queues.resize_with(self.queues.len().max(index + 1), || None);
        self.queues[index].get_or_insert_with(LaneQueue::new);
    }

    /// Has other lanes carry what this one did not deliver. Its queue pair must be gone.
    pub fn remove_lane(&mut self, index: usize) {
        if let Some(mut queue) = self.queues.get_mut(index).and_then(Option::take) {
            queue.write_off(|number| self.board.lose(number));
        }
    }

    /// The stripes of the lane on path `index`, if that is in use.
    pub fn queue(&self, index: usize) -> Option<&LaneQueue<B>> {
        self.queues.get(index)?.as_ref()
    }

    /// Like [`queue`](Self::queue), to send them.
    pub fn queue_mut(&mut self, index: usize) -> Option<&mut LaneQueue<B>> {
        self.queues.get_mut(index)?.as_mut()
    }

    fn queues(&self) -> impl Iterator<Item = (usize, &LaneQueue<B>)> {
        self.queues.iter().enumerate().filter_map(|(index, queue)| Some((index, queue.as_ref()?)))
    }

    /// Whether some stripe leaves only as the context is polled.
    pub fn has_unsent(&self) -> bool {
        self.queues().any(|(_, queue)| queue.has_unsent())
            || self.queues().all(|(_, queue)| queue.stalled)
    }

    fn backlog(&self) -> u64 {
        self.queues()
            .filter(|(_, queue)| !queue.stalled)
            .map(|(_, queue)| queue.estimator.queued())
            .sum()
    }

    /// The lane that would deliver `len` bytes first.
    fn choose(&self, len: usize, now: Instant) -> Option<usize> {
        let backlog = self.backlog();
        let costs = self.queues().filter(|(_, queue)| queue.len() < STRIPE_WINDOW as usize).map(
            |(index, queue)| {
                let discount = if backlog == 0 && index == self.preferred_lane { 0.5 } else { 1.0 };
                (index, queue.stalled, discount * queue.estimator.finish(len, backlog, now))
            },
        );
        costs.min_by(|a, b| a.1.cmp(&b.1).then(a.2.total_cmp(&b.2))).map(|(index, ..)| index)
    }

    /// Assigns again what has been lost.
    pub fn reassign_lost(&mut self, outbox: &Outbox<B>, now: Instant) {
        while let Some(number) = self.board.next_lost() {
            let (position, len) = self.ranges[number.wrapping_sub(self.board.oldest()) as usize];
            let (label, source) = cut(outbox, number, position, len);
            let Some(queue) =
                self.choose(label.part.len, now).and_then(|index| self.queue_mut(index))
            else {
                return self.board.lose(number);
            };
            queue.push_repeat(label, source, now);
            self.resent_bytes += label.part.len as u64;
        }
    }

    /// Assigns what has never been sent, while the lanes hold less than `most_bytes`. A long segment is cut into stripes of up to
    /// so many `fragments`.
    pub fn assign(
        &mut self,
        outbox: &mut Outbox<B>,
        most_bytes: u64,
        fragments: usize,
        now: Instant,
    ) {
        let held_up = self
            .queues()
            .filter(|(_, queue)| queue.has_unsent())
            .fold(0_u64, |set, (index, _)| set | 1 << index);
        while self.backlog() < most_bytes.max(STEP_BYTES)
            && let Some(Part { position, len: ready, .. }) = outbox.peek().map(|piece| piece.part)
        {
            let (len, may_grow) = (
                ready.div_ceil(ready.div_ceil(fragments * WHOLE_BYTES)),
                outbox.unsent_bytes() < SHORT_BYTES as u64,
            );
            let index =
                self.choose(len, now).filter(|index| !may_grow || held_up & 1 << index == 0);
            let queue = index.and_then(|index| self.queues[index].as_mut());
            let Some(queue) = queue.filter(|queue| !queue.estimator.is_beyond_its_reading()) else {
                return;
            };
            let Some(number) = self.board.issue() else { return };
            let (label, source) = cut(outbox, number, position, len);
            queue.push(label, source, now);
            self.ranges.push_back((position, len));
            outbox.advance(len);
        }
    }

    /// Takes the peer's count of the stripes that it has taken from a lane. Returns their new bytes.
    pub fn handle_taken(&mut self, index: usize, count: u64, now: Instant) -> Result<u64> {
        let (oldest, mut bytes) = (self.board.oldest(), 0);
        let queue = self.queues.get_mut(index).and_then(Option::as_mut).ok_or(NEVER_SENT)?;
        queue.take(count, now, |label| {
            self.board.confirm(label.number);
            (bytes, self.idle_rounds) = (bytes + label.part.len as u64, 0);
        })?;
        self.ranges.drain(..self.board.oldest().wrapping_sub(oldest) as usize);
        Ok(bytes)
    }

    /// Starts a round of watching. Returns its length, unless no lane is relied on.
    pub fn begin_round(&mut self, activity: impl Fn(usize) -> Activity) -> Option<Duration> {
        let waits = self.queues().filter(|(_, queue)| queue.is_relied_on());
        let patience = waits
            .map(|(_, queue)| queue.estimator.patience(STEP_BYTES).unwrap_or(UNMEASURED))
            .max()?;
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.iter_mut().for_each(|queue| queue.activity = activity(index).0);
        }
        // A peer that does not poll is probed ever more seldom.
        let slowing = 1 << self.idle_rounds.saturating_sub(4).min(6);
        Some(MOST_ROUND.min((LEAST_ROUND + patience.min(MOST_ROUND)) * slowing))
    }

    /// Ends a round. A lane that has been silent for two, while another has answered, loses its stripes to the
    /// others long before its adapter gives up. Returns whether one is silent, so that all must be probed.
    pub fn end_round(&mut self, activity: impl Fn(usize) -> Activity) -> bool {
        let some_answer = self.queues().any(|(index, queue)| queue.activity != activity(index).0);
        let mut silence = false;
        self.idle_rounds = self.idle_rounds.saturating_add(1);
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let Some(queue) = queue else { continue };
            let (events, working) = activity(index);
            let silent = queue.is_relied_on() && queue.activity == events;
            if std::mem::replace(&mut queue.suspect, silent) && silent && working && some_answer {
                queue.stalled = true;
                queue.write_off(|number| self.board.lose(number));
            }
            silence |= silent;
        }
        silence
    }

    /// Gives back spare capacity.
    pub fn shrink(&mut self) {
        self.ranges.shrink_to(4);
        self.queues.iter_mut().flatten().for_each(LaneQueue::shrink);
    }
}

/// A stripe's label and source. It is empty if the peer has all its bytes.
fn cut<B: Block>(
    outbox: &Outbox<B>,
    number: u32,
    position: u64,
    len: usize,
) -> (Label, Option<(B, usize)>) {
    let wanted = position + len as u64 > outbox.acks().landed.get();
    match outbox.find(position).filter(|_| wanted) {
        Some((start, piece)) => (
            Label { number, start, part: Part { len, ..piece.part } },
            Some((piece.block.clone(), piece.offset)),
        ),
        None => (Label { number, start: 0, part: Part::default() }, None),
    }
}
