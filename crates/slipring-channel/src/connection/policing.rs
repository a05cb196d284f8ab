//! Offering the stream's new bytes to the channel's policy. Acknowledgements, keepalives and bytes that are sent
//! again never meet it.

use slipring_fabric::{Batch, Checkpoint, Verdict};

use super::Connection;
use crate::Result;
use crate::hub::Hub;
use slipring_proto::wire::FRAGMENT_BYTES;

const DENIED: slipring_fabric::Error = slipring_fabric::Error::Denied;

impl Connection {
    /// A policy for one sender to its peer.
    pub(crate) fn new_checkpoint(&self, hub: &Hub) -> Result<Checkpoint> {
        let policy = self
            .tie
            .peer_addr
            .map(|peer| hub.config.options.policy_for(peer.ip(), hub.is_simulated));
        Ok(Checkpoint::new(policy.transpose()?.flatten()))
    }

    /// Fails if the policy denies even an empty batch.
    pub(crate) fn check_policy(&mut self, hub: &Hub) -> Result<()> {
        let verdict = self.checkpoint.admit(Batch::new(0, 0).at(hub.virtual_time()));
        if verdict == Verdict::Deny { Err(DENIED.into()) } else { Ok(()) }
    }

    /// Offers the stream up to `end`, in pieces. Returns whether all has passed.
    #[inline]
    pub(super) fn pass_policy(&mut self, end: u64, hub: &mut Hub) -> Result<bool> {
        while self.outbox.allowed < end {
            if self.held_until.is_some() {
                return Ok(false);
            }
            let bytes = (end - self.outbox.allowed).min(PIECE_BYTES);
            match self.checkpoint.admit(Batch::new(0, bytes as usize).at(hub.virtual_time())) {
                Verdict::Allow => {
                    self.outbox.allowed += bytes;
                    // Time spent waiting for the policy does not count against a released channel.
                    if let Some(deadline) =
                        self.life.deadline.as_mut().filter(|_| self.life.released)
                        && let Some(linger) = hub.config.tuning.linger
                    {
                        *deadline = hub.now + linger;
                    }
                }
                Verdict::NotBefore(time) => {
                    self.held_until = Some(time);
                    self.schedule(time, hub);
                }
                _ => return Err(DENIED.into()),
            }
        }
        Ok(true)
    }
}

/// The most that is offered at once, so that a long message leaves evenly and others pass between.
const PIECE_BYTES: u64 = FRAGMENT_BYTES as u64;
