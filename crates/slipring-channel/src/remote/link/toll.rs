//! Paying the policy for one-sided transfers. The end that asks pays, whichever way the bytes go and by whichever path.

use std::time::Instant;

use slipring_fabric::{Batch, Checkpoint, Error, Verdict};

use crate::Result;
use crate::remote::Environment;

#[derive(Debug)]
pub(super) struct Toll {
    pub(super) checkpoint: Checkpoint,
    /// Bytes that have passed, for a piece that then found no room.
    paid: usize,
    /// The policy's latest answer in this run of the link.
    verdict: Verdict,
}

impl Toll {
    pub(super) fn new(checkpoint: Checkpoint) -> Self {
        Self { checkpoint, paid: 0, verdict: Verdict::Allow }
    }

    /// Whether a piece of `len` bytes may start.
    #[inline]
    pub(super) fn covers(&mut self, len: usize, env: &impl Environment) -> bool {
        if self.paid < len && self.verdict == Verdict::Allow {
            self.verdict =
                self.checkpoint.admit(Batch::new(1, len - self.paid).at(env.virtual_time()));
            if self.verdict == Verdict::Allow {
                self.paid = len;
            }
        }
        self.paid >= len
    }

    #[inline]
    pub(super) fn spend(&mut self, len: usize) {
        self.paid = self.paid.saturating_sub(len);
    }

    /// Ends a run. Gives the time for the next, if a piece has been held back.
    pub(super) fn take_hold(&mut self) -> Result<Option<Instant>> {
        match std::mem::replace(&mut self.verdict, Verdict::Allow) {
            Verdict::Allow => Ok(None),
            Verdict::NotBefore(time) => Ok(Some(time)),
            _ => Err(Error::Denied.into()),
        }
    }
}
