//! The hook that traffic passes on its way out.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

/// A request that has not completed in this time is no longer waited for, since its queue pair may be gone.
const TIMED_FOR: Duration = Duration::from_millis(100);
const MAX_TIMED: usize = 64;

/// Decides whether one sender's traffic may leave. It is asked once for each posted or published batch.
///
/// A channel also offers an empty batch when it connects and about once a second, so that one which only
/// receives can be denied. Its acknowledgements and keepalives are never offered.
pub trait Policy: Send {
    /// Judges `batch`. A batch that was told to wait is offered again, perhaps early and perhaps grown.
    fn admit(&mut self, batch: Batch) -> Verdict;

    /// Whether it wants [`completed`](Self::completed) to be called, which costs readings of the clock. After a no, it is
    /// not asked for 255 posts.
    fn wants_delays(&self) -> bool {
        false
    }

    /// Takes the times at which a batch was posted, and at which its completion was polled.
    fn completed(&mut self, _posted: Instant, _polled: Instant) {}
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
#[non_exhaustive]
pub enum Verdict {
    /// Send it now.
    Allow,
    /// Fail the call, or end the channel.
    Deny,
    /// Hold it back, and ask again at this time.
    NotBefore(Instant),
}

/// A sender's policy, if it has one, and the requests that are being timed for it.
///
/// A request is named by its lane, which is any number for its queue pair, and its place in that lane's order.
#[derive(Default)]
pub struct Checkpoint {
    policy: Option<Box<dyn Policy>>,
    /// Posts until the policy is next asked whether it wants delays.
    untimed: u8,
    /// The queue, sequence number and posting time of each request whose delay the policy wants.
    timed: VecDeque<(u64, u64, Instant)>,
}

impl Checkpoint {
    /// With no policy, everything passes.
    pub fn new(policy: Option<Box<dyn Policy>>) -> Self {
        Self { policy, untimed: 0, timed: VecDeque::new() }
    }

    /// Asks the policy.
    #[inline]
    pub fn admit(&mut self, batch: Batch) -> Verdict {
        self.policy.as_mut().map_or(Verdict::Allow, |policy| policy.admit(batch))
    }

    /// Notes that a signaled request has just been posted.
    #[inline]
    pub fn posted(&mut self, (queue, sequence): (u64, u64), clock: impl FnOnce() -> Instant) {
        if self.untimed > 0 {
            self.untimed -= 1;
        } else if self.policy.as_ref().is_some_and(|policy| policy.wants_delays()) {
            let now = clock();
            while self.timed.pop_front_if(|(.., since)| now > *since + TIMED_FOR).is_some() {}
            self.timed.extend((self.timed.len() < MAX_TIMED).then_some((queue, sequence, now)));
        } else {
            self.untimed = u8::MAX;
        }
    }

    /// Notes that a request has completed, and so all before it.
    #[inline]
    pub fn completed(&mut self, (queue, sequence): (u64, u64), clock: impl FnOnce() -> Instant) {
        while let Some(index) =
            self.timed.iter().position(|timed| timed.0 == queue && timed.1 <= sequence)
        {
            let (_, timed_sequence, posted) = self.timed.remove(index).expect("it was just found");
            if let Some(policy) = self.policy.as_mut().filter(|_| timed_sequence == sequence) {
                return policy.completed(posted, clock());
            }
        }
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        if let Some(policy) = self.policy.take() {
            crate::DeferDrops::drop_outside(policy);
        }
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("has_policy", &self.policy.is_some()).finish()
    }
}
