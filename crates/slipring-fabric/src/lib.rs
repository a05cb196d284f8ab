//! The contract between Slipring's protocols and the things that move bytes.
//!
//! A [`Provider`] is an adapter, real or imitated, with one protection domain and one completion
//! queue. Protocols reach it through a [`Domain`], which checks each piece of [`Work`], counts
//! queue slots and completion space, and asks the [`Policy`]. They branch on [`Capabilities`],
//! never on a provider's name.
//!
//! Payloads live in [`Memory`], which hands out no references, because an adapter or a peer may
//! write it at any time.
//!
//! Posting and polling take no lock, allocate nothing and never block.

#[cfg(feature = "conformance")]
pub mod conformance;
mod domain;
mod error;
mod fork;
mod memory;
pub mod numa;
mod policy;
mod provider;
pub mod route;
mod work;

pub use domain::{Counters, Domain, Region};
pub use error::{Error, Result};
pub use fork::{Owner, PerProcess};
pub use memory::{CACHE_LINE, Memory, Placement, View};
#[doc(hidden)]
pub use policy::Checkpoint;
pub use policy::{Batch, Policy, Verdict};
pub use provider::{Capabilities, Depths, Provider, QueueId, Refused, RegionId};
pub use work::{Access, Event, Failure, Local, Op, Remote, Work};
