//! The stripes that one lane has been dealt, from then until its other end has taken them.
//!
//! A stripe keeps its source for that long, even if another lane has delivered it meanwhile, because a late READ
//! must still find the same bytes.

use std::collections::VecDeque;
use std::time::Instant;

use super::gauge::{Gauge, Stamp};
use super::{Label, Piece};
use crate::memory::Block;
use crate::{Error, Result};

pub(crate) const NEVER_SENT: Error = Error::Protocol("it took stripes that were never sent");

#[derive(Debug)]
struct Stripe {
    label: Label,
    /// Nothing, if it is empty.
    source: Option<(Block, usize)>,
    stamp: Stamp,
}

#[derive(Debug, Default)]
pub(crate) struct Hand {
    stripes: VecDeque<Stripe>,
    /// How many of those have been sent whole, and how much of the next if its label has gone.
    sent: usize,
    begun: Option<usize>,
    /// How many of them, from the oldest, have been given up for lost.
    written_off: usize,
    /// Stripes that the peer has taken.
    taken: u64,
    pub(crate) gauge: Gauge,
    /// It is silent while another lane answers.
    pub(crate) stalled: bool,
    /// The lane's count of events when it was last watched, and whether that had stood still.
    pub(super) pulse: u64,
    pub(super) suspect: bool,
}

impl Hand {
    pub(super) fn len(&self) -> usize {
        self.stripes.len()
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.sent < self.stripes.len()
    }

    /// Whether it has a stripe that no other lane is to carry.
    pub(super) fn is_relied_on(&self) -> bool {
        self.written_off < self.stripes.len()
    }

    pub(super) fn push(&mut self, label: Label, source: Option<(Block, usize)>, now: Instant) {
        self.stripes.push_back(Stripe {
            label,
            source,
            stamp: self.gauge.load(label.part.len, now),
        });
    }

    /// What to send next: the label unless it has gone, and the bytes unless there are none.
    pub(crate) fn peek(&self) -> Option<(Option<Label>, Option<Piece<'_>>)> {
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
    pub(crate) fn advance(&mut self, len: usize) {
        let done = self.begun.unwrap_or(0) + len;
        self.begun = (done < self.stripes[self.sent].label.part.len).then_some(done);
        self.sent += usize::from(self.begun.is_none());
    }

    /// How many stripes the peer will have taken with the one that is being sent.
    pub(crate) fn ordinal(&self) -> u64 {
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
        for Stripe { label, stamp, .. } in self.stripes.drain(..new) {
            self.gauge.unload(label.part.len);
            confirm(label);
            latest = (label.part.len > 0).then_some(stamp).or(latest);
        }
        latest.into_iter().for_each(|stamp| self.gauge.measure(stamp, now));
        (self.taken, self.sent, self.written_off) =
            (count, self.sent - new, self.written_off.saturating_sub(new));
        Ok(())
    }

    /// Calls `lose` for each stripe that it is relied on for, and forgets those that it has not begun.
    pub(super) fn write_off(&mut self, lose: impl FnMut(u32)) {
        self.stripes.range(self.written_off..).map(|stripe| stripe.label.number).for_each(lose);
        let unsent = self.stripes.drain(self.sent + usize::from(self.begun.is_some())..);
        unsent.for_each(|stripe| self.gauge.unload(stripe.label.part.len));
        self.written_off = self.stripes.len();
    }

    pub(super) fn shrink(&mut self) {
        self.stripes.shrink_to(4);
    }
}
