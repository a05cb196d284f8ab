//! An owner and a borrower, as a pair.

mod pair;
mod requests;
mod revocation;
