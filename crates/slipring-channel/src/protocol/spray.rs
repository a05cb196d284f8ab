//! Cutting a stream into numbered stripes, dealing them to lanes, and dealing again those that are lost.
//!
//! Each lane delivers in order, so its other end need only say how many stripes it has taken there. Those counts are
//! the selective acknowledgements. Every number is delivered in the end: one whose bytes the peer has got in another
//! way goes as an empty stripe.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slipring_reorder::Scoreboard;

use super::{FRAGMENT_BYTES, Hand, Label, NEVER_SENT, Outbox, Part, STRIPE_WINDOW};
use crate::Result;
use crate::memory::Block;

/// A last piece that is shorter than this waits while its lane is held up, and grows meanwhile.
const SHORT_BYTES: usize = 16 << 10;
/// Lanes report completions in steps of about this much.
const STEP_BYTES: u64 = 4 * FRAGMENT_BYTES as u64;
/// The least and most time between two looks at the lanes, and that for one that has not been measured.
const LEAST_ROUND: Duration = Duration::from_millis(10);
const MOST_ROUND: Duration = Duration::from_millis(500);
const UNMEASURED: Duration = Duration::from_millis(100);

// A set of paths fits a word.
const _: () = assert!(super::frame::MAX_PATHS <= 64);

/// What a lane shows of itself: its count of events, and whether it has work in flight.
pub(crate) type Pulse = (u64, bool);

#[derive(Debug)]
pub(crate) struct Spray {
    board: Scoreboard,
    /// Where each stripe lies in the stream, from the oldest that is not confirmed.
    ranges: VecDeque<(u64, usize)>,
    /// One for each path that has a proven lane.
    hands: Vec<Option<Hand>>,
    /// The lane that the peer last sent on. An answer there carries its acknowledgement.
    pub(crate) favourite: usize,
    /// Looks at the lanes since a stripe was last taken.
    fruitless_rounds: u32,
    pub(crate) resent_bytes: u64,
}

impl Spray {
    pub(crate) fn new() -> Self {
        let (ranges, hands, favourite, fruitless_rounds, resent_bytes) = Default::default();
        Self {
            board: Scoreboard::new(0, STRIPE_WINDOW),
            ranges,
            hands,
            favourite,
            fruitless_rounds,
            resent_bytes,
        }
    }

    pub(crate) fn add_lane(&mut self, index: usize) {
        self.hands.resize_with(self.hands.len().max(index + 1), || None);
        self.hands[index].get_or_insert_default();
    }

    /// Has other lanes carry what this one did not deliver. Its queue pair must be gone.
    pub(crate) fn remove_lane(&mut self, index: usize) {
        if let Some(mut hand) = self.hands.get_mut(index).and_then(Option::take) {
            hand.write_off(|number| self.board.lose(number));
        }
    }

    pub(crate) fn hand(&self, index: usize) -> Option<&Hand> {
        self.hands.get(index)?.as_ref()
    }

    pub(crate) fn hand_mut(&mut self, index: usize) -> Option<&mut Hand> {
        self.hands.get_mut(index)?.as_mut()
    }

    fn hands(&self) -> impl Iterator<Item = (usize, &Hand)> {
        self.hands.iter().enumerate().filter_map(|(index, hand)| Some((index, hand.as_ref()?)))
    }

    /// Whether some stripe leaves only as the context is polled.
    pub(crate) fn has_unsent(&self) -> bool {
        self.hands().any(|(_, hand)| hand.has_unsent())
            || self.hands().all(|(_, hand)| hand.stalled)
    }

    fn backlog(&self) -> u64 {
        self.hands().filter(|(_, hand)| !hand.stalled).map(|(_, hand)| hand.gauge.queued()).sum()
    }

    /// The lane that would deliver `len` bytes first.
    fn choose(&self, len: usize, now: Instant) -> Option<usize> {
        let backlog = self.backlog();
        let costs = self.hands().filter(|(_, hand)| hand.len() < STRIPE_WINDOW as usize).map(
            |(index, hand)| {
                let discount = if backlog == 0 && index == self.favourite { 0.5 } else { 1.0 };
                (index, hand.stalled, discount * hand.gauge.finish(len, backlog, now))
            },
        );
        costs.min_by(|a, b| a.1.cmp(&b.1).then(a.2.total_cmp(&b.2))).map(|(index, ..)| index)
    }

    /// Deals again what has been lost.
    pub(crate) fn deal_lost(&mut self, outbox: &Outbox, now: Instant) {
        while let Some(number) = self.board.next_lost() {
            let (position, len) = self.ranges[number.wrapping_sub(self.board.oldest()) as usize];
            let (label, source) = cut(outbox, number, position, len);
            let Some(hand) =
                self.choose(label.part.len, now).and_then(|index| self.hand_mut(index))
            else {
                return self.board.lose(number);
            };
            hand.push(label, source, now);
            self.resent_bytes += label.part.len as u64;
        }
    }

    /// Deals what has never been sent, while the lanes hold less than `most_bytes`.
    pub(crate) fn deal(&mut self, outbox: &mut Outbox, most_bytes: u64, now: Instant) {
        let held_up = self
            .hands()
            .filter(|(_, hand)| hand.has_unsent())
            .fold(0_u64, |set, (index, _)| set | 1 << index);
        while self.backlog() < most_bytes.max(STEP_BYTES)
            && let Some(Part { position, len: ready, .. }) = outbox.peek().map(|piece| piece.part)
        {
            let (len, may_grow) = (
                ready.div_ceil(ready.div_ceil(FRAGMENT_BYTES)),
                outbox.unsent_bytes() < SHORT_BYTES as u64,
            );
            let index =
                self.choose(len, now).filter(|index| !may_grow || held_up & 1 << index == 0);
            let hand = index.and_then(|index| self.hands[index].as_mut());
            let Some(hand) = hand.filter(|hand| !hand.gauge.is_beyond_its_reading()) else {
                return;
            };
            let Some(number) = self.board.issue() else { return };
            let (label, source) = cut(outbox, number, position, len);
            hand.push(label, source, now);
            self.ranges.push_back((position, len));
            outbox.advance(len);
        }
    }

    /// Takes the peer's count of the stripes that it has taken from a lane. Returns their new bytes.
    pub(crate) fn handle_taken(&mut self, index: usize, count: u64, now: Instant) -> Result<u64> {
        let (oldest, mut bytes) = (self.board.oldest(), 0);
        let hand = self.hands.get_mut(index).and_then(Option::as_mut).ok_or(NEVER_SENT)?;
        hand.take(count, now, |label| {
            self.board.confirm(label.number);
            (bytes, self.fruitless_rounds) = (bytes + label.part.len as u64, 0);
        })?;
        self.ranges.drain(..self.board.oldest().wrapping_sub(oldest) as usize);
        Ok(bytes)
    }

    /// Starts a round of watching. Returns its length, unless no lane is relied on.
    pub(crate) fn begin_round(&mut self, pulse: impl Fn(usize) -> Pulse) -> Option<Duration> {
        let waits = self.hands().filter(|(_, hand)| hand.is_relied_on());
        let patience =
            waits.map(|(_, hand)| hand.gauge.patience(STEP_BYTES).unwrap_or(UNMEASURED)).max()?;
        for (index, hand) in self.hands.iter_mut().enumerate() {
            hand.iter_mut().for_each(|hand| hand.pulse = pulse(index).0);
        }
        // A peer that does not poll is probed ever more seldom.
        let slowing = 1 << self.fruitless_rounds.saturating_sub(4).min(6);
        Some(MOST_ROUND.min((LEAST_ROUND + patience.min(MOST_ROUND)) * slowing))
    }

    /// Ends a round. A lane that has been silent for two, while another has answered, loses its stripes to the
    /// others long before its adapter gives up. Returns whether one is silent, so that all must be probed.
    pub(crate) fn end_round(&mut self, pulse: impl Fn(usize) -> Pulse) -> bool {
        let some_answer = self.hands().any(|(index, hand)| hand.pulse != pulse(index).0);
        let mut silence = false;
        self.fruitless_rounds = self.fruitless_rounds.saturating_add(1);
        for (index, hand) in self.hands.iter_mut().enumerate() {
            let Some(hand) = hand else { continue };
            let (events, working) = pulse(index);
            let silent = hand.is_relied_on() && hand.pulse == events;
            if std::mem::replace(&mut hand.suspect, silent) && silent && working && some_answer {
                hand.stalled = true;
                hand.write_off(|number| self.board.lose(number));
            }
            silence |= silent;
        }
        silence
    }

    pub(crate) fn shrink(&mut self) {
        self.ranges.shrink_to(4);
        self.hands.iter_mut().flatten().for_each(Hand::shrink);
    }
}

/// A stripe's label and source. It is empty if the peer has all its bytes.
fn cut(outbox: &Outbox, number: u32, position: u64, len: usize) -> (Label, Option<(Block, usize)>) {
    let wanted = position + len as u64 > outbox.acks().landed.get();
    match outbox.find(position).filter(|_| wanted) {
        Some((start, piece)) => (
            Label { number, start, part: Part { len, ..piece.part } },
            Some((piece.block.clone(), piece.offset)),
        ),
        None => (Label { number, start: 0, part: Part::default() }, None),
    }
}
