//! The part of a job that asks for traffic over many channels.

use anyhow::{Result, ensure};
use clap::value_parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::{Layer, MAX_SIZE, Test};
use crate::size;

/// For one job, and for all the jobs of a server together.
pub(in crate::perf) const MAX_CONNECTIONS: u64 = 8192;
const MAX_BURST: u64 = 65_536;
const MAX_RATE: u64 = 100_000_000;
/// A message is held whole, so this bounds one message on every connection.
const MAX_HELD_BYTES: u64 = 1 << 30;

/// The flow models, as flags.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Flow models, for a channel")]
pub(in crate::perf) struct Flows {
    /// Use this many connections at once, in one context at each end.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_CONNECTIONS))]
    connections: Option<u64>,
    /// Have all connections answer at once, burst after burst, and time each burst. --count counts bursts.
    #[arg(long, requires = "connections", conflicts_with = "rate")]
    pub(in crate::perf) incast: bool,
    /// The messages that each connection adds to a burst [default: 1].
    #[arg(long, value_name = "N", requires = "incast", value_parser = value_parser!(u64).range(1..=MAX_BURST))]
    pub(in crate::perf) burst: Option<u64>,
    /// Run this many bulk flows beside the connections that are timed.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..MAX_CONNECTIONS))]
    elephants: Option<u64>,
    /// The size of a bulk flow's messages [default: 1M].
    #[arg(long, value_name = "BYTES", requires = "elephants", value_parser = size::parse)]
    elephant_size: Option<usize>,
    /// Send this many messages a second in all, whether or not replies come, and time each from when
    /// it was due.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    pub(in crate::perf) rate: Option<u64>,
}

impl Flows {
    pub(in crate::perf) fn is_used(&self) -> bool {
        *self != Self::default()
    }

    /// The connections that are measured. They come first, and the elephants follow.
    pub(in crate::perf) fn measured(&self) -> usize {
        self.connections.unwrap_or(1) as usize
    }

    pub(in crate::perf) fn total(&self) -> usize {
        self.measured() + self.elephants.unwrap_or(0) as usize
    }

    pub(in crate::perf) fn elephant_size(&self) -> usize {
        self.elephants.map_or(0, |_| self.elephant_size.unwrap_or(1 << 20))
    }

    /// A server calls this too, so it relies on nothing that clap has checked.
    pub(in crate::perf) fn check(&self, layer: Layer, test: Test, size: usize) -> Result<()> {
        for (flag, value, most, is_timed) in [
            ("--incast", self.incast.then_some(1), 1, true),
            ("--connections", self.connections, MAX_CONNECTIONS, false),
            ("--burst", self.burst, MAX_BURST, true),
            ("--elephants", self.elephants, MAX_CONNECTIONS - 1, true),
            ("--rate", self.rate, MAX_RATE, true),
        ] {
            let Some(value) = value else { continue };
            ensure!((1..=most).contains(&value), "{flag} is {value}, but must be from 1 to {most}");
            ensure!(layer == Layer::Channel, "{flag} is for a channel: use `perf channel`");
            ensure!(
                test == Test::Latency || !is_timed,
                "{flag} times replies: use `perf channel latency`"
            );
        }
        let (total, elephant_size) = (self.total(), self.elephant_size());
        ensure!(
            elephant_size <= MAX_SIZE,
            "--elephant-size is {elephant_size}, but must be at most {MAX_SIZE}"
        );
        ensure!(
            total as u64 <= MAX_CONNECTIONS,
            "--connections and --elephants add up to {total}, but must to at most {MAX_CONNECTIONS}"
        );
        let longest = size.max(elephant_size);
        ensure!(
            total as u64 * longest as u64 <= MAX_HELD_BYTES,
            "{total} connections with messages of up to {longest} bytes may hold more than 1 GiB; \
             lower --connections, --elephants or the size"
        );
        Ok(())
    }

    /// Lets this process open the descriptors that the job needs.
    pub(in crate::perf) fn reserve_descriptors(&self) -> Result<()> {
        if self.is_used() { allow_descriptors(self.total()) } else { Ok(()) }
    }
}

/// Raises the soft limit on descriptors. A channel takes two on shared memory, and more while it connects.
pub(in crate::perf) fn allow_descriptors(connections: usize) -> Result<()> {
    let (needed, limit) = (2 * connections as u64 + 256, getrlimit(Resource::Nofile));
    let most = limit.maximum.unwrap_or(u64::MAX);
    ensure!(
        needed <= most,
        "{connections} connections need {needed} descriptors, but the limit is {most}; \
         lower --connections, or raise `ulimit -Hn`"
    );
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_refuses_what_no_command_line_could_ask() {
        for (request, expected) in [
            (r#""connections":0"#, "--connections is 0"),
            (r#""connections":18446744073709551615,"elephants":9"#, "from 1 to 8192"),
            (r#""connections":8192,"elephants":1"#, "add up to 8193"),
            (r#""elephants":1,"elephant_size":18446744073709551615"#, "--elephant-size is"),
            (r#""elephants":8000"#, "more than 1 GiB"),
            (r#""burst":65537"#, "--burst is 65537"),
        ] {
            let flows: Flows =
                serde_json::from_str(&format!(r#"{{"incast":false,{request}}}"#)).unwrap();
            let error = flows.check(Layer::Channel, Test::Latency, 64).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
