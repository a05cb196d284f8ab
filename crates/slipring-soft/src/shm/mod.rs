//! Connecting two processes on one host.
//!
//! One side opens a [`Rendezvous`] and passes its [`Invitation`] to the other, which dials it. Each
//! then sends the other a sealed `memfd` that only its maker can write. That has no name, so
//! it cannot outlive the processes. They must share a network namespace, or a folder.
//!
//! ```
//! use slipring_soft::shm::{Admit, Invitation, Rendezvous};
//!
//! let invitation = Invitation(*b"16 bytes of name16 bytes of pass"); // Use random bytes.
//! let rendezvous = Rendezvous::open(invitation)?;
//! let guest = invitation.dial(Admit::SameUser)?;
//! let host = rendezvous.accept(Admit::SameUser)?;
//! let pipes = (host.finish()?, guest.finish()?);
//! # Ok::<(), slipring_fabric::Error>(())
//! ```

mod folder;
mod pipe;
mod rendezvous;
mod socket;

pub use pipe::{HalfPipe, Pipe};
pub use rendezvous::{Admit, ELSEWHERE, FolderTicket, Invitation, Rendezvous};
pub use socket::Socket;
