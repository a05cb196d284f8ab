//! An open adapter. It has one completion queue, and seats only as many lanes as that could hold if all failed at once.
//!
//! A seat has room for all of a lane's receives, but only for the least depth of sends. On a fast port, part of the completion queue is
//! left over as *headroom*, which any lane may use for more.

use std::sync::Arc;

use slipring_fabric::{
    Depths, Domain, Error, Event, Local, ProtectionDomainId, Provider, QueueId, Result,
};
use slipring_link::{AnyProvider, QueueMaker};
use slotmap::{KeyData, SecondaryMap, SlotMap};

use super::sizing::{self, LEAST_DEPTHS};
use crate::Channel;
use crate::lane::RailEnd;
use crate::memory::{Block, Budget, Need};
use slipring_proto::wire::packet::PACKET_BYTES;

/// A budget that leaves less registered memory than this for speed is better spent on rings than on deep queues.
const BUDGET_FOR_DEPTH: usize = 16 << 20;
/// Marks the token of a shared receive.
pub(super) const SHARED: u64 = 1 << 63;

slotmap::new_key_type! {
    pub(crate) struct AdapterId;
    pub(crate) struct RailId;
    pub(super) struct ReceiveId;
}

/// What a queue pair is for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct QueueUser {
    pub(crate) channel: Channel,
    pub(crate) rail: RailId,
    /// It serves the channel's remote memory, and is not a lane.
    pub(crate) is_one_sided: bool,
}

/// A buffer of a rail's shared receive queue.
#[derive(Debug)]
pub(super) struct SharedReceive {
    pub(super) protection_domain: ProtectionDomainId,
    pub(super) block: Block,
    pub(super) local: Local,
}

/// A port's device, opened with one completion queue.
#[derive(Debug)]
pub(crate) struct Adapter {
    pub(crate) domain: Domain<AnyProvider>,
    pub(crate) site: RailEnd,
    pub(crate) failed: bool,
    /// Those that fill its port.
    pub(super) depths: Depths,
    headroom: usize,
    pub(super) users: SecondaryMap<QueueId, QueueUser>,
    /// Absent unless queue pairs share their receives. After the domain, so that none is freed before its queue.
    pub(super) receives: Option<SlotMap<ReceiveId, SharedReceive>>,
    /// How often the completion queue has been found empty.
    pub(super) emptied: u64,
    /// It knows the cache of queue pairs.
    pub(super) maker: QueueMaker,
    pub(super) permits: Arc<()>,
    pub(super) idle_ticks: u32,
}

impl Adapter {
    pub(super) fn new(
        provider: AnyProvider,
        maker: QueueMaker,
        site: RailEnd,
        budget: &Budget,
    ) -> Self {
        let caps = provider.capabilities();
        let is_affordable = budget.locked_limit(Need::Spare) >= BUDGET_FOR_DEPTH;
        let depths = sizing::depths_for(if is_affordable { caps.bytes_per_second } else { 0 });
        let headroom = if depths == LEAST_DEPTHS {
            0
        } else {
            (2 * depths.send).min(caps.completion_depth / 4)
        };
        let shares_receives = caps.shared_receives;
        Self {
            domain: Domain::new(provider),
            site,
            failed: false,
            depths,
            headroom,
            users: SecondaryMap::new(),
            receives: shares_receives.then(SlotMap::with_key),
            emptied: 0,
            maker,
            permits: Arc::default(),
            idle_ticks: 0,
        }
    }

    pub(super) fn permits_held(&self) -> usize {
        Arc::strong_count(&self.permits) - 1
    }

    pub(super) fn has_room_at(&self, site: RailEnd) -> bool {
        let seated = self.domain.capabilities().completion_depth - self.headroom;
        let seats = seated / (LEAST_DEPTHS.send + self.depths.receive);
        site == self.site && !self.failed && self.permits_held() < seats.max(1)
    }

    /// How many more requests could be posted with no seat.
    #[inline]
    pub(super) fn free_headroom(&self) -> usize {
        self.headroom.saturating_sub(self.domain.requests_in_flight())
    }

    pub(crate) fn user_of(&self, queue: QueueId) -> Option<QueueUser> {
        self.users.get(queue).copied()
    }

    pub(crate) fn users(&self) -> Vec<QueueUser> {
        self.users.values().copied().collect()
    }

    /// How many queue pairs are in use, and how many wait to be used again.
    pub(crate) fn queue_pairs(&self) -> (usize, usize) {
        (self.users.len(), self.maker.cached())
    }

    /// The next event. The packet of a shared receive is copied to `packet`, and its buffer posted again.
    #[inline]
    pub(crate) fn poll(&mut self, packet: &mut [u8]) -> Result<Option<Event>> {
        let event = self.domain.poll()?;
        let Some(receives) = &self.receives else { return Ok(event) };
        let (token, len) = match event {
            Some(Event::Received { token, len, .. }) => (token, len.min(PACKET_BYTES)),
            Some(Event::Failed { token, .. }) if token & SHARED != 0 => (token, 0),
            Some(_) => return Ok(event),
            None => {
                self.emptied += 1;
                return Ok(None);
            }
        };
        let receive = receives.get(KeyData::from_ffi(token & !SHARED).into());
        let receive = receive.ok_or(Error::Invalid("unknown receive"))?;
        receive.block.view(0, len).copy_to(&mut packet[..len]);
        self.domain.post_shared_receive_in(receive.protection_domain, receive.local, token)?;
        Ok(event)
    }
}
