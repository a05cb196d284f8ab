//! Owned `mmap` ranges.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;

use super::Placement;
use crate::{Error, Result, numa};

pub(super) const HUGE_PAGE: usize = 2 << 20;
pub(super) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Pages that are unmapped on drop.
#[derive(Debug)]
pub(super) struct Mapping {
    base: *mut u8,
    mapped_bytes: usize,
    /// Bytes before the usable part, for a guard page or so that it starts on a huge page.
    skipped_bytes: usize,
    /// Bytes at the end that fault when touched.
    guard_bytes: usize,
}

// SAFETY: a mapping belongs to the process, and `&Mapping` gives only its address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// These are never reserved huge pages. After `fork`, a write to one needs a second, and a process that finds none
    /// gets SIGBUS. A transparent one is split instead.
    pub(super) fn private(len: usize, placement: Placement) -> Result<Self> {
        let len = len.next_multiple_of(page_size());
        let huge = placement.wants_huge_pages(len);
        let slack = if huge { HUGE_PAGE } else { 0 };
        let mut mapping = Self::anonymous(len + slack, MapFlags::empty())?;
        if huge {
            mapping.skipped_bytes = mapping.base.addr().wrapping_neg() % HUGE_PAGE;
            mapping.prefer_huge_pages(len);
        }
        mapping.bind(placement)?;
        mapping.populate(len, Advice::LinuxPopulateWrite)?;
        Ok(mapping)
    }

    pub(super) fn guarded(len: usize) -> Result<Self> {
        let (page, len) = (page_size(), len.next_multiple_of(page_size()));
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { page };
        let mut mapping = Self::anonymous(align + len + page, MapFlags::empty())?;
        let before = align - mapping.base.addr() % align;
        mapping.skipped_bytes = before;
        mapping.guard_bytes = mapping.mapped_bytes - before - len;
        for (offset, bytes) in [(0, before), (before + len, mapping.guard_bytes)] {
            // SAFETY: the range is ours, and lies outside the part that a `Memory` reaches.
            unsafe { mm::mprotect(mapping.base.add(offset).cast(), bytes, MprotectFlags::empty()) }
                .map_err(|e| Error::os("place a guard page", e))?;
        }
        if len >= HUGE_PAGE {
            mapping.prefer_huge_pages(len);
        }
        Ok(mapping)
    }

    /// Pages that are not expected to be touched.
    pub(super) fn unreserved(len: usize) -> Result<Self> {
        Self::anonymous(len, MapFlags::NORESERVE)
    }

    fn anonymous(len: usize, flags: MapFlags) -> Result<Self> {
        // SAFETY: with no address given, the kernel picks a range that nothing uses.
        let base =
            unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE | flags) }
                .map_err(|e| Error::os("map memory", e))?;
        Ok(Self { base: base.cast(), mapped_bytes: len, skipped_bytes: 0, guard_bytes: 0 })
    }

    pub(super) fn of_file(file: BorrowedFd<'_>, len: usize, rights: ProtFlags) -> Result<Self> {
        // SAFETY: with no address given, the kernel picks a range that nothing uses.
        let base = unsafe { mm::mmap(null_mut(), len, rights, MapFlags::SHARED, file, 0) }
            .map_err(|e| Error::os("map shared memory", e))?;
        Ok(Self { base: base.cast(), mapped_bytes: len, skipped_bytes: 0, guard_bytes: 0 })
    }

    pub(super) fn usable_bytes(&self) -> usize {
        self.mapped_bytes - self.skipped_bytes
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.base.wrapping_add(self.skipped_bytes)
    }

    /// Asks for transparent huge pages. A kernel without them gives ordinary ones.
    pub(super) fn prefer_huge_pages(&self, len: usize) {
        let _ = self.advise(len, Advice::LinuxHugepage);
    }

    /// Faults the pages in now, so that the first messages do not pay for it.
    pub(super) fn populate(&self, len: usize, advice: Advice) -> Result<()> {
        match self.advise(len, advice) {
            // Kernels before 5.14 do not know the advice, and fault on first use.
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(e) => Err(Error::os("reserve memory", e)),
        }
    }

    /// Like [`populate`](Self::populate), for reserved huge pages. A cgroup or a node can refuse those after `mmap`
    /// has promised them, which is a SIGBUS. So only having faulted them in counts as success.
    pub(super) fn populate_huge(&self, advice: Advice) -> Result<()> {
        self.advise(self.mapped_bytes, advice).map_err(|e| Error::os("reserve huge pages", e))
    }

    pub(super) fn advise(&self, len: usize, advice: Advice) -> Result<(), Errno> {
        assert!(len <= self.mapped_bytes - self.skipped_bytes);
        // SAFETY: the range is ours, and no advice given in this crate changes its contents.
        unsafe { mm::madvise(self.start().cast(), len, advice) }
    }

    /// Binds the pages to the node of `placement`. Call it before they are touched.
    pub(super) fn bind(&self, placement: Placement) -> Result<()> {
        placement.numa_node.map_or(Ok(()), |node| self.prefer_node(node))
    }

    /// Has the pages that are not yet in memory come from `node`. The others stay where they are.
    pub(super) fn prefer_node(&self, node: u32) -> Result<()> {
        let len = self.usable_bytes() - self.guard_bytes;
        // SAFETY: the range is mapped, and only its address is used. Cells allow others to write it meanwhile.
        let pages = unsafe { std::slice::from_raw_parts(self.start().cast(), len) };
        numa::bind_pages(pages, node)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and the last `Memory` over it is gone.
        let _ = unsafe { mm::munmap(self.base.cast(), self.mapped_bytes) };
    }
}

impl Placement {
    pub(super) fn wants_huge_pages(self, len: usize) -> bool {
        self.huge_pages && len >= HUGE_PAGE
    }
}
