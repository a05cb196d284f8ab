use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning, since none of our locks guards a rule that a panic could leave broken.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
