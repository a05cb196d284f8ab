//! Slipring's protocols as state machines. Events and the time go in, and frames and timers come out.
//!
//! Nothing here does I/O, starts a thread, reads a clock, takes a lock or uses `unsafe`. `slipring-channel` joins it to
//! sockets, shared memory and adapters. Programs should use that crate, since this one changes with the wire format.
//!
//! # The stream
//!
//! Each direction of a channel is one stream of *records*: a length, and then a message. Its bytes are numbered
//! from zero by a 64-bit *position*. The sender groups whole records into *segments*, each contiguous
//! in memory at both ends, and a lane carries a segment in one or more *parts*. The sender keeps bytes
//! until they are acknowledged and the receiver drops those that it has seen, so any lane can take
//! over from any other. The positions keep this order:
//!
//! ```text
//! released ≤ landed ≤ arrived ≤ the furthest byte sent ≤ the end of the outbox
//! ```
//!
//! A channel that has had a second queue pair also cuts its stream into numbered [stripes](stripe), so that the parts can
//! arrive in any order. One that never has keeps no state for that, and sends no byte more.

#![forbid(unsafe_code)]

mod backoff;
pub mod connection;
mod credits;
mod error;
pub mod memory;
pub mod remote;
pub mod stream;
pub mod stripe;
mod throttle;
pub mod wire;

pub use backoff::Backoff;
pub use credits::Credits;
pub use error::{Error, Result};
pub use throttle::{Share, Throttle, Throttles};
