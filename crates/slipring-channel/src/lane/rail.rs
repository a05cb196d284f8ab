//! One peer's share of an adapter: a protection domain, and the memory that is registered in it.
//!
//! A key works only on the queue pairs of its own protection domain. Nothing is registered there for a peer to reach
//! but memory that has only ever held that peer's bytes. So whatever a peer does with its keys, it reaches no other's.

use std::sync::Arc;

use slipring_fabric::{
    Access, Depths, Domain, Failure, Local, Memory, ProtectionDomainId, QueueId, Region, Remote,
    Result,
};
use slipring_link::{AnyProvider, Prepared, QueueMaker};
use slotmap::Key;

use super::adapter::{
    Adapter, AdapterId, QueueUser, RECEIVE_DEPTH, RailId, SEND_DEPTH, SHARED, SharedReceive,
};
use super::registry::Registry;
use crate::Channel;
use crate::memory::{Block, Budget, Need};
use crate::region::Store;
use slipring_proto::wire::packet::PACKET_BYTES;

/// A queue pair for remote memory fills a permit too. With no receive of its own it would draw on the shared ones.
pub(crate) const ONE_SIDED_DEPTHS: Depths =
    Depths { send: SEND_DEPTH + RECEIVE_DEPTH - 1, receive: 1 };
/// So many lanes can draw on one shared receive queue, and leave room for receives that are unpolled or lost.
const SEATS_ON_SHARED_RECEIVES: usize =
    ProtectionDomainId::MAX_SHARED_RECEIVES / (2 * RECEIVE_DEPTH);

/// A place for a lane, or for one that is being made. Its rail and its adapter stay while any is held.
#[derive(Debug, Clone)]
pub(crate) struct LanePermit {
    pub(crate) rail: RailId,
    _counts: [Arc<()>; 2],
}

/// How a queue pair ends.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Ending {
    /// Both ends have said goodbye, so it can be used again.
    pub(crate) clean: bool,
    /// The peer had stopped sending data.
    pub(crate) quiet: bool,
}

/// The count of a shared receive queue. Every credit that a lane gives out is first promised here.
#[derive(Debug, Default)]
struct SharedReceives {
    posted: usize,
    promised: usize,
    /// Closed lanes' packets may be in this many, until the completion queue is next empty.
    unpolled: usize,
    /// How often it had been empty when the last of those closed.
    emptied: u64,
    /// A queue pair that ends in mid-packet may take a buffer with it. This many may have.
    lost: usize,
}

impl SharedReceives {
    fn forget_polled(&mut self, adapter: &Adapter) {
        if std::mem::replace(&mut self.emptied, adapter.emptied) != adapter.emptied {
            self.unpolled = 0;
        }
    }
}

#[derive(Debug)]
pub(super) struct RailState {
    pub(super) adapter: AdapterId,
    protection_domain: ProtectionDomainId,
    maker: QueueMaker,
    permits: Arc<()>,
    /// For how many ticks no permit has been held.
    idle_ticks: u32,
    shared: SharedReceives,
    scratch: Option<Block>,
    registry: Registry,
}

impl RailState {
    pub(super) fn new(id: AdapterId, adapter: &mut Adapter, budget: &Budget) -> Result<Self> {
        let protection_domain = adapter.domain.add_protection_domain()?;
        let maker = adapter.domain.provider().maker_in(protection_domain);
        Ok(Self {
            adapter: id,
            protection_domain,
            maker: maker
                .inspect_err(|_| adapter.domain.remove_protection_domain(protection_domain))?,
            permits: Arc::default(),
            idle_ticks: 0,
            shared: SharedReceives::default(),
            scratch: None,
            registry: Registry::new(protection_domain, budget),
        })
    }

    fn permits_held(&self) -> usize {
        Arc::strong_count(&self.permits) - 1
    }

    pub(super) fn has_room(&self, adapter: &Adapter) -> bool {
        let depth = adapter
            .domain
            .capabilities()
            .completion_depth
            .min(ProtectionDomainId::MAX_SHARED_RECEIVES);
        adapter.receives.is_none()
            || self.permits_held() < SEATS_ON_SHARED_RECEIVES && self.shared.lost <= depth / 8
    }

    pub(super) fn permit(&self, id: RailId, adapters_count: Arc<()>) -> LanePermit {
        LanePermit { rail: id, _counts: [self.permits.clone(), adapters_count] }
    }

    /// Gives back unused memory. Returns for how many calls it has had no permit.
    pub(super) fn trim(&mut self, adapter: &mut Adapter) -> u32 {
        self.scratch.take_if(|block| block.is_unique());
        self.registry.trim(&mut adapter.domain);
        self.idle_ticks = if self.permits_held() == 0 { self.idle_ticks + 1 } else { 0 };
        self.idle_ticks
    }

    pub(super) fn remove_from(&self, adapter: &mut Adapter) {
        adapter.domain.remove_protection_domain(self.protection_domain);
        if let Some(receives) = &mut adapter.receives {
            receives.retain(|_, receive| receive.protection_domain != self.protection_domain);
        }
    }

    /// The size of its cache, and of all that it has registered.
    pub(super) fn bytes(&self) -> (usize, usize) {
        self.registry.bytes()
    }
}

/// A rail together with its adapter, as its queue pairs use it.
#[derive(Debug)]
pub(crate) struct Rail<'a> {
    id: RailId,
    adapter: &'a mut Adapter,
    state: &'a mut RailState,
}

impl<'a> Rail<'a> {
    #[inline]
    pub(super) fn new(id: RailId, adapter: &'a mut Adapter, state: &'a mut RailState) -> Self {
        Self { id, adapter, state }
    }

    #[inline]
    pub(crate) fn domain(&mut self) -> &mut Domain<AnyProvider> {
        &mut self.adapter.domain
    }

    #[inline]
    pub(crate) fn capabilities(&self) -> &slipring_fabric::Capabilities {
        self.adapter.domain.capabilities()
    }

    /// Our port's place among the host's.
    #[inline]
    pub(crate) fn port(&self) -> usize {
        self.adapter.site.port
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.adapter.failed
    }

    pub(crate) fn maker(&self) -> QueueMaker {
        self.state.maker.clone()
    }

    pub(crate) fn depths(&self) -> Depths {
        Depths {
            send: SEND_DEPTH,
            receive: if self.has_shared_receives() { 0 } else { RECEIVE_DEPTH },
        }
    }

    /// A buffer for one packet, without which a lane cannot exist.
    pub(super) fn packet_buffer(&mut self, need: Need) -> Result<Block> {
        let registry = &mut self.state.registry;
        registry
            .take(&mut self.adapter.domain, PACKET_BYTES, need)?
            .ok_or_else(|| registry.spent(need))
    }

    /// A block whose bytes mean nothing, for READs that matter only by their order.
    pub(crate) fn scratch(&mut self) -> Result<Block> {
        let block =
            self.state.scratch.take().map_or_else(|| self.packet_buffer(Need::Essential), Ok)?;
        Ok(self.state.scratch.insert(block).clone())
    }

    /// A block that the adapter and the peer can write, if the budget allows.
    pub(crate) fn spare(&mut self, len: usize) -> Option<Block> {
        let fits = len <= self.capabilities().max_region_bytes / 2;
        fits.then(|| self.state.registry.take(&mut self.adapter.domain, len, Need::Speed).ok()?)?
    }

    /// Lets the adapter and the peer read a block of the peer's cache, if the budget allows.
    pub(super) fn expose(&mut self, block: &Block) -> bool {
        self.state.registry.expose(&mut self.adapter.domain, block)
    }

    /// Whether the adapter can READ into `block`.
    pub(super) fn reach(&mut self, block: &Block) -> bool {
        self.state.registry.reach(&mut self.adapter.domain, block)
    }

    /// Names bytes of a block that is its own, or exposed.
    pub(crate) fn name(&self, block: &Block, offset: usize, len: usize) -> (Local, Remote) {
        self.state.registry.name(block, offset, len)
    }

    /// Names bytes of the user's, whose store is registered at its first use. The error says why it cannot be.
    pub(crate) fn name_in_store(
        &mut self,
        store: &Arc<Store>,
        offset: usize,
        len: usize,
    ) -> Result<Local, &str> {
        self.state
            .registry
            .store(&mut self.adapter.domain, store)
            .map(|region| region.local(offset, len))
    }

    /// Registers memory that the user has lent to the peer.
    pub(crate) fn register(&mut self, memory: Memory, access: Access) -> Result<Region> {
        self.adapter.domain.register_in(self.state.protection_domain, memory, access)
    }

    fn add(&mut self, prepared: Prepared, depths: Depths, user: QueueUser) -> Result<QueueId> {
        if self.adapter.failed {
            return Err(Failure::Device.into());
        }
        let queue = self.domain().provider_mut().add(prepared)?;
        self.domain().adopt(queue, depths);
        self.adapter.users.insert(queue, user);
        Ok(queue)
    }

    /// Takes a connected queue pair for a lane of `channel`.
    pub(super) fn add_lane(&mut self, prepared: Prepared, channel: Channel) -> Result<QueueId> {
        self.add(prepared, self.depths(), QueueUser { channel, rail: self.id, is_one_sided: false })
    }

    /// Takes a connected queue pair for `channel`'s remote memory.
    pub(crate) fn add_one_sided(
        &mut self,
        prepared: Prepared,
        channel: Channel,
    ) -> Result<QueueId> {
        self.add(
            prepared,
            ONE_SIDED_DEPTHS,
            QueueUser { channel, rail: self.id, is_one_sided: true },
        )
    }

    pub(crate) fn close_one_sided(&mut self, queue: QueueId) {
        self.domain().close(queue);
        self.adapter.users.remove(queue);
    }

    pub(super) fn has_shared_receives(&self) -> bool {
        self.adapter.receives.is_some()
    }

    /// Sets `count` shared receives aside for one lane, and posts more if need be.
    pub(super) fn reserve_receives(&mut self, count: usize) -> Result<()> {
        if self.has_shared_receives() {
            self.state.shared.forget_polled(self.adapter);
            let SharedReceives { posted, promised, unpolled, lost, .. } = self.state.shared;
            for _ in posted..promised + unpolled + lost + count {
                self.post_shared_receive()?;
            }
            self.state.shared.promised += count;
        }
        Ok(())
    }

    fn post_shared_receive(&mut self) -> Result<()> {
        let (block, protection_domain) =
            (self.packet_buffer(Need::Essential)?, self.state.protection_domain);
        let local = self.name(&block, 0, PACKET_BYTES).0;
        let receives = self.adapter.receives.get_or_insert_default();
        let id = receives.insert(SharedReceive { protection_domain, block, local });
        let posted = self.adapter.domain.post_shared_receive_in(
            protection_domain,
            local,
            SHARED | id.data().as_ffi(),
        );
        posted.inspect_err(|_| _ = receives.remove(id))?;
        self.state.shared.posted += 1;
        Ok(())
    }

    /// Takes back a promise whose receives are posted again, or were never used.
    pub(super) fn release_receives(&mut self, count: usize) {
        if self.has_shared_receives() {
            self.state.shared.promised -= count;
        }
    }

    /// Ends a queue pair that was promised `count` receives.
    pub(super) fn close(&mut self, queue: QueueId, count: usize, ending: Ending) {
        if ending.clean {
            self.domain().recycle(queue)
        } else {
            self.domain().close(queue)
        }
        self.adapter.users.remove(queue);
        self.release_receives(count);
        let shared = &mut self.state.shared;
        shared.forget_polled(self.adapter);
        shared.unpolled += count;
        shared.lost += usize::from(!ending.quiet);
    }
}
