//! Asking the policy about one-sided transfers. They count at the end that makes the request, whichever way the bytes go and by whichever path.

use std::time::Instant;

use slipring_fabric::{Batch, Checkpoint, Error, Verdict};

use super::io::Environment;
use crate::Result;

#[derive(Debug)]
pub(super) struct PolicyCheck {
    checkpoint: Checkpoint,
    /// Bytes that the policy has allowed, for a piece that then found no room.
    allowed_bytes: usize,
    /// The policy's latest answer in this round.
    verdict: Verdict,
}

impl PolicyCheck {
    pub(super) fn new(checkpoint: Checkpoint) -> Self {
        Self { checkpoint, allowed_bytes: 0, verdict: Verdict::Allow }
    }

    pub(super) fn checkpoint(&mut self) -> &mut Checkpoint {
        &mut self.checkpoint
    }

    /// Whether a piece of `len` bytes may start.
    #[inline]
    pub(super) fn admits(&mut self, len: usize, env: &impl Environment) -> bool {
        if self.allowed_bytes < len && self.verdict == Verdict::Allow {
            self.verdict = self
                .checkpoint
                .admit(Batch::new(1, len - self.allowed_bytes).at(env.virtual_time()));
            if self.verdict == Verdict::Allow {
                self.allowed_bytes = len;
            }
        }
        self.allowed_bytes >= len
    }

    #[inline]
    pub(super) fn spend(&mut self, len: usize) {
        self.allowed_bytes = self.allowed_bytes.saturating_sub(len);
    }

    /// Takes back what was spent on a piece that could not start after all.
    pub(super) fn refund(&mut self, len: usize) {
        self.allowed_bytes += len;
    }

    /// Ends a round. Gives the time for the next, if a piece has been held back.
    pub(super) fn end_round(&mut self) -> Result<Option<Instant>> {
        match std::mem::replace(&mut self.verdict, Verdict::Allow) {
            Verdict::Allow => Ok(None),
            Verdict::NotBefore(time) => Ok(Some(time)),
            _ => Err(Error::Denied.into()),
        }
    }
}
