//! Shared mappings in whose place a forked child gets private pages: a copy, as it does of the heap, or zeroes.
//!
//! Otherwise parent and child would each have `&mut` to the same bytes. The copy is made just before the fork, since
//! the parent may write again before the child runs.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::mm::{self, MapFlags, MremapFlags};

use super::mapping::{Mapping, READ_WRITE};
use super::raw;

/// What a child finds in a mapping's place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum InChild {
    Copy,
    /// For bytes that mean nothing without their connection, which the child cannot use.
    Zeroes,
}

/// The start and length of each such mapping.
type Ranges = BTreeMap<usize, (usize, InChild)>;

static RANGES: Mutex<Ranges> = Mutex::new(Ranges::new());

fn ranges() -> MutexGuard<'static, Ranges> {
    RANGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the forking thread holds across the fork. The lock keeps the ranges mapped.
struct Snapshot {
    ranges: MutexGuard<'static, Ranges>,
    /// One for each range, unless none is wanted or there was no memory for it.
    copies: Vec<Option<Mapping>>,
}

thread_local! {
    /// It has no destructor, so it can be reached even while its thread ends.
    static SNAPSHOT: Cell<Option<ManuallyDrop<Snapshot>>> = const { Cell::new(None) };
}

/// Keeps a writable, shared mapping from forked children. It must be dropped before that mapping.
#[derive(Debug)]
pub(super) struct Unshared {
    start: usize,
}

impl Unshared {
    pub(super) fn new(pages: &Mapping, len: usize, contents: InChild) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: in the child, the handler makes system calls and frees memory, which the C library allows there.
            let status =
                unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
            assert_eq!(status, 0, "no memory for a fork handler");
        });
        let start = pages.start().expose_provenance();
        ranges().insert(start, (len, contents));
        Self { start }
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        ranges().remove(&self.start);
    }
}

extern "C" fn prepare() {
    let ranges = ranges();
    let copies = ranges.iter().map(|(&start, &(len, contents))| {
        let copy = (contents == InChild::Copy).then(|| Mapping::unreserved(len).ok())??;
        // SAFETY: the range stays mapped while the lock is held, and the copy is new and as long. A race with
        // another thread only mixes bytes that nobody in the child holds, since that thread does not exist there.
        unsafe { raw::copy(with_exposed_provenance_mut::<u8>(start), copy.start(), len) };
        Some(copy)
    });
    let copies = copies.collect();
    SNAPSHOT.set(Some(ManuallyDrop::new(Snapshot { ranges, copies })));
}

extern "C" fn in_parent() {
    drop(SNAPSHOT.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(snapshot) = SNAPSHOT.take() else { return };
    let Snapshot { mut ranges, copies } = ManuallyDrop::into_inner(snapshot);
    // From here on they are private, and a further fork needs no help.
    for ((start, (len, _)), copy) in std::mem::take(&mut *ranges).into_iter().zip(copies) {
        let start = with_exposed_provenance_mut(start);
        // SAFETY: the range is ours, the child has no other thread, and the same bytes take its place.
        let moved = |copy: &Mapping| unsafe {
            mm::mremap_fixed(copy.start().cast(), len, len, MremapFlags::MAYMOVE, start).is_ok()
        };
        if copy.as_ref().is_some_and(moved) {
            // Its pages now belong to the mapping whose place they took.
            std::mem::forget(copy);
            continue;
        }
        // Zeroes must also do if there was no memory for a copy. Most children go on to `exec`, and must not die for that.
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is ours and stays mapped, and the child has no other thread. A slice that this thread holds
        // across the fork sees its bytes change, during a call that it made itself and to which any bytes are valid.
        if unsafe { mm::mmap_anonymous(start, len, READ_WRITE, flags) }.is_err() {
            std::process::abort();
        }
    }
}
