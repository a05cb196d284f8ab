use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::setup::{MakeQueue, Offer, Prepared};
use crate::{
    Access, Depths, Domain, Event, Failure, Memory, Op, ProtectionDomainId, Provider, QueueId,
    Region, Remote, Result, Work,
};

/// The depths that a provider under test must give its queue pairs.
pub const DEPTHS: Depths = Depths { send: 16, receive: 16 };

/// How long a test waits before it calls an event lost. Emulated guests are slow.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);

/// One end of a connection under test.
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

    /// Registers new memory that holds `bytes`.
    pub fn region(&mut self, bytes: &[u8], access: Access) -> Region {
        self.region_in(ProtectionDomainId::FIRST, bytes, access)
    }

    /// The same in any protection domain.
    pub fn region_in(&mut self, id: ProtectionDomainId, bytes: &[u8], access: Access) -> Region {
        let lends = self.domain.capabilities().relayed;
        let memory = if lends { Memory::lendable } else { Memory::new }(bytes.len()).unwrap();
        memory.write(0, bytes);
        self.domain.register_in(id, memory, access).unwrap()
    }

    /// Posts `works`, which must all fit.
    pub fn post(&mut self, works: &[Work]) {
        assert_eq!(self.domain.post(self.queue, works).unwrap(), works.len());
    }

    /// Polls until there is nothing more.
    pub fn drain(&mut self) {
        while let Some(event) = self.domain.poll().unwrap() {
            self.events.push(event);
        }
    }

    /// Polls this end alone until it has an event.
    pub fn poll_until_event(&mut self) {
        let deadline = Instant::now() + TIMEOUT;
        while self.events.is_empty() {
            assert!(Instant::now() < deadline, "no event came");
            self.drain();
        }
    }

    /// The first cause of failure, if any event had one.
    pub fn failure(&self) -> Option<Failure> {
        self.events.iter().find_map(|event| match *event {
            Event::Failed { cause, .. } | Event::Broken { cause, .. } => Some(cause),
            _ => None,
        })
    }
}

/// Two connected ends. In the tests, `near` acts on `far`.
#[derive(Debug)]
pub struct Pair<P> {
    /// The end that connected.
    pub near: End<P>,
    /// The end that accepted.
    pub far: End<P>,
}

impl<P: Provider> Pair<P> {
    /// Connects two adapters by one queue pair, in their first protection domains.
    pub fn connect([mut near, mut far]: [P; 2]) -> Result<Self> {
        let first = ProtectionDomainId::FIRST;
        let [a, b] = connect(&[near.queue_maker(first)?, far.queue_maker(first)?], DEPTHS)?;
        let (a, b) = (near.add_queue(a)?, far.add_queue(b)?);
        Ok(Self { near: End::new(near, a), far: End::new(far, b) })
    }

    /// Polls both ends until `done`.
    pub fn poll_until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + TIMEOUT;
        while !done(self) {
            let events = (&self.near.events, &self.far.events);
            assert!(Instant::now() < deadline, "stalled after {events:?}");
            self.near.drain();
            self.far.drain();
        }
    }

    /// Requires that `failure` is `cause`. Only Soft-iWARP is excused: it ends the connection, and passes on no cause.
    #[track_caller]
    pub fn assert_cause(&self, failure: Failure, cause: Failure) {
        let capabilities = self.near.domain.capabilities();
        let is_soft_iwarp = capabilities.needs_cpu && !capabilities.acknowledged;
        assert!(failure == cause || is_soft_iwarp, "{failure:?} is not {cause:?}");
    }

    /// Runs one request from `near`, and requires that it is refused for `cause`.
    #[track_caller]
    pub fn assert_refused(&mut self, work: Work, cause: Failure) {
        let failure = self.run(work).expect_err("it was allowed");
        self.assert_cause(failure, cause);
    }

    /// Runs one request from `near` until it has arrived or failed.
    pub fn run(&mut self, work: Work) -> Result<(), Failure> {
        self.near.events.clear();
        if self.near.domain.capabilities().acknowledged || work.op.fetches() {
            self.near.post(&[work.signaled(1)]);
        } else {
            self.near.post(&[work, Work::new(Op::Read(Remote::default()), None).signaled(1)]);
        }
        self.poll_until(|pair| !pair.near.events.is_empty());
        self.near.failure().map_or(Ok(()), Err)
    }
}

/// Makes a queue pair with each maker, and connects the two. The first begins.
pub fn connect([near, far]: &[Arc<dyn MakeQueue>; 2], depths: Depths) -> Result<[Prepared; 2]> {
    let mut near = near.make_queue(depths, None)?;
    let mut far = far.make_queue(depths, Some(&Offer::from_bytes(near.offer())?))?;
    let deadline = Instant::now() + TIMEOUT;
    while !(near.is_connected() && far.is_connected()) {
        assert!(Instant::now() < deadline, "the queue pairs did not connect");
        near = near.join(far.offer())?;
        far = far.join(near.offer())?;
    }
    Ok([near, far])
}

/// `len` bytes in which a shift or a gap shows.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

/// All the bytes of a region.
pub fn contents(region: &Region) -> Vec<u8> {
    region.memory().view(0, region.memory().len()).to_vec()
}
