//! A peer reaches only the memory that was lent to it.

pub(crate) fn suite() -> crate::harness::Suite {
    crate::harness::Suite::default()
}
