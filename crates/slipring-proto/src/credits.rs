//! Counting the peer's posted receives, so that no SEND ever finds none.
//!
//! Packets are numbered from one, and each says how high the peer's numbers may go. The last credit is
//! kept for a packet that gives credits back. So two ends that have both run dry each get one from
//! the other's last packet, with no timer.

use crate::{Error, Result};

/// One lane's credits, in both directions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Credits {
    /// Our last packet's number, and the highest that the peer allows.
    sent: u32,
    allowed: u32,
    /// The peer's last packet's number, the highest that we have allowed, and the highest for which a
    /// receive is posted.
    received: u32,
    granted: u32,
    backed: u32,
}

impl Default for Credits {
    fn default() -> Self {
        Self {
            sent: 0,
            allowed: Self::LEAST,
            received: 0,
            granted: Self::LEAST,
            backed: Self::LEAST,
        }
    }
}

impl Credits {
    /// What each end has at first, and is always brought back to. With two, a packet that returned
    /// credits would itself call for a return, for ever.
    pub const LEAST: u32 = 3;
    const MOST: u32 = 1 << 16;

    fn available(&self) -> u32 {
        self.allowed.wrapping_sub(self.sent)
    }

    /// Receives that are posted for the peer.
    pub fn backing(&self) -> u32 {
        self.backed.wrapping_sub(self.received)
    }

    /// Counts further receives as posted for the peer.
    pub fn back(&mut self, receives: u32) {
        self.backed = self.backed.wrapping_add(receives);
    }

    /// Whether a packet with data may go.
    pub fn may_send_data(&self) -> bool {
        self.available() >= 2
    }

    /// Whether a packet without data may go.
    pub fn may_send_control(&self) -> bool {
        self.may_send_data() || self.available() == 1 && self.backed != self.granted
    }

    /// Whether the peer is so short that a packet must go even if there is nothing else to say.
    pub fn must_return(&self) -> bool {
        self.backed != self.granted
            && self.granted.wrapping_sub(self.received) <= self.backing() / 2
    }

    /// Gives up the credits that a quiet lane does not need, by skipping their numbers.
    pub fn relinquish(&mut self) {
        self.sent = self.sent.wrapping_add(self.available().saturating_sub(Self::LEAST));
    }

    /// Uses a credit. Returns the packet's number, and what it grants.
    pub fn send(&mut self) -> (u32, u32) {
        (self.sent, self.granted) = (self.sent.wrapping_add(1), self.backed);
        (self.sent, self.granted)
    }

    /// Takes the number and the grant of the peer's packet.
    pub fn receive(&mut self, number: u32, grant: u32) -> Result<()> {
        let used = number.wrapping_sub(self.received);
        if used == 0 || used > self.granted.wrapping_sub(self.received) {
            return Err(Error::Protocol("a packet came without a credit"));
        }
        if !(self.available()..=Self::MOST).contains(&grant.wrapping_sub(self.sent)) {
            return Err(Error::Protocol("an impossible number of credits was granted"));
        }
        (self.received, self.allowed) = (number, grant);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashSet, VecDeque};

    use super::*;

    #[derive(Clone, PartialEq, Eq, Hash)]
    struct End {
        credits: Credits,
        unsent: u8,
        /// Packets on their way here.
        wire: VecDeque<(u32, u32)>,
    }

    /// Every order in which two ends can send, return and relinquish credits, and receive.
    #[test]
    fn no_schedule_overruns_the_receives_stalls_or_chatters_for_ever() {
        for (depth, relinquishes) in [(3, false), (7, false), (7, true)] {
            let end = End { credits: Credits::default(), unsent: 8, wire: VecDeque::new() };
            let (mut stack, mut seen) = (vec![[end.clone(), end]], HashSet::new());
            while let Some(state) = stack.pop() {
                if !seen.insert(state.clone()) {
                    continue;
                }
                let before = stack.len();
                for (me, peer) in [(0, 1), (1, 0)] {
                    let End { credits, unsent, wire } = &state[me];
                    assert!(wire.len() as u32 <= credits.backing() && credits.sent < 100);
                    let data = *unsent > 0 && credits.may_send_data();
                    if data || credits.must_return() && credits.may_send_control() {
                        let mut next = state.clone();
                        if relinquishes && data && *unsent == 4 {
                            next[me].credits.relinquish();
                        }
                        next[me].unsent -= u8::from(data);
                        let packet = next[me].credits.send();
                        next[peer].wire.push_back(packet);
                        stack.push(next);
                    }
                    let mut next = state.clone();
                    if let Some((number, grant)) = next[me].wire.pop_front() {
                        let credits = &mut next[me].credits;
                        credits.receive(number, grant).unwrap();
                        credits.back(depth - credits.backing());
                        stack.push(next);
                    }
                }
                assert!(stack.len() > before || state.iter().all(|end| end.unsent == 0), "stalled");
            }
        }
    }
}
