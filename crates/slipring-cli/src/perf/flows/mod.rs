//! Traffic over many channels, with one context and one thread at each end.
//!
//! The far end listens on a port of its own. The near end opens every connection, and says on each which
//! number it has; the job gives that number its [`Role`]. One more connection is for control: the near
//! end says how many messages it has sent, and the far end answers with its costs once it has checked them.

mod far;
mod flow_set;
mod models;
mod near;
mod open_loop;

use anyhow::Result;
pub(super) use far::answer;
pub(super) use near::measure;
use slipring_channel::{Config, Context, Options};

use super::job::{Job, Test};

/// What one connection carries.
#[derive(Debug, Clone, Copy)]
struct Role {
    request_bytes: usize,
    reply_bytes: usize,
    /// Replies to each request.
    replies: u64,
}

fn role(job: &Job, index: usize) -> Role {
    let (flows, size) = (&job.flows, job.size);
    let (request_bytes, reply_bytes, replies) = match job.test {
        _ if index >= flows.measured() => (flows.elephant_size(), 0, 0),
        Test::Rate => (size, 0, 0),
        Test::Latency if flows.incast => (8, size, flows.burst.unwrap_or(1)),
        Test::Latency => (size, size, 1),
    };
    Role { request_bytes, reply_bytes, replies }
}

/// A context that takes no message longer than those of `job`.
fn context(job: &Job, options: &Options) -> Result<Context> {
    let config = Config::default()
        .options(|_| options.clone())
        .max_message_bytes(job.size.max(job.flows.elephant_size()).max(64))
        .tuning(|tuning| job.tune(tuning));
    Ok(Context::with(&config)?)
}
