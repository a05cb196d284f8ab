use std::time::Duration;

/// The settings of a [`Connection`](super::Connection) that can change while it runs.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// How long a client's handshake may take.
    pub connect_timeout: Duration,
    /// How far the peer may run ahead of our reading, and we ahead of its acknowledgements.
    pub window_bytes: usize,
    /// The window is wider than that wherever its rails need it to be.
    pub window_follows_rails: bool,
    /// How long the peer's host may be unreachable.
    pub outage_timeout: Duration,
    /// How long the peer's process may be silent while its host answers. With none, there is no limit.
    pub pause_timeout: Option<Duration>,
    /// How long it may take to replace a broken socket, unless another lane works.
    pub resume_timeout: Duration,
    /// The time between two reviews. A connection that was quiet for a whole one gives back its buffers.
    pub idle_after: Duration,
    /// How long a released connection goes on trying to deliver. With none, there is no limit.
    pub linger: Option<Duration>,
    /// Its messages are the writes of a stream of bytes. It must then take a whole window unread however short they are,
    /// and nobody needs to know at once that one has arrived.
    pub carries_stream: bool,
}

impl Settings {
    /// How long one lane may be stuck before it is replaced. That leaves as long again for its replacement.
    pub fn lane_timeout(&self) -> Duration {
        self.outage_timeout / 2
    }
}
