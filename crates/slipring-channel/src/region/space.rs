//! Which bytes of a pool are free.

use std::collections::{BTreeMap, BTreeSet};

const UNIT: usize = 64;

/// Gaps, none of which touches another. The shortest that fits is used.
#[derive(Debug, Default)]
pub(super) struct Space {
    /// Each one's length, by its offset.
    gaps: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    available: usize,
    /// The bytes from here on are zeros that have never been taken.
    fresh_from: usize,
}

impl Space {
    /// For the whole units among `len` bytes at `address`.
    pub(super) fn new(address: usize, len: usize, zeroed: bool) -> Self {
        let (mut space, skipped) = (Self::default(), address.wrapping_neg() % UNIT);
        space.insert(skipped, len.saturating_sub(skipped) / UNIT * UNIT);
        space.fresh_from = if zeroed { 0 } else { len };
        space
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

    /// Returns where the `len` bytes start, and how many of the first may not be zeros.
    pub(super) fn take(&mut self, len: usize) -> Option<(usize, usize)> {
        let rounded = len.max(1).checked_next_multiple_of(UNIT)?;
        let &(gap, offset) = self.by_len.range((rounded, 0)..).next()?;
        self.remove(offset);
        self.insert(offset + rounded, gap - rounded);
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
            steps in prop::collection::vec((any::<bool>(), 0..3000_usize), 0..200),
        ) {
            let (mut space, mut held) = (Space::new(address, 20_000, true), Vec::<(usize, usize)>::new());
            let (whole, mut written) = (space.available(), vec![false; 20_000]);
            for (takes, number) in steps {
                if !takes && !held.is_empty() {
                    let (offset, len) = held.swap_remove(number % held.len());
                    space.give(offset, len);
                } else if let Some((offset, used_bytes)) = space.take(number) {
                    prop_assert!(!written[offset + used_bytes..offset + number].contains(&true));
                    written[offset..offset + number].fill(true);
                    prop_assert!((address + offset) % UNIT == 0 && offset + number <= 20_000);
                    prop_assert!(held.iter().all(|&(at, len)| at + len <= offset || offset + number <= at));
                    held.push((offset, number));
                }
            }
            held.into_iter().for_each(|(offset, len)| space.give(offset, len));
            prop_assert!(space.take(usize::MAX).is_none() && space.take(whole).is_some());
        }
    }
}
