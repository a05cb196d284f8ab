//! Protection domains and registered memory.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::process::{Resource, getrlimit};

use crate::sys::{self, Handle};
use crate::{Access, Device, Error, Memory, Remote, Result};

#[derive(Debug)]
struct Domain {
    handle: Handle<sys::ibv_pd>,
    device: Device,
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: the matching destructor, on the last use.
        unsafe {
            self.device.destroy(&self.handle, self.device.verbs().ibv_dealloc_pd, &self.device)
        };
    }
}

/// A trust domain: a region's key works on every queue pair of its domain. Clones share it.
#[derive(Debug, Clone)]
pub struct ProtectionDomain(Arc<Domain>);

impl ProtectionDomain {
    /// Makes an empty domain.
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = unsafe { (device.verbs().ibv_alloc_pd)(device.raw()?) };
        let handle = Handle::new(raw, "allocate a protection domain")?;
        Ok(Self(Arc::new(Domain { handle, device: device.clone() })))
    }

    /// The device that it belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Pins `memory` and lets the adapter use it. Each registration counts against the memlock
    /// limit, even of memory that is already registered.
    pub fn register(&self, memory: Memory, mut access: Access) -> Result<MemoryRegion> {
        let (start, len) = (memory.pointer_to(0, 0), memory.len());
        Error::check_range("a region's length", len, 1..=self.device().limits().region_bytes)?;
        if access.writes() && !memory.is_writable() {
            return Err(Error::Invalid("read-only memory cannot be registered for writing"));
        }
        access.set(Access::LOCAL_WRITE, access.writes());
        let (address, flags, verbs) =
            (start.addr() as u64, access_flags(access), self.device().verbs());
        let (raw, operation) = match memory.as_dma_buf() {
            Some((file, offset)) => {
                let (register, file) = (verbs.ibv_reg_dmabuf_mr, file.as_raw_fd());
                // SAFETY: the domain and the descriptor are live. A provider can copy a short answer to `address`
                // with the CPU, and `memory` keeps writable pages there.
                let raw =
                    unsafe { register(self.raw()?, offset, len, address, file, flags as i32) };
                (raw, "register a dma-buf")
            }
            None => {
                // SAFETY: the pages stay mapped until deregistration, since the region holds `memory`.
                // An adapter may write them at will, because `Memory` lends no references.
                let raw = unsafe {
                    (verbs.ibv_reg_mr_iova2)(self.raw()?, start.cast(), len, address, flags)
                };
                (raw, "register memory")
            }
        };
        let handle = Handle::new(raw, operation).map_err(|e| explain_memlock(e, len))?;
        // SAFETY: the region was just made, and its keys never change.
        let (local_key, key) = unsafe { ((*raw).lkey, (*raw).rkey) };
        let (held, remote) = ((memory, self.clone()), Remote { key, address });
        let handle = Mutex::new(Some(handle));
        Ok(MemoryRegion(Arc::new(Region { handle, held, access, local_key, remote })))
    }

    pub(crate) fn raw(&self) -> Result<*mut sys::ibv_pd> {
        self.0.handle.get()
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

pub(crate) fn access_flags(access: Access) -> u32 {
    let flags = [
        (Access::LOCAL_WRITE, sys::IBV_ACCESS_LOCAL_WRITE),
        (Access::REMOTE_WRITE, sys::IBV_ACCESS_REMOTE_WRITE),
        (Access::REMOTE_READ, sys::IBV_ACCESS_REMOTE_READ),
        (Access::REMOTE_ATOMIC, sys::IBV_ACCESS_REMOTE_ATOMIC),
        (Access::BIND, sys::IBV_ACCESS_MW_BIND),
        (Access::RELAXED_ORDER, sys::IBV_ACCESS_RELAXED_ORDERING),
    ];
    flags.into_iter().filter(|&(right, _)| access.contains(right)).map(|(_, flag)| flag).sum()
}

/// The least that an adapter pins for an entry of a queue.
pub(crate) const ENTRY_BYTES: usize = 64;

/// The kernel answers ENOMEM over the memlock limit, and EPERM when the limit is zero.
pub(crate) fn explain_memlock(error: Error, len: usize) -> Error {
    let Error::Os { cause, .. } = &error else { return error };
    match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => {
            let need = len.next_multiple_of(rustix::param::page_size()) as u64;
            Error::MemoryLock { need, limit }
        }
        _ => error,
    }
}

#[derive(Debug)]
struct Region {
    /// `None` once its keys have been revoked.
    handle: Mutex<Option<Handle<sys::ibv_mr>>>,
    held: (Memory, ProtectionDomain),
    access: Access,
    local_key: u32,
    remote: Remote,
}

impl Region {
    fn handle(&self) -> MutexGuard<'_, Option<Handle<sys::ibv_mr>>> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn revoke(&self) -> bool {
        let device = self.held.1.device();
        // SAFETY: the matching destructor, and the handle is taken.
        self.handle().take().is_none_or(|handle| unsafe {
            device.destroy(&handle, device.verbs().ibv_dereg_mr, &self.held)
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// Registered memory. Clones share it.
///
/// It is deregistered when the last clone, request and window have let go.
#[derive(Debug, Clone)]
pub struct MemoryRegion(Arc<Region>);

impl MemoryRegion {
    /// The memory itself.
    pub fn memory(&self) -> &Memory {
        &self.0.held.0
    }

    /// Its first byte, as a peer addresses it.
    pub fn remote(&self) -> Remote {
        self.0.remote
    }

    /// Names `len` bytes at `offset` for a request. Posting checks the range.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Slice<'_> {
        Slice { region: self, offset, len }
    }

    /// Whether another clone, a request or a window holds it.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Deregisters now, and returns memory that no peer can reach through this region.
    ///
    /// Fails with [`Error::RegionBusy`] while a clone, a request or a window holds it, and then only drops
    /// this clone.
    pub fn deregister(self) -> Result<Memory> {
        let region = Arc::into_inner(self.0).ok_or(Error::RegionBusy)?;
        region.held.1.raw()?;
        if region.revoke() { Ok(region.held.0.clone()) } else { Err(crate::Failure::Device.into()) }
    }

    /// Revokes its keys even while receives hold it. They keep the memory mapped, and fail if they are used.
    pub(crate) fn revoke(self) {
        self.0.revoke();
    }

    pub(crate) fn raw(&self) -> Result<*mut sys::ibv_mr> {
        self.0.handle().as_ref().ok_or(Error::Invalid("the region is not registered"))?.get()
    }
}

/// Bytes in a registered region.
#[derive(Debug, Clone, Copy)]
pub struct Slice<'a> {
    pub(crate) region: &'a MemoryRegion,
    offset: usize,
    pub(crate) len: usize,
}

impl Slice<'_> {
    /// Checks the domain, rights and range, and returns the first byte's address.
    ///
    /// The adapter checks too, but inline data is copied by the CPU, which does not.
    #[inline]
    pub(crate) fn address(self, domain: &ProtectionDomain, need: Access) -> Result<u64> {
        let region = &self.region.0;
        if !region.held.1.is(domain) {
            Err(Error::Invalid("the region belongs to another protection domain"))
        } else if !region.access.contains(need) {
            Err(Error::Invalid("the region was registered without the access that this needs"))
        } else if !region.held.0.contains(self.offset, self.len) {
            Err(Error::Invalid("the local range is outside its region"))
        } else {
            Ok(region.remote.at(self.offset).address)
        }
    }

    #[inline]
    pub(crate) fn to_sge(self, domain: &ProtectionDomain, need: Access) -> Result<sys::ibv_sge> {
        let addr = self.address(domain, need)?;
        Error::check_range("a request's length", self.len, 0..=u32::MAX as usize)?;
        Ok(sys::ibv_sge { addr, length: self.len as u32, lkey: self.region.0.local_key })
    }
}
