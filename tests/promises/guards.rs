//! Keys and rules that cannot be used refuse.

pub(crate) fn suite() -> crate::harness::Suite {
    crate::harness::Suite::default()
}
