//! A context's open adapters, and the rails on them.
//!
//! A context that needs more lanes than an adapter seats opens a larger one beside it. Each peer's queue pairs are on a
//! [`Rail`] of its own.

use std::collections::BTreeMap;

use slipring_fabric::{Capabilities, Result};
use slipring_link::{AnyProvider, QueueMaker, Transport};
use slotmap::SlotMap;

use super::RailEnd;
use super::adapter::{Adapter, AdapterId, RailId};
use super::rail::{LanePermit, Rail, RailState};
use crate::memory::Budget;

/// A rail or an adapter with no lanes, and its cached queue pairs, go after this many ticks.
const IDLE_TICKS: u32 = 10;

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
    ) -> AdapterId {
        self.adapters.insert(Adapter::new(provider, maker, site))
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
