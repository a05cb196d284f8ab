//! The notices that the user has not taken. They outlast the channel, but not a revocation.

use std::collections::{BTreeMap, VecDeque};

use crate::memory::Budget;
use crate::remote::allowance::Allowance;
use crate::remote::refusal::Refusal;

/// The most that wait on one grant.
const MAX_NOTICES: usize = 1024;
/// What a notice may take in a queue that doubles as it grows.
const NOTICE_BYTES: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Notices {
    by_grant: BTreeMap<u64, VecDeque<u64>>,
    count: usize,
    allowance: Allowance,
}

impl Notices {
    pub(super) fn push(&mut self, grant: u64, value: u64, budget: &Budget) -> Result<(), Refusal> {
        let queue = self.by_grant.entry(grant).or_default();
        let affordable = self.allowance.covers((self.count + 1) * NOTICE_BYTES, budget);
        // A grant's first notice is always taken, so that its owner is sure to be woken.
        if queue.len() == MAX_NOTICES || !affordable && !queue.is_empty() {
            return Err(Refusal::TooMany);
        }
        queue.push_back(value);
        self.count += 1;
        Ok(())
    }

    pub(super) fn pop(&mut self, grant: u64) -> Option<u64> {
        let queue = self.by_grant.get_mut(&grant)?;
        let value = queue.pop_front()?;
        self.count -= 1;
        if queue.len() < queue.capacity() / 4 {
            queue.shrink_to(2 * queue.len() + 4);
        }
        Some(value)
    }

    pub(super) fn discard(&mut self, grant: u64) {
        self.count -= self.by_grant.remove(&grant).map_or(0, |queue| queue.len());
    }

    /// Gives back the budget of those that are gone.
    pub(super) fn account(&mut self, budget: &Budget) {
        self.allowance.covers(self.count * NOTICE_BYTES, budget);
    }
}
