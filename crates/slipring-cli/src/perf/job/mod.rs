//! What the measuring process asks of the far one.

mod flows;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
pub(super) use flows::{Flows, MAX_CONNECTIONS, allow_descriptors};
use serde::{Deserialize, Serialize};
use slipring_channel::Polling;
use slipring_ring::{Config, numa};

use crate::size;

/// The longest message, and the largest ring that a client can ask a server for.
pub(super) const MAX_SIZE: usize = 64 << 20;
const MAX_RING: usize = 5 * MAX_SIZE;
/// The most that the calls under way may add up to.
const MAX_CALL_BYTES: u64 = 4 << 30;

/// The first thing said on a link to `slipring serve`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// This link carries messages to the server, which answers with a ticket.
    Job(Box<Job>),
    /// This link carries the replies of the job with that ticket.
    Replies { ticket: u64 },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Test {
    /// Stream messages one way.
    Rate,
    /// Bounce one message back and forth.
    Latency,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Layer {
    /// The ring buffer.
    Ring,
    /// A channel.
    Channel,
    /// A stream of bytes on tokio.
    Stream,
    /// Calls and replies on tokio.
    Rpc,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(super) layer: Layer,
    pub(super) test: Test,
    pub(super) size: usize,
    /// The CPU for the far end.
    pub(super) cpu: Option<usize>,
    pub(super) wait: Wait,
    pub(super) copy: bool,
    pub(super) window: Option<usize>,
    pub(super) plain: bool,
    pub(super) in_flight: Option<u16>,
    pub(super) workers: Option<u8>,
    pub(super) tuning: Tuning,
    #[serde(default)]
    pub(super) flows: Flows,
}

impl Job {
    /// Refuses settings that its layer does not have.
    pub(super) fn check(&self) -> Result<()> {
        let (layer, size) = (self.layer, self.size);
        ensure!(size <= MAX_SIZE, "--size is {size}, but must be at most {MAX_SIZE}");
        ensure!(
            size > 0 || layer != Layer::Stream,
            "--size is 0, but a stream has no empty messages"
        );
        for (given, applies, rule) in [
            (
                self.tuning != Tuning::default(),
                layer == Layer::Ring,
                "the ring settings are for a ring",
            ),
            (self.window.is_some(), layer == Layer::Channel, "--window is for a channel"),
            (self.copy, !self.is_asynchronous(), "--copy is for a ring or a channel"),
            (self.copy, !self.flows.is_used(), "--copy is not for the flow models"),
            (self.plain, layer == Layer::Stream, "--plain is for a stream"),
            (
                self.in_flight.is_some(),
                layer == Layer::Rpc && self.test == Test::Rate,
                "--in-flight is for an RPC rate",
            ),
            (self.workers.is_some(), self.is_asynchronous(), "--workers is for a stream or RPC"),
            (
                self.wait == Wait::Spin,
                !self.is_asynchronous(),
                "--wait spin is for a ring or a channel",
            ),
        ] {
            ensure!(applies || !given, rule);
        }
        if let Some(window) = self.window {
            let allowed = (4 << 10..=256 << 20).contains(&window);
            ensure!(allowed, "--window is {window}, but must be from 4k to 256M");
        }
        let (calls, most) = (self.in_flight(), MAX_CALL_BYTES / size.max(1) as u64);
        ensure!(
            u64::from(calls) <= most,
            "--in-flight is {calls}, but must be at most {most} for messages of {size} bytes"
        );
        self.flows.check(layer, self.test, size)
    }

    pub(super) fn is_asynchronous(&self) -> bool {
        matches!(self.layer, Layer::Stream | Layer::Rpc)
    }

    pub(super) fn in_flight(&self) -> u16 {
        self.in_flight.unwrap_or(64).max(1)
    }

    /// Checks the job, and pins the calling thread for it, or else to the adapter's `node`.
    pub(crate) fn prepare(&self, node: Option<u32>) -> Result<()> {
        self.check()?;
        match (self.cpu, node) {
            (Some(cpu), _) => numa::pin_to_cpu(cpu)?,
            (None, Some(node)) if numa::ENABLED => numa::pin_to_node(node)?,
            (None, _) => {}
        }
        Ok(())
    }

    /// The settings of the ring that carries the messages, and of the one that carries replies.
    pub(super) fn configs(&self) -> (Config, Config) {
        let forward = self.tuning.apply(Config::for_messages(self.size).spin(self.wait.spin()));
        let back = match self.test {
            Test::Latency => forward.clone(),
            Test::Rate => Config::default().slots(8).spin(self.wait.spin()),
        };
        (forward, back)
    }

    /// The settings of a channel.
    pub(super) fn tune(&self, tuning: slipring_channel::Tuning) -> slipring_channel::Tuning {
        let tuning = tuning.polling(match self.wait {
            Wait::Adaptive => Polling::default(),
            Wait::Spin => Polling::Busy,
            Wait::Sleep => Polling::Event,
        });
        match self.window {
            Some(bytes) => tuning.window_bytes(bytes),
            None => tuning,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Wait {
    /// Spin briefly, then sleep.
    Adaptive,
    /// Never sleep.
    Spin,
    /// Never spin.
    Sleep,
}

impl Wait {
    pub(super) fn spin(self) -> Duration {
        match self {
            Self::Adaptive => Config::DEFAULT_SPIN,
            Self::Spin => Duration::MAX,
            Self::Sleep => Duration::ZERO,
        }
    }
}

/// The ring's settings, as flags.
#[derive(Debug, Clone, Default, PartialEq, Eq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Ring settings")]
pub(super) struct Tuning {
    /// The number of slots.
    #[arg(long, value_name = "N")]
    slots: Option<usize>,
    /// The size of a slot [default: one message].
    #[arg(long, value_name = "BYTES", value_parser = size::parse)]
    slot_bytes: Option<usize>,
    /// Publish after this many slots (α).
    #[arg(long, value_name = "SLOTS")]
    publish_every: Option<usize>,
    /// Transmit after this many slots (β).
    #[arg(long, value_name = "SLOTS")]
    transmit_every: Option<usize>,
    /// Give slots back after this many (γ).
    #[arg(long, value_name = "SLOTS")]
    release_every: Option<usize>,
    /// Publish even while the last tail is on the wire.
    #[arg(long)]
    no_elastic: bool,
    /// Send the tail as a completion instead of a second WRITE.
    #[arg(long)]
    tail_by_completion: bool,
    /// READ the head instead of having it pushed.
    #[arg(long)]
    head_by_pull: bool,
    /// Use ordinary pages.
    #[arg(long)]
    no_huge_pages: bool,
    /// Put the slots on this NUMA node.
    #[arg(long, value_name = "NODE")]
    numa_node: Option<u32>,
}

impl Tuning {
    fn apply(&self, config: Config) -> Config {
        let mut config = config
            .memory_limit(MAX_RING)
            .elastic(!self.no_elastic)
            .tail_by_completion(self.tail_by_completion)
            .head_by_pull(self.head_by_pull)
            .huge_pages(!self.no_huge_pages);
        for (value, set) in [
            (self.slots, Config::slots as fn(_, _) -> _),
            (self.slot_bytes, Config::slot_bytes),
            (self.publish_every, Config::publish_every),
            (self.transmit_every, Config::transmit_every),
            (self.release_every, Config::release_every),
        ] {
            if let Some(value) = value {
                config = set(config, value);
            }
        }
        match self.numa_node {
            Some(node) => config.numa_node(node),
            None => config,
        }
    }
}
