//! Applying a process's rules to one of its senders.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::account::{Inner, State};
use crate::pacer::Pacer;
use crate::{Account, Batch, Delay, Policy, Verdict, lock};

/// A sender that waits asks again this soon at the latest, and so notices a limit that has been lifted.
const LONGEST_HOLD: Duration = Duration::from_millis(100);
/// While the budget has bytes to spare, a gate takes enough for this many batches.
const LEASE_BATCHES: u64 = 64;

/// The [`Policy`] that an [`Account`] gives a sender. It counts what it allows.
///
/// A process's senders take turns, whatever the size of their batches. An empty batch never waits.
#[derive(Debug)]
pub struct Gate {
    account: Arc<Inner>,
    peer: Option<IpAddr>,
    /// The account's generation from which `denied`, `delay` and `credit` were taken.
    generation: Option<u64>,
    denied: bool,
    delay: Option<Delay>,
    /// Bytes that have been paid for.
    credit: u64,
    /// The waiting batch's place in the budget's queue.
    ticket: Option<Range<u64>>,
    /// When the delay of the batch that waits is over.
    delayed_until: Option<Instant>,
    pacer: Option<Box<Pacer>>,
}

impl Account {
    /// The policy for one sender. With no `peer`, it denies nothing.
    pub fn gate(&self, peer: impl Into<Option<IpAddr>>) -> Gate {
        Gate::new(self.0.clone(), peer.into())
    }
}

impl Gate {
    fn new(account: Arc<Inner>, peer: Option<IpAddr>) -> Self {
        Self {
            account,
            peer,
            generation: None,
            denied: false,
            delay: None,
            credit: 0,
            ticket: None,
            delayed_until: None,
            pacer: None,
        }
    }

    #[inline]
    fn is_current(&self) -> bool {
        self.generation == Some(self.account.generation.load(Relaxed))
    }

    fn follow(&mut self, state: &State) {
        if self.is_current() {
            return;
        }
        let rules = || state.chain.iter().map(|entry| &entry.rule);
        self.generation = Some(self.account.generation.load(Relaxed));
        self.denied = self.peer.is_some_and(|peer| !rules().all(|rule| rule.permits(peer)));
        self.delay = rules().find_map(|rule| rule.delay);
        self.credit = if state.budget.is_unlimited() { u64::MAX } else { 0 };
        (self.ticket, self.delayed_until) = (None, None);
        let adapts = self.delay == Some(Delay::Adaptive);
        self.pacer = adapts.then(|| self.pacer.take().unwrap_or_default());
    }

    #[inline(never)]
    fn admit_slowly(&mut self, batch: Batch) -> Verdict {
        if !self.is_current() {
            let account = self.account.clone();
            self.follow(&lock(&account.state));
        }
        if self.denied {
            return Verdict::Deny;
        } else if batch.bytes == 0 {
            return self.allow(batch);
        } else if let Some(time) = self.delay(batch).or_else(|| self.acquire_credit(batch)) {
            return Verdict::NotBefore(time);
        }
        self.delayed_until = None;
        self.allow(batch)
    }

    fn delay(&mut self, batch: Batch) -> Option<Instant> {
        let delay = match self.delay? {
            Delay::Fixed(nanoseconds) => Duration::from_nanos(nanoseconds.into()),
            Delay::Adaptive => self.pacer.as_mut()?.delay(),
        };
        if delay.is_zero() {
            return None;
        }
        let now = batch.now();
        Some(*self.delayed_until.get_or_insert(now + delay)).filter(|&time| time > now)
    }

    /// Gets credit for `batch`, or says when to try again.
    fn acquire_credit(&mut self, batch: Batch) -> Option<Instant> {
        let (bytes, account) = (batch.bytes as u64, &*self.account);
        if self.credit >= bytes {
            return None;
        }
        let budget = &mut lock(&account.state).budget;
        // A ticket is for one budget, which may have been replaced just now.
        if self.generation != Some(account.generation.load(Relaxed)) {
            return Some(batch.now());
        }
        while self.credit < bytes {
            let ticket = self.ticket.get_or_insert_with(|| budget.ticket(bytes - self.credit));
            if let Some(due) = budget.wait(ticket, || account.nanoseconds(batch.now())) {
                let now = batch.now();
                let left = Duration::from_nanos(due.saturating_sub(account.nanoseconds(now)));
                return Some(now + left.min(LONGEST_HOLD));
            }
            self.credit += ticket.end - ticket.start;
            self.ticket = None;
        }
        self.credit += budget.lease(bytes.saturating_mul(LEASE_BATCHES));
        None
    }

    #[inline]
    fn allow(&mut self, batch: Batch) -> Verdict {
        self.credit -= batch.bytes as u64;
        let posts = batch.requests.max(usize::from(batch.bytes > 0));
        self.account.meter.count(batch.bytes as u64, posts as u64);
        Verdict::Allow
    }
}

impl Policy for Gate {
    #[inline]
    fn admit(&mut self, batch: Batch) -> Verdict {
        let plain = self.is_current() && !self.denied && self.delay.is_none();
        if plain && batch.bytes as u64 <= self.credit {
            self.allow(batch)
        } else {
            self.admit_slowly(batch)
        }
    }

    #[inline]
    fn wants_delays(&self) -> bool {
        self.pacer.is_some()
    }

    fn completed(&mut self, posted: Instant, polled: Instant) {
        if let Some(pacer) = &mut self.pacer {
            pacer.handle_completion(posted, polled);
        }
    }
}

impl Drop for Gate {
    /// Gives back the bytes that were requested for a batch which will now never leave.
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take().filter(|_| self.account.owner.is_current()) {
            let budget = &mut lock(&self.account.state).budget;
            if self.is_current() {
                budget.refund(ticket.end - ticket.start);
            }
        }
    }
}
