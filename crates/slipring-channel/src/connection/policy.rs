//! Offering the stream's new bytes to the channel's policy. Acknowledgements, keepalives and bytes that are sent
//! again never meet it.

use std::time::Instant;

use slipring_fabric::{Batch, Checkpoint, Verdict};
use slipring_proto::wire::FRAGMENT_BYTES;

use crate::error::Result;
use crate::memory::Protocol;

/// The most that is offered at once, so that a long message leaves evenly and others pass between.
const PIECE_BYTES: u64 = FRAGMENT_BYTES as u64;

/// A companion's has no policy, since what that carries has met the policy of remote memory.
#[derive(Debug, Default)]
pub(super) struct PolicyGate {
    pub(super) checkpoint: Checkpoint,
    /// When to ask again.
    held_until: Option<Instant>,
}

impl PolicyGate {
    /// Fails if the policy denies even an empty batch. A simulation gives its `virtual_time`.
    pub(super) fn check(&mut self, virtual_time: Option<Instant>) -> Result<()> {
        match self.checkpoint.admit(Batch::new(0, 0).at(virtual_time)) {
            Verdict::Deny => Err(slipring_fabric::Error::Denied.into()),
            _ => Ok(()),
        }
    }

    /// Offers the stream up to `end`, in pieces. Returns whether all has passed.
    #[inline]
    pub(super) fn pass(
        &mut self,
        end: u64,
        protocol: &mut Protocol,
        virtual_time: Option<Instant>,
    ) -> Result<bool> {
        while protocol.outbox().allowed < end {
            if self.held_until.is_some() {
                return Ok(false);
            }
            let bytes = (end - protocol.outbox().allowed).min(PIECE_BYTES);
            match self.checkpoint.admit(Batch::new(0, bytes as usize).at(virtual_time)) {
                Verdict::Allow => protocol.allow(bytes),
                Verdict::NotBefore(time) => self.held_until = Some(time),
                _ => return Err(slipring_fabric::Error::Denied.into()),
            }
        }
        Ok(true)
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.held_until
    }

    /// Returns whether the stream may be offered again.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> bool {
        self.held_until.take_if(|time| *time <= now).is_some()
    }
}
