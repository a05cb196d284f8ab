//! The one path by which work reaches a provider.

mod in_flight;
mod posting;
mod protection;
mod regions;
mod registration;
mod windows;

use std::collections::BTreeMap;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use in_flight::{Entry, InFlight};
pub use protection::NewProtectionDomain;
pub use regions::Region;
use regions::Regions;
pub use registration::NewRegion;
use slab::Slab;
use slotmap::{Key, SecondaryMap};

use crate::slow::Teardown;
use crate::{
    Access, Batch, Capabilities, Checkpoint, Depths, Error, Event, Local, Memory, OwningProcess,
    Placement, Policy, ProtectionDomainId, Provider, QueueId, RegionId, Result, Verdict, Work,
};

/// The provider's token is a sequence number, with this bit set for a receive: a failed
/// completion does not say which kind it was.
const RECEIVE: u64 = 1 << 63;
/// With this bit set, it is instead the key of a shared receive.
const SHARED: u64 = 1 << 62;

/// The most requests behind one doorbell.
const MAX_CHAIN: usize = 64;

/// Running totals for a [`Domain`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Work requests posted, not counting receives.
    pub requests: u64,
    /// The calls that posted those, each of which rings an adapter's doorbell.
    pub doorbells: u64,
}

#[derive(Debug)]
struct Queue {
    protection_domain: ProtectionDomainId,
    sends: InFlight,
    receives: InFlight,
    /// Requests posted since the last signaled one.
    unsignaled: usize,
    /// The region of each bound window, by key.
    windows: BTreeMap<u32, RegionId>,
    failure: Option<Error>,
}

/// A provider, with the bookkeeping that makes it hard to misuse.
///
/// - A full send queue is back-pressure, and unsignaled work cannot clog it for good.
/// - The completion queue cannot overrun, even if every queue pair fails at once.
/// - A region stays registered while work in flight or a window names it.
/// - Work that names a region of another protection domain is refused, and its queue pair lives on.
/// - A READ that is reported as a success is whole.
/// - Events for a closed queue pair never appear, except to give back a shared receive.
///
/// To sleep, call [`arm`](Self::arm), then [`poll`](Self::poll). If that finds nothing, wait until
/// the descriptor is readable or [`held_until`](Self::held_until) has come.
pub struct Domain<P> {
    provider: P,
    /// The provider has been handed out, and may hold work that we know nothing of.
    provider_exposed: bool,
    owner: OwningProcess,
    regions: Regions,
    /// The provider has refused strictly ordered memory, as some mlx5 firmware does.
    relaxes_order: Arc<AtomicBool>,
    queues: SecondaryMap<QueueId, Queue>,
    /// Those that another thread is destroying. They keep their regions and their room in the completion queue.
    closing: BTreeMap<QueueId, Queue>,
    /// The token and region of each, or `None` if its protection domain has been removed.
    shared_receives: Slab<Option<(u64, RegionId)>>,
    /// The keys of those removed ones. Each stays taken for as long as its event could come.
    dropped_receives: Vec<usize>,
    /// Completion entries promised to requests. An unsignaled one needs its entry if it fails.
    sends_in_flight: usize,
    receives_in_flight: usize,
    /// Entries that closed queue pairs and removed protection domains may have left in the completion queue.
    abandoned: usize,
    /// What is being posted, and for each its entry and whether it ends one of the caller's requests.
    chain: Vec<Work>,
    entries: Vec<(Entry, bool)>,
    checkpoint: Checkpoint,
    held_until: Option<Instant>,
    counters: Counters,
}

impl<P: Provider> Domain<P> {
    /// Takes charge of `provider`.
    pub fn new(provider: P) -> Self {
        Self {
            provider,
            provider_exposed: false,
            owner: OwningProcess::current(),
            regions: Regions::default(),
            relaxes_order: Arc::default(),
            closing: BTreeMap::new(),
            queues: SecondaryMap::new(),
            shared_receives: Slab::new(),
            dropped_receives: Vec::new(),
            sends_in_flight: 0,
            receives_in_flight: 0,
            abandoned: 0,
            chain: Vec::with_capacity(MAX_CHAIN),
            entries: Vec::with_capacity(MAX_CHAIN),
            checkpoint: Checkpoint::default(),
            held_until: None,
            counters: Counters::default(),
        }
    }

    /// The provider.
    pub fn provider(&self) -> &P {
        &self.provider
    }

    /// The provider, for making queue pairs. Work posted to it directly is not accounted for.
    pub fn provider_mut(&mut self) -> &mut P {
        self.provider_exposed = true;
        &mut self.provider
    }

    /// What the provider can do.
    pub fn capabilities(&self) -> &Capabilities {
        self.provider.capabilities()
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// How many requests of all its queue pairs have not completed.
    pub fn requests_in_flight(&self) -> usize {
        self.sends_in_flight
    }

    /// The time on the provider's clock.
    pub fn now(&self) -> Instant {
        now(&self.provider)
    }

    /// Makes `policy` the judge of all later traffic.
    pub fn set_policy(&mut self, policy: impl Policy + 'static) {
        self.replace_policy(Some(Box::new(policy)));
    }

    /// The same for one that is boxed. With none, everything passes.
    pub fn replace_policy(&mut self, policy: Option<Box<dyn Policy>>) {
        (self.checkpoint, self.held_until) = (Checkpoint::new(policy), None);
    }

    /// When to offer again the traffic that the policy last held back.
    pub fn held_until(&self) -> Option<Instant> {
        self.held_until
    }

    /// Takes charge of a new queue pair that the provider made with `depths`.
    pub fn adopt(&mut self, queue: QueueId, depths: Depths) {
        let state = Queue {
            protection_domain: self.provider.protection_domain_of(queue),
            sends: InFlight::new(depths.send),
            receives: InFlight::new(depths.receive),
            unsignaled: 0,
            windows: BTreeMap::new(),
            failure: None,
        };
        self.queues.insert(queue, state);
    }

    /// Whether `queue` certainly has nothing in flight, so that every later event is for later work.
    pub fn is_idle(&self, queue: QueueId) -> bool {
        let idle = |state: &Queue| state.sends.len() + state.receives.len() == 0;
        !self.provider_exposed && self.queues.get(queue).is_some_and(idle)
    }

    /// If `queue` awaits a completion, how many of its requests have completed so far.
    pub fn progress(&self, queue: QueueId) -> Option<u64> {
        let Queue { sends, unsignaled, .. } = self.usable(queue).ok()?;
        (sends.len() > *unsignaled).then(|| sends.next_sequence() - sends.len() as u64)
    }

    /// Destroys a queue pair. Its work ends without events, and its buffers are free.
    pub fn close(&mut self, queue: QueueId) {
        self.end(queue, P::destroy);
    }

    /// Like [`close`](Self::close), but see [`Provider::recycle`]. One that has failed is destroyed.
    pub fn recycle(&mut self, queue: QueueId) {
        self.end(queue, if self.usable(queue).is_ok() { P::recycle } else { P::destroy });
    }

    fn end(&mut self, queue: QueueId, how: fn(&mut P, QueueId)) {
        if self.stop_using(queue) {
            how(&mut self.provider, queue);
            self.finish_close(queue);
        }
    }

    /// Like [`close`](Self::close), or with `recycles` like [`recycle`](Self::recycle), but leaves the slow part to the caller. Its
    /// buffers are free only after that, and the caller then calls [`finish_close`](Self::finish_close).
    pub fn begin_close(&mut self, queue: QueueId, recycles: bool) -> Teardown {
        let recycles = recycles && self.usable(queue).is_ok();
        if self.stop_using(queue) {
            self.provider.detach_queue(queue, recycles)
        } else {
            Teardown::DONE
        }
    }

    /// Returns whether the queue pair is this process's, and was open.
    fn stop_using(&mut self, queue: QueueId) -> bool {
        let state = self.owner.is_current().then(|| self.queues.remove(queue)).flatten();
        state.map(|state| self.closing.insert(queue, state)).is_some()
    }

    /// Notes that the teardown from [`begin_close`](Self::begin_close) is done.
    pub fn finish_close(&mut self, queue: QueueId) {
        let Some(Queue { sends, receives, windows, .. }) = self.closing.remove(&queue) else {
            return;
        };
        windows.into_values().for_each(|region| self.regions.release(Some(region)));
        self.sends_in_flight -= sends.len();
        self.receives_in_flight -= receives.len();
        self.abandoned += sends.len() + receives.len();
        for entry in sends.into_entries().chain(receives.into_entries()) {
            self.regions.release(entry.region);
        }
    }

    /// Posts a buffer for one SEND or immediate. Fails with [`Error::Full`] if there is no room.
    ///
    /// Receives can take at most three quarters of the completion queue, so that sending goes on.
    pub fn post_receive(&mut self, queue: QueueId, buffer: Local, token: u64) -> Result<()> {
        let Queue { protection_domain, receives: in_flight, .. } = self.usable(queue)?;
        self.admit_receive(*protection_domain, buffer)?;
        if in_flight.room() == 0 {
            return Err(Error::Full);
        }
        self.provider.post_receive(queue, buffer, RECEIVE | in_flight.next_sequence())?;
        let region = Some(buffer.region);
        self.regions.hold(region);
        self.queues[queue].receives.push(Entry { token, region, reported: true });
        self.receives_in_flight += 1;
        Ok(())
    }

    /// See [`Provider::post_shared_receive`]. The buffer must be of the first protection domain.
    pub fn post_shared_receive(&mut self, buffer: Local, token: u64) -> Result<()> {
        self.post_shared_receive_in(ProtectionDomainId::FIRST, buffer, token)
    }

    /// The same in any protection domain. An added one holds at most [`ProtectionDomainId::MAX_SHARED_RECEIVES`].
    pub fn post_shared_receive_in(
        &mut self,
        protection_domain: ProtectionDomainId,
        buffer: Local,
        token: u64,
    ) -> Result<()> {
        self.owner.check()?;
        self.admit_receive(protection_domain, buffer)?;
        let key = self.shared_receives.insert(Some((token, buffer.region)));
        let posted = self.provider.post_shared_receive(buffer, SHARED | key as u64);
        posted.inspect_err(|_| _ = self.shared_receives.remove(key))?;
        self.regions.hold(Some(buffer.region));
        self.receives_in_flight += 1;
        Ok(())
    }

    fn admit_receive(&self, protection_domain: ProtectionDomainId, buffer: Local) -> Result<()> {
        self.regions.check(protection_domain, buffer, Access::LOCAL_WRITE, self.capabilities())?;
        let share = self.capabilities().completion_depth * 3 / 4;
        if self.completion_room() == 0 || self.receives_in_flight >= share {
            return Err(Error::Full);
        }
        Ok(())
    }

    /// Asks the policy whether `bytes` in shared memory may be published now.
    #[inline]
    pub fn may_publish(&mut self, bytes: usize) -> Result<bool> {
        self.ask_policy(Batch::new(0, bytes))
    }

    #[inline]
    fn ask_policy(&mut self, batch: Batch) -> Result<bool> {
        self.held_until = match self.checkpoint.admit(batch.at(self.provider.virtual_time())) {
            Verdict::Allow => None,
            Verdict::NotBefore(time) => Some(time),
            Verdict::Deny => return Err(Error::Denied),
        };
        Ok(self.held_until.is_none())
    }

    /// Makes progress, and returns the next event.
    pub fn poll(&mut self) -> Result<Option<Event>> {
        self.owner.check()?;
        while let Some(event) = self.provider.poll()? {
            if let Some(event) = self.handle_event(event) {
                return Ok(Some(event));
            }
        }
        if self.abandoned > 0 {
            self.abandoned = 0;
            for key in self.dropped_receives.drain(..) {
                self.shared_receives.remove(key);
            }
        }
        Ok(None)
    }

    /// Books a provider's event, and returns the caller's version of it, if it has one.
    fn handle_event(&mut self, mut event: Event) -> Option<Event> {
        if let Event::Completed { queue, token } = event {
            self.checkpoint.completed((queue.data().as_ffi(), token), || now(&self.provider));
        }
        let mut state = self.queues.get_mut(event.queue());
        let (token, cause) = match &mut event {
            Event::Completed { token, .. } | Event::Received { token, .. } => (Some(token), None),
            Event::Failed { token, cause, .. } => (Some(token), Some(*cause)),
            Event::Broken { cause, .. } => (None, Some(*cause)),
        };
        if let (Some(state), Some(cause)) = (&mut state, cause) {
            state.failure.get_or_insert(cause.into());
        }
        let Some(token) = token else { return state.map(|_| event) };
        if *token & SHARED != 0 {
            let key = (*token & !SHARED) as usize;
            let (theirs, region) = (*self.shared_receives.get(key)?)?;
            self.shared_receives.remove(key);
            self.regions.release(Some(region));
            self.receives_in_flight -= 1;
            *token = theirs;
            return Some(event);
        }
        let state = state?;
        let (in_flight, total) = match *token & RECEIVE {
            0 => (&mut state.sends, &mut self.sends_in_flight),
            _ => (&mut state.receives, &mut self.receives_in_flight),
        };
        let retired = in_flight.retire_through(*token & !RECEIVE).inspect(|entry| {
            self.regions.release(entry.region);
            *total -= 1;
        });
        let entry = retired.last()?;
        *token = entry.token;
        (entry.reported || cause.is_some()).then_some(event)
    }

    /// See [`Provider::inspect`].
    pub fn inspect(&mut self) -> Result<()> {
        self.owner.check()?;
        self.provider.inspect()
    }

    /// See [`Provider::take_port_change`].
    pub fn take_port_change(&mut self) -> bool {
        self.provider.take_port_change()
    }

    /// See [`Provider::arm`].
    pub fn arm(&mut self) -> Result<()> {
        self.owner.check()?;
        self.provider.arm()
    }

    /// See [`Provider::has_unsent`].
    pub fn has_unsent(&self, queue: QueueId) -> bool {
        self.provider.has_unsent(queue)
    }

    /// See [`Provider::share`].
    pub fn share(&mut self, queue: QueueId, len: usize, placement: Placement) -> Result<Memory> {
        self.usable(queue)?;
        self.provider.share(queue, len, placement)
    }

    /// See [`Provider::attach`].
    pub fn attach(&mut self, queue: QueueId, len: usize) -> Result<Memory> {
        self.usable(queue)?;
        self.provider.attach(queue, len)
    }

    fn usable(&self, queue: QueueId) -> Result<&Queue> {
        self.owner.check()?;
        let Some(state) = self.queues.get(queue) else {
            return Err(Error::Invalid("the queue pair is closed"));
        };
        state.failure.clone().map_or(Ok(state), Err)
    }

    fn completion_room(&self) -> usize {
        let promised = self.sends_in_flight + self.receives_in_flight + self.abandoned;
        self.capabilities().completion_depth - promised
    }
}

fn now(provider: &impl Provider) -> Instant {
    provider.virtual_time().unwrap_or_else(Instant::now)
}

impl<P: Provider> AsFd for Domain<P> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.provider.fd()
    }
}

impl<P> fmt::Debug for Domain<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain")
            .field("queues", &self.queues.len())
            .field("counters", &self.counters)
            .finish_non_exhaustive()
    }
}
