//! The stripes that are coming in on one lane.

use std::collections::VecDeque;

use crate::wire::{Label, Part, STRIPE_WINDOW};
use crate::{Error, Result};

/// The stripes of one lane that have been announced and not yet taken.
#[derive(Debug, Default)]
pub struct Arrivals {
    /// What is still to come of the latest.
    open: Option<Label>,
    /// The number and length of each that is not taken, and how many of the lane's fetches must end first.
    waiting: VecDeque<(u32, usize, u64)>,
    taken: u64,
    /// The bytes of those that the peer has not been told of, with at least one for each.
    untold_bytes: u64,
}

impl Arrivals {
    /// Starts a stripe. The lane has planned `fetches` so far.
    pub fn begin(&mut self, label: Label, fetches: u64) -> Result<()> {
        if self.open.is_some() || self.waiting.len() == STRIPE_WINDOW as usize {
            return Err(Error::Protocol("it began a stripe out of turn"));
        }
        self.open = (label.part.len > 0).then_some(label);
        self.waiting.push_back((label.number, label.part.len, fetches));
        Ok(())
    }

    /// Counts `part` as the next bytes of the stripe that has begun, if there is one, and gives it that label.
    #[inline]
    pub fn label(&mut self, part: Part) -> Result<Option<Label>> {
        let Some(open) = self.open else { return Ok(None) };
        if part != (Part { len: part.len, ..open.part }) || !(1..=open.part.len).contains(&part.len)
        {
            return Err(Error::Protocol("it sent a part that is not the next of its stripe"));
        }
        self.open =
            (part.len < open.part.len).then(|| Label { part: open.part.after(part.len), ..open });
        Ok(Some(Label { part, ..open }))
    }

    /// Has the latest stripe wait until this many fetches have ended.
    pub fn await_fetches(&mut self, fetches: u64) {
        self.waiting.back_mut().into_iter().for_each(|latest| latest.2 = fetches);
    }

    /// Takes the oldest stripe if it has landed, now that `fetched` fetches have ended. Gives its number and length.
    #[inline]
    pub fn take(&mut self, fetched: u64) -> Option<(u32, usize)> {
        let is_whole = self.waiting.len() > usize::from(self.open.is_some());
        let (number, len, _) =
            self.waiting.pop_front_if(|oldest| is_whole && oldest.2 <= fetched)?;
        (self.taken, self.untold_bytes) = (self.taken + 1, self.untold_bytes + len.max(1) as u64);
        Some((number, len))
    }

    /// Whether no stripe is under way.
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The bytes of the stripes whose arrival the peer has not been told of.
    #[inline]
    pub fn untold_bytes(&self) -> u64 {
        self.untold_bytes
    }

    /// The count that the peer has not been told.
    #[inline]
    pub fn news(&self) -> Option<u64> {
        (self.untold_bytes > 0).then_some(self.taken)
    }

    /// Notes that the peer has been told the [`news`](Self::news).
    pub fn told(&mut self) {
        self.untold_bytes = 0;
    }

    /// Gives back spare capacity.
    pub fn shrink(&mut self) {
        self.waiting.shrink_to(0);
    }
}
