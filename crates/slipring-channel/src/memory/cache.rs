//! One channel's way to a pool that it shares with others.

use std::sync::Arc;

use slipring_fabric::{Result, lock};
use slipring_proto::memory::Budget;

use super::block::{Block, Slab};
use super::pool::{SharedPool, class_of};

/// Enough for the few sizes that a busy channel uses at once.
const MAX_RECENT: usize = 16;

/// It remembers the regions that have lately served it, and takes their blocks with no lock. The pool's lock is needed
/// only when those are all in use.
#[derive(Debug)]
pub(crate) struct Cache {
    pool: SharedPool,
    budget: Budget,
    recent: Vec<Arc<Slab>>,
}

impl Cache {
    pub(crate) fn new(pool: SharedPool, budget: Budget) -> Self {
        Self { pool, budget, recent: Vec::new() }
    }

    /// A block of at least `len` bytes.
    pub(crate) fn take(&mut self, len: usize) -> Result<Block> {
        let block_bytes = class_of(len);
        let mut fitting = self.recent.iter().filter(|slab| slab.block_bytes() == block_bytes);
        if let Some(block) = fitting.find_map(Slab::take) {
            return Ok(block);
        }
        let block = lock(&self.pool).take(len)?;
        // A region that the budget could not afford must go with its block.
        if !self.budget.is_spent() {
            if self.recent.len() == MAX_RECENT {
                self.recent.remove(0);
            }
            self.recent.push(block.slab().clone());
        }
        Ok(block)
    }

    /// Lets the pool unmap the regions that nobody else uses.
    pub(crate) fn forget_regions(&mut self) {
        self.recent.clear();
    }
}

impl slipring_proto::memory::Pool<Block> for Cache {
    fn allocate(&mut self, len: usize) -> slipring_proto::Result<Block> {
        self.take(len).map_err(|error| crate::error::Error::from(error).into())
    }
}
