//! What a process says about itself. Any text in it can come from a peer.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::FilterRule;
use crate::PathStatus;

/// A process.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// Its id, as the asker's namespace has it.
    pub pid: u32,
    /// Its name.
    pub program: String,
    /// What looks wrong.
    pub findings: Vec<Finding>,
    /// Its contexts. Under tokio there is one for each worker that has had a stream.
    pub contexts: Vec<ContextReport>,
    /// The last 32 channels that failed, oldest first.
    pub failed: Vec<ChannelReport>,
    /// Its RPC methods.
    pub methods: Vec<MethodReport>,
    /// How many connections to its RPC servers have as many calls as `max_calls` allows.
    pub full_connections: usize,
    /// The clients that its listeners have refused, by cause.
    pub refusals: Vec<Refusals>,
    /// The filter's rules.
    pub filter: Vec<FilterRule>,
    /// For each port that it has opened, the host's counters of congestion, resends and drops there.
    pub counters: BTreeMap<String, BTreeMap<String, u64>>,
}

/// An RPC method.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MethodReport {
    /// Its name, or `(other)` for all that the program has not named in a `Router` or a typed call.
    pub name: String,
    /// The calls that the process makes.
    pub client: CallCounts,
    /// Those that it answers.
    pub server: CallCounts,
}

impl MethodReport {
    /// Both counts, with their names.
    pub fn sides(&self) -> impl Iterator<Item = (&'static str, &CallCounts)> {
        [("client", &self.client), ("server", &self.server)].into_iter()
    }
}

/// The calls of one method at one side.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CallCounts {
    /// How many there have been.
    pub calls: u64,
    /// How many of those have failed. One that its caller has dropped has not.
    pub errors: u64,
    /// How many have started and not ended.
    pub under_way: u64,
    /// How many wait to start: at a client for a place among `max_calls`, and at a server for its service or for memory.
    pub queued: u64,
}

impl CallCounts {
    /// Whether there has been a call.
    pub fn is_used(&self) -> bool {
        self.calls > 0 || self.queued > 0
    }
}

/// Clients that were refused for one cause.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Refusals {
    /// `key`, `version`, `transport` or `other`.
    pub cause: String,
    /// How many there have been.
    pub count: u64,
    /// The latest one's address and error, for people.
    pub latest: String,
    /// When that was.
    pub seconds_ago: f64,
}

impl Refusals {
    pub(crate) fn all() -> Vec<Self> {
        let each = slipring_link::refusals().into_iter().map(|(cause, tally)| Self {
            cause: cause.into(),
            count: tally.count,
            latest: tally.latest,
            seconds_ago: tally.latest_at.map_or(0.0, |time| time.elapsed().as_secs_f64()),
        });
        each.collect()
    }
}

/// A context.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ContextReport {
    /// For about how many seconds it has not been polled, if it has work and did not answer. Then it lists no
    /// channels, and its summary is the last that it made.
    pub stalled_seconds: Option<u32>,
    /// Its totals.
    pub summary: Summary,
    /// Its live settings by name, with those of the process.
    pub settings: BTreeMap<String, String>,
    /// Its channels.
    pub channels: Vec<ChannelReport>,
}

/// A context's totals.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Summary {
    /// How many of its channels send on each transport.
    pub transports: BTreeMap<String, usize>,
    /// How many are on TCP because RDMA has failed.
    pub fallen_back: usize,
    /// Paths that have worked, or should, and now do not.
    pub paths_down: usize,
    /// How many have [a blocked sender](ChannelReport::blocked_seconds).
    pub blocked_senders: usize,
    /// Memory that they have lent to their peers.
    pub lent_bytes: u64,
    /// The ports that it has open.
    pub ports: Vec<String>,
    /// Queue pairs in use.
    pub queue_pairs: usize,
    /// Queue pairs that wait to be used again.
    pub cached_queue_pairs: usize,
    /// The size of its memory cache.
    pub cache_bytes: usize,
    /// Memory that it has registered with adapters.
    pub locked_bytes: usize,
    /// The process's contexts hold more than seven eighths of this one's budget.
    pub short_of_memory: bool,
    /// READs and WRITEs under way.
    pub outstanding: usize,
    /// Work requests that it has ever posted, not counting receives.
    pub work_requests: u64,
    /// The calls that posted those.
    pub doorbells: u64,
    /// The most channels that have waited for the cap on those at one time, in the last few seconds.
    pub waiting_for_cap: usize,
    /// How often it has gone unpolled for longer than `poll_gap`.
    pub poll_gaps: u64,
    /// The latest of those.
    pub last_poll_gap: Option<PollGap>,
}

/// A time for which a context was not polled.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PollGap {
    /// How long it lasted.
    pub seconds: f64,
    /// When it ended.
    pub seconds_ago: f64,
}

/// A channel.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ChannelReport {
    /// No other in its process has this.
    pub id: u64,
    /// Our end of the handshake.
    pub local_addr: Option<SocketAddr>,
    /// The peer's end.
    pub peer_addr: Option<SocketAddr>,
    /// What it sends on, unless it is connecting or waits for a required transport.
    pub transport: Option<String>,
    /// How it sends there: `ring`, `send` or `socket`.
    pub lane: Option<String>,
    /// Why each better transport is not in use.
    pub reason: String,
    /// RDMA should work and does not.
    pub fallen_back: bool,
    /// Its paths through adapters.
    pub paths: Vec<PathStatus>,
    /// How many of those have worked, or should, and now do not.
    pub paths_down: usize,
    /// For how long its peer's process has said nothing, if that is several seconds.
    pub peer_silent_seconds: Option<u64>,
    /// How much more it could send. At zero, the peer's program or the way there is not keeping up.
    pub window_bytes: u64,
    /// For how long each look has found a sender waiting for room, if that is a second or more. It may have sent some in between.
    pub blocked_seconds: Option<u64>,
    /// Memory that it has lent to its peer.
    pub lent_bytes: u64,
    /// Bytes that it keeps until they are acknowledged.
    pub unacknowledged_bytes: u64,
    /// Bytes that have arrived and not been read.
    pub unread_bytes: u64,
    /// Messages given to it.
    pub sent_messages: u64,
    /// Bytes of its stream that the peer has, with 8 to 15 for each message.
    pub sent_bytes: u64,
    /// Those of the peer's stream that it has.
    pub received_bytes: u64,
    /// Bytes that it has sent again.
    pub resent_bytes: u64,
    /// How often it has changed transport.
    pub moves: u64,
    /// Batches that the filter has struck.
    pub filtered: u64,
    /// Why it has ended, if it has.
    pub error: Option<String>,
    /// Its last 32 events, oldest first.
    pub log: Vec<LogEntry>,
}

/// Something that has happened to a channel.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LogEntry {
    /// When it last happened.
    pub seconds_ago: f64,
    /// How often in a row.
    pub times: u64,
    /// What, for people.
    pub text: String,
}

/// A kind of fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Trouble {
    /// A context is not being polled.
    Stalled,
    /// One was not, a moment ago.
    PollGap,
    /// A channel is on TCP because RDMA has failed, or waits for RDMA.
    Fallback,
    /// One of a channel's paths is down.
    PathDown,
    /// A peer's process has fallen silent.
    SilentPeer,
    /// A channel has just failed.
    ChannelFailed,
    /// Many channels wait for the cap on outstanding work.
    Incast,
    /// The memory budget is nearly spent.
    Memory,
    /// A sender has been waiting for room.
    BlockedSender,
    /// RPC calls wait to start, or a connection has as many as it may.
    Overload,
    /// A listener has just refused a client.
    Refused,
    /// The filter is on.
    Filter,
    /// One that a later version knows.
    #[serde(other)]
    Other,
}

/// Something that looks wrong.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub trouble: Trouble,
    /// What it is and what to do, for people.
    pub text: String,
}
