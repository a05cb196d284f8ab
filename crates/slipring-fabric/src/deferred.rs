//! Keeping a user's destructors out from under our locks.
//!
//! A destructor can do anything: drop a stream, or wait for a thread that wants the lock. So while a thread is in a
//! [`DeferDrops`], what would run one is put off until it leaves.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// Whether `WORK` has entries. This is cheaper to read, and most scopes put nothing off.
    static HAS_WORK: Cell<bool> = const { Cell::new(false) };
    static WORK: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

/// While one exists, this thread queues its users' destructors. Drop it after the lock's guard.
#[derive(Debug)]
pub struct DeferDrops(PhantomData<*const ()>);

impl DeferDrops {
    /// Begins one.
    #[inline]
    pub fn enter() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(PhantomData)
    }

    /// Does `work` now, or else when this thread holds no [`DeferDrops`] any more.
    pub fn outside(work: impl FnOnce() + 'static) {
        // A thread that is ending has no list.
        if DEPTH.get() == 0 || WORK.try_with(|_| ()).is_err() {
            return work();
        }
        WORK.with_borrow_mut(|list| list.push(Box::new(work)));
        HAS_WORK.set(true);
    }

    /// Drops `value` now, or else when this thread holds no [`DeferDrops`] any more.
    pub fn drop_outside(value: impl Sized + 'static) {
        Self::outside(move || drop(value));
    }
}

impl Drop for DeferDrops {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        if HAS_WORK.get() && DEPTH.get() == 0 {
            do_work();
        }
    }
}

#[cold]
fn do_work() {
    HAS_WORK.set(false);
    for work in WORK.take() {
        work();
    }
}
