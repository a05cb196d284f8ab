//! Locking a connection's state. No waker or destructor of the user's may run under that lock, since it could come
//! back to the connection.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};

use slipring_channel::runtime::DeferDrops;

/// What is given to [`DeferDrops::outside`] while this exists happens once the lock is free.
pub(super) struct Locked<'a, T> {
    guard: MutexGuard<'a, T>,
    _defer_drops: DeferDrops,
}

#[inline]
pub(super) fn lock<T>(mutex: &Mutex<T>) -> Locked<'_, T> {
    Locked { guard: slipring_channel::runtime::lock(mutex), _defer_drops: DeferDrops::enter() }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
