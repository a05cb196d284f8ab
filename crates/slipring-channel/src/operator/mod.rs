//! What operators see of a process, and what they can change. [`control`](crate::control) is the way in.

mod caller;
pub(crate) mod calls;
mod command;
pub(crate) mod counters;
mod findings;
#[cfg(test)]
mod golden;
mod live;
pub(crate) mod meters;
mod report;
mod settings;
pub(crate) mod socket;
mod state;

pub(crate) use caller::Peer;
pub use command::{Action, Command, FilterRule, Outcome, Selector};
pub(crate) use findings::find;
pub use live::{Warnings, slow_threshold, trace_every};
pub(crate) use live::{check_environment, poll_gap, wants_socket};
pub use report::{
    CallCounts, ChannelReport, ContextReport, Finding, LogEntry, MethodReport, PollGap, Refusals,
    Report, Summary, Trouble,
};
pub(crate) use settings::Change;
pub use settings::parse_time;
pub(crate) use state::{ContextRequest, Failures, Overrides, Published, STALLED_BEATS};
