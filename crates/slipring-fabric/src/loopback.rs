//! Two connected ends that one thread drives, for the conformance suite and for the self-test of `slipring doctor`.
//!
//! Nothing here panics on a provider's failure, or waits without a limit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::setup::{MakeQueue, Offer, Prepared};
use crate::{
    Access, Depths, Domain, Error, Event, Failure, Memory, Op, ProtectionDomainId, Provider,
    QueueId, Region, Remote, Result, Work,
};

/// The depths of each end's queue pair.
pub const DEPTHS: Depths = Depths { send: 16, receive: 16 };

/// One end of a connection.
#[derive(Debug)]
pub struct End<P> {
    /// Its provider.
    pub domain: Domain<P>,
    /// Its queue pair.
    pub queue: QueueId,
    /// What polling has found so far.
    pub events: Vec<Event>,
}

impl<P: Provider> End<P> {
    /// Wraps a provider, and a connected queue pair with [`DEPTHS`].
    pub fn new(provider: P, queue: QueueId) -> Self {
        let mut domain = Domain::new(provider);
        domain.adopt(queue, DEPTHS);
        Self { domain, queue, events: Vec::new() }
    }

    /// Registers new memory that holds `bytes`, in the protection domain `id`.
    pub fn try_region_in(
        &mut self,
        id: ProtectionDomainId,
        bytes: &[u8],
        access: Access,
    ) -> Result<Region> {
        let lends = self.domain.capabilities().relayed;
        let memory = if lends { Memory::lendable } else { Memory::new }(bytes.len())?;
        memory.write(0, bytes);
        self.domain.register_in(id, memory, access)
    }

    /// Posts `works`, so that one completion comes when the peer's adapter has taken them all.
    pub fn post_confirmed(&mut self, works: &[Work]) -> Result<()> {
        let mut works = works.to_vec();
        // On iWARP only a READ completes after it has arrived, so an empty one follows anything else.
        if !self.domain.capabilities().acknowledged
            && !works.last().is_some_and(|work| work.op.fetches())
        {
            works.push(Work::new(Op::Read(Remote::default()), None));
        }
        if let Some(last) = works.last_mut() {
            *last = last.signaled(1);
        }
        let posted = self.domain.post(self.queue, &works)?;
        if posted == works.len() { Ok(()) } else { Err(Error::Full) }
    }

    /// Polls until there is nothing more.
    pub fn try_drain(&mut self) -> Result<()> {
        while let Some(event) = self.domain.poll()? {
            self.events.push(event);
        }
        Ok(())
    }

    /// The first cause of failure, if any event had one.
    pub fn failure(&self) -> Option<Failure> {
        self.events.iter().find_map(|event| match *event {
            Event::Failed { cause, .. } | Event::Broken { cause, .. } => Some(cause),
            _ => None,
        })
    }
}

/// Two connected ends. `near` acts on `far`.
#[derive(Debug)]
pub struct Pair<P> {
    /// The end that connected.
    pub near: End<P>,
    /// The end that accepted.
    pub far: End<P>,
}

impl<P: Provider> Pair<P> {
    /// Connects two adapters by one queue pair, in their first protection domains.
    pub fn connect_within(timeout: Duration, [mut near, mut far]: [P; 2]) -> Result<Self> {
        let first = ProtectionDomainId::FIRST;
        let makers = [near.queue_maker(first)?, far.queue_maker(first)?];
        let [a, b] = connect_within(timeout, &makers, DEPTHS)?;
        let (a, b) = (near.add_queue(a)?, far.add_queue(b)?);
        Ok(Self { near: End::new(near, a), far: End::new(far, b) })
    }
}

/// Makes a queue pair with each maker, and connects the two. The first begins.
pub fn connect_within(
    timeout: Duration,
    [near, far]: &[Arc<dyn MakeQueue>; 2],
    depths: Depths,
) -> Result<[Prepared; 2]> {
    let mut near = near.make_queue(depths, None)?;
    let mut far = far.make_queue(depths, Some(&Offer::from_bytes(near.offer())?))?;
    let wait = Wait::new("the connection", timeout);
    loop {
        near = near.join(far.offer())?;
        far = far.join(near.offer())?;
        if near.is_connected() && far.is_connected() {
            return Ok([near, far]);
        }
        wait.pause()?;
    }
}

/// A limited wait for something that must be polled.
#[derive(Debug)]
pub struct Wait {
    what: &'static str,
    timeout: Duration,
    started: Instant,
}

impl Wait {
    /// Begins to wait for `what`.
    pub fn new(what: &'static str, timeout: Duration) -> Self {
        Self { what, timeout, started: Instant::now() }
    }

    /// Leaves the CPU to a software adapter for a moment, or fails if the time is up.
    pub fn pause(&self) -> Result<()> {
        let Self { what, timeout, started } = self;
        if started.elapsed() >= *timeout {
            return Err(Error::Unavailable(format!("{what} did not come in {timeout:?}")));
        }
        std::thread::sleep(Duration::from_micros(100));
        Ok(())
    }
}

/// All the bytes of a region.
pub fn contents(region: &Region) -> Vec<u8> {
    region.memory().view(0, region.memory().len()).to_vec()
}
