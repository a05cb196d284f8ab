//! Turning the caller's requests into one chain for the provider.

use std::ops::Range;

use slotmap::Key;

use super::in_flight::Entry;
use super::{Domain, MAX_CHAIN, now};
use crate::{Batch, Error, Failure, Local, Op, Provider, QueueId, Refused, Result, Work};

/// The smallest MTU that verbs has, so a READ up to this long is one packet.
const MIN_MTU: usize = 256;

impl<P: Provider> Domain<P> {
    /// Posts as many of `works` as there is room for, in order, and returns how many that was.
    ///
    /// Offer the rest again after polling. If one is malformed, none is posted.
    #[inline]
    pub fn post(&mut self, queue: QueueId, works: &[Work]) -> Result<usize> {
        self.post_gathered(queue, works, &[])
    }

    /// Like [`post`](Self::post), for requests with [`Work::more_ranges`]. Each takes that many from the front of `ranges`.
    pub fn post_gathered(
        &mut self,
        queue: QueueId,
        works: &[Work],
        ranges: &[Range<usize>],
    ) -> Result<usize> {
        let state = self.usable(queue)?;
        let room = state.sends.room().min(self.completion_room()).min(MAX_CHAIN);
        let mut slots = 0;
        let fits = |work: &&Work| {
            slots += 1 + usize::from(self.needs_confirming_read(work));
            slots <= room
        };
        let works = &works[..works.iter().take_while(fits).count()];
        let (caps, mut bytes, mut range_count) = (self.provider.capabilities(), 0, 0);
        for work in works {
            let more = ranges[range_count..].get(..work.more_ranges.into());
            let more = more.ok_or(Error::Invalid("a request's further ranges are missing"))?;
            bytes += self.regions.check_work(state.protection_domain, work, more, caps)?;
            range_count += more.len();
        }
        if works.is_empty() || !self.ask_policy(Batch::new(works.len(), bytes))? {
            return Ok(0);
        }

        self.build_chain(queue, works);
        let posted = match range_count {
            0 => self.provider.post(queue, &self.chain),
            _ => self.provider.post_gathered(queue, &self.chain, &ranges[..range_count]),
        };
        let (accepted, error) = match posted {
            Ok(()) => (self.chain.len(), None),
            Err(Refused { accepted, error }) => (accepted, Some(error)),
        };
        let state = &mut self.queues[queue];
        for ((entry, _), posted) in self.entries.iter().zip(&self.chain).take(accepted) {
            self.regions.hold(entry.region);
            state.sends.push(*entry);
            state.unsignaled = if posted.signaled { 0 } else { state.unsignaled + 1 };
        }
        if let Some(last) = self.chain[..accepted].last().filter(|last| last.signaled) {
            self.checkpoint.posted((queue.data().as_ffi(), last.token), || now(&self.provider));
        }
        self.sends_in_flight += accepted;
        self.counters.requests += accepted as u64;
        self.counters.doorbells += u64::from(accepted > 0);
        // Count the caller's requests, not ours. A READ whose confirmation was refused is offered again.
        let accepted = self.entries[..accepted].iter().filter(|(_, ends)| *ends).count();

        match error {
            None => Ok(accepted),
            // Only a completion makes room, so with none to come, "full" would last for ever.
            Some(Error::Full) if state.sends.len() > state.unsignaled => Ok(accepted),
            Some(Error::Full) => Err(state.failure.insert(Failure::Device.into()).clone()),
            Some(error) => Err(state.failure.insert(error).clone()),
        }
    }

    /// Whether `work` is a READ that the adapter could report as a success with bytes missing. The queue pair then
    /// fails at once, so the success of a second READ behind it shows that the first was whole.
    fn needs_confirming_read(&self, work: &Work) -> bool {
        let is_long = work.byte_count() > MIN_MTU || work.more_ranges > 0;
        matches!(work.op, Op::Read(_))
            && is_long
            && work.signaled
            && self.capabilities().reads_end_early
    }

    /// Copies `works` with our own tokens, and signals often enough to get slots back.
    fn build_chain(&mut self, queue: QueueId, works: &[Work]) {
        let state = &self.queues[queue];
        let interval = state.sends.depth().div_ceil(2);
        let (mut unsignaled, first) = (state.unsignaled, state.sends.next_sequence());
        self.chain.clear();
        self.entries.clear();
        for work in works {
            // The confirmation reads the first byte again. A zero-length request would break Soft-RoCE's resending.
            let first_byte = work.local.map(|local| Local { len: 1, ..local });
            let confirmation = self.needs_confirming_read(work).then_some(Work {
                local: first_byte,
                more_ranges: 0,
                ..*work
            });
            let work = Work { signaled: work.signaled && confirmation.is_none(), ..*work };
            for (work, ends) in
                [(work, confirmation.is_none())].into_iter().chain(confirmation.zip(Some(true)))
            {
                let signaled = work.signaled || unsignaled + 1 >= interval;
                unsignaled = if signaled { 0 } else { unsignaled + 1 };
                self.chain.push(Work { token: first + self.chain.len() as u64, signaled, ..work });
                let region = work.local.map(|local| local.region);
                self.entries
                    .push((Entry { token: work.token, region, reported: work.signaled }, ends));
            }
        }
        // Unsignaled requests hold completion space until a later one is signaled. Many queue pairs that each post
        // fewer than `interval` could otherwise use it all up.
        let is_filling_up =
            self.sends_in_flight + self.chain.len() > self.capabilities().completion_depth / 8;
        if let Some(last) = self.chain.last_mut() {
            last.signaled |= is_filling_up;
        }
    }
}
