//! Which bytes of a pool are free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub(super) const UNIT: usize = 64;

/// Gaps, none of which touches another. The shortest that fits is used.
#[derive(Debug, Default)]
pub(super) struct Space {
    /// Each one's length, by its offset.
    gaps: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    available: usize,
    /// The address of offset zero.
    address: usize,
    /// The offsets that are in use at all.
    bounds: Range<usize>,
    /// The bytes from here on are zeros that have never been taken.
    fresh_from: usize,
}

impl Space {
    /// For the whole units among `len` bytes at `address`.
    pub(super) fn new(address: usize, len: usize, zeroed: bool) -> Self {
        let skipped = address.wrapping_neg() % UNIT;
        let bounds = skipped..skipped + len.saturating_sub(skipped) / UNIT * UNIT;
        let fresh_from = if zeroed { 0 } else { len };
        let mut space = Self { address, bounds: bounds.clone(), fresh_from, ..Self::default() };
        space.insert(bounds.start, bounds.len());
        space
    }

    /// How far it is from `offset` to an address that is a multiple of `alignment`.
    fn padding(&self, offset: usize, alignment: usize) -> usize {
        (self.address + offset).wrapping_neg() % alignment
    }

    /// How many parts of `len` bytes it could give if all were free.
    pub(super) fn capacity(&self, len: usize, alignment: usize) -> usize {
        let room = self.bounds.len().saturating_sub(self.padding(self.bounds.start, alignment));
        let behind_last = room.checked_sub(len.max(1));
        behind_last.map_or(0, |rest| 1 + rest / len.max(1).next_multiple_of(alignment))
    }

    pub(super) fn available(&self) -> usize {
        self.available
    }

    fn insert(&mut self, offset: usize, len: usize) {
        if len > 0 {
            self.gaps.insert(offset, len);
            self.by_len.insert((len, offset));
            self.available += len;
        }
    }

    /// Returns the length of the gap that started at `offset`.
    fn remove(&mut self, offset: usize) -> usize {
        let len = self.gaps.remove(&offset).unwrap_or(0);
        self.by_len.remove(&(len, offset));
        self.available -= len;
        len
    }

    /// Returns where the `len` bytes start, and how many of the first may not be zeros. `alignment` is a multiple of [`UNIT`].
    pub(super) fn take(&mut self, len: usize, alignment: usize) -> Option<(usize, usize)> {
        let rounded = len.max(1).checked_next_multiple_of(UNIT)?;
        let fits =
            |&&(gap, start): &&(usize, usize)| self.padding(start, alignment) <= gap - rounded;
        let from = |least: usize| self.by_len.range((least, 0)..);
        // Aligned parts can leave many gaps that are long enough and lie badly. Those are searched only as a last resort.
        let sure_to_fit = || from(rounded.checked_add(alignment - UNIT)?).next();
        let &(gap, start) = from(rounded)
            .take(4)
            .find(fits)
            .or_else(sure_to_fit)
            .or_else(|| from(rounded).find(fits))?;
        let offset = start + self.padding(start, alignment);
        self.remove(start);
        self.insert(start, offset - start);
        self.insert(offset + rounded, start + gap - offset - rounded);
        let used_bytes = self.fresh_from.saturating_sub(offset).min(len);
        self.fresh_from = self.fresh_from.max(offset + len);
        Some((offset, used_bytes))
    }

    pub(super) fn give(&mut self, offset: usize, len: usize) {
        let end = offset + len.max(1).next_multiple_of(UNIT);
        let before = self.gaps.range(..offset).next_back().filter(|(at, len)| *at + *len == offset);
        let start = before.map_or(offset, |(at, _)| *at);
        self.remove(start);
        let after = self.remove(end);
        self.insert(start, end + after - start);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn parts_never_overlap_and_join_again(
            address in 0..200_usize,
            steps in prop::collection::vec((any::<bool>(), 0..3000_usize, prop_oneof![Just(UNIT), Just(4096)]), 0..200),
        ) {
            let (mut space, mut held) = (Space::new(address, 20_000, true), Vec::<(usize, usize)>::new());
            let (whole, mut written) = (space.available(), vec![false; 20_000]);
            for (takes, number, alignment) in steps {
                if !takes && !held.is_empty() {
                    let (offset, len) = held.swap_remove(number % held.len());
                    space.give(offset, len);
                } else if let Some((offset, used_bytes)) = space.take(number, alignment) {
                    prop_assert!(!written[offset + used_bytes..offset + number].contains(&true));
                    written[offset..offset + number].fill(true);
                    prop_assert!((address + offset) % alignment == 0 && offset + number <= 20_000);
                    prop_assert!(held.iter().all(|&(at, len)| at + len <= offset || offset + number <= at));
                    held.push((offset, number));
                }
            }
            held.into_iter().for_each(|(offset, len)| space.give(offset, len));
            prop_assert!(space.take(usize::MAX, UNIT).is_none() && space.take(whole, UNIT).is_some());
        }

        #[test]
        fn capacity_is_what_can_be_taken(address in 0..9000_usize, len in 0..21_000_usize) {
            let mut space = Space::new(address, 20_000, true);
            let capacity = space.capacity(len, 4096);
            prop_assert_eq!(std::iter::from_fn(|| space.take(len, 4096)).count(), capacity);
        }
    }
}
