//! Memory that two processes can both write: a tenant, and the broker that registers it for the tenant.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::backing::Backing;
use super::mapping::{Mapping, READ_WRITE};
use super::{Memory, Placement, check_len, memfd};
use crate::{Error, Result};

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

impl Memory {
    /// Maps `len` bytes that can be lent to a broker. They keep a descriptor open, and a forked child shares them.
    #[doc(hidden)]
    pub fn lendable(len: usize) -> Result<Self> {
        check_len(len)?;
        let how = (MemfdFlags::empty(), SEALS);
        let (pages, file) = memfd::create_with("slipring", len, how, Placement::default())?;
        let start = pages.start();
        Ok(Self { start, len, writable: true, backing: Backing::Lendable { pages, file }.into() })
    }

    /// The file behind [`lendable`](Self::lendable) memory, and where this starts there.
    #[doc(hidden)]
    pub fn as_loan(&self) -> Option<(BorrowedFd<'_>, usize)> {
        let Backing::Lendable { pages, file } = &*self.backing else { return None };
        Some((file.as_fd(), self.start.addr() - pages.start().addr()))
    }

    /// Maps the `len` bytes at `offset` that another process has lent. A file that could fault is refused: one
    /// that can shrink, or one of huge pages, whose holes may find none left.
    #[doc(hidden)]
    pub fn borrowed(file: impl AsFd, offset: usize, len: usize) -> Result<Self> {
        check_len(len)?;
        let fixed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SEALS));
        if !fixed || !fs::fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC) {
            return Err(Error::Invalid("lent memory must be a sealed memfd of ordinary pages"));
        }
        let stat = fs::fstat(&file).map_err(|e| Error::os("examine lent memory", e))?;
        let (size, reserved) = (stat.st_size as u64, stat.st_blocks as u64 * 512);
        let Some(end) = offset.checked_add(len).filter(|&end| end as u64 <= size.min(reserved))
        else {
            return Err(Error::Invalid("lent memory is shorter than was claimed, or not reserved"));
        };
        let pages = Mapping::of_file(file.as_fd(), end, READ_WRITE)?;
        Ok(Self::over(pages, end, true).slice(offset, len))
    }
}
