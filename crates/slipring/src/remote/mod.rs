//! One-sided access to a peer's memory, which is safe to cancel.
//!
//! Every connection has a [`Peer`] at each end: see [`Stream::remote`](crate::Stream::remote),
//! [`Client::remote`](crate::rpc::Client::remote) and [`Call::remote`](crate::rpc::Call::remote). An owner
//! [lends](Peer::lend) it a [`Region`], and sends the lease's [`Grant`] in any way it likes.
//!
//! ```
//! use slipring::remote::{Region, Rights};
//!
//! # #[tokio::main]
//! # async fn main() -> std::io::Result<()> {
//! # let listener = slipring::Listener::bind("127.0.0.1:0").await?;
//! # let client = slipring::Stream::connect(listener.local_addr()?).await?;
//! # let (server, _) = listener.accept().await?;
//! let mut lease = server.remote()?.lend(Region::new(4096)?, Rights::READ | Rights::WRITE)?;
//! let grant = lease.grant();
//!
//! let peer = client.remote()?;
//! peer.write(grant, 100, b"far away".to_vec()).await?;
//! assert_eq!(*peer.read(grant, 104, vec![0; 4]).await?, *b"away");
//! peer.notify(grant, 1).await?;
//!
//! assert_eq!(lease.notified().await?, 1);
//! let region = lease.revoke().await?;
//! assert_eq!(region[100..103], *b"far");
//! assert!(peer.write(grant, 100, b"too late".to_vec()).await.is_err());
//! # Ok(())
//! # }
//! ```
//!
//! - **A request owns its memory.** Dropping its future, as a timeout does, keeps that memory in quarantine
//!   until nothing can touch it.
//! - **A request is queued when it is made,** not when it is first polled. Those on one grant that overlap take
//!   effect in that order. Those of all tasks and threads merge.
//! - **A lease gives its region back** only when no late read or write can touch it.
//!
//! While a region is lent, there is no slice of it:
//!
//! ```compile_fail,E0382
//! # use slipring::remote::{Peer, Region, Rights};
//! # fn f(peer: Peer, mut region: Region) {
//! let lease = peer.lend(region, Rights::WRITE);
//! region[0] = 1;
//! # }
//! ```

mod lease;
mod peer;
mod transfer;

pub use lease::{Lease, NotLent};
pub use peer::Peer;
pub use slipring_channel::remote::{
    Admission, BadPages, Failed, Grant, Local, Outcome, Pages, Pool, Posting, Refusal, Region,
    Request, Rights, Shared, Span, Stats,
};
pub use transfer::Transfer;
