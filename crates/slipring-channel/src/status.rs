//! What a context says about itself and its channels.

use std::net::SocketAddr;
use std::time::Duration;

use slipring_link::Transport;

use crate::error::Error;

/// How a channel's outgoing messages travel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lane {
    /// Through a ring: in shared memory, or by WRITE into the peer's.
    Ring,
    /// By SEND into posted receives.
    SendReceive,
    /// On the handshake's socket.
    Socket,
}

/// One of a channel's queue pairs, or the place for one.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PathStatus {
    /// Our port, as in `mlx5_0:1`. It is empty until one has been chosen.
    pub port: String,
    /// Why it carries nothing now. After a failure this gives the first cause.
    pub trouble: Option<String>,
    /// The bytes of our stripes that it has delivered. A channel that has only ever had one path sends none.
    pub sent_bytes: u64,
    /// Those of the peer's.
    pub received_bytes: u64,
    /// How fast it has lately drained our stripes. That is less than it could, unless it was kept full.
    pub bytes_per_sec: f64,
}

/// The state of a channel.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    /// What it sends on. There is none while it connects, or waits for a required one to heal.
    pub transport: Option<Transport>,
    /// How it sends there.
    pub lane: Option<Lane>,
    /// Why each better transport is not in use. After a failure this gives the first cause.
    pub reason: String,
    /// Where it runs, for people: on verbs, the device, port and GID of its first working path.
    pub route: String,
    /// Our end of the handshake.
    pub local_addr: Option<SocketAddr>,
    /// The peer's end of the handshake.
    pub peer_addr: Option<SocketAddr>,
    /// Its paths through RDMA adapters.
    pub paths: Vec<PathStatus>,
    /// Bytes that it has sent again, since the lane that had them failed or fell silent.
    pub resent_bytes: u64,
    /// How often it has changed transport.
    pub moves: u64,
    /// Messages given to it.
    pub sent: u64,
    /// How many of those, counted from the first, the peer's library is known to have.
    pub acknowledged: u64,
    /// Bytes that it keeps until they are acknowledged.
    pub unacknowledged_bytes: u64,
    /// Bytes that have arrived and not been read.
    pub unread_bytes: u64,
    /// For how long the peer's process has said nothing, if that is several seconds. It may be paused.
    pub peer_silent_for: Option<Duration>,
    /// The peer echoes what `slipring ping` sends.
    #[doc(hidden)]
    pub peer_answers_pings: bool,
    /// Why it has ended, if it has.
    pub error: Option<Error>,
}

/// What a context holds now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Channels, with those that are still saying goodbye.
    pub channels: usize,
    /// Released and finished channels whose messages are not yet [safe](crate::Progress::Safe).
    pub lingering: usize,
    /// How many of those have ever failed, or run out of time, before they were.
    pub undelivered: u64,
    /// Shared-memory channels that are polled. The others must ring to be noticed.
    pub polled_channels: usize,
    /// Queue pairs in use.
    pub queue_pairs: usize,
    /// Queue pairs that wait to be used again.
    pub cached_queue_pairs: usize,
    /// The size of its memory cache.
    pub cache_bytes: usize,
    /// Memory that it has registered with adapters.
    pub locked_bytes: usize,
    /// READs and WRITEs under way: see [`Tuning::max_outstanding`](crate::Tuning::max_outstanding).
    pub outstanding: usize,
    /// Work requests that it has ever posted.
    pub work_requests: u64,
    /// The calls that posted those, each of which rings an adapter's doorbell.
    pub doorbells: u64,
}
