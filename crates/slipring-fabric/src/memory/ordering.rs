//! Every memory ordering that Slipring uses on shared words.
//!
//! The loom test compiles this same file against loom's atomics.

use super::atomic::{AtomicU64, Ordering, fence};

/// Stores `value`. Whoever observes it also sees all that this thread did before.
#[inline]
pub(super) fn publish(word: &AtomicU64, value: u64) {
    word.store(value, Ordering::Release);
}

/// Loads a word, and sees all that its writer did before publishing it.
#[inline]
pub(super) fn observe(word: &AtomicU64) -> u64 {
    // Rust allows only relaxed loads on read-only pages.
    let value = word.load(Ordering::Relaxed);
    fence(Ordering::Acquire);
    value
}

/// Observes a word behind all that this thread has published. Of two sides that publish and then do
/// this crosswise, at least one sees the other's store.
#[inline]
pub(super) fn observe_after_publishing(word: &AtomicU64) -> u64 {
    fence(Ordering::SeqCst);
    observe(word)
}

/// Changes a word in one step, which both observes and publishes. Returns the old value.
pub(super) fn update(word: &AtomicU64, change: impl Fn(u64) -> u64) -> u64 {
    let changed = word.fetch_update(Ordering::AcqRel, Ordering::Acquire, |old| Some(change(old)));
    changed.unwrap_or_else(|old| old)
}
