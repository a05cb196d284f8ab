//! A tenant's queue pairs, and the work that waits for its turn on them.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use slipring_fabric::{
    Domain, Error, Event, Failure, ProtectionDomainId, Provider, QueueId, Result, Work,
};
use slotmap::SecondaryMap;

use super::quota::Share;

/// A turn ends with the request that reaches this much, so that no queue pair keeps another's acknowledgements long.
const TURN_BYTES: usize = 64 << 10;
/// How long the adapter may hold work with neither a completion nor an error. A tenant cannot judge that itself, since
/// it does not know what the policy holds back.
const STALL: Duration = Duration::from_secs(5);
/// A long turn gets a second more for each this many bytes, since even a link that works takes time over it.
const BYTES_FOR_A_SECOND: usize = 256 << 10;

#[derive(Debug)]
struct Lane {
    protection_domain: ProtectionDomainId,
    waiting: VecDeque<Work>,
    depth: usize,
    /// Or why the broker has ended the queue pair.
    peer: Result<IpAddr, Failure>,
    /// Its [progress](Domain::progress) at the last review, and for how long that has stood.
    stalled: (Option<u64>, Duration),
    longest_turn_bytes: usize,
    _shares: [Share; 2],
}

impl Lane {
    /// Fails all that waits, and returns how much that is.
    fn flush(&self, queue: QueueId, cause: Failure, mut report: impl FnMut(Event)) -> usize {
        self.waiting
            .iter()
            .for_each(|work| report(Event::Failed { queue, token: work.token, cause }));
        self.waiting.len()
    }
}

#[derive(Debug, Default)]
pub(super) struct Lanes {
    lanes: SecondaryMap<QueueId, Lane>,
    /// Those with work that waits.
    line: VecDeque<QueueId>,
    /// Until then, the policy lets no bytes go.
    pub(super) held_until: Option<Instant>,
}

impl Lanes {
    pub(super) fn add(
        &mut self,
        (queue, protection_domain): (QueueId, ProtectionDomainId),
        depth: usize,
        peer: IpAddr,
        shares: [Share; 2],
    ) {
        self.lanes.insert(
            queue,
            Lane {
                protection_domain,
                waiting: VecDeque::new(),
                depth,
                peer: Ok(peer),
                stalled: (None, Duration::ZERO),
                longest_turn_bytes: 0,
                _shares: shares,
            },
        );
    }

    pub(super) fn remove(&mut self, queue: QueueId) {
        self.lanes.remove(queue);
        self.line.retain(|&other| other != queue);
    }

    pub(super) fn remove_all_in(&mut self, protection_domain: ProtectionDomainId) {
        self.lanes.retain(|_, lane| lane.protection_domain != protection_domain);
        self.line.retain(|&queue| self.lanes.contains_key(queue));
    }

    /// Fails for a queue pair that the tenant still has, though the broker has ended it.
    #[inline]
    pub(super) fn check(&self, queue: QueueId) -> Result<()> {
        Ok(self.lanes.get(queue).map_or(Ok(()), |lane| lane.peer.map(drop))?)
    }

    /// Gives, once, each queue pair that must end: its peer is no longer permitted, or its adapter has silently stopped.
    pub(super) fn review(
        &mut self,
        elapsed: Duration,
        permits: impl Fn(IpAddr) -> bool,
        progress: impl Fn(QueueId) -> Option<u64>,
    ) -> Vec<(QueueId, Failure)> {
        let mut ended = Vec::new();
        for (queue, lane) in &mut self.lanes {
            let Ok(peer) = lane.peer else { continue };
            let progress = progress(queue);
            let stands = progress.is_some() && progress == lane.stalled.0;
            lane.stalled =
                (progress, if stands { lane.stalled.1 + elapsed } else { Duration::ZERO });
            let allowance =
                Duration::from_secs((lane.longest_turn_bytes / BYTES_FOR_A_SECOND) as u64);
            let cause = if !permits(peer) {
                Failure::Denied
            } else if lane.stalled.1 >= STALL + allowance {
                Failure::Unreachable
            } else {
                continue;
            };
            lane.peer = Err(cause);
            ended.push((queue, cause));
        }
        ended
    }

    #[inline]
    pub(super) fn push(&mut self, queue: QueueId, work: Work) -> Result<()> {
        let lane =
            self.lanes.get_mut(queue).ok_or(Error::Invalid("there is no such queue pair"))?;
        if lane.waiting.len() == lane.depth {
            return Err(Error::Invalid("the send queue has overflowed"));
        } else if lane.waiting.is_empty() {
            self.line.push_back(queue);
        }
        lane.waiting.push_back(work);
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
        for _ in 0..self.line.len() {
            let Some(queue) = self.line.pop_front() else { break };
            let (lane, held) = (&mut self.lanes[queue], self.held_until.is_some());
            let works = lane.waiting.make_contiguous();
            let mut bytes = 0;
            // A keepalive has no bytes, and passes a hold.
            let count = works.iter().take_while(|work| {
                let before = bytes;
                bytes += work.byte_count();
                if held { bytes == 0 } else { before < TURN_BYTES }
            });
            let works = &works[..count.count()];
            lane.longest_turn_bytes = lane.longest_turn_bytes.max(bytes);
            let posted =
                match lane.peer.map_err(Error::from).and_then(|_| domain.post(queue, works)) {
                    Ok(posted) => posted,
                    // The tenant's own domain lets no such request pass.
                    Err(error @ Error::Invalid(_)) => return Err(error),
                    Err(Error::Broken(cause)) => lane.flush(queue, cause, &mut report),
                    // As without a broker, what the adapter refuses ends only its queue pair.
                    Err(_) => {
                        let cause = Failure::InvalidRequest;
                        lane.peer = Err(cause);
                        domain.close(queue);
                        report(Event::Broken { queue, cause });
                        lane.flush(queue, cause, &mut report)
                    }
                };
            lane.waiting.drain(..posted);
            moved |= posted > 0;
            if posted == 0 && !held {
                self.held_until = domain.held_until().filter(|&time| time > Instant::now());
                // A hold that is already over is tried again at once.
                moved |= self.held_until.is_none() && domain.held_until().is_some();
                first_held = self.held_until.map(|_| queue);
            }
            if !lane.waiting.is_empty() {
                self.line.push_back(queue);
            }
        }
        // What is being paid for goes next.
        if let Some(index) =
            first_held.and_then(|queue| self.line.iter().position(|&other| other == queue))
        {
            self.line.rotate_left(index);
        }
        Ok(moved)
    }
}
