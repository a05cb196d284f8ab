use std::sync::Arc;
use std::time::Duration;

/// The result of a step of a state machine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a step failed, or a connection ended. A connection that fails sends its peer this text.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Nothing was done. Try again at the next event.
    #[error("the channel is not ready")]
    WouldBlock,
    /// The message was not taken, and the connection lives.
    #[error("a message of {len} bytes is over the limit of {limit}")]
    TooLong {
        /// The message's length.
        len: usize,
        /// The smaller of the two ends' limits.
        limit: usize,
    },
    /// This end has said that it will send no more.
    #[error("this end has finished sending")]
    Finished,
    /// The time for connecting has passed.
    #[error("it did not connect within {0:?}")]
    ConnectTimedOut(Duration),
    /// The time for lingering has passed.
    #[error("the wait timed out")]
    TimedOut,
    /// The server closed the first socket without a welcome.
    #[error("the peer hung up")]
    HungUp,
    /// The peer closed the connection.
    #[error("the peer closed the channel")]
    PeerClosed,
    /// The peer gave the connection up, for this reason.
    #[error("the peer gave the channel up: {0}")]
    Aborted(String),
    /// This end gave the connection up, for this reason.
    #[error("this end gave the channel up: {0}")]
    GivenUp(String),
    /// The socket broke, and could not be replaced.
    #[error("the peer is gone")]
    PeerGone,
    /// The socket broke, and only other processes answer at the peer's address.
    #[error("the peer has restarted")]
    PeerRestarted,
    /// Nothing came from the peer for this long.
    #[error("nothing was heard from the peer for {0:?}; it is frozen or unreachable")]
    PeerSilent(Duration),
    /// The peer sent something impossible.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    /// The caller's own failure, such as a lack of memory. The state machines only hand it back.
    #[error(transparent)]
    External(Arc<dyn std::error::Error + Send + Sync>),
}
