//! A context's open adapters, and the rails on them.
//!
//! An adapter has one completion queue, and seats only as many lanes as that could hold if all failed at once. A context
//! that needs more opens a larger one beside it. Each peer's queue pairs are on a [`Rail`] of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use slipring_fabric::{
    Capabilities, Domain, Error, Event, Local, ProtectionDomainId, QueueId, Result,
};
use slipring_link::{AnyProvider, QueueMaker, Transport};
use slotmap::{KeyData, SecondaryMap, SlotMap};

use super::rail::{LanePermit, RECEIVE_DEPTH, Rail, RailId, RailState, SEND_DEPTH};
use crate::Channel;
use crate::lane::RailEnd;
use crate::memory::{Block, Budget};
use slipring_proto::wire::packet::PACKET_BYTES;

/// Marks the token of a shared receive.
pub(super) const SHARED: u64 = 1 << 63;
/// A rail or an adapter with no lanes, and its cached queue pairs, go after this many ticks.
const IDLE_TICKS: u32 = 10;

slotmap::new_key_type! {
    pub(crate) struct AdapterId;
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
    pub(super) users: SecondaryMap<QueueId, QueueUser>,
    /// Absent unless queue pairs share their receives. After the domain, so that none is freed before its queue.
    pub(super) receives: Option<SlotMap<ReceiveId, SharedReceive>>,
    /// How often the completion queue has been found empty.
    pub(super) emptied: u64,
    /// It knows the cache of queue pairs.
    maker: QueueMaker,
    permits: Arc<()>,
    idle_ticks: u32,
}

impl Adapter {
    fn permits_held(&self) -> usize {
        Arc::strong_count(&self.permits) - 1
    }

    fn has_room_at(&self, site: RailEnd) -> bool {
        let permits = self.domain.capabilities().completion_depth / (SEND_DEPTH + RECEIVE_DEPTH);
        site == self.site && !self.failed && self.permits_held() < permits.max(1)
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

#[derive(Debug, Default)]
pub(crate) struct Rails {
    pub(crate) adapters: SlotMap<AdapterId, Adapter>,
    /// After the adapters, so that no buffer is freed before its queue pair.
    rails: SlotMap<RailId, RailState>,
    by_pairing: BTreeMap<u128, Vec<RailId>>,
}

impl Rails {
    pub(crate) fn add_adapter(
        &mut self,
        (provider, maker): (AnyProvider, QueueMaker),
        site: RailEnd,
        shares_receives: bool,
    ) -> AdapterId {
        self.adapters.insert(Adapter {
            domain: Domain::new(provider),
            site,
            failed: false,
            users: SecondaryMap::new(),
            receives: shares_receives.then(SlotMap::with_key),
            emptied: 0,
            maker,
            permits: Arc::default(),
            idle_ticks: 0,
        })
    }

    /// A permit at `site` on a rail of the peer with this pairing. There is none unless an adapter there has room.
    pub(crate) fn permit(
        &mut self,
        pairing: u128,
        site: RailEnd,
        budget: &Budget,
    ) -> Result<Option<LanePermit>> {
        let mut of_peer = self.by_pairing.get(&pairing).into_iter().flatten().copied();
        let known = of_peer.find(|&id| {
            let adapter = &self.adapters[self.rails[id].adapter];
            adapter.has_room_at(site) && self.rails[id].has_room(adapter)
        });
        let id = match known {
            Some(id) => id,
            None => {
                let free = self.adapters.iter_mut().find(|(_, adapter)| adapter.has_room_at(site));
                let Some((adapter_id, adapter)) = free else { return Ok(None) };
                let id = self.rails.insert(RailState::new(adapter_id, adapter, budget)?);
                self.by_pairing.entry(pairing).or_default().push(id);
                id
            }
        };
        let rail = &self.rails[id];
        Ok(Some(rail.permit(id, self.adapters[rail.adapter].permits.clone())))
    }

    /// A rail on which a permit is held.
    #[inline]
    pub(crate) fn rail(&mut self, id: RailId) -> Rail<'_> {
        self.get(id).expect("a rail stays while it has a permit")
    }

    #[inline]
    pub(crate) fn get(&mut self, id: RailId) -> Option<Rail<'_>> {
        let state = self.rails.get_mut(id)?;
        Some(Rail::new(id, &mut self.adapters[state.adapter], state))
    }

    #[inline]
    pub(crate) fn capabilities(&self, id: RailId) -> &Capabilities {
        self.adapters[self.rails[id].adapter].domain.capabilities()
    }

    pub(crate) fn transport(&self, id: RailId) -> Transport {
        self.adapters[self.rails[id].adapter].domain.provider().transport()
    }

    /// The size of the rails' caches, and of all that they have registered.
    pub(crate) fn bytes(&self) -> (usize, usize) {
        self.rails
            .values()
            .map(RailState::bytes)
            .fold((0, 0), |sum, bytes| (sum.0 + bytes.0, sum.1 + bytes.1))
    }

    /// Is called once a second. It gives back unused memory and rails, and returns the adapters that it no longer wants.
    pub(crate) fn trim(&mut self) -> Vec<Adapter> {
        let mut unwanted = Vec::new();
        for (id, adapter) in &mut self.adapters {
            adapter.idle_ticks =
                if adapter.permits_held() == 0 { adapter.idle_ticks + 1 } else { 0 };
            if adapter.idle_ticks >= if adapter.failed { 1 } else { IDLE_TICKS } {
                unwanted.push(id);
            }
        }
        self.rails.retain(|_, rail| {
            let adapter = &mut self.adapters[rail.adapter];
            let keep = rail.trim(adapter) < IDLE_TICKS && !unwanted.contains(&rail.adapter);
            if !keep {
                rail.remove_from(adapter);
            }
            keep
        });
        self.by_pairing.retain(|_, rails| {
            rails.retain(|&id| self.rails.contains_key(id));
            !rails.is_empty()
        });
        unwanted.into_iter().filter_map(|id| self.adapters.remove(id)).collect()
    }
}
