//! The cap on a context's outstanding work. Channels that wait get one request each, in turn.
//!
//! The cap is on what can pile up in a switch. A long path holds more than that on the wire itself, so each of its requests counts
//! for less: alone on its port, it may have all that its wire holds and half the cap. The other half allows for a round trip that
//! has been measured too long.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use crate::wire::FRAGMENT_BYTES;

/// No switch holds a request this long. If none ends meanwhile, they are all on dead links, and must
/// not keep the other channels waiting until those links time out.
const STUCK_AFTER: Duration = Duration::from_millis(20);

/// What a request of one fragment counts for on a short path.
const WHOLE: u64 = 1 << 16;
/// No adapter has so many requests under way, so a higher limit is the same as this one.
const MAX_LIMIT: u64 = 1 << 32;

/// What one request counts against the cap, until it is [released](Throttle::release).
#[derive(Debug, Clone, Copy)]
pub struct Share(u64);

/// The cap on one port. `K` names a channel.
#[derive(Debug, Default)]
pub struct Throttle<K> {
    limit: usize,
    outstanding: usize,
    /// The sum of their shares, and how much of that does not count.
    load: u64,
    excused: u64,
    /// Since when channels have waited with no request ending.
    stuck_since: Option<Instant>,
    line: VecDeque<K>,
    in_line: BTreeSet<K>,
    /// The longest that the line has been in this tick, and in the two before.
    longest: [usize; 3],
    /// Whose turn it is.
    served: Option<K>,
}

impl<K: Copy + Ord> Throttle<K> {
    fn has_room(&self) -> bool {
        self.load - self.excused < MAX_LIMIT.min(self.limit as u64) * WHOLE
    }

    /// Lets `channel` start one request of `len` bytes on a path whose wire holds `bdp_bytes`, or puts it in line.
    pub fn admit(&mut self, channel: K, len: usize, bdp_bytes: usize) -> Option<Share> {
        let in_turn =
            self.served.take_if(|served| *served == channel).is_some() || self.line.is_empty();
        if in_turn && self.has_room() {
            let (limit, fragments) =
                (MAX_LIMIT.min(self.limit as u64), (len / FRAGMENT_BYTES).max(1) as u64);
            let beyond = ((bdp_bytes / FRAGMENT_BYTES) as u64).saturating_sub(limit / 2);
            let share = fragments * (WHOLE * limit).div_ceil(limit + beyond);
            self.outstanding += 1;
            self.load += share;
            return Some(Share(share));
        }
        if self.in_line.insert(channel) {
            self.line.push_back(channel);
            self.longest[0] = self.longest[0].max(self.line.len());
        }
        None
    }

    /// Counts a request as ended.
    pub fn release(&mut self, Share(share): Share) {
        self.outstanding -= 1;
        self.load -= share;
        (self.excused, self.stuck_since) = (self.excused.min(self.load), None);
    }

    #[inline]
    fn has_waiters(&self) -> bool {
        !self.line.is_empty()
    }

    /// The channel that may ask again now.
    pub fn next_admitted(&mut self) -> Option<K> {
        self.served = if self.has_room() { self.line.pop_front() } else { None };
        self.served.inspect(|channel| _ = self.in_line.remove(channel))
    }

    /// Excuses requests that are stuck. Returns when to call it again, if channels still wait.
    pub fn handle_time(&mut self, now: Instant) -> Option<Instant> {
        self.stuck_since = self.stuck_since.or(Some(now)).filter(|_| self.has_waiters());
        if self.stuck_since.take_if(|since| now >= *since + STUCK_AFTER).is_some() {
            self.excused = self.load;
            return Some(now);
        }
        self.stuck_since.map(|since| since + STUCK_AFTER)
    }

    /// Counts every request again, since those that were excused may have been replaced by live ones.
    pub fn tick(&mut self) {
        self.longest = [self.line.len(), self.longest[0], self.longest[1]];
        self.excused = 0;
    }
}

/// One for each port, since that is where an incast fills a switch's queue.
#[derive(Debug, Default)]
pub struct Throttles<K> {
    limit: usize,
    ports: Vec<Throttle<K>>,
}

impl<K: Copy + Ord + Default> Throttles<K> {
    /// Sets how many requests each port may have under way.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        self.each().for_each(|throttle| throttle.limit = limit);
    }

    /// The throttle of one port.
    #[inline]
    pub fn of(&mut self, port: usize) -> &mut Throttle<K> {
        while self.ports.len() <= port {
            self.ports.push(Throttle { limit: self.limit, ..Throttle::default() });
        }
        &mut self.ports[port]
    }

    /// The throttle of every port that has been used.
    #[inline]
    pub fn each(&mut self) -> impl Iterator<Item = &mut Throttle<K>> {
        self.ports.iter_mut()
    }

    /// A channel that may ask again now.
    #[inline]
    pub fn next_admitted(&mut self) -> Option<K> {
        self.each().find_map(Throttle::next_admitted)
    }

    /// The most channels that have lately waited for one port.
    pub fn longest_line(&self) -> usize {
        self.ports.iter().flat_map(|throttle| throttle.longest).max().unwrap_or(0)
    }

    /// The requests that are under way on all ports.
    pub fn outstanding(&self) -> usize {
        self.ports.iter().map(|throttle| throttle.outstanding).sum()
    }

    /// Whether some channel waits for its turn.
    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.ports.iter().any(Throttle::has_waiters)
    }

    /// See [`Throttle::handle_time`].
    pub fn handle_time(&mut self, now: Instant) -> Option<Instant> {
        self.each().filter_map(|throttle| throttle.handle_time(now)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many requests start at once, if they are for paths whose wires hold these numbers of fragments, in turn.
    fn admitted(wires: &[usize]) -> usize {
        let mut throttle = Throttle { limit: 15, ..Throttle::default() };
        let admit = |wire: &usize| throttle.admit(0, FRAGMENT_BYTES, wire * FRAGMENT_BYTES);
        wires.iter().cycle().map_while(admit).count()
    }

    #[test]
    fn long_path_has_half_the_cap_beyond_its_wire_and_shares_the_cap_with_a_short_one() {
        // A long request counts 15/83, so twelve of each kind count 14.2, and the thirteenth of each still starts.
        assert_eq!([admitted(&[7]), admitted(&[75]), admitted(&[75, 0])], [15, 83, 26]);
    }
}
