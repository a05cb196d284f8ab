//! Seeing and steering a running process: what `slipring stat` and `slipring adm` do, as calls.
//!
//! From its first context on, a process listens on an abstract Unix socket, which leaves no file behind. Only its own
//! user and root are served, and `SLIPRING_CONTROL=off` closes it. Contexts answer as they are polled, so asking costs
//! the data path nothing until it happens. All calls here can block for about a second.
//!
//! ```
//! use slipring_channel::control::{self, Command};
//!
//! let _context = slipring_channel::Context::new()?;
//! control::steer(&Command::Set(vec![("keepalive".into(), "5s".into())]))?;
//! let report = control::report()?;
//! assert_eq!(report.contexts[0].settings["keepalive"], "5s");
//! assert!(report.findings.is_empty());
//! # Ok::<(), slipring_channel::Error>(())
//! ```

mod client;
mod command;
mod counters;
mod desk;
mod findings;
#[cfg(test)]
mod golden;
mod live;
pub(crate) mod meters;
mod peer;
mod report;
mod server;
mod settings;

pub use client::Process;
pub use command::{Action, Command, FilterRule, Outcome, Selector};
pub(crate) use desk::{Desk, Order, Post};
pub use findings::{Finding, Trouble};
#[doc(hidden)]
pub use live::{Warnings, slow_threshold, trace_every};
pub(crate) use live::{check_environment, poll_gap};
pub use report::{ChannelReport, ContextReport, LogEntry, PollGap, Report, Summary};
pub(crate) use server::Server;
#[doc(hidden)]
pub use settings::parse_time;

use crate::Result;
use crate::host::{Host, Os};

/// Describes this process. A context that is not polled meanwhile, such as one that the calling thread drives, shows
/// as stalled. For that one, use [`Context::report`](crate::Context::report).
pub fn report() -> Result<Report> {
    Ok(Os::current()?.directory().report())
}

/// Carries out a command in this process.
pub fn steer(command: &Command) -> Result<Outcome> {
    Os::current()?.directory().steer(command)
}
