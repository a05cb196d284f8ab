//! When to acknowledge.
//!
//! Acknowledgements ride on data that goes the other way. Enough of them to matter to the sender's window go at once.
//! The rest go a few microseconds later if the sender wants to know promptly, and otherwise at the next review, which
//! spares a sleeping peer a wake-up. A channel of messages always wants to know. A stream says so only while it waits.

#[derive(Debug)]
pub(super) struct AckPolicy {
    /// What is owed has waited long enough.
    pub(super) is_due: bool,
    /// The peer wants prompt word until its stream has been acknowledged up to here.
    prompt_until: u64,
    /// What we have last asked of the peer, on this socket.
    requested_until: u64,
}

impl AckPolicy {
    pub(super) fn new() -> Self {
        Self { is_due: false, prompt_until: u64::MAX, requested_until: u64::MAX }
    }

    pub(super) fn handle_request(&mut self, position: u64) {
        self.prompt_until = position;
    }

    /// Whether a peer that has been told of all before `told` wants to hear more soon.
    #[inline]
    pub(super) fn peer_is_waiting(&self, told: u64) -> bool {
        told < self.prompt_until
    }

    /// Notes that we tell the peer to be prompt only up to `position`.
    pub(super) fn reset_request(&mut self, position: u64) {
        self.requested_until = position;
    }

    /// Notes that we wait for word up to `position`. Returns whether the peer has yet to be told that.
    #[inline]
    pub(super) fn request(&mut self, position: u64) -> bool {
        let is_new = position > self.requested_until;
        if is_new {
            self.requested_until = position;
        }
        is_new
    }
}
