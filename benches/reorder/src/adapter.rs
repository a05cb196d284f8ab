//! A receiving adapter: the real reorderer, charged the paper's cost for what its counters show.
//!
//! It does one thing at a time, in order of arrival. All times are in nanoseconds.

use std::time::Duration;

use slipring_reorder::{Config, Event, Flow, Reorderer, Stats};

/// A packet of 1,000 bytes at 200 Gb/s.
pub(crate) const PACKET_NANOS: u64 = 40;
const IDEAL_NANOS: u64 = 10;
const CACHE_NANOS: u64 = 10;
const FIRST_BLOCK_NANOS: u64 = 15;
const FURTHER_BLOCK_NANOS: u64 = 5;

/// The time that all the work in the counters took.
pub(crate) type Cost = fn(&Stats) -> u64;

/// A transfer between pool and cache is charged as a walk over its blocks.
pub(crate) fn paper_cost(stats: &Stats) -> u64 {
    let walks = stats.pool_accesses + stats.swaps;
    let blocks = stats.pool_blocks_walked + stats.swap_blocks;
    IDEAL_NANOS * stats.direct
        + CACHE_NANOS * stats.cache_accesses
        + FIRST_BLOCK_NANOS * walks
        + FURTHER_BLOCK_NANOS * (blocks - walks)
}

pub(crate) fn ideal_cost(stats: &Stats) -> u64 {
    IDEAL_NANOS * (stats.direct + stats.cache_accesses + stats.pool_accesses)
}

pub(crate) struct Adapter {
    pub(crate) reorderer: Reorderer,
    /// What has happened, each with the time at which its work was done. The caller drains it.
    pub(crate) events: Vec<(u64, Event)>,
    /// The time spent working so far.
    pub(crate) worked: u64,
    cost: Cost,
    free_at: u64,
}

impl Adapter {
    pub(crate) fn new(config: &Config, cost: Cost) -> Self {
        let reorderer = Reorderer::new(config).expect("the experiments' settings are valid");
        Self { reorderer, events: Vec::new(), worked: 0, cost, free_at: 0 }
    }

    /// Arrivals must be given in order of time.
    pub(crate) fn receive(&mut self, flow: Flow, number: u32, arrival: u64) {
        self.handle_time(arrival);
        self.work(arrival, |reorderer, now, sink| reorderer.receive(flow, number, now, sink));
    }

    /// Fires the gather timeouts up to `until`, each at its own time.
    pub(crate) fn handle_time(&mut self, until: u64) {
        while let Some(deadline) = self.deadline().filter(|&deadline| deadline <= until) {
            self.work(deadline, |reorderer, now, sink| reorderer.handle_time(now, sink));
        }
    }

    pub(crate) fn deadline(&self) -> Option<u64> {
        self.reorderer.deadline().map(|deadline| deadline.as_nanos() as u64)
    }

    fn work(&mut self, at: u64, job: impl FnOnce(&mut Reorderer, Duration, &mut dyn FnMut(Event))) {
        let (start, earlier) = (self.free_at.max(at), self.events.len());
        let events = &mut self.events;
        job(&mut self.reorderer, Duration::from_nanos(start), &mut |event| events.push((0, event)));
        let worked = (self.cost)(&self.reorderer.stats());
        self.free_at = start + worked - self.worked;
        self.worked = worked;
        events[earlier..].iter_mut().for_each(|(done, _)| *done = self.free_at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_charged_by_the_block_and_queues_up() {
        let mut adapter = Adapter::new(&Config::new(1, 512).caches(0), paper_cost);
        let flow = adapter.reorderer.open(0).unwrap();
        for (number, arrival) in [(0, 0), (20, 0), (2, 100), (64 + 1, 200)] {
            adapter.receive(flow, number, arrival);
        }
        adapter.handle_time(u64::MAX);
        let done = Vec::from_iter(adapter.events.iter().map(|&(done, _)| done));
        assert_eq!(done, [10, 10 + 25, 100 + 15, 200 + 2000 + 55]);
    }
}
