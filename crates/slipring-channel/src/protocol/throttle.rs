//! The cap on a context's outstanding work. Channels that wait get one request each, in turn.

use std::collections::VecDeque;

use slotmap::SecondaryMap;

use crate::Channel;

#[derive(Debug, Default)]
pub(crate) struct Throttle {
    pub(crate) limit: usize,
    pub(crate) outstanding: usize,
    line: VecDeque<Channel>,
    in_line: SecondaryMap<Channel, ()>,
    /// Whose turn it is.
    served: Option<Channel>,
}

impl Throttle {
    /// Lets `channel` start one request, or puts it in line.
    pub(crate) fn admit(&mut self, channel: Channel) -> bool {
        let in_turn =
            self.served.take_if(|served| *served == channel).is_some() || self.line.is_empty();
        if in_turn && self.outstanding < self.limit {
            self.outstanding += 1;
            return true;
        }
        if self.in_line.insert(channel, ()).is_none() {
            self.line.push_back(channel);
        }
        false
    }

    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        !self.line.is_empty()
    }

    /// The channel that may ask again now.
    #[inline]
    pub(crate) fn next(&mut self) -> Option<Channel> {
        self.served = self.line.pop_front_if(|_| self.outstanding < self.limit);
        self.served.inspect(|&channel| _ = self.in_line.remove(channel))
    }
}
