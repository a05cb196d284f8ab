//! Memory that adapters and peers can reach.
//!
//! The safety comments cite these rules:
//!
//! 1. A `Memory` keeps its bytes mapped, and nothing else in the process uses them.
//! 2. Safe code gets no reference to them. Bytes go through [`raw`], and words through atomics.
#![allow(unsafe_code)]

mod backing;
#[forbid(unsafe_code)]
mod lending;
mod mapping;
#[forbid(unsafe_code)]
mod memfd;
#[forbid(unsafe_code)]
mod ordering;
mod raw;
mod socket;
mod unshared;
mod view;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{self, AtomicU64};

use backing::Backing;
use mapping::Mapping;
#[doc(hidden)]
pub use raw::{before_posting, prefetch};
use rustix::mm::Advice;
use unshared::{InChild, Unshared};
pub use view::View;

use crate::{Error, Result};

/// The distance that keeps two writers out of each other's way.
///
/// That is two 64-byte lines, since x86 fetches lines in pairs and some aarch64 lines are this long.
pub const CACHE_LINE: usize = 128;

/// Where the pages of a [`Memory`] come from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Placement {
    /// For 2 MiB or more, try transparent huge pages, and for shared memory reserved ones before those.
    pub huge_pages: bool,
    /// Bind the pages to this node. See [`numa`](crate::numa).
    pub numa_node: Option<u32>,
}

/// Bytes that an adapter may use. Those that it maps itself are whole, zeroed pages, apart from the heap.
/// Clones share them.
///
/// Methods that take an offset panic when it is out of bounds, as slices do, and those that write
/// panic on memory from [`attach`](Self::attach) or [`read_only`](Self::read_only).
///
/// ```
/// let memory = slipring_fabric::Memory::new(4096)?;
/// memory.write(8, b"ring");
/// assert_eq!(memory.view(8, 4).to_vec(), b"ring");
/// # Ok::<(), slipring_fabric::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Memory {
    // Copied from the mapping, to spare every access a load.
    start: *mut u8,
    len: usize,
    writable: bool,
    backing: Arc<Backing>,
}

// SAFETY: rule 1 holds on any thread, and by rule 2 a race only mixes bytes, on the assumption that
// `raw` states.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// How much of sparse memory is there from the start. No system has smaller pages, so both ends can count on it.
    #[doc(hidden)]
    pub const SPARSE_BYTES: usize = 4096;

    /// Maps `len` private bytes.
    pub fn new(len: usize) -> Result<Self> {
        Self::placed(len, Placement::default())
    }

    /// Maps `len` private bytes as `placement` asks.
    #[doc(hidden)]
    pub fn placed(len: usize, placement: Placement) -> Result<Self> {
        check_len(len)?;
        Ok(Self::over(Mapping::private(len, placement)?, len, true))
    }

    /// Maps `len` private bytes between two pages that fault when touched, so that an overrun shows.
    /// A page costs nothing until it is used or registered.
    #[doc(hidden)]
    pub fn guarded(len: usize) -> Result<Self> {
        check_len(len)?;
        Ok(Self::over(Mapping::guarded(len)?, len, true))
    }

    /// Maps `len` bytes, and returns a descriptor with which another process can read them.
    ///
    /// The memory has no name and is reserved in full. Only this mapping can ever write it: a forked child
    /// finds private zeroes there.
    pub fn shared(len: usize, placement: Placement) -> Result<(Self, OwnedFd)> {
        Self::shared_as("slipring", len, placement)
    }

    /// Like [`shared`](Self::shared), for a descriptor that `/proc` shows as `memfd:NAME`.
    #[doc(hidden)]
    pub fn shared_as(name: &str, len: usize, placement: Placement) -> Result<(Self, OwnedFd)> {
        check_len(len)?;
        memfd::create(name, len, placement)
            .map(|(pages, file)| (Self::over_own_file(pages, len), file))
    }

    /// Like [`shared`](Self::shared), but beyond [`SPARSE_BYTES`](Self::SPARSE_BYTES) it takes no memory, and should not be
    /// touched, before [`fill_holes`](Self::fill_holes).
    #[doc(hidden)]
    pub fn shared_sparse(len: usize) -> Result<(Self, OwnedFd)> {
        check_len(len)?;
        memfd::create_sparse("slipring", len)
            .map(|(pages, file)| (Self::over_own_file(pages, len), file))
    }

    fn over_own_file(pages: Mapping, len: usize) -> Self {
        let (start, _unshared) =
            (pages.start(), Unshared::new(&pages, pages.usable_bytes(), InChild::Zeroes));
        Self { start, len, writable: true, backing: Backing::Shared { _unshared, pages }.into() }
    }

    /// Like [`attach`](Self::attach), for memory from [`shared_sparse`](Self::shared_sparse).
    #[doc(hidden)]
    pub fn attach_sparse(file: impl AsFd, len: usize) -> Result<Self> {
        check_len(len)?;
        let mapping = memfd::attach(file.as_fd(), len)?;
        mapping.populate(1, Advice::LinuxPopulateRead)?;
        Ok(Self::over(mapping, len, false))
    }

    /// Gets the rest of sparse memory. A host that has none left is an error here, and not a SIGBUS later.
    #[doc(hidden)]
    pub fn fill_holes(&self) -> Result<()> {
        let advice =
            if self.writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        match &*self.backing {
            Backing::Shared { pages, .. } | Backing::Mapped { pages } => {
                pages.populate(pages.usable_bytes(), advice)
            }
            _ => Ok(()),
        }
    }

    /// Maps, read-only, the first `len` bytes that another process made with
    /// [`shared`](Self::shared). A file that could shrink under the mapping is refused.
    pub fn attach(file: impl AsFd, len: usize) -> Result<Self> {
        check_len(len)?;
        let mapping = memfd::attach(file.as_fd(), len)?;
        mapping.populate(len, Advice::LinuxPopulateRead)?;
        Ok(Self::over(mapping, len, false))
    }

    /// Like [`attach`](Self::attach), but each page is mapped only when it is first read. A sparse file
    /// is refused, since reading its holes would fill them at our cost.
    #[doc(hidden)]
    pub fn attach_lazily(file: impl AsFd, len: usize) -> Result<Self> {
        check_len(len)?;
        if !rustix::fs::fstat(&file).is_ok_and(|stat| stat.st_blocks as u64 >= len as u64 / 512) {
            return Err(Error::Invalid("the peer's shared memory is not reserved"));
        }
        Ok(Self::over(memfd::attach(file.as_fd(), len)?, len, false))
    }

    /// Whether no clone or part of it exists. All that those did is then complete.
    #[doc(hidden)]
    pub fn is_unique(&self) -> bool {
        let is_unique = Arc::strong_count(&self.backing) == 1;
        atomic::fence(atomic::Ordering::Acquire);
        is_unique
    }

    fn over(mapping: Mapping, len: usize, writable: bool) -> Self {
        Self {
            start: mapping.start(),
            len,
            writable,
            backing: Backing::Mapped { pages: mapping }.into(),
        }
    }

    /// The `len` bytes at `offset`, of which there must be some. They keep all the rest alive.
    #[must_use]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        assert!(len > 0, "memory cannot be empty");
        Self { start: self.pointer_to(offset, len), len, ..self.clone() }
    }

    /// The number of bytes, which is never zero.
    #[inline]
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether this process may write it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether `len` bytes at `offset` lie inside.
    #[inline]
    pub fn contains(&self, offset: usize, len: usize) -> bool {
        offset <= self.len && len <= self.len - offset
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    pub fn pointer_to(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(self.contains(offset, len), "range out of bounds");
        self.start.wrapping_add(offset)
    }

    /// The `len` bytes at `offset`, for reading.
    #[inline]
    pub fn view(&self, offset: usize, len: usize) -> View<'_> {
        View::of(self, offset, len)
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: a slice is readable, and `writable_at` checks the destination (rule 1).
        unsafe { raw::copy(bytes.as_ptr(), self.writable_at(offset, bytes.len()), bytes.len()) };
    }

    /// Copies `bytes` from any memory to `offset`.
    pub fn write_view(&self, offset: usize, bytes: View<'_>) {
        // SAFETY: a view is readable, and `writable_at` checks the destination (rule 1).
        unsafe { raw::copy(bytes.as_ptr(), self.writable_at(offset, bytes.len()), bytes.len()) };
    }

    /// Loads the aligned word at `offset`, and with it all that its writer did before.
    #[inline]
    pub fn observe(&self, offset: usize) -> u64 {
        let value = ordering::observe(self.word(offset));
        raw::after_device_write();
        value
    }

    /// Stores the aligned word at `offset`, behind all earlier accesses.
    #[inline]
    pub fn publish(&self, offset: usize, value: u64) {
        ordering::publish(self.writable_word(offset), value);
    }

    /// Atomically replaces the aligned word at `offset` by `change` of it, and returns what it held.
    pub fn update(&self, offset: usize, change: impl Fn(u64) -> u64) -> u64 {
        ordering::update(self.writable_word(offset), change)
    }

    /// Publishes a word here, then observes one in `other`.
    ///
    /// Of two sides that do this crosswise, at least one sees the other's store. That is how a
    /// writer and a reader that is falling asleep cannot miss each other.
    #[inline]
    #[doc(hidden)]
    pub fn publish_then_observe(&self, offset: usize, value: u64, other: &Self, at: usize) -> u64 {
        // An adapter may READ the word, and its peer then overwrite what this thread has read or written before.
        raw::device_fence();
        self.publish(offset, value);
        other.observe_after_publishing(at)
    }

    /// The second half of [`publish_then_observe`](Self::publish_then_observe), for all that this thread
    /// has published before.
    #[inline]
    #[doc(hidden)]
    pub fn observe_after_publishing(&self, offset: usize) -> u64 {
        raw::device_fence();
        let value = ordering::observe_after_publishing(self.word(offset));
        raw::after_device_write();
        value
    }

    /// Hints that the byte at `offset` will be read soon. Any offset is allowed.
    #[inline]
    #[doc(hidden)]
    pub fn prefetch(&self, offset: usize) {
        raw::prefetch(self.start.wrapping_add(offset));
    }

    #[inline]
    fn writable_at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(self.writable, "the memory is read-only");
        self.pointer_to(offset, len)
    }

    #[inline]
    fn writable_word(&self, offset: usize) -> &AtomicU64 {
        assert!(self.writable, "the memory is read-only");
        self.word(offset)
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        let word = self.pointer_to(offset, 8).cast::<u64>();
        assert!(word.addr().is_multiple_of(8), "the word is not aligned");
        // SAFETY: the word is in bounds, aligned, and mapped while `self` lives (rule 1). On read-only
        // pages it is only ever loaded, with relaxed order.
        unsafe { AtomicU64::from_ptr(word) }
    }
}

fn check_len(len: usize) -> Result<()> {
    // Half of what a pointer can span, so that rounding up to whole pages cannot overflow.
    Error::check_range("the memory's length", len, 1..=isize::MAX as usize / 2)
}
