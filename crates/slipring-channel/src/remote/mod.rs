//! One-sided access to a peer's memory.
//!
//! An owner [grants](crate::Context::grant) some [`Shared`] bytes to the peer of a channel, and sends it
//! the [`Grant`] in any way it likes. The peer [submits](crate::Context::submit) [`Request`]s on it. When
//! the owner has [revoked](crate::Context::revoke) the grant, the bytes can be a [`Region`] again, which
//! is the only type that gives slices.
//!
//! ```
//! use slipring_channel::Context;
//! use slipring_channel::remote::{Grant, Region, Request, Rights};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
//! let mut owner = Context::new()?;
//! let address = owner.listen("127.0.0.1:0")?;
//! let writer = std::thread::spawn(move || {
//!     let mut peer = Context::new()?;
//!     let channel = peer.connect(address)?;
//!     let bytes = peer.recv(channel)?.and_then(|message| message.view().read(0));
//!     let grant = Grant::from_bytes(bytes.ok_or("no grant came")?);
//!     peer.submit(channel, Request::write(grant, 2, b"far".to_vec()))?;
//!     let ticket = peer.submit(channel, Request::notify(grant, 3))?;
//!     peer.complete(channel, ticket)?;
//!     Ok::<_, Box<dyn std::error::Error + Send + Sync>>(())
//! });
//!
//! let channel = owner.accept()?;
//! let shared = Region::new(8)?.share();
//! let grant = owner.grant(channel, &shared, Rights::WRITE)?;
//! owner.send(channel, &grant.to_bytes())?;
//! assert_eq!(owner.notified(channel, grant)?, 3);
//! owner.revoke(channel, grant, std::time::Duration::from_secs(1))?;
//! assert_eq!(shared.try_into_region().unwrap()[2..5], *b"far");
//! # owner.close(channel)?;
//! # writer.join().unwrap()
//! # }
//! ```
//!
//! Requests on one grant that overlap take effect in the order of their submission. Others take any order.

mod dispatch;
mod endpoint;
mod io;
mod mirrors;
mod output;
mod policy;
mod posting;
mod queue_pair;
mod request;
mod requester;
mod responder;
#[cfg(test)]
mod tests;
mod work_queue;

pub(crate) use endpoint::RemoteMemory;
pub(crate) use io::{AdapterUse, Companion, CompanionPath, Environment};
pub use posting::{Posting, Stats};
pub(crate) use queue_pair::Loss;
pub use request::{Failed, Local, Outcome, Request};
pub(crate) use slipring_proto::remote::MAX_MESSAGE_BYTES;
#[doc(hidden)]
pub use slipring_proto::remote::News;
#[doc(inline)]
pub use slipring_proto::remote::{Admission, Grant, Refusal, Rights, Span, Ticket};

pub use crate::region::{BadPages, Pages, Pool, Region, Shared};
