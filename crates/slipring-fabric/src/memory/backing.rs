//! What keeps the bytes of a [`Memory`] in place: our own pages, another allocator's, or a device's.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, SealFlags};
use rustix::param::page_size;

use super::mapping::{Mapping, READ_WRITE};
use super::unshared::Unshared;
use super::{Memory, check_len};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) enum Backing {
    Mapped {
        pages: Mapping,
    },
    Shared {
        /// Before the pages, so that it is dropped first.
        _unshared: Unshared,
        pages: Mapping,
    },
    Lendable {
        /// Before the pages, so that it is dropped first.
        _unshared: Option<Unshared>,
        pages: Mapping,
        file: OwnedFd,
    },
    Foreign {
        _owner: Foreign,
    },
    /// The mapping only gives the adapter an address to count from.
    DmaBuf {
        addresses: Mapping,
        file: OwnedFd,
        first_page: u64,
    },
}

/// A box that is left alone until it is dropped. Even moving a `Box` would claim its contents.
#[derive(Debug)]
pub(super) struct Foreign(*mut dyn Send);

// SAFETY: the contents are `Send`.
unsafe impl Send for Foreign {}
// SAFETY: `&Foreign` gives no access to them.
unsafe impl Sync for Foreign {}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`, and the last `Memory` over it is gone.
        crate::DeferDrops::drop_outside(unsafe { Box::from_raw(self.0) });
    }
}

impl Memory {
    /// The bytes of `owner`, which is dropped with the last clone.
    ///
    /// On older kernels, where libibverbs has to guard against `fork`, registering them hides their
    /// whole pages from a child.
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + 'static) -> Result<Self> {
        let boxed = Box::into_raw(Box::new(owner));
        let owner = Foreign(boxed);
        // SAFETY: the box is live, and this borrow is its only use until it is dropped.
        let bytes = unsafe { &mut *boxed }.as_mut();
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        check_len(len)?;
        Ok(Self { start, len, writable: true, backing: Backing::Foreign { _owner: owner }.into() })
    }

    /// Like [`from_owner`](Self::from_owner), for bytes that others may be reading. Nothing can write them through it.
    pub fn read_only(owner: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        let boxed = Box::into_raw(Box::new(owner));
        let owner = Foreign(boxed);
        // SAFETY: the box is live, and this borrow is its only use until it is dropped.
        let bytes = unsafe { &*boxed }.as_ref();
        let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len());
        check_len(len)?;
        Ok(Self { start, len, writable: false, backing: Backing::Foreign { _owner: owner }.into() })
    }

    /// Stands for `len` bytes at `offset` of a dma-buf, such as a GPU's memory. Only an adapter reaches
    /// them: the methods here act on unrelated pages.
    pub fn dma_buf(file: OwnedFd, offset: u64, len: usize) -> Result<Self> {
        check_len(len)?;
        let size =
            fs::seek(&file, fs::SeekFrom::End(0)).map_err(|e| Error::os("measure a dma-buf", e))?;
        if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            return Err(Error::Invalid("the range is outside the dma-buf"));
        }
        // An adapter needs the address and the offset to lie alike within their pages.
        let skipped = (offset % page_size() as u64) as usize;
        let addresses = Mapping::unreserved(skipped + len)?;
        let (start, first_page) =
            (addresses.start().wrapping_add(skipped), offset - skipped as u64);
        Ok(Self {
            start,
            len,
            writable: true,
            backing: Backing::DmaBuf { addresses, file, first_page }.into(),
        })
    }

    /// Has the pages of its whole mapping that are not yet in memory come from a NUMA node. Memory that another allocator
    /// or a device owns is left alone.
    #[doc(hidden)]
    pub fn prefer_node(&self, node: u32) -> Result<()> {
        match &*self.backing {
            Backing::Mapped { pages } | Backing::Lendable { pages, .. } => pages.prefer_node(node),
            Backing::Shared { .. } | Backing::Foreign { .. } | Backing::DmaBuf { .. } => Ok(()),
        }
    }

    /// The dma-buf that it stands for, and where it starts there.
    #[doc(hidden)]
    pub fn as_dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        let Backing::DmaBuf { addresses, file, first_page } = &*self.backing else { return None };
        Some((file.as_fd(), first_page + (self.start.addr() - addresses.start().addr()) as u64))
    }

    /// The bytes as a simulated adapter reaches them. For that, a dma-buf must be a memfd that cannot shrink.
    #[doc(hidden)]
    pub fn as_device_sees_it(&self) -> Result<Self> {
        let Some((file, offset)) = self.as_dma_buf() else { return Ok(self.clone()) };
        let (offset, end) = (offset as usize, offset + self.len as u64);
        let fixed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !fixed || !fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 >= end) {
            return Err(Error::Invalid("a simulated dma-buf must be a memfd that cannot shrink"));
        }
        let whole = Mapping::of_file(file, offset + self.len, READ_WRITE)?;
        Ok(Self::over(whole, offset + self.len, true).slice(offset, self.len))
    }
}
