//! Runs channels under tokio.
//!
//! A [`ShardSet`] holds the contexts of one runtime and one set of settings, each in a [shard](shard::Shard) behind a mutex. A task
//! that reads or writes does so itself, through its [`Endpoint`] and under its channel's own lock. Each shard's [driver] task
//! polls for the tasks that wait, and sleeps on the context's descriptor. Its [keeper] backs that up.

mod driver;
mod endpoint;
mod keeper;
mod memory;
mod paused_clock;
mod readiness;
mod shard;
mod shard_set;
mod spin;
mod timer;

pub(crate) use endpoint::Endpoint;
pub(crate) use shard::{Topic, UNACCEPTED};
pub(crate) use shard_set::ShardSet;
pub(crate) use timer::{watch_fd, within};
