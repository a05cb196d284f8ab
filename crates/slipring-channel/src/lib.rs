//! Reliable message channels over shared memory, RDMA and TCP, with no runtime.
//!
//! A [`Context`] belongs to one thread at a time and drives any number of [`Channel`]s. While a
//! channel lives, its messages arrive exactly once and in order, even if its RDMA link or its socket
//! breaks on the way. A slow reader slows the sender, and memory stays bounded.
//!
//! ```
//! use slipring_channel::Context;
//!
//! let mut server = Context::new()?;
//! let address = server.listen("127.0.0.1:0")?;
//! let echo = std::thread::spawn(move || {
//!     let channel = server.accept()?;
//!     while let Some(message) = server.recv(channel)? {
//!         let bytes = message.to_vec();
//!         server.send(channel, &bytes)?;
//!     }
//!     Ok::<_, slipring_channel::Error>(server.close(channel)?)
//! });
//!
//! let mut client = Context::new()?;
//! let channel = client.connect(address)?;
//! client.send(channel, b"ping")?;
//! assert_eq!(client.recv(channel)?.unwrap().to_vec(), b"ping");
//! client.close(channel)?;
//! # echo.join().unwrap()?;
//! # Ok::<(), slipring_channel::Error>(())
//! ```
//!
//! A channel also gives one-sided access to its peer's memory: see [`remote`]. Operators see and steer
//! a process through [`control`].
//!
//! To serve many channels, react to [`Event`]s and use the `try_` methods, which never wait.
//!
//! Once its caches are warm, a context allocates nothing for a message. On shared memory and verbs it takes no
//! lock and makes no system call for a message, unless the peer has to be woken or the adapter is software.

mod channel;
mod config;
mod connection;
mod context;
pub mod control;
mod draft;
mod error;
mod event;
mod host;

mod lane;
mod listener;
mod memory;
mod message;
mod operator;
mod region;
pub mod remote;
mod resources;
#[cfg(feature = "sim")]
pub mod sim;
mod status;

pub use config::{Config, Polling, Tuning};
pub use context::Context;
pub use error::{CloseError, Error, Result};
pub use event::{Channel, Event};
pub use listener::{Arrival, Caller, Listener};
pub use message::{Buffer, Msg, SendError, Slot};
pub use slipring_fabric::{Error as FabricError, View, numa};

pub use slipring_link::{Error as ConnectError, Key, Options, Transport, VerbsSettings};
pub use slipring_policy as policy;
pub use slipring_proto::connection::Progress;
pub use status::{Lane, PathStatus, Status, Usage};

/// What the crate `slipring` builds its tokio layer of. It can change in any release.
#[doc(hidden)]
pub mod runtime {
    pub use slipring_fabric::{DeferDrops, SpinPolicy, lock};
    pub use slipring_link::Policies;

    pub use crate::channel::{ChannelGuard, SharedChannel, Waiter};
    pub use crate::host::{ExitProgress, StandIn, Watchdog, Watched};
    pub use crate::lane::{Readiness, RingWatch, SocketLoad};
    pub use crate::listener::check_plain_tcp;
    pub use crate::memory::{Budget, Charge};
    pub use crate::message::{LentMessage, LentSlot};
    pub use crate::operator::calls::{
        CallCounters, Counted, FULL_CONNECTIONS, Gauge, MethodCounters, UnderWay,
    };
}
