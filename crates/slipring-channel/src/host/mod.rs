//! What a context gets from its process: a clock, adapters, and someone to do whatever can block.

mod control_server;
mod directory;
mod exit;
mod housekeeper;
mod interface;
mod mailbox;
mod operations;
mod os;
mod task;
mod watchdog;
mod watched;
mod workers;

#[cfg(feature = "sim")]
pub(crate) use directory::Directory;
pub(crate) use interface::{Alarm, Host, Listening, Urgency};
#[cfg(feature = "sim")]
pub(crate) use interface::{AlarmTime, Job};
pub(crate) use mailbox::{Dial, Mail, Mailbox, NewSocket};
pub(crate) use os::Os;
pub use watchdog::Watchdog;
pub(crate) use watched::Closing;
pub use watched::{ExitProgress, StandIn, Watched};
#[cfg(feature = "sim")]
pub(crate) use workers::WORKERS;
