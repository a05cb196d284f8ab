//! One-sided access to a peer's memory.

mod refusal;

pub use refusal::Refusal;
