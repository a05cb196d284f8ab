//! Type 2 memory windows: keys that can be given and taken back without a system call.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use crate::memory::access_flags;
use crate::raw_window::{RawWindow, SharedWindow, lock};
use crate::sys;
use crate::{Access, Error, QueuePair, Remote, Result, Slice};

/// A revocable key to part of a region, for the peer of one queue pair.
///
/// It holds its latest region until it is bound again or dropped. Its keys repeat after 256 binds.
#[derive(Debug)]
pub struct MemoryWindow {
    raw: Arc<SharedWindow>,
    queue_serial: u64,
    key: u32,
    bound: bool,
}

impl MemoryWindow {
    /// Makes an unbound window for `queue`. It ends when that does.
    pub fn new(queue: &mut QueuePair) -> Result<Self> {
        let window = RawWindow::new(queue.domain())?;
        // SAFETY: the window was just made.
        let key = unsafe { (*window.handle.fields()).rkey };
        let raw = Arc::new(Mutex::new(Some(window)));
        queue.windows.add(&raw);
        Ok(Self { raw, queue_serial: queue.serial(), key, bound: false })
    }

    /// Posts a signaled request that opens `slice`, whose region needs [`Access::BIND`], to the peer.
    ///
    /// The returned place works once the request completes.
    pub fn bind(
        &mut self,
        queue: &mut QueuePair,
        slice: Slice<'_>,
        access: Access,
        token: u64,
    ) -> Result<Remote> {
        let mut guard = lock(&self.raw);
        let raw = guard.as_mut().filter(|_| queue.serial() == self.queue_serial).ok_or(FOREIGN)?;
        if self.bound {
            return Err(Error::Invalid("the window must be invalidated before it is bound again"));
        }
        let writes = if access.writes() { Access::LOCAL_WRITE } else { Access::empty() };
        let address = slice.address(&raw.domain, Access::BIND | writes)?;
        // Only the low byte of a key is ours to choose.
        let key = (self.key & !0xff) | (self.key.wrapping_add(1) & 0xff);
        let remote = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let mut request = sys::ibv_send_wr { opcode: sys::IBV_WR_BIND_MW, ..Default::default() };
        let window = raw.handle.get()?;
        request.__bindgen_anon_2.bind_mw = sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
            mw: window,
            rkey: key,
            bind_info: sys::ibv_mw_bind_info {
                mr: slice.region.raw()?,
                addr: address,
                length: slice.len as u64,
                mw_access_flags: access_flags(access & remote),
            },
        };
        // SAFETY: the window and the region are live and of this queue pair's domain, and the lock
        // makes the window ours. The next bind reads its current key from the structure, which for
        // type 2 the caller must keep up to date.
        unsafe {
            queue.post_local(request, Some(slice.region), token)?;
            (*window).rkey = key;
        }
        (self.key, self.bound, raw.region) = (key, true, Some(slice.region.clone()));
        Ok(Remote { key, address })
    }

    /// Posts a signaled request that revokes the key. Once it completes, a late access fails and
    /// breaks the queue pair.
    pub fn invalidate(&mut self, queue: &mut QueuePair, token: u64) -> Result<()> {
        let guard = lock(&self.raw);
        let raw = guard.as_ref().filter(|_| queue.serial() == self.queue_serial).ok_or(FOREIGN)?;
        if !self.bound {
            return Err(Error::Invalid("the window is not bound"));
        }
        let mut request = sys::ibv_send_wr { opcode: sys::IBV_WR_LOCAL_INV, ..Default::default() };
        request.__bindgen_anon_1.invalidate_rkey = self.key;
        // SAFETY: the request holds no pointer.
        unsafe { queue.post_local(request, raw.region.as_ref(), token) }?;
        self.bound = false;
        Ok(())
    }
}

const FOREIGN: Error = Error::Invalid("the window belongs to another queue pair");

/// The windows that a provider has made for one queue pair.
#[derive(Debug, Default)]
pub(crate) struct WindowCache {
    bound: BTreeMap<u32, MemoryWindow>,
    /// Oldest first, each with the number of requests that must have completed before it is idle.
    spare: VecDeque<(u64, MemoryWindow)>,
}

impl WindowCache {
    pub(crate) fn bind(
        &mut self,
        queue: &mut QueuePair,
        (slice, access): (Slice<'_>, Access),
        token: u64,
    ) -> Result<Remote> {
        let spare = self.spare.pop_front_if(|(unbound_by, _)| queue.has_completed(*unbound_by));
        let mut window = spare.map_or_else(|| MemoryWindow::new(queue), |spare| Ok(spare.1))?;
        let remote = window.bind(queue, slice, access, token)?;
        self.bound.insert(remote.key, window);
        Ok(remote)
    }

    pub(crate) fn unbind(&mut self, queue: &mut QueuePair, key: u32, token: u64) -> Result<()> {
        self.bound
            .get_mut(&key)
            .ok_or(Error::Invalid("no window has that key"))?
            .invalidate(queue, token)?;
        self.spare.extend(self.bound.remove(&key).map(|window| (queue.posted(), window)));
        Ok(())
    }

    /// Frees the idle windows, which still hold their last regions.
    pub(crate) fn trim(&mut self, queue: &QueuePair) {
        self.spare.retain(|(unbound_by, _)| !queue.has_completed(*unbound_by));
    }
}
