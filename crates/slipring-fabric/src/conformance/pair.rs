//! The ends of a [`loopback`](crate::loopback) as tests use them: a failure is a panic.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::loopback::{End, Pair, connect_within};
use crate::setup::{MakeQueue, Prepared};
use crate::{Access, Depths, Failure, ProtectionDomainId, Provider, Region, Result, Work};

/// How long a test waits before it calls an event lost. Emulated guests are slow.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);

impl<P: Provider> End<P> {
    /// Registers new memory that holds `bytes`.
    pub fn region(&mut self, bytes: &[u8], access: Access) -> Region {
        self.region_in(ProtectionDomainId::FIRST, bytes, access)
    }

    /// The same in any protection domain.
    pub fn region_in(&mut self, id: ProtectionDomainId, bytes: &[u8], access: Access) -> Region {
        self.try_region_in(id, bytes, access).unwrap()
    }

    /// Posts `works`, which must all fit.
    pub fn post(&mut self, works: &[Work]) {
        assert_eq!(self.domain.post(self.queue, works).unwrap(), works.len());
    }

    /// Polls until there is nothing more.
    pub fn drain(&mut self) {
        self.try_drain().unwrap();
    }

    /// Polls this end alone until it has an event.
    pub fn poll_until_event(&mut self) {
        let deadline = Instant::now() + TIMEOUT;
        while self.events.is_empty() {
            assert!(Instant::now() < deadline, "no event came");
            self.drain();
        }
    }
}

impl<P: Provider> Pair<P> {
    /// Connects two adapters by one queue pair, in their first protection domains.
    pub fn connect(providers: [P; 2]) -> Result<Self> {
        Self::connect_within(TIMEOUT, providers)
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
        self.near.post_confirmed(&[work]).unwrap();
        self.poll_until(|pair| !pair.near.events.is_empty());
        self.near.failure().map_or(Ok(()), Err)
    }
}

/// Makes a queue pair with each maker, and connects the two. The first begins.
pub fn connect(makers: &[Arc<dyn MakeQueue>; 2], depths: Depths) -> Result<[Prepared; 2]> {
    connect_within(TIMEOUT, makers, depths)
}

/// `len` bytes in which a shift or a gap shows.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}
