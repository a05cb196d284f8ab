//! RDMA for processes that are not trusted with the device.
//!
//! A `Broker` owns the adapters. For each connection of a tenant it opens a device context, a completion queue and
//! the protection domains that the tenant asks for, and a thread relays the tenant's requests through the host's policy. To the tenant that is one
//! more [`Provider`](slipring_fabric::Provider).
//!
//! Requests and completions pass through two logs in shared memory, each of which only its writer can write. Payloads
//! are not copied: the tenant lends the memory, and the broker registers it. Everything from a tenant is read once and
//! checked, and nonsense ends that connection alone. A tenant in turn checks who listens before it lends anything.
#![forbid(unsafe_code)]
#![cfg_attr(
    not(feature = "server"),
    expect(dead_code, reason = "each message's two halves stay together")
)]

mod calls;
mod exchange;
mod records;
#[cfg(feature = "server")]
mod server;
mod socket;
#[doc(hidden)]
pub mod tenant;
#[cfg(all(test, feature = "server"))]
mod tests;

use slipring_fabric::lock;

#[cfg(feature = "server")]
#[doc(hidden)]
pub use server::Adapters;
#[cfg(feature = "server")]
pub use server::{Broker, Limits};

/// Where a broker listens, and tenants look for one, unless they are told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/slipring/broker";
