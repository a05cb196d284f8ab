//! The contract between Slipring's protocols and the things that move bytes.
//!
//! It is for Slipring's own crates, which re-export all that a user needs. The rest is hidden, and can change.
//!
//! A [`Provider`] is an adapter, real or imitated, with one completion queue and one or more protection
//! domains. Protocols reach it through a [`Domain`], which checks each piece of [`Work`], counts
//! queue slots and completion space, and asks the [`Policy`]. They branch on [`Capabilities`],
//! never on a provider's name.
//!
//! Payloads live in [`Memory`], which hands out no references, because an adapter or a peer may
//! write it at any time.
//!
//! Posting and polling take no lock, allocate nothing and never block.

#[cfg(not(target_os = "linux"))]
compile_error!("Slipring runs only on Linux");

#[cfg(feature = "conformance")]
#[doc(hidden)]
pub mod conformance;
mod deferred;
mod domain;
mod error;
mod fork;
mod id;
#[doc(hidden)]
pub mod loopback;
mod memory;
pub mod numa;
mod policy;
mod provider;
mod queue_cache;
#[doc(hidden)]
pub mod route;
#[doc(hidden)]
pub mod setup;
#[doc(hidden)]
pub mod slow;
mod spin;
mod sync;
mod work;

#[doc(hidden)]
pub use deferred::DeferDrops;
#[doc(hidden)]
pub use domain::{Counters, Domain, NewProtectionDomain, NewRegion, Region};
pub use error::{Error, Failure, Result};
#[doc(hidden)]
pub use fork::{OwningProcess, PerProcess};
#[doc(hidden)]
pub use id::{ProtectionDomainId, QueueId, RegionId};
#[doc(hidden)]
pub use memory::{CACHE_LINE, Placement, before_posting, prefetch};
pub use memory::{Memory, View};
#[doc(hidden)]
pub use policy::Checkpoint;
pub use policy::{Batch, Policy, Verdict};
#[doc(hidden)]
pub use provider::Provider;
pub use provider::{Capabilities, Refused};
#[doc(hidden)]
pub use queue_cache::QueueCache;
#[doc(hidden)]
pub use spin::SpinPolicy;
#[doc(hidden)]
pub use sync::lock;
pub use work::{Access, Depths, Op, Remote};
#[doc(hidden)]
pub use work::{Event, Local, Work};
