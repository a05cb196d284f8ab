//! Providers that need no adapter.
//!
//! - [`Shm`] joins processes on one host, and can share memory outright.
//! - [`Tcp`] joins any two hosts.
//! - `sim` is a strict, seeded model of an adapter, for tests. It needs the default feature of that name.
//!
//! The first two are one [`Engine`] over different byte streams. A peer's requests are carried out
//! when this side polls, with keys, rights and bounds checked as an adapter would.
#![forbid(unsafe_code)]

mod engine;
#[cfg_attr(not(feature = "sim"), expect(dead_code, reason = "only the simulator has windows"))]
mod keys;
#[doc(hidden)]
pub mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod tcp;

#[doc(hidden)]
pub use engine::Engine;

/// The provider for processes on one host. Its queue pairs run over a [`shm::Pipe`].
#[doc(hidden)]
pub type Shm = Engine<shm::Pipe>;

/// The provider over TCP connections.
#[doc(hidden)]
pub type Tcp = Engine<std::net::TcpStream>;
