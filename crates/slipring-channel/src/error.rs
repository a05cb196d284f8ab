use std::io;
use std::time::Duration;

use slipring_proto::remote::Refusal;

/// The result of a call on a [`Context`](crate::Context).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Once a channel has ended, every call on it gives the first cause.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing was done. Poll the context, and try again at the channel's next event.
    #[error("the channel is not ready")]
    WouldBlock,
    /// [`Tuning::timeout`](crate::Tuning::timeout) passed. Nothing was done, and the channel lives.
    #[error("the wait timed out")]
    TimedOut,
    /// Nothing was sent or allocated, and the channel lives.
    #[error(
        "a message of {len} bytes is over the limit of {limit}; raise max_message_bytes at both ends"
    )]
    TooLong {
        /// The message's length.
        len: usize,
        /// The smaller of the two ends' limits.
        limit: usize,
    },
    /// This end has said that it will send no more.
    #[error("this end has finished sending")]
    Finished,
    /// The channel has been closed or released.
    #[error("the context has no such channel")]
    NoChannel,
    /// The channel could not be made.
    #[error(transparent)]
    Connect(#[from] slipring_link::Error),
    /// The peer closed the channel, and takes no more messages.
    #[error("the peer closed the channel")]
    PeerClosed,
    /// The peer gave the channel up, for this reason.
    #[error("the peer gave the channel up: {0}")]
    Aborted(String),
    /// This end [aborted](crate::Context::abort) the channel, for this reason.
    #[error("this end gave the channel up: {0}")]
    GivenUp(String),
    /// The peer's process ended, or its socket broke and could not be replaced.
    #[error("the peer exited, or its connection broke and could not be resumed")]
    PeerGone,
    /// The socket broke, and only other processes answer at the peer's address.
    #[error("the peer has restarted: another process answers at its address")]
    PeerRestarted,
    /// For this long the peer's host did not answer, or its process was silent beyond
    /// [`Tuning::peer_timeout`](crate::Tuning::peer_timeout).
    #[error("nothing was heard from the peer for {0:?}; it is frozen or unreachable")]
    PeerSilent(Duration),
    /// The transport that one end requires does not work, for this reason.
    #[error(
        "the required transport failed: {0}; repair it, or allow TCP with SLIPRING_TRANSPORT=auto"
    )]
    Transport(String),
    /// The peer sent something impossible.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    /// A request or a grant was refused, and the channel lives.
    #[error(transparent)]
    Remote(#[from] Refusal),
    /// A setting is bad, or the system refused something.
    #[error(transparent)]
    Fabric(#[from] slipring_fabric::Error),
}

impl Error {
    pub(crate) fn os(operation: &'static str, cause: impl Into<io::Error>) -> Self {
        slipring_fabric::Error::os(operation, cause).into()
    }
}

impl From<slipring_proto::Error> for Error {
    #[inline]
    fn from(error: slipring_proto::Error) -> Self {
        use slipring_proto::Error as Proto;
        match error {
            Proto::WouldBlock => Self::WouldBlock,
            Proto::TooLong { len, limit } => Self::TooLong { len, limit },
            Proto::Finished => Self::Finished,
            Proto::ConnectTimedOut(limit) => slipring_link::Error::TimedOut(limit).into(),
            Proto::TimedOut => Self::TimedOut,
            Proto::HungUp => slipring_link::Error::HungUp.into(),
            Proto::PeerClosed => Self::PeerClosed,
            Proto::Aborted(reason) => Self::Aborted(reason),
            Proto::GivenUp(reason) => Self::GivenUp(reason),
            Proto::PeerGone => Self::PeerGone,
            Proto::PeerRestarted => Self::PeerRestarted,
            Proto::PeerSilent(time) => Self::PeerSilent(time),
            Proto::Protocol(what) => Self::Protocol(what),
            Proto::External(cause) => cause
                .downcast_ref::<Self>()
                .expect("the protocol hands back only our own errors")
                .clone(),
        }
    }
}

impl From<Error> for slipring_proto::Error {
    fn from(error: Error) -> Self {
        Self::External(std::sync::Arc::new(error))
    }
}

impl From<Error> for io::Error {
    /// Its kind is the one that a TCP socket would give. What the system refused is the system's own error.
    fn from(error: Error) -> Self {
        use io::ErrorKind::*;
        use slipring_fabric::Error as Fabric;
        use slipring_link::Error as Link;

        if let Error::Fabric(cause) | Error::Connect(Link::Fabric(cause)) = &error
            && let Fabric::Os { cause, .. } = cause
            && let Some(code) = cause.raw_os_error()
        {
            // No `io::Error` has both a code and a text.
            tracing::debug!(%error, "the system refused");
            return Self::from_raw_os_error(code);
        }
        let kind = match &error {
            Error::Fabric(cause) | Error::Connect(Link::Fabric(cause)) => match cause {
                Fabric::Os { cause, .. } => cause.kind(),
                Fabric::Setting { .. } => InvalidInput,
                Fabric::MemoryLock { .. } => OutOfMemory,
                Fabric::Denied => PermissionDenied,
                _ => Other,
            },
            Error::WouldBlock => WouldBlock,
            Error::TimedOut | Error::PeerSilent(_) | Error::Connect(Link::TimedOut(_)) => TimedOut,
            Error::TooLong { .. } | Error::Remote(Refusal::OutOfRange | Refusal::Misaligned) => {
                InvalidInput
            }
            Error::Remote(Refusal::Revoked | Refusal::Stale | Refusal::Forbidden) => {
                PermissionDenied
            }
            Error::Remote(_) => Other,
            Error::Finished | Error::PeerClosed => BrokenPipe,
            Error::NoChannel => NotConnected,
            Error::Protocol(_) | Error::Connect(Link::Foreign | Link::Malformed) => InvalidData,
            Error::Connect(Link::NotAdmitted(_)) => PermissionDenied,
            Error::Connect(Link::NoTransport(_) | Link::Version { .. }) => Unsupported,
            Error::Aborted(_)
            | Error::PeerGone
            | Error::PeerRestarted
            | Error::Connect(Link::HungUp) => ConnectionReset,
            Error::Connect(_) => ConnectionRefused,
            Error::Transport(_) | Error::GivenUp(_) => ConnectionAborted,
        };
        Self::new(kind, error)
    }
}

/// A close after which the peer may lack some messages.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{error} (the peer has at least the first {acknowledged} messages)")]
#[non_exhaustive]
pub struct CloseError {
    /// The peer's library is known to hold, or to have delivered, this many messages.
    pub acknowledged: u64,
    /// What went wrong.
    pub error: Error,
}

impl From<CloseError> for Error {
    fn from(close: CloseError) -> Self {
        close.error
    }
}
