//! One protection domain and completion queue, and what the queue pairs on it share.
//!
//! A rail seats only as many lanes as its completion queue could hold if all failed at once. A context
//! that needs more opens a larger rail beside it.

use std::sync::Arc;

use slipring_fabric::{Depths, Domain, Error, Event, Failure, Local, QueueId, Remote, Result};
use slipring_link::{AnyProvider, Prepared, QueueMaker};
use slotmap::SecondaryMap;

use super::registry::Registry;
use crate::Channel;
use crate::memory::{Block, Budget, Need};
use crate::protocol::Site;
use crate::protocol::packet::PACKET_BYTES;
use crate::remote::Store;

slotmap::new_key_type! {
    pub(crate) struct RailId;
}

/// One less than a power of two, which is what Soft-RoCE and mlx5 round up to.
pub(super) const SEND_DEPTH: usize = 15;
pub(super) const RECEIVE_DEPTH: usize = 7;
/// A queue pair for remote memory fills a seat too. With no receive of its own it would draw on the shared ones.
pub(crate) const ONE_SIDED_DEPTHS: Depths =
    Depths { send: SEND_DEPTH + RECEIVE_DEPTH - 1, receive: 1 };
/// Marks the token of a shared receive.
const SHARED: u64 = 1 << 63;

/// A place on a rail, for a lane or for one that is being made. The rail stays while any is held.
#[derive(Debug, Clone)]
pub(crate) struct Seat {
    pub(crate) rail: RailId,
    _count: Arc<()>,
}

/// How a queue pair ends.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Ending {
    /// Both ends have said goodbye, so it can be used again.
    pub(crate) clean: bool,
    /// The peer had stopped sending data.
    pub(crate) quiet: bool,
}

/// The shared receive queue. Every credit that a lane gives out is first promised here.
#[derive(Debug, Default)]
struct SharedReceives {
    buffers: Vec<Block>,
    promised: usize,
    /// Closed lanes' packets may be in this many, until the completion queue is next empty.
    unpolled: usize,
    /// A queue pair that ends in mid-packet may take a buffer with it. This many may have.
    lost: usize,
}

#[derive(Debug)]
pub(crate) struct Rail {
    pub(crate) domain: Domain<AnyProvider>,
    pub(crate) maker: QueueMaker,
    pub(crate) lanes: SecondaryMap<QueueId, Channel>,
    /// The queue pairs of remote memory.
    pub(crate) one_sided: SecondaryMap<QueueId, Channel>,
    pub(crate) failed: bool,
    /// For how many ticks no seat has been held.
    pub(crate) idle_ticks: u32,
    pub(crate) site: Site,
    seats: Arc<()>,
    shared: Option<SharedReceives>,
    scratch: Option<Block>,
    // After the domain, so that no buffer is freed before its queue pair.
    registry: Registry,
}

impl Rail {
    pub(crate) fn new(
        (provider, maker): (AnyProvider, QueueMaker),
        site: Site,
        shared: bool,
        budget: &Budget,
    ) -> Self {
        Self {
            domain: Domain::new(provider),
            maker,
            lanes: SecondaryMap::new(),
            one_sided: SecondaryMap::new(),
            failed: false,
            idle_ticks: 0,
            site,
            seats: Arc::default(),
            shared: shared.then(SharedReceives::default),
            scratch: None,
            registry: Registry::new(budget),
        }
    }

    pub(crate) fn depths(&self) -> Depths {
        Depths { send: SEND_DEPTH, receive: if self.shared.is_some() { 0 } else { RECEIVE_DEPTH } }
    }

    pub(crate) fn seats_taken(&self) -> usize {
        Arc::strong_count(&self.seats) - 1
    }

    /// A seat, if there is one and it is at `site`.
    pub(crate) fn seat(&self, rail: RailId, site: Site) -> Option<Seat> {
        let depth = self.domain.capabilities().completion_depth;
        let worn = self.shared.as_ref().is_some_and(|shared| shared.lost > depth / 8);
        let free = self.seats_taken() < (depth / (SEND_DEPTH + RECEIVE_DEPTH)).max(1);
        (free && !worn && !self.failed && site == self.site)
            .then(|| Seat { rail, _count: self.seats.clone() })
    }

    /// A buffer for one packet, without which a lane cannot exist.
    pub(super) fn packet_buffer(&mut self, need: Need) -> Result<Block> {
        self.registry
            .take(&mut self.domain, PACKET_BYTES, need)?
            .ok_or_else(|| self.registry.spent(need))
    }

    /// A block whose bytes mean nothing, for READs that matter only by their order. All share it.
    pub(crate) fn scratch(&mut self) -> Result<Block> {
        let block = self.scratch.take().map_or_else(|| self.packet_buffer(Need::Essential), Ok)?;
        Ok(self.scratch.insert(block).clone())
    }

    /// A block that the adapter and peers can write, if the budget allows.
    pub(crate) fn spare(&mut self, len: usize) -> Option<Block> {
        let fits = len <= self.domain.capabilities().max_region_bytes / 2;
        fits.then(|| self.registry.take(&mut self.domain, len, Need::Speed).ok()?)?
    }

    /// Lets the adapter and peers read a block of the context's cache, if the budget allows.
    pub(super) fn expose(&mut self, block: &Block) -> bool {
        self.registry.expose(&mut self.domain, block)
    }

    /// Whether the adapter can READ into `block`.
    pub(super) fn reach(&mut self, block: &Block) -> bool {
        self.registry.reach(&mut self.domain, block)
    }

    /// Names bytes of a block that is its own, or exposed.
    pub(crate) fn name(&self, block: &Block, offset: usize, len: usize) -> (Local, Remote) {
        self.registry.name(block, offset, len)
    }

    /// Names bytes of the user's, whose store is registered at its first use. The error says why it cannot be.
    pub(crate) fn name_in_store(
        &mut self,
        store: &Arc<Store>,
        offset: usize,
        len: usize,
    ) -> Result<Local, &str> {
        self.registry.store(&mut self.domain, store).map(|region| region.local(offset, len))
    }

    /// Takes a connected queue pair for `channel`'s remote memory.
    pub(crate) fn add_one_sided(
        &mut self,
        prepared: Prepared,
        channel: Channel,
    ) -> Result<QueueId> {
        if self.failed {
            return Err(Failure::Device.into());
        }
        let queue = self.domain.provider_mut().add(prepared)?;
        self.domain.adopt(queue, ONE_SIDED_DEPTHS);
        self.one_sided.insert(queue, channel);
        Ok(queue)
    }

    pub(crate) fn close_one_sided(&mut self, queue: QueueId) {
        self.domain.close(queue);
        self.one_sided.remove(queue);
    }

    pub(super) fn has_shared_receives(&self) -> bool {
        self.shared.is_some()
    }

    /// Sets `count` shared receives aside for one lane, and posts more if need be.
    pub(super) fn promise(&mut self, count: usize) -> Result<()> {
        while let Some(shared) = &self.shared
            && shared.buffers.len() < shared.promised + shared.unpolled + shared.lost + count
        {
            let (token, buffer) =
                (SHARED | shared.buffers.len() as u64, self.packet_buffer(Need::Essential)?);
            self.domain.post_shared_receive(self.name(&buffer, 0, PACKET_BYTES).0, token)?;
            self.shared.iter_mut().for_each(|shared| shared.buffers.push(buffer.clone()));
        }
        self.shared.iter_mut().for_each(|shared| shared.promised += count);
        Ok(())
    }

    /// Takes back a promise whose receives are posted again, or were never used.
    pub(super) fn release(&mut self, count: usize) {
        self.shared.iter_mut().for_each(|shared| shared.promised -= count);
    }

    /// Ends a queue pair that was promised `count` receives.
    pub(super) fn close(&mut self, queue: QueueId, count: usize, ending: Ending) {
        if ending.clean {
            self.domain.recycle(queue)
        } else {
            self.domain.close(queue)
        }
        self.lanes.remove(queue);
        self.release(count);
        if let Some(shared) = &mut self.shared {
            shared.unpolled += count;
            shared.lost += usize::from(!ending.quiet);
        }
    }

    /// The next event. The packet of a shared receive is copied to `packet`, and its buffer posted again.
    #[inline]
    pub(crate) fn poll(&mut self, packet: &mut [u8]) -> Result<Option<Event>> {
        let event = self.domain.poll()?;
        let Some(shared) = &mut self.shared else { return Ok(event) };
        let (token, len) = match event {
            Some(Event::Received { token, len, .. }) => (token, len.min(PACKET_BYTES)),
            Some(Event::Failed { token, .. }) if token & SHARED != 0 => (token, 0),
            Some(_) => return Ok(event),
            None => {
                shared.unpolled = 0;
                return Ok(None);
            }
        };
        let buffer = shared
            .buffers
            .get((token & !SHARED) as usize)
            .ok_or(Error::Invalid("unknown receive"))?;
        buffer.view(0, len).copy_to(&mut packet[..len]);
        self.domain.post_shared_receive(self.registry.name(buffer, 0, PACKET_BYTES).0, token)?;
        Ok(event)
    }

    pub(crate) fn trim(&mut self) {
        self.scratch.take_if(|block| block.is_unique());
        self.registry.trim(&mut self.domain);
    }

    /// The size of its cache, and of all that it has registered.
    pub(crate) fn bytes(&self) -> (usize, usize) {
        self.registry.bytes()
    }
}
