//! The stripes that one lane has been given, from then until its other end has taken them.
//!
//! A stripe keeps its source for that long, even if another lane has delivered it meanwhile, because a late READ
//! must still find the same bytes.

use std::collections::VecDeque;
use std::time::Instant;

use super::estimator::{RateEstimator, Sample};
use crate::memory::Block;
use crate::stream::Piece;
use crate::wire::Label;
use crate::{Error, Result};

/// The refusal of a count that is too high.
pub const NEVER_SENT: Error = Error::Protocol("it took stripes that were never sent");

#[derive(Debug)]
struct Stripe<B> {
    label: Label,
    /// Nothing, if it is empty.
    source: Option<(B, usize)>,
    sample: Sample,
}

/// The stripes of one lane.
#[derive(Debug)]
pub struct LaneQueue<B> {
    stripes: VecDeque<Stripe<B>>,
    /// How many of those have been sent whole, and how much of the next if its label has gone.
    sent: usize,
    begun: Option<usize>,
    /// How many of them, from the oldest, have been given up for lost.
    written_off: usize,
    /// The ordinal of the latest stripe that it has been given a second time, or after another lane had it.
    latest_repeat: u64,
    /// Stripes that the peer has taken.
    taken: u64,
    /// How fast the lane drains.
    pub estimator: RateEstimator,
    /// It is silent while another lane answers.
    pub stalled: bool,
    /// The lane's count of events when it was last watched, and whether that had stood still.
    pub(super) activity: u64,
    pub(super) suspect: bool,
}

impl<B: Block> LaneQueue<B> {
    pub(super) fn new() -> Self {
        Self {
            stripes: VecDeque::new(),
            sent: 0,
            begun: None,
            written_off: 0,
            latest_repeat: 0,
            taken: 0,
            estimator: RateEstimator::default(),
            stalled: false,
            activity: 0,
            suspect: false,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.stripes.len()
    }

    /// Whether some stripe has not been sent whole.
    pub fn has_unsent(&self) -> bool {
        self.sent < self.stripes.len()
    }

    /// Whether it has a stripe that no other lane is to carry.
    pub(super) fn is_relied_on(&self) -> bool {
        self.written_off < self.stripes.len()
    }

    pub(super) fn push(&mut self, label: Label, source: Option<(B, usize)>, now: Instant) {
        self.stripes.push_back(Stripe {
            label,
            source,
            sample: self.estimator.load(label.part.len, now),
        });
    }

    /// Like [`push`](Self::push), for a stripe that has been lost.
    pub(super) fn push_repeat(&mut self, label: Label, source: Option<(B, usize)>, now: Instant) {
        self.push(label, source, now);
        self.latest_repeat = self.taken + self.stripes.len() as u64;
    }

    /// Whether all that it has yet to send lies later in the stream than all that it has sent, so that nothing sent waits for it.
    pub fn is_in_order(&self) -> bool {
        self.latest_repeat < self.ordinal()
    }

    /// What to send next: the label unless it has gone, and the bytes unless there are none.
    pub fn peek(&self) -> Option<(Option<Label>, Option<Piece<'_, B>>)> {
        let (Stripe { label, source, .. }, done) =
            (self.stripes.get(self.sent)?, self.begun.unwrap_or(0));
        let piece = source.as_ref().map(|(block, offset)| {
            let part = label.part.after(done);
            Piece {
                block,
                offset: offset + done,
                part,
                whole: part.position == label.start && part.len == part.rest,
            }
        });
        Some((self.begun.is_none().then_some(*label), piece))
    }

    /// Counts the label, and the first `len` bytes of the piece, as sent.
    pub fn advance(&mut self, len: usize) {
        let done = self.begun.unwrap_or(0) + len;
        self.begun = (done < self.stripes[self.sent].label.part.len).then_some(done);
        self.sent += usize::from(self.begun.is_none());
    }

    /// How many stripes the peer will have taken with the one that is being sent.
    pub fn ordinal(&self) -> u64 {
        self.taken + self.sent as u64 + 1
    }

    /// Takes the peer's count of this lane's stripes, and calls `confirm` for each that is new.
    pub(super) fn take(
        &mut self,
        count: u64,
        now: Instant,
        mut confirm: impl FnMut(Label),
    ) -> Result<()> {
        let new = count.checked_sub(self.taken).filter(|&new| new <= self.sent as u64);
        let new = new.ok_or(NEVER_SENT)? as usize;
        let mut latest = None;
        for Stripe { label, sample, .. } in self.stripes.drain(..new) {
            self.estimator.unload(label.part.len);
            confirm(label);
            latest = (label.part.len > 0).then_some(sample).or(latest);
        }
        latest.into_iter().for_each(|sample| self.estimator.measure(sample, now));
        (self.taken, self.sent, self.written_off) =
            (count, self.sent - new, self.written_off.saturating_sub(new));
        Ok(())
    }

    /// Calls `lose` for each stripe that it is relied on for, and forgets those that it has not begun.
    pub(super) fn write_off(&mut self, lose: impl FnMut(u32)) {
        self.stripes.range(self.written_off..).map(|stripe| stripe.label.number).for_each(lose);
        let unsent = self.stripes.drain(self.sent + usize::from(self.begun.is_some())..);
        unsent.for_each(|stripe| self.estimator.unload(stripe.label.part.len));
        self.written_off = self.stripes.len();
    }

    pub(super) fn shrink(&mut self) {
        self.stripes.shrink_to(4);
    }
}
