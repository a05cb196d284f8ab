//! Memory that a tenant lends to the broker that registers it.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::ProtFlags;

use super::backing::Backing;
use super::mapping::{Mapping, READ_WRITE};
use super::unshared::{InChild, Unshared};
use super::{Memory, Placement, check_len, memfd};
use crate::{Error, Result};

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

impl Memory {
    /// Maps `len` bytes that can be lent to a broker, which can write them. So no slice may be made of them. They keep
    /// a descriptor open.
    #[doc(hidden)]
    pub fn lendable(len: usize) -> Result<Self> {
        Self::lendable_with(len, SEALS)
    }

    /// Like [`lendable`](Self::lendable), for bytes that are used as slices. No other process can write them: they
    /// are sealed against the broker, and a forked child gets a copy.
    #[doc(hidden)]
    pub fn lendable_read_only(len: usize) -> Result<Self> {
        Self::lendable_with(len, SEALS | SealFlags::FUTURE_WRITE)
    }

    fn lendable_with(len: usize, seals: SealFlags) -> Result<Self> {
        check_len(len)?;
        let how = (MemfdFlags::empty(), seals);
        let (pages, file) = memfd::create_with("slipring", len, how, Placement::default())?;
        let start = pages.start();
        let _unshared = seals
            .contains(SealFlags::FUTURE_WRITE)
            .then(|| Unshared::new(&pages, len, InChild::Copy));
        Ok(Self {
            start,
            len,
            writable: true,
            backing: Backing::Lendable { _unshared, pages, file }.into(),
        })
    }

    /// The file behind [`lendable`](Self::lendable) memory, and where this starts there.
    #[doc(hidden)]
    pub fn as_loan(&self) -> Option<(BorrowedFd<'_>, usize)> {
        let Backing::Lendable { pages, file, .. } = &*self.backing else { return None };
        Some((file.as_fd(), self.start.addr() - pages.start().addr()))
    }

    /// Maps the `len` bytes at `offset` that another process has lent, for writing unless they are sealed against
    /// that. A file that could fault is refused: one that can shrink, or one of huge pages, whose holes may find none left.
    #[doc(hidden)]
    pub fn borrowed(file: impl AsFd, offset: usize, len: usize) -> Result<Self> {
        check_len(len)?;
        let seals = fs::fcntl_get_seals(&file).unwrap_or(SealFlags::empty());
        if !seals.contains(SEALS)
            || !fs::fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
        {
            return Err(Error::Invalid("lent memory must be a sealed memfd of ordinary pages"));
        }
        let stat = fs::fstat(&file).map_err(|e| Error::os("examine lent memory", e))?;
        let (size, reserved) = (stat.st_size as u64, stat.st_blocks as u64 * 512);
        let Some(end) = offset.checked_add(len).filter(|&end| end as u64 <= size.min(reserved))
        else {
            return Err(Error::Invalid("lent memory is shorter than was claimed, or not reserved"));
        };
        let writable = !seals.intersects(SealFlags::FUTURE_WRITE | SealFlags::WRITE);
        let pages = Mapping::of_file(
            file.as_fd(),
            end,
            if writable { READ_WRITE } else { ProtFlags::READ },
        )?;
        Ok(Self::over(pages, end, writable).slice(offset, len))
    }
}
