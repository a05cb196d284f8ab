//! The device's side of a memory window, which either its handle or its queue pair can end.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustix::io::Errno;

use crate::sys::{self, Handle};
use crate::{Error, MemoryRegion, ProtectionDomain, Result};

const ALLOCATE: &str = "allocate a memory window";

#[derive(Debug)]
pub(crate) struct RawWindow {
    pub(crate) handle: Handle<sys::ibv_mw>,
    pub(crate) domain: ProtectionDomain,
    /// Kept after an invalidation too, since that can fail.
    pub(crate) region: Option<MemoryRegion>,
}

impl RawWindow {
    pub(crate) fn new(domain: &ProtectionDomain) -> Result<Self> {
        let device = domain.device();
        let Some(allocate) = device.ops().alloc_mw.filter(|_| device.limits().memory_windows)
        else {
            return Err(Error::os(ALLOCATE, Errno::OPNOTSUPP));
        };
        // SAFETY: the domain is live.
        let window = unsafe { allocate(domain.raw()?, sys::IBV_MW_TYPE_2) };
        let handle = Handle::new(window, ALLOCATE)?;
        Ok(Self { handle, domain: domain.clone(), region: None })
    }
}

impl Drop for RawWindow {
    fn drop(&mut self) {
        if let Some(deallocate) = self.domain.device().ops().dealloc_mw {
            let held = (self.domain.clone(), self.region.take());
            // SAFETY: the matching destructor, on the last use.
            unsafe { self.domain.device().destroy(&self.handle, deallocate, &held) };
        }
    }
}

/// A window, until it or its queue pair is dropped.
pub(crate) type SharedWindow = Mutex<Option<RawWindow>>;

pub(crate) fn lock(shared: &SharedWindow) -> MutexGuard<'_, Option<RawWindow>> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The windows of a queue pair. Some devices cannot destroy one that has a window bound.
#[derive(Debug, Default)]
pub(crate) struct Windows(Vec<Weak<SharedWindow>>);

impl Windows {
    pub(crate) fn add(&mut self, window: &Arc<SharedWindow>) {
        self.0.retain(|known| known.strong_count() > 0);
        self.0.push(Arc::downgrade(window));
    }

    pub(crate) fn deallocate(&mut self) {
        self.0.drain(..).filter_map(|window| window.upgrade()).for_each(|w| *lock(&w) = None);
    }
}
