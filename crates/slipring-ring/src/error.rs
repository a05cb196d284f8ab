use slipring_fabric::Failure;

/// The result of a call on a ring.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on a ring failed.
///
/// After the first three the ring is as it was. Any other has closed it, and every later call
/// returns that same cause.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A `try_` method would have had to wait.
    #[error("the operation would have to wait")]
    WouldBlock,
    /// The wait outlasted [`Config::timeout`](crate::Config::timeout).
    #[error("the wait for the peer timed out")]
    TimedOut,
    /// The message is longer than the ring allows.
    #[error("a message of {len} bytes is over the ring's limit of {limit}; see max_message_bytes")]
    TooLong {
        /// The message's length.
        len: usize,
        /// The ring's limit.
        limit: usize,
    },
    /// This sender has closed the ring.
    #[error("the ring has been closed")]
    Closed,
    /// The peer dropped its end, or its process ended, without a close.
    #[error("the peer went away before the ring was closed")]
    PeerGone,
    /// The peer wrote something impossible.
    #[error("the peer corrupted the ring: {0}")]
    Corrupt(&'static str),
    /// A setting is bad, or the transport failed.
    #[error(transparent)]
    Fabric(slipring_fabric::Error),
    /// The two ends could not connect, or could not agree on a ring.
    #[error(transparent)]
    Link(slipring_link::Error),
}

/// A batch that was not wholly sent and flushed.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct BatchError {
    /// How many of its messages are in the ring.
    pub sent: usize,
    /// What stopped the next one, or the flush.
    pub error: Error,
}

impl From<BatchError> for Error {
    fn from(batch: BatchError) -> Self {
        batch.error
    }
}

impl From<slipring_fabric::Error> for Error {
    fn from(error: slipring_fabric::Error) -> Self {
        match error {
            slipring_fabric::Error::Broken(Failure::Disconnected) => Self::PeerGone,
            error => Self::Fabric(error),
        }
    }
}

impl From<slipring_link::Error> for Error {
    fn from(error: slipring_link::Error) -> Self {
        match error {
            slipring_link::Error::Fabric(error) => error.into(),
            error => Self::Link(error),
        }
    }
}
