//! The hook that traffic passes on its way out.

use std::fmt;
use std::time::{Duration, Instant};

/// A request that has not completed in this time is no longer waited for, since its queue pair may be gone.
const TIMED_FOR: Duration = Duration::from_millis(100);

/// Decides whether one sender's traffic may leave. It is asked once for each posted or published batch.
///
/// A channel also offers an empty batch when it connects and about once a second, so that one which only
/// receives can be denied. Its acknowledgements and keepalives are never offered.
pub trait Policy: Send {
    /// Judges `batch`. A batch that was told to wait is offered again, perhaps early and perhaps grown.
    fn admit(&mut self, batch: Batch) -> Verdict;

    /// Whether it wants [`completed`](Self::completed) to be called, which costs readings of the clock.
    fn wants_delays(&self) -> bool {
        false
    }

    /// Takes the time from the posting of a request until its completion was polled. One is timed at a time.
    fn completed(&mut self, _delay: Duration) {}
}

impl<F: FnMut(Batch) -> Verdict + Send> Policy for F {
    #[inline]
    fn admit(&mut self, batch: Batch) -> Verdict {
        self(batch)
    }
}

/// Traffic that is about to leave.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Batch {
    /// Its work requests: none when it is part of a channel, or published through shared memory.
    pub requests: usize,
    /// The bytes that it moves.
    pub bytes: usize,
    virtual_time: Option<Instant>,
}

impl Batch {
    /// A batch on the real clock.
    #[inline]
    pub fn new(requests: usize, bytes: usize) -> Self {
        Self { requests, bytes, virtual_time: None }
    }

    /// Puts it on a simulation's clock, if there is one.
    #[inline]
    #[must_use]
    pub fn at(self, virtual_time: impl Into<Option<Instant>>) -> Self {
        Self { virtual_time: virtual_time.into(), ..self }
    }

    /// The time, real or simulated.
    #[inline]
    pub fn now(&self) -> Instant {
        self.virtual_time.unwrap_or_else(Instant::now)
    }
}

/// A policy's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Send it now.
    Allow,
    /// Fail the call, or end the channel.
    Deny,
    /// Hold it back, and ask again at this time.
    NotBefore(Instant),
}

/// A sender's policy, if it has one, and the request that is being timed for it.
///
/// A request is named by its lane, which is any number for its queue pair, and its place in that lane's order.
#[derive(Default)]
pub struct Checkpoint {
    policy: Option<Box<dyn Policy>>,
    timed: Option<(u64, u64, Instant)>,
}

impl Checkpoint {
    /// With no policy, everything passes.
    pub fn new(policy: Option<Box<dyn Policy>>) -> Self {
        Self { policy, timed: None }
    }

    /// Asks the policy.
    #[inline]
    pub fn admit(&mut self, batch: Batch) -> Verdict {
        self.policy.as_mut().map_or(Verdict::Allow, |policy| policy.admit(batch))
    }

    /// Notes that a signaled request has just been posted.
    #[inline]
    pub fn posted(&mut self, (lane, place): (u64, u64), clock: impl FnOnce() -> Instant) {
        if self.policy.as_ref().is_some_and(|policy| policy.wants_delays()) {
            let now = clock();
            self.timed.take_if(|(.., since)| now > *since + TIMED_FOR);
            self.timed.get_or_insert((lane, place, now));
        }
    }

    /// Notes that a request has completed, and so all before it.
    #[inline]
    pub fn completed(&mut self, (lane, place): (u64, u64), clock: impl FnOnce() -> Instant) {
        if let Some((.., since)) = self.timed.take_if(|timed| timed.0 == lane && timed.1 <= place)
            && let Some(policy) = &mut self.policy
        {
            policy.completed(clock().saturating_duration_since(since));
        }
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("has_policy", &self.policy.is_some()).finish()
    }
}
