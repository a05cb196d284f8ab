use std::time::Instant;

use crate::QueueId;

/// Decides whether traffic may leave. It is asked once for each posted or published batch.
pub trait Policy: Send {
    /// Judges `batch`. A batch that was told to wait is offered again, perhaps grown.
    fn admit(&mut self, batch: Batch) -> Verdict;
}

impl<F: FnMut(Batch) -> Verdict + Send> Policy for F {
    fn admit(&mut self, batch: Batch) -> Verdict {
        self(batch)
    }
}

/// Traffic that is about to leave.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Batch {
    /// The queue pair that carries it.
    pub queue: QueueId,
    /// Its work requests: none when it is published through shared memory.
    pub requests: usize,
    /// The bytes that it moves.
    pub bytes: usize,
}

/// A policy's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Send it now.
    Allow,
    /// Fail the call.
    Deny,
    /// Hold it back, and ask again at this time.
    NotBefore(Instant),
}
