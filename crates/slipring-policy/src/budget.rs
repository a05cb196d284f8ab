//! One process's use of all the limits that bind it.
//!
//! Its senders queue for bytes by ticket. A ticket is good once every limit has granted as many bytes as had been
//! wanted up to its end. So traffic is paid for before it leaves, and no size of batch gains by it.

use std::ops::Range;

use crate::Rate;
use crate::slots::{SLOT, Slots};

/// Unused slots can be taken for this long. That bounds a burst.
const BURST: u64 = 4 * SLOT;
/// A process that wakes late may make up for this much more.
const MAX_LATENESS: u64 = 40 * SLOT;

#[derive(Debug)]
struct Limit {
    slots: Slots,
    slot_bytes: u64,
    granted: u64,
    /// When the slot that it has taken starts.
    due: Option<u64>,
    /// How late it came for the last slot that it had to wait for.
    lateness: u64,
}

impl Limit {
    fn collect(&mut self, wanted: u64, now: u64) {
        if let Some(due) = self.due.take_if(|due| *due <= now) {
            (self.granted, self.lateness) =
                (self.granted + self.slot_bytes, MAX_LATENESS.min(now - due));
        }
        while self.granted < wanted && self.due.is_none() {
            match self.slots.take(now, now.saturating_sub(BURST + self.lateness)) {
                start if start <= now => self.granted += self.slot_bytes,
                start => self.due = Some(start),
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Budget {
    wanted: u64,
    limits: Vec<Limit>,
}

impl Budget {
    pub(crate) fn new(limits: impl IntoIterator<Item = (Rate, Slots)>) -> Self {
        let limits = limits.into_iter().map(|(rate, slots)| Limit {
            slots,
            slot_bytes: rate.bits_per_second() / 8 / (1_000_000_000 / SLOT),
            granted: 0,
            due: None,
            lateness: 0,
        });
        Self { wanted: 0, limits: limits.collect() }
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.limits.is_empty()
    }

    fn granted(&self) -> u64 {
        self.limits.iter().map(|limit| limit.granted).min().unwrap_or(u64::MAX)
    }

    pub(crate) fn ticket(&mut self, bytes: u64) -> Range<u64> {
        self.wanted += bytes;
        self.wanted - bytes..self.wanted
    }

    /// `None` if `ticket` is good, or else when to ask again.
    pub(crate) fn wait(&mut self, ticket: &Range<u64>, clock: impl FnOnce() -> u64) -> Option<u64> {
        if self.granted() >= ticket.end {
            return None;
        }
        let now = clock();
        for limit in &mut self.limits {
            limit.collect(self.wanted, now);
        }
        // The first ticket must wake for every slot, to take the next one. A later ticket sleeps until its turn is near.
        let short = self.limits.iter().filter(|limit| limit.granted < ticket.end);
        let times = short.filter_map(|limit| {
            let ahead = ticket.start.saturating_sub(limit.granted) / limit.slot_bytes;
            Some(limit.due?.saturating_add(ahead.saturating_mul(SLOT)))
        });
        times.min()
    }

    pub(crate) fn refund(&mut self, bytes: u64) {
        for limit in &mut self.limits {
            limit.granted += bytes;
        }
    }

    /// Takes up to `most` granted bytes that nobody waits for. It takes a sixteenth at most, to leave some for others.
    pub(crate) fn lease(&mut self, most: u64) -> u64 {
        let bytes = most.min(self.granted().saturating_sub(self.wanted) / 16);
        self.wanted += bytes;
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// A process whose senders always want more. It gives their batches' sizes, and how late it wakes.
    struct Greedy(Budget, &'static [u64], u64);

    fn under(limits: &[(u64, &Slots)]) -> Budget {
        Budget::new(
            limits
                .iter()
                .map(|&(mbit, slots)| (Rate::try_from(mbit * 1_000_000).unwrap(), slots.clone())),
        )
    }

    /// Each process's rate over twenty seconds, in Mbit/s.
    fn run(mut processes: Vec<Greedy>) -> Vec<f64> {
        let (mut senders, mut sent) = (Vec::new(), vec![0; processes.len()]);
        for (index, Greedy(budget, sizes, _)) in processes.iter_mut().enumerate() {
            senders.extend(sizes.iter().map(|&size| (SECOND, index, budget.ticket(size))));
        }
        while let Some((now, index, ticket)) =
            senders.iter_mut().min_by_key(|sender| sender.0).filter(|sender| sender.0 < 21 * SECOND)
        {
            let (Greedy(budget, _, lateness), size) =
                (&mut processes[*index], ticket.end - ticket.start);
            match budget.wait(ticket, || *now) {
                Some(time) => *now = time + *lateness,
                None => (sent[*index], *ticket) = (sent[*index] + size, budget.ticket(size)),
            }
        }
        sent.into_iter().map(|bytes| bytes as f64 * 8.0 / 20e6).collect()
    }

    #[track_caller]
    fn assert_near(rates: Vec<f64>, expected: &[f64]) {
        let near =
            rates.iter().zip(expected).all(|(rate, expected)| (rate / expected - 1.0).abs() < 0.02);
        assert!(near, "{rates:?}");
    }

    #[test]
    fn shares_do_not_depend_on_batches_or_senders() {
        let group = Slots::default();
        let sizes: [&[u64]; 3] = [&[1000], &[65536; 64], &[500_000]];
        assert_near(
            run(sizes.map(|sizes| Greedy(under(&[(90, &group)]), sizes, 0)).into()),
            &[30.0; 3],
        );
    }

    #[test]
    fn every_level_binds_and_what_one_leaves_goes_to_the_others() {
        let [host, group, own] = [(); 3].map(|()| Slots::default());
        let budgets = [
            under(&[(5, &own), (100, &host)]),
            under(&[(20, &group), (100, &host)]),
            under(&[(20, &group), (100, &host)]),
            under(&[(100, &host)]),
            under(&[(100, &host)]),
        ];
        let rates = run(budgets.map(|budget| Greedy(budget, &[8192], 0)).into());
        assert_near(rates, &[5.0, 10.0, 10.0, 37.5, 37.5]);
    }

    #[test]
    fn a_process_that_wakes_late_still_gets_its_rate() {
        assert_near(
            run(vec![Greedy(under(&[(40, &Slots::default())]), &[8192], 12 * SLOT)]),
            &[40.0],
        );
    }

    #[test]
    fn a_process_that_dies_in_line_costs_one_slot() {
        let group = Slots::default();
        let mut dead = under(&[(40, &group)]);
        let ticket = dead.ticket(1 << 40);
        assert!(dead.wait(&ticket, || SECOND).is_some());
        assert_near(run(vec![Greedy(under(&[(40, &group)]), &[8192], 0)]), &[40.0]);
    }
}
