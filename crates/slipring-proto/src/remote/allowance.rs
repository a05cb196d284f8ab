//! Counting, against the process's budget, the records that a peer makes us keep.

use crate::memory::{Budget, Charge};

/// This much is not counted, so that ordinary use goes on whatever other connections hold.
const FREE_BYTES: usize = 256 << 10;
const STEP_BYTES: usize = 64 << 10;

/// The part of the budget that one table holds.
#[derive(Debug, Default)]
pub(super) struct Allowance {
    steps: Vec<Charge>,
}

impl Allowance {
    /// Grows or shrinks to a table of `bytes`. Returns `false` if the budget has no room to spare for that.
    pub(super) fn covers(&mut self, bytes: usize, budget: &Budget) -> bool {
        self.resize(bytes, || budget.map(STEP_BYTES).filter(|_| !budget.is_nearly_spent()))
    }

    /// Counts a table that the protocol bounds, and that we cannot refuse.
    pub(super) fn count(&mut self, bytes: usize, budget: &Budget) {
        self.resize(bytes, || Some(budget.map_anyway(STEP_BYTES)));
    }

    fn resize(&mut self, bytes: usize, charge: impl Fn() -> Option<Charge>) -> bool {
        let wanted = bytes.saturating_sub(FREE_BYTES).div_ceil(STEP_BYTES);
        self.steps.truncate(wanted);
        while self.steps.len() < wanted {
            let Some(step) = charge() else { return false };
            self.steps.push(step);
        }
        true
    }
}
