/// Why a request failed although its channel lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The owner has taken the grant back.
    #[error("the grant has been revoked")]
    Revoked,
    /// The grant was not made on this channel.
    #[error("the grant is not of this connection; its owner may have restarted")]
    Stale,
    /// A range lies outside the grant, or outside our own memory.
    #[error("a range lies outside the grant or the local memory")]
    OutOfRange,
    /// The grant lacks the right.
    #[error("the grant does not allow that")]
    Forbidden,
    /// An atomic's word does not start at a multiple of 8.
    #[error("an atomic's word must start at a multiple of 8")]
    Misaligned,
    /// An adapter's atomic was under way when its queue pair ended. It is never repeated.
    #[error("the queue pair ended under the atomic, which may or may not have happened")]
    OutcomeUnknown,
    /// A notice was withheld.
    #[error("an earlier request on the grant did not finish, so the owner was not notified")]
    Incomplete,
    /// One side is a dma-buf, and no adapter can carry the request. `Stats::reason` says why.
    #[error("only an RDMA adapter can reach a dma-buf, and none can carry this request")]
    Unreachable,
    /// A channel has 65,536 grants, or a grant has 1,024 notices that its owner has not taken, or as many as the
    /// owner's memory budget allows.
    #[error("there are too many grants, or too many notices that wait")]
    TooMany,
}
