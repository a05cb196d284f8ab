//! Connects two processes by host and port, over the best transport that both can prove works.
//!
//! The handshake runs on TCP. It agrees on a version, checks the pre-shared key if there is one, and
//! then tries shared memory, verbs and TCP in turn. No memory key or descriptor is revealed before
//! admission. The resulting [`Link`] is one connected queue pair, and says why it is not on a better
//! transport. A channel instead gets a [`AdmittedSocket`], and makes its queue pairs with a [`QueueMaker`].
//!
//! ```
//! use slipring_link::{Link, Listener, Transport};
//!
//! let mut listener = Listener::bind("127.0.0.1:0")?;
//! let address = listener.local_addr();
//! let server = std::thread::spawn(move || listener.accept());
//! let link = Link::connect(address)?;
//! assert_eq!(link.transport(), Transport::Shm);
//! # server.join().unwrap()?;
//! # Ok::<(), slipring_link::Error>(())
//! ```
#![forbid(unsafe_code)]

mod adapter;
mod admitted;
mod arrival;
mod connect;
mod dial;
mod error;
mod handshake;
mod key;
mod key_file;
mod link;
mod listener;
mod options;
mod policies;
mod provider;
mod random;
mod refusals;
#[cfg(feature = "sim")]
mod simulated;
mod spare;
mod stream;

#[doc(hidden)]
pub use adapter::{QueueMaker, Sizes};
#[doc(hidden)]
pub use admitted::{AdmittedSocket, Call};
#[doc(hidden)]
pub use arrival::{Arrival, Service};
#[doc(hidden)]
pub use dial::Meeting;
pub use error::{Error, Result};
pub use key::Key;
pub use link::Link;
pub use listener::Listener;
pub use options::Options;
#[doc(hidden)]
pub use options::Spread;
#[doc(hidden)]
pub use policies::Policies;
#[doc(hidden)]
pub use provider::AnyProvider;
pub use provider::Transport;
#[doc(hidden)]
pub use random::random;
#[doc(hidden)]
pub use refusals::{Tally, refusals};
#[doc(hidden)]
pub use slipring_fabric::setup::Prepared;
pub use slipring_verbs::Settings as VerbsSettings;
#[doc(hidden)]
pub use spare::{PipeName, SparePipe, WORD_BYTES};
