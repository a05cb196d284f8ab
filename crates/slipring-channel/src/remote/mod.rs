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

#[cfg(test)]
mod golden;
mod grant;
mod io;
mod link;
mod posting;
mod queue;
mod request;
mod wire;

pub use grant::{Grant, Rights};
pub(crate) use io::{AdapterUse, Companion, CompanionPath, Environment};
pub(crate) use link::{Loss, RemoteMemory};
pub use posting::{Admission, Posting, Stats};
pub use request::{Failed, Local, Outcome, Request, Span, Ticket};
pub use slipring_proto::remote::Refusal;
pub(crate) use wire::MAX_MESSAGE_BYTES;

pub use crate::region::{Pool, Region, Shared};

/// What an [`Event::Memory`](crate::Event::Memory) is about. It can be out of date when it is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[doc(hidden)]
pub enum News {
    /// This request has succeeded or failed.
    Completed(Ticket),
    /// The peer has sent a notice on this grant of ours, or can send no more.
    Notified(Grant),
    /// This grant of ours has been revoked.
    Revoked(Grant),
    /// The peer has needed this context's help, and may soon need it again.
    Served,
}
