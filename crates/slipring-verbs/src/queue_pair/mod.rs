//! Reliable connected queue pairs: making, inspecting and destroying them.
#![allow(unsafe_code)]

#[forbid(unsafe_code)]
mod connect;
mod post;

use std::ptr::null_mut;
use std::sync::Arc;

pub(crate) use connect::RETRIES;
pub use connect::UnconnectedQueuePair;
pub use post::Request;

use crate::completion::RawQueue;
use crate::in_flight::{InFlight, Kind, MAX_DEPTH};
use crate::memory::{ENTRY_BYTES, explain_memlock};
use crate::raw_window::Windows;
use crate::receive::{self, RawSharedQueue};
use crate::sys::{self, Handle};
use crate::{CompletionQueue, Depths, Error, Port, ProtectionDomain, Result, Slice, cm_id};

/// Inline data to ask for, in turn. More makes every send queue entry larger on real adapters.
const INLINE_BYTES: [u32; 3] = [128, 64, 0];

/// The ranges that a request may have. So many take as much room in a send queue entry as its inline data.
const MAX_RANGES: usize = 8;

/// The terms on which a queue pair is connected, as the device reports them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuePairStatus {
    /// The path MTU.
    pub mtu_bytes: u16,
    /// The traffic class of its packets.
    pub traffic_class: u8,
    /// Their service level.
    pub service_level: u8,
    /// Their flow label, by which switches choose among equal paths.
    pub flow_label: u32,
    /// Whether it is in the error state.
    pub failed: bool,
}

/// One end of a reliable connection.
///
/// A SEND that finds no posted receive fails at once, so count the peer's receives. Dropping the
/// queue pair abandons its work and frees its buffers.
#[derive(Debug)]
pub struct QueuePair {
    handle: Handle<sys::ibv_qp>,
    domain: ProtectionDomain,
    parents: (Arc<RawQueue>, Option<Arc<RawSharedQueue>>),
    /// Its rdma_cm connection, which must outlive it.
    pub(crate) connection: Option<cm_id::Id>,
    pub(crate) windows: Windows,
    sends: InFlight,
    receives: InFlight,
    chain: post::Chain,
    inline_bytes: usize,
    max_ranges: usize,
    max_message_bytes: usize,
}

impl QueuePair {
    /// Its completions count only once the completion queue has been told to [`watch`](Self::watch).
    pub(crate) fn create(
        domain: &ProtectionDomain,
        port: &Port,
        completions: &Arc<RawQueue>,
        depths: Depths,
        shared: Option<&Arc<RawSharedQueue>>,
    ) -> Result<Self> {
        let device = domain.device();
        device.check_same(port.device())?;
        device.check_same(completions.device())?;
        shared.map_or(Ok(()), |shared| device.check_same(shared.domain.device()))?;
        let limit = device.limits().queue_depth.min(MAX_DEPTH);
        Error::check_range("send depth", depths.send, 1..=limit)?;
        Error::check_range("receive depth", depths.receive, 0..=limit)?;

        let raw_completions = completions.handle.get()?;
        let mut init = sys::ibv_qp_init_attr {
            send_cq: raw_completions,
            recv_cq: raw_completions,
            srq: shared.map_or(Ok(null_mut()), |queue| queue.handle.get())?,
            qp_type: sys::IBV_QPT_RC,
            ..Default::default()
        };
        let mut create = |max_inline_data, ranges: usize| {
            init.cap = sys::ibv_qp_cap {
                max_send_wr: depths.send as u32,
                max_recv_wr: depths.receive.max(1) as u32,
                max_send_sge: ranges as u32,
                max_recv_sge: 1,
                max_inline_data,
            };
            // SAFETY: the domain and the queues in `init` are live, and of one device.
            let raw = unsafe { (device.verbs().ibv_create_qp)(domain.raw()?, &mut init) };
            Handle::new(raw, "create a reliable connected queue pair")
        };
        // No attribute gives the inline limit; asking for too much fails.
        let [most, less, none] = INLINE_BYTES;
        let ranges = MAX_RANGES.min(device.limits().gather_ranges);
        let handle =
            create(most, ranges).or_else(|_| create(less, ranges)).or_else(|_| create(none, 1));
        let handle = handle.map_err(|error| explain_memlock(error, depths.send * ENTRY_BYTES))?;

        Ok(Self {
            handle,
            domain: domain.clone(),
            parents: (completions.clone(), shared.cloned()),
            connection: None,
            windows: Windows::default(),
            sends: InFlight::new(Kind::Send, depths.send),
            receives: InFlight::new(Kind::Receive, depths.receive),
            chain: post::Chain::new(depths.send),
            inline_bytes: init.cap.max_inline_data as usize,
            max_ranges: ranges.min(init.cap.max_send_sge as usize).max(1),
            max_message_bytes: port.status().max_message_bytes,
        })
    }

    /// Has `completions` accept this queue pair's completions.
    pub(crate) fn watch(&self, completions: &mut CompletionQueue) {
        completions.watch(self.sends.table());
        completions
            .watch(self.parents.1.as_ref().map_or(self.receives.table(), |queue| &queue.table));
    }

    /// Returns to the state in which it was made. Its work is abandoned, and completions of that work
    /// that are still queued match nothing.
    pub(crate) fn reset(&mut self) -> Result<()> {
        let attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_RESET, ..Default::default() };
        self.modify(attr, sys::IBV_QP_STATE, "reset the queue pair")?;
        let depths = self.depths();
        drop([self.sends.close(), self.receives.close()]);
        self.sends = InFlight::new(Kind::Send, depths.send);
        self.receives = InFlight::new(Kind::Receive, depths.receive);
        self.chain = post::Chain::new(depths.send);
        Ok(())
    }

    pub(crate) fn depths(&self) -> Depths {
        Depths { send: self.sends.depth(), receive: self.receives.depth() }
    }

    /// Its number, as completions and events give it.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and its number never changes.
        unsafe { (*self.handle.fields()).qp_num }
    }

    /// Sources up to this long are sent inline, which saves the adapter a fetch.
    pub fn inline_bytes(&self) -> usize {
        self.inline_bytes
    }

    /// How many ranges a WRITE can have, and how many a READ.
    pub(crate) fn max_ranges(&self) -> (usize, usize) {
        (self.max_ranges, self.max_ranges.min(self.domain.device().limits().scatter_ranges))
    }

    /// Posts a buffer for one SEND or immediate. Fails with [`Error::Full`] if there is no room.
    pub fn post_receive(&mut self, buffer: Slice<'_>, token: u64) -> Result<()> {
        if self.has_shared_receives() {
            return Err(Error::Invalid("this queue pair takes receives from a shared queue"));
        }
        let queue = (&self.handle, self.domain.device().ops().post_recv);
        // SAFETY: the function and the record of work are this queue pair's.
        unsafe { receive::post_receive(queue, (&self.domain, &mut self.receives), buffer, token) }
    }

    /// Lets go of the regions of work whose completions have been polled. Posting does so too.
    pub fn release_finished(&mut self) {
        self.sends.release_finished();
        self.receives.release_finished();
    }

    /// Moves to the error state, which completes all its work as flushed.
    pub fn fail(&mut self) -> Result<()> {
        let attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        self.modify(attr, sys::IBV_QP_STATE, "stop the queue pair")
    }

    /// Asks the device how it is connected.
    pub fn status(&self) -> Result<QueuePairStatus> {
        let (mut attr, mut init) = (sys::ibv_qp_attr::default(), Default::default());
        let mask = (sys::IBV_QP_STATE | sys::IBV_QP_PATH_MTU | sys::IBV_QP_AV) as i32;
        let query = self.domain.device().verbs().ibv_query_qp;
        // SAFETY: the queue pair is live, and both structures are writable.
        let status = unsafe { query(self.handle.get()?, &mut attr, mask, &mut init) };
        sys::check(status, "query the queue pair")?;
        Ok(QueuePairStatus {
            mtu_bytes: crate::port::mtu_bytes(attr.path_mtu),
            traffic_class: attr.ah_attr.grh.traffic_class,
            service_level: attr.ah_attr.sl,
            flow_label: attr.ah_attr.grh.flow_label,
            failed: attr.qp_state == sys::IBV_QPS_ERR,
        })
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// Tells it from every other queue pair of this process, past or present.
    pub(crate) fn serial(&self) -> u64 {
        self.sends.table().serial
    }

    /// How many requests have ever been posted.
    pub(crate) fn posted(&self) -> u64 {
        self.sends.counts().1
    }

    /// Whether the first `count` of them are known to have completed.
    pub(crate) fn has_completed(&self, count: u64) -> bool {
        self.sends.counts().0 >= count
    }

    pub(crate) fn has_shared_receives(&self) -> bool {
        self.parents.1.is_some()
    }

    pub(crate) fn modify(
        &mut self,
        mut attr: sys::ibv_qp_attr,
        mask: u32,
        operation: &'static str,
    ) -> Result<()> {
        let modify = self.domain.device().verbs().ibv_modify_qp;
        // SAFETY: the queue pair is live, and the attributes hold no pointers.
        sys::check(unsafe { modify(self.handle.get()?, &mut attr, mask as i32) }, operation)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.windows.deallocate();
        let regions = [self.sends.close(), self.receives.close()];
        let destroy = self.domain.device().verbs().ibv_destroy_qp;
        // SAFETY: the matching destructor, on the last use. The regions go only after it.
        let Err(error) = (unsafe { self.handle.try_destroy(destroy) }) else { return };
        let (completions, held) =
            (&self.parents.0, (regions, self.domain.clone(), self.parents.1.clone()));
        if matches!(error, Error::Os { .. }) && self.domain.device().removal().has_begun() {
            completions.keep(held);
        } else {
            self.handle.leak(&error, &(held, completions.clone()));
        }
        // It must at least stop touching memory.
        let _ = self.fail();
    }
}
