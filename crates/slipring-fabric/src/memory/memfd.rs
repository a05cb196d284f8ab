//! Sealed, anonymous files: memory that one process writes and another reads.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{Advice, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::Placement;
use super::mapping::{HUGE_PAGE, Mapping, READ_WRITE};
use crate::{Error, Result};

/// The size is fixed, no holes can be punched, and only existing mappings can write.
const SEALS: SealFlags =
    SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::FUTURE_WRITE).union(SealFlags::SEAL);

pub(super) fn create(name: &str, len: usize, placement: Placement) -> Result<(Mapping, OwnedFd)> {
    if placement.wants_huge_pages(len) {
        let flags = MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
        if let Ok(made) =
            create_with(name, len.next_multiple_of(HUGE_PAGE), (flags, SEALS), placement)
        {
            return Ok(made);
        }
    }
    create_with(name, len, (MemfdFlags::empty(), SEALS), placement)
}

pub(super) fn create_with(
    name: &str,
    len: usize,
    (flags, seals): (MemfdFlags, SealFlags),
    placement: Placement,
) -> Result<(Mapping, OwnedFd)> {
    let (mapping, file) = map_new_file(name, len, flags)?;
    mapping.bind(placement)?;
    if placement.wants_huge_pages(len) {
        mapping.prefer_huge_pages(len);
    }
    if flags.contains(MemfdFlags::HUGETLB) {
        mapping.populate_huge(Advice::LinuxPopulateWrite)?;
    } else {
        mapping.populate(len, Advice::LinuxPopulateWrite)?;
    }
    reserve(&file, len)?;
    Ok((mapping, seal(file, seals)?))
}

/// Like [`create`], with only the first page in memory.
pub(super) fn create_sparse(name: &str, len: usize) -> Result<(Mapping, OwnedFd)> {
    let (mapping, file) = map_new_file(name, len, MemfdFlags::empty())?;
    // A kernel that lacks this advice could not fill the rest later but by faults, which can be fatal.
    if mapping.advise(1, Advice::LinuxPopulateWrite).is_err() {
        reserve(&file, len)?;
    }
    Ok((mapping, seal(file, SEALS)?))
}

fn map_new_file(name: &str, len: usize, flags: MemfdFlags) -> Result<(Mapping, OwnedFd)> {
    check_file_size_limit(len)?;
    let file = fs::memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(|e| Error::os("create shared memory", e))?;
    fs::ftruncate(&file, len as u64).map_err(|e| Error::os("reserve shared memory", e))?;
    Ok((Mapping::of_file(file.as_fd(), len, READ_WRITE)?, file))
}

/// On any kernel, a full backing store is an error here and not a SIGBUS later.
fn reserve(file: &OwnedFd, len: usize) -> Result<()> {
    retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), 0, len as u64))
        .map_err(|e| Error::os("reserve shared memory", e))
}

fn seal(file: OwnedFd, seals: SealFlags) -> Result<OwnedFd> {
    fs::fcntl_add_seals(&file, seals).map_err(|e| Error::os("seal shared memory", e))?;
    Ok(file)
}

/// The limit binds a memfd as it does any file, and the kernel answers a breach with a fatal SIGXFSZ.
fn check_file_size_limit(len: usize) -> Result<()> {
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        let operation =
            "fit shared memory in the file size limit (RLIMIT_FSIZE, `ulimit -f`, LimitFSIZE)";
        return Err(Error::os(operation, Errno::FBIG));
    }
    Ok(())
}

pub(super) fn attach(file: BorrowedFd<'_>, len: usize) -> Result<Mapping> {
    if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS)) {
        return Err(Error::Invalid("the peer's shared memory is not a sealed memfd"));
    }
    let stat = fs::fstat(file).map_err(|e| Error::os("examine shared memory", e))?;
    if u64::try_from(stat.st_size).is_ok_and(|size| size < len as u64) {
        return Err(Error::Invalid("the peer's shared memory is shorter than it claimed"));
    }
    // With transparent huge pages the block size of such a file is one of those, which is 512 MiB where pages have
    // 64 KiB. A mapping of that length would reach past the file's end, and could not be populated.
    if fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC) {
        return Mapping::of_file(file, len, ProtFlags::READ);
    }
    // A mapping of reserved huge pages can only be undone in whole ones.
    let mapped_bytes = len.next_multiple_of(usize::try_from(stat.st_blksize).unwrap_or(1).max(1));
    let mapping = Mapping::of_file(file, mapped_bytes, ProtFlags::READ)?;
    // The file's count of blocks does not show where its holes are, so they are filled now. The seals allow no new ones.
    mapping.populate_huge(Advice::LinuxPopulateRead)?;
    Ok(mapping)
}
