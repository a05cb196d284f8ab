//! A sampled call, as the client follows it.

use std::net::SocketAddr;

use tracing::Span;

use super::offset::Estimator;
use super::parts::Parts;
use super::{clock, report};
use crate::rpc::wire::Times;

/// How a sampled call ended.
#[derive(Debug, Clone, Copy)]
pub(in crate::rpc) enum Outcome {
    Replied,
    /// A stream began. From there on its reader sets the pace, so the sample ends.
    Streaming,
    Failed,
    /// Its caller had dropped it, or met its deadline, by the time that the server ended it.
    Cancelled,
    /// It ended before it had a place on a connection.
    Unsent,
    /// Its connection ended first.
    Lost,
}

impl Outcome {
    fn name(self) -> &'static str {
        match self {
            Self::Replied => "replied",
            Self::Streaming => "streaming",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Unsent => "unsent",
            Self::Lost => "lost",
        }
    }
}

/// Dropping it reports the call. That runs the user's subscriber, so hold no lock.
#[derive(Debug)]
pub(in crate::rpc) struct Sample {
    method: String,
    peer: String,
    /// The caller's.
    span: Span,
    began: u64,
    /// When it entered the outbox.
    queued: Option<u64>,
    pub(in crate::rpc) times: Option<Times>,
    answer: Option<(Outcome, Parts)>,
}

impl Sample {
    #[cold]
    pub(in crate::rpc) fn begin(method: &str, address: &str) -> Box<Self> {
        Box::new(Self {
            method: method.into(),
            peer: address.into(),
            span: Span::current(),
            began: clock::now(),
            queued: None,
            times: None,
            answer: None,
        })
    }

    #[cold]
    pub(in crate::rpc) fn note_queued(&mut self, peer: SocketAddr) {
        (self.peer, self.queued) = (peer.to_string(), Some(clock::now()));
    }

    #[cold]
    pub(in crate::rpc) fn note_answer(&mut self, outcome: Outcome, estimator: &mut Estimator) {
        let now = clock::now();
        let parts =
            self.times.and_then(|times| Parts::explained(self.began, times, now, estimator));
        self.answer = Some((outcome, parts.unwrap_or_else(|| self.unexplained(now))));
    }

    fn unexplained(&self, now: u64) -> Parts {
        Parts::unexplained(self.began, self.queued.unwrap_or(now), now)
    }
}

impl Drop for Sample {
    #[cold]
    fn drop(&mut self) {
        let (outcome, parts) = self.answer.unwrap_or_else(|| {
            let outcome = if self.queued.is_some() { Outcome::Lost } else { Outcome::Unsent };
            (outcome, self.unexplained(clock::now()))
        });
        report::note_call(&self.span, &self.method, &self.peer, outcome.name(), parts);
    }
}
