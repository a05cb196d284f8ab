//! The pointers, batching and wake-up of every ring in Slipring.
//!
//! The algorithm is RB² (Sun et al., "RB²: Narrow the Gap between RDMA Abstraction and Performance
//! via a Middle Layer"). This crate does no I/O, allocates nothing and never waits. Its user owns
//! the slots, and carries each end's pointer to the other.
//!
//! A pointer counts slots and never wraps. The pointers keep this order:
//!
//! ```text
//! local_head ≤ synced_head ≤ head ≤ local_tail ≤ published ≤ synced_tail ≤ tail ≤ local_head + N
//! ```
//!
//! A message takes adjacent slots. One that would cross the end of the array starts at slot zero,
//! and the slots that it skips are *padding*, which the user marks so that the receiver skips them.
//!
//! ```
//! use slipring_ring_core::{ReceiveCore, SendCore, Shape};
//!
//! let shape = Shape::new(4);
//! let (mut sender, mut receiver) = (SendCore::new(shape), ReceiveCore::new(shape));
//! let mut slots = [0; 4];
//!
//! assert_eq!(sender.find_room(), 4);
//! slots[sender.index() as usize] = 7;
//! sender.commit(1);
//! receiver.set_tail(sender.flush())?;
//!
//! assert_eq!(receiver.find_readable(), 1);
//! assert_eq!(slots[receiver.index() as usize], 7);
//! if receiver.release(1) {
//!     sender.set_head(receiver.push())?;
//! }
//! # Ok::<(), slipring_ring_core::BadPointer>(())
//! ```
#![forbid(unsafe_code)]

#[cfg(test)]
mod model;
mod receive;
mod send;
mod shape;
mod wake;

pub use receive::ReceiveCore;
pub use send::SendCore;
pub use shape::{BadPointer, Shape};
pub use wake::WakeRequests;
