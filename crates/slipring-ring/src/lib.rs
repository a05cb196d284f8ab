//! A ring buffer from one process to another, over RDMA, shared memory or TCP.
//!
//! Messages arrive once and in order. Both ends can work in place. In steady state nothing is
//! allocated, and on shared memory no system call is made. A full ring makes the sender wait.
//!
//! Messages leave in batches, so **[`flush`](Sender::flush) before waiting for a reply** or going
//! quiet.
//!
//! ```
//! use slipring_ring::{Config, Link, Listener, Receiver, Sender};
//!
//! let mut listener = Listener::bind("127.0.0.1:0")?;
//! let address = listener.local_addr();
//! let sending = std::thread::spawn(move || {
//!     let mut sender = Sender::new(Link::connect(address)?, &Config::default())?;
//!     sender.send(b"hello")?;
//!     sender.close()
//! });
//!
//! let mut receiver = Receiver::new(listener.accept()?, &Config::default())?;
//! while let Some(message) = receiver.recv()? {
//!     assert_eq!(message.to_vec(), b"hello");
//! }
//! sending.join().unwrap()?;
//! # Ok::<(), slipring_ring::Error>(())
//! ```
//!
//! # In an event loop
//!
//! The `try_` methods fail with [`Error::WouldBlock`] instead of waiting. After that, call `arm`.
//! If it returns `true`, wait until the end's descriptor is readable. Then try again.
//!
//! The algorithm is RB² (Sun et al., "RB²: Narrow the Gap between RDMA Abstraction and Performance
//! via a Middle Layer").

mod config;
mod endpoint;
mod error;
mod layout;
mod protocol;
mod receiver;
mod sender;
mod setup;
#[cfg(test)]
mod tests;
mod wait;

pub use config::Config;
pub use error::{BatchError, Error, Result};
pub use receiver::{Message, Receiver};
pub use sender::{Sender, Slot};
pub use slipring_fabric::{Error as FabricError, View, numa};
pub use slipring_link::{
    Error as ConnectError, Key, Link, Listener, Options, Transport, VerbsSettings,
};
