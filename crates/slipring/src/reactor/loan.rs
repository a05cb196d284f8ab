//! Running a user's closure while a shard is locked.
//!
//! Taking a shard's lock from within could deadlock. So a stream that is dropped there is put off, and any
//! other use of one panics.

use std::cell::{Cell, RefCell};

thread_local! {
    static LENDING: Cell<bool> = const { Cell::new(false) };
    static PUT_OFF: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

#[inline]
pub(super) fn is_lending() -> bool {
    LENDING.get()
}

/// Has the [`Loan`] that is under way do `work` when it ends.
pub(super) fn put_off(work: impl FnOnce() + 'static) {
    PUT_OFF.with_borrow_mut(|list| list.push(Box::new(work)));
}

/// It must be dropped after the lock.
#[derive(Debug)]
pub(crate) struct Loan;

impl Loan {
    #[inline]
    pub(crate) fn lend<T>(&self, closure: impl FnOnce() -> T) -> T {
        struct End;
        impl Drop for End {
            fn drop(&mut self) {
                LENDING.set(false);
            }
        }
        let _end = End;
        LENDING.set(true);
        closure()
    }
}

impl Drop for Loan {
    #[inline]
    fn drop(&mut self) {
        if !is_lending() {
            PUT_OFF.try_with(RefCell::take).into_iter().flatten().for_each(|work| work());
        }
    }
}
