use std::ops::RangeInclusive;
use std::time::Duration;

/// The result of connecting.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why no link was made.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is bad, or the system refused something.
    #[error(transparent)]
    Fabric(#[from] slipring_fabric::Error),
    /// The peer did not answer in time.
    #[error("the peer did not finish connecting within {0:?}; is it accepting connections?")]
    TimedOut(Duration),
    /// The peer closed the connection.
    #[error("the peer hung up while connecting")]
    HungUp,
    /// Something other than Slipring answered.
    #[error("the peer does not speak Slipring's protocol")]
    Foreign,
    /// The peer sent something that makes no sense at this point.
    #[error("the peer sent a malformed handshake")]
    Malformed,
    /// The two ends have no wire version in common.
    #[error("we speak wire versions {ours:?} and the peer {theirs:?}; upgrade the older end")]
    Version {
        /// The versions that this end speaks.
        ours: RangeInclusive<u16>,
        /// The peer's.
        theirs: RangeInclusive<u16>,
    },
    /// One end wants a channel and the other a bare link.
    #[error("one end uses channels and the other a bare link or ring")]
    Service,
    /// A connection was to be resumed, but another process answered.
    #[error("another process answered")]
    OtherProcess,
    /// The pre-shared keys do not match.
    #[error("not admitted: {0}; give both ends the same key, as with SLIPRING_KEY_FILE")]
    NotAdmitted(&'static str),
    /// No transport that both ends allow works. The text gives the reason for each.
    #[error("no usable transport ({0})")]
    NoTransport(String),
    /// The peer declined a step, for this reason.
    #[error("the peer declined: {0}")]
    Declined(String),
}

impl Error {
    pub(crate) fn os(operation: &'static str, cause: impl Into<std::io::Error>) -> Self {
        slipring_fabric::Error::os(operation, cause).into()
    }
}
