//! Exclusive use of a range of bytes.

use std::ops::Range;
use std::sync::Mutex;

use rangemap::RangeSet;
use tokio::sync::Notify;

use crate::lock;

#[derive(Debug, Default)]
pub(super) struct RangeLock {
    held: Mutex<RangeSet<u64>>,
    released: Notify,
}

#[derive(Debug)]
pub(super) struct Guard<'a>(&'a RangeLock, Range<u64>);

impl RangeLock {
    /// The range must not be empty.
    pub(super) async fn lock(&self, range: &Range<u64>) -> Guard<'_> {
        loop {
            let released = self.released.notified();
            {
                let mut held = lock(&self.held);
                if !held.overlaps(range) {
                    held.insert(range.clone());
                    return Guard(self, range.clone());
                }
            }
            released.await;
        }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        lock(&self.0.held).remove(self.1.clone());
        self.0.released.notify_waiters();
    }
}
