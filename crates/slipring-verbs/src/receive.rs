//! Posting receives, to a queue pair or to a queue that several share.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use crate::in_flight::{InFlight, Kind, MAX_DEPTH, SlotTable};
use crate::memory::{ENTRY_BYTES, explain_memlock};
use crate::sys::{self, Handle};
use crate::{Access, Device, Error, Failure, MemoryRegion, ProtectionDomain, Result, Slice};

type Post<Q> =
    unsafe extern "C" fn(*mut Q, *mut sys::ibv_recv_wr, *mut *mut sys::ibv_recv_wr) -> c_int;

/// Posts one receive to `queue`.
///
/// # Safety
/// `post` must be the queue's own function, and `in_flight` its own record of work.
pub(crate) unsafe fn post_receive<Q>(
    (queue, post): (&Handle<Q>, Option<Post<Q>>),
    (domain, in_flight): (&ProtectionDomain, &mut InFlight),
    buffer: Slice<'_>,
    token: u64,
) -> Result<()> {
    let (queue, post) = (queue.get()?, post.ok_or(Failure::Device)?);
    let mut sge = buffer.to_sge(domain, Access::LOCAL_WRITE)?;
    if sge.length == 0 && domain.device().limits().iwarp {
        return Err(Error::Invalid("a receive needs a buffer on iWARP"));
    } else if buffer.region.memory().as_dma_buf().is_some() {
        // mlx5 delivers a short SEND by the CPU, which cannot reach the device's memory.
        return Err(Error::Invalid("a receive cannot land in a dma-buf"));
    }
    let wr_id = in_flight.begin(token, Some(buffer.region)).ok_or(Error::Full)?;
    // Some adapters read a length of zero as 2 GiB.
    let num_sge = (sge.length > 0).into();
    let mut request = sys::ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut sge, num_sge };
    slipring_fabric::before_posting();
    // SAFETY: the queue is live, the range was checked, and `in_flight` holds its region (rule 2).
    let status = unsafe { post(queue, &mut request, &mut null_mut()) };
    sys::check(status, "post a receive").inspect_err(|_| in_flight.cancel_last())
}

#[derive(Debug)]
pub(crate) struct RawSharedQueue {
    pub(crate) handle: Handle<sys::ibv_srq>,
    pub(crate) domain: ProtectionDomain,
    pub(crate) table: Arc<SlotTable>,
    /// What was still posted when the user's handle went; queue pairs may go on filling it.
    orphans: OnceLock<Vec<MemoryRegion>>,
}

impl Drop for RawSharedQueue {
    fn drop(&mut self) {
        let (device, held) = (self.domain.device(), (self.domain.clone(), self.orphans.take()));
        // SAFETY: the matching destructor, on the last use.
        unsafe { device.destroy(&self.handle, device.verbs().ibv_destroy_srq, &held) };
    }
}

/// Receives that many queue pairs draw from. Each completes on its queue pair's completion queue.
///
/// Before dropping one of those queue pairs, [`fail`](crate::QueuePair::fail) it, await
/// [`LastReceiveReached`](crate::AsyncEvent::LastReceiveReached) and poll. Otherwise a receive that
/// it had taken may never complete.
#[derive(Debug)]
pub struct SharedReceiveQueue {
    raw: Arc<RawSharedQueue>,
    in_flight: InFlight,
}

impl SharedReceiveQueue {
    /// Makes a queue for `depth` receives.
    pub fn new(domain: &ProtectionDomain, depth: usize) -> Result<Self> {
        Self::check_depth(domain.device(), depth)?;
        let attr = sys::ibv_srq_attr { max_wr: depth as u32, max_sge: 1, srq_limit: 0 };
        let mut init = sys::ibv_srq_init_attr { srq_context: null_mut(), attr };
        // SAFETY: the domain is live, and `init` is filled in.
        let raw = unsafe { (domain.device().verbs().ibv_create_srq)(domain.raw()?, &mut init) };
        let handle = Handle::new(raw, "create a shared receive queue")
            .map_err(|error| explain_memlock(error, depth * ENTRY_BYTES))?;
        let in_flight = InFlight::new(Kind::SharedReceive, depth);
        let (domain, table) = (domain.clone(), in_flight.table().clone());
        let raw = RawSharedQueue { handle, domain, table, orphans: OnceLock::new() };
        Ok(Self { raw: Arc::new(raw), in_flight })
    }

    pub(crate) fn check_depth(device: &Device, depth: usize) -> Result<()> {
        let limit = device.limits().shared_receive_depth.min(MAX_DEPTH);
        Error::check_range("shared receive depth", depth, 1..=limit)
    }

    /// Posts a buffer for one SEND or immediate. Fails with [`Error::Full`] if there is no room.
    pub fn post_receive(&mut self, buffer: Slice<'_>, token: u64) -> Result<()> {
        let RawSharedQueue { handle, domain, .. } = &*self.raw;
        let post = domain.device().ops().post_srq_recv;
        // SAFETY: the function and the record of work are this queue's.
        unsafe { post_receive((handle, post), (domain, &mut self.in_flight), buffer, token) }
    }

    /// Asks for one [`SharedReceiveQueueLow`](crate::AsyncEvent::SharedReceiveQueueLow) when fewer
    /// than `count` receives remain.
    pub fn warn_below(&self, count: usize) -> Result<()> {
        Error::check_range("shared receive limit", count, 1..=self.in_flight.depth())?;
        let mut attr = sys::ibv_srq_attr { srq_limit: count as u32, ..Default::default() };
        let modify = self.raw.domain.device().verbs().ibv_modify_srq;
        // SAFETY: the queue is live, and the mask names only the field that is filled in.
        let status =
            unsafe { modify(self.raw.handle.get()?, &mut attr, sys::IBV_SRQ_LIMIT as i32) };
        sys::check(status, "set the shared receive limit")
    }

    /// Lets go of the regions of receives whose completions have been polled.
    pub fn release_finished(&mut self) {
        self.in_flight.release_finished();
    }

    pub(crate) fn raw(&self) -> &Arc<RawSharedQueue> {
        &self.raw
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        self.raw.orphans.get_or_init(|| self.in_flight.close());
    }
}
