//! Type 2 memory windows: keys that can be given and taken back without a system call.
#![allow(unsafe_code)]

use crate::memory::access_flags;
use crate::sys::{self, Handle};
use crate::{Access, Error, MemoryRegion, ProtectionDomain, QueuePair, Remote, Result, Slice};

/// A revocable key to part of a region, valid on the queue pair that bound it.
///
/// Its keys repeat after 256 binds.
#[derive(Debug)]
pub struct MemoryWindow {
    handle: Handle<sys::ibv_mw>,
    domain: ProtectionDomain,
    key: u32,
    bound_to: Option<MemoryRegion>,
}

impl MemoryWindow {
    /// Makes an unbound window.
    pub fn new(domain: &ProtectionDomain) -> Result<Self> {
        let device = domain.device();
        let Some(allocate) = device.ops().alloc_mw.filter(|_| device.limits().memory_windows)
        else {
            return Err(Error::Unavailable(format!("{} has no memory windows", device.name())));
        };
        // SAFETY: the domain is live.
        let raw = unsafe { allocate(domain.raw()?, sys::IBV_MW_TYPE_2) };
        let handle = Handle::new(raw, "allocate a memory window")?;
        // SAFETY: the window was just made.
        Ok(Self { handle, domain: domain.clone(), key: unsafe { (*raw).rkey }, bound_to: None })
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
        if self.bound_to.is_some() {
            return Err(Error::Invalid("the window must be invalidated before it is bound again"));
        }
        let writes = if access.writes() { Access::LOCAL_WRITE } else { Access::empty() };
        let address = slice.address(&self.domain, Access::BIND | writes)?;
        // Only the low byte of a key is ours to choose.
        let key = (self.key & !0xff) | (self.key.wrapping_add(1) & 0xff);
        let remote = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let mut request = sys::ibv_send_wr { opcode: sys::IBV_WR_BIND_MW, ..Default::default() };
        request.__bindgen_anon_2.bind_mw = sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
            mw: self.handle.get()?,
            rkey: key,
            bind_info: sys::ibv_mw_bind_info {
                mr: slice.region.raw()?,
                addr: address,
                length: slice.len as u64,
                mw_access_flags: access_flags(access & remote),
            },
        };
        // SAFETY: the window and the region are live during the call, which copies their keys.
        unsafe { queue.post_local(&self.domain, request, slice.region, token) }?;
        // SAFETY: the window is live and exclusively ours. The next bind reads its current key
        // from here, and for type 2 it is the caller who must keep that up to date.
        unsafe { (*self.handle.get()?).rkey = key };
        self.key = key;
        self.bound_to = Some(slice.region.clone());
        Ok(Remote { key, address })
    }

    /// Posts a signaled request that revokes the key. Once it completes, a late access fails and
    /// breaks the queue pair that it arrives on.
    pub fn invalidate(&mut self, queue: &mut QueuePair, token: u64) -> Result<()> {
        let region = self.bound_to.as_ref().ok_or(Error::Invalid("the window is not bound"))?;
        let mut request = sys::ibv_send_wr { opcode: sys::IBV_WR_LOCAL_INV, ..Default::default() };
        request.__bindgen_anon_1.invalidate_rkey = self.key;
        // SAFETY: the request holds no pointer.
        unsafe { queue.post_local(&self.domain, request, region, token) }?;
        self.bound_to = None;
        Ok(())
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        if let Some(deallocate) = self.domain.device().ops().dealloc_mw {
            // SAFETY: the matching destructor, on the last use.
            unsafe {
                self.handle.destroy(deallocate, &(self.domain.clone(), self.bound_to.take()))
            };
        }
    }
}
