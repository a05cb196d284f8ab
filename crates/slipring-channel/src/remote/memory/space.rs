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
}

impl Space {
    /// For the whole units among `len` bytes at `address`.
    pub(super) fn new(address: usize, len: usize) -> Self {
        let (mut space, skipped) = (Self::default(), address.wrapping_neg() % UNIT);
        space.insert(skipped, len.saturating_sub(skipped) / UNIT * UNIT);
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

    pub(super) fn take(&mut self, len: usize) -> Option<usize> {
        let len = len.max(1).checked_next_multiple_of(UNIT)?;
        let &(gap, offset) = self.by_len.range((len, 0)..).next()?;
        self.remove(offset);
        self.insert(offset + len, gap - len);
        Some(offset)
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
            let (mut space, mut held) = (Space::new(address, 20_000), Vec::<(usize, usize)>::new());
            let whole = space.available();
            for (takes, number) in steps {
                if !takes && !held.is_empty() {
                    let (offset, len) = held.swap_remove(number % held.len());
                    space.give(offset, len);
                } else if let Some(offset) = space.take(number) {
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
