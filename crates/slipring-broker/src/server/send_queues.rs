//! A tenant's queue pairs, and the work that waits for its turn on them.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use slipring_fabric::{
    Domain, Error, Event, Failure, ProtectionDomainId, Provider, QueueId, Result, Work,
};
use slotmap::SecondaryMap;

use super::quota::Permit;

/// A turn ends with the request that reaches this much, so that no queue pair keeps another's acknowledgements long.
const TURN_BYTES: usize = 64 << 10;
/// How long the adapter may hold work with neither a completion nor an error. A tenant cannot judge that itself, since
/// it does not know what the policy holds back.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
/// A long turn gets a second more for each this many bytes, since even a link that works takes time over it.
const BYTES_FOR_A_SECOND: usize = 256 << 10;

#[derive(Debug)]
struct SendQueue {
    protection_domain: ProtectionDomainId,
    waiting: VecDeque<Work>,
    depth: usize,
    /// The peer's address, or why the broker has ended the queue pair.
    peer: Result<IpAddr, Failure>,
    /// Its [progress](Domain::progress) at the last check, and for how long that has stood.
    stalled: (Option<u64>, Duration),
    longest_turn_bytes: usize,
    _permits: [Permit; 2],
}

impl SendQueue {
    /// Fails all that waits, and returns how much that is.
    fn flush(&self, queue: QueueId, cause: Failure, mut report: impl FnMut(Event)) -> usize {
        for work in &self.waiting {
            report(Event::Failed { queue, token: work.token, cause });
        }
        self.waiting.len()
    }
}

#[derive(Debug, Default)]
pub(super) struct SendQueues {
    queues: SecondaryMap<QueueId, SendQueue>,
    /// The queue pairs that have work waiting, in the order of their turns.
    waiting_queues: VecDeque<QueueId>,
    /// The policy lets no bytes go until this time.
    pub(super) held_until: Option<Instant>,
}

impl SendQueues {
    pub(super) fn add(
        &mut self,
        (queue, protection_domain): (QueueId, ProtectionDomainId),
        depth: usize,
        peer: IpAddr,
        permits: [Permit; 2],
    ) {
        self.queues.insert(
            queue,
            SendQueue {
                protection_domain,
                waiting: VecDeque::new(),
                depth,
                peer: Ok(peer),
                stalled: (None, Duration::ZERO),
                longest_turn_bytes: 0,
                _permits: permits,
            },
        );
    }

    pub(super) fn remove(&mut self, queue: QueueId) {
        self.queues.remove(queue);
        self.waiting_queues.retain(|&other| other != queue);
    }

    pub(super) fn remove_all_in(&mut self, protection_domain: ProtectionDomainId) {
        self.queues.retain(|_, send_queue| send_queue.protection_domain != protection_domain);
        self.waiting_queues.retain(|&queue| self.queues.contains_key(queue));
    }

    /// Fails for a queue pair that the tenant still has, though the broker has ended it.
    #[inline]
    pub(super) fn check(&self, queue: QueueId) -> Result<()> {
        Ok(self.queues.get(queue).map_or(Ok(()), |send_queue| send_queue.peer.map(drop))?)
    }

    /// Gives, once, each queue pair that must end: its peer is no longer permitted, or its adapter has silently stopped.
    pub(super) fn find_failed(
        &mut self,
        elapsed: Duration,
        permits: impl Fn(IpAddr) -> bool,
        progress: impl Fn(QueueId) -> Option<u64>,
    ) -> Vec<(QueueId, Failure)> {
        let mut ended = Vec::new();
        for (queue, send_queue) in &mut self.queues {
            let Ok(peer) = send_queue.peer else { continue };
            let progress = progress(queue);
            let is_stalled = progress.is_some() && progress == send_queue.stalled.0;
            send_queue.stalled = (
                progress,
                if is_stalled { send_queue.stalled.1 + elapsed } else { Duration::ZERO },
            );
            let allowance =
                Duration::from_secs((send_queue.longest_turn_bytes / BYTES_FOR_A_SECOND) as u64);
            let cause = if !permits(peer) {
                Failure::Denied
            } else if send_queue.stalled.1 >= STALL_TIMEOUT + allowance {
                Failure::Unreachable
            } else {
                continue;
            };
            send_queue.peer = Err(cause);
            ended.push((queue, cause));
        }
        ended
    }

    #[inline]
    pub(super) fn push(&mut self, queue: QueueId, work: Work) -> Result<()> {
        let send_queue =
            self.queues.get_mut(queue).ok_or(Error::Invalid("there is no such queue pair"))?;
        if send_queue.waiting.len() == send_queue.depth {
            return Err(Error::Invalid("the send queue has overflowed"));
        } else if send_queue.waiting.is_empty() {
            self.waiting_queues.push_back(queue);
        }
        send_queue.waiting.push_back(work);
        Ok(())
    }

    /// Gives each queue pair that has work one turn. Returns whether any was posted or flushed.
    pub(super) fn post<P: Provider>(
        &mut self,
        domain: &mut Domain<P>,
        mut report: impl FnMut(Event),
    ) -> Result<bool> {
        self.held_until.take_if(|time| *time <= Instant::now());
        let (mut moved, mut first_held) = (false, None);
        for _ in 0..self.waiting_queues.len() {
            let Some(queue) = self.waiting_queues.pop_front() else { break };
            let (send_queue, held) = (&mut self.queues[queue], self.held_until.is_some());
            let works = send_queue.waiting.make_contiguous();
            let mut bytes = 0;
            // A keepalive has no bytes, and passes a hold.
            let count = works.iter().take_while(|work| {
                let before = bytes;
                bytes += work.byte_count();
                if held { bytes == 0 } else { before < TURN_BYTES }
            });
            let works = &works[..count.count()];
            send_queue.longest_turn_bytes = send_queue.longest_turn_bytes.max(bytes);
            let posted = match send_queue
                .peer
                .map_err(Error::from)
                .and_then(|_| domain.post(queue, works))
            {
                Ok(posted) => posted,
                // The library checks requests in the tenant, so only a tenant that bypasses it gets here.
                Err(error @ Error::Invalid(_)) => return Err(error),
                Err(Error::Broken(cause)) => send_queue.flush(queue, cause, &mut report),
                // As without a broker, what the adapter refuses ends only its queue pair.
                Err(_) => {
                    let cause = Failure::InvalidRequest;
                    send_queue.peer = Err(cause);
                    domain.close(queue);
                    report(Event::Broken { queue, cause });
                    send_queue.flush(queue, cause, &mut report)
                }
            };
            send_queue.waiting.drain(..posted);
            moved |= posted > 0;
            if posted == 0 && !held {
                self.held_until = domain.held_until().filter(|&time| time > Instant::now());
                // A hold that is already over is tried again at once.
                moved |= self.held_until.is_none() && domain.held_until().is_some();
                first_held = self.held_until.map(|_| queue);
            }
            if !send_queue.waiting.is_empty() {
                self.waiting_queues.push_back(queue);
            }
        }
        // The policy is already collecting credit for the first batch that it held back, so that one goes next.
        if let Some(index) = first_held
            .and_then(|queue| self.waiting_queues.iter().position(|&other| other == queue))
        {
            self.waiting_queues.rotate_left(index);
        }
        Ok(moved)
    }
}
