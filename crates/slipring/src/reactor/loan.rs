//! Running a user's closure while a shard is locked.
//!
//! Taking a shard's lock from within could deadlock. So a stream that is dropped there is put off, and any
//! other use of one panics.

use std::cell::Cell;

thread_local! {
    static LENDING: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub(super) fn is_lending() -> bool {
    LENDING.get()
}

#[inline]
pub(crate) fn lend<T>(closure: impl FnOnce() -> T) -> T {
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
