//! A call gives the right value or an error, and a caller cannot harm its server.

pub(crate) fn suite() -> crate::harness::Suite {
    crate::harness::Suite::default()
}
