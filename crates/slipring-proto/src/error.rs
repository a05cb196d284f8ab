use std::sync::Arc;

/// The result of a step of a state machine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a step failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The peer sent something impossible.
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    /// The caller's own failure, such as a lack of memory. The state machines only hand it back.
    #[error(transparent)]
    External(Arc<dyn std::error::Error + Send + Sync>),
}
