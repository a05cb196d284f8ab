//! Copies of lent bytes, each of which one peer on this host maps.
//!
//! A mapping cannot be taken back, so a peer never maps the user's own pages. It gets a mirror: a sealed file with
//! only bytes of one grant, which follows every change to them until it is retired, and is never used again.
//!
//! Behind its bytes a mirror has a word, which holds its serial number until it is retired and zero afterwards.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, Once};

use slipring_fabric::{CACHE_LINE, Memory, OwningProcess, Placement, Result};

use super::lock;
use crate::View;

/// A region is locked and mirrored in blocks of this length. Making a mirror of one takes about a millisecond.
pub(crate) const BLOCK_BYTES: usize = 1 << 20;
/// Beyond this many, blocks share locks.
const MAX_LOCKS: usize = 64;

fn word_offset(len: usize) -> usize {
    len.next_multiple_of(CACHE_LINE)
}

fn file_bytes(len: usize) -> usize {
    word_offset(len) + 8
}

/// Either end's mapping of a mirror.
#[derive(Debug)]
pub(crate) struct Mirror {
    memory: Memory,
    len: usize,
    serial: u64,
    /// A forked child has the same pages, and must leave them alone.
    process: OwningProcess,
}

impl Mirror {
    /// An empty mirror for `len` bytes, and the file for the peer. `serial` must not be zero.
    pub(crate) fn create(len: usize, serial: u64) -> Result<(Self, OwnedFd)> {
        let (memory, file) = Memory::shared(file_bytes(len), Placement::default())?;
        memory.publish(word_offset(len), serial);
        Ok((Self { memory, len, serial, process: OwningProcess::current() }, file))
    }

    /// Maps a mirror of the peer's.
    pub(crate) fn attach(file: OwnedFd, len: usize, serial: u64) -> Result<Self> {
        let memory = Memory::attach(file, file_bytes(len))?;
        Ok(Self { memory, len, serial, process: OwningProcess::current() })
    }

    /// Its bytes, unless it has been retired or is another mirror than was announced.
    pub(crate) fn view(&self) -> Option<View<'_>> {
        let current = self.memory.observe(word_offset(self.len)) == self.serial;
        current.then(|| self.memory.view(0, self.len))
    }

    fn retire(&self) {
        if self.process.is_current() {
            self.memory.publish(word_offset(self.len), 0);
        }
    }
}

/// What one lock covers.
#[derive(Debug, Default)]
struct Stripe {
    /// Each with where its bytes start in the store.
    mirrors: Vec<(usize, Arc<Mirror>)>,
    /// An adapter may write the bytes, which no mirror could follow.
    exposed: bool,
}

/// The locks under which processors change a shared region, and the mirrors that follow those changes.
///
/// Offsets are those of the store.
#[derive(Debug)]
pub(super) struct Blocks {
    start: usize,
    stripes: Box<[Mutex<Stripe>]>,
    exposed: Once,
}

impl Blocks {
    pub(super) fn new(start: usize, len: usize) -> Self {
        let count = len.div_ceil(BLOCK_BYTES).clamp(1, MAX_LOCKS);
        let stripes = (0..count).map(|_| Mutex::default()).collect();
        Self { start, stripes, exposed: Once::new() }
    }

    /// The block that has the byte at `offset`. The last one may reach beyond the region.
    pub(super) fn around(&self, offset: usize) -> Range<usize> {
        let start = offset - (offset - self.start) % BLOCK_BYTES;
        start..start + BLOCK_BYTES
    }

    fn lock(&self, offset: usize) -> MutexGuard<'_, Stripe> {
        lock(&self.stripes[(offset - self.start) / BLOCK_BYTES % self.stripes.len()])
    }

    /// Has `write` change `range` of `home`, one block's part at a time.
    pub(super) fn change(
        &self,
        home: &Memory,
        range: Range<usize>,
        mut write: impl FnMut(Range<usize>),
    ) {
        let mut start = range.start;
        while start < range.end {
            let end = self.around(start).end.min(range.end);
            let stripe = self.lock(start);
            write(start..end);
            for (first, mirror) in &stripe.mirrors {
                let (from, to) = (start.max(*first), end.min(first + mirror.len));
                if from < to && mirror.process.is_current() {
                    mirror.memory.write_view(from - first, home.view(from, to - from));
                }
            }
            start = end;
        }
    }

    /// Fills `mirror` from `offset` of `home`, and has it follow from now on. Its bytes must lie in one block.
    /// Returns `false` if an adapter may write them.
    pub(super) fn add(&self, home: &Memory, offset: usize, mirror: &Arc<Mirror>) -> bool {
        let mut stripe = self.lock(offset);
        if !stripe.exposed {
            mirror.memory.write_view(0, home.view(offset, mirror.len));
            stripe.mirrors.push((offset, mirror.clone()));
        }
        !stripe.exposed
    }

    pub(super) fn remove(&self, offset: usize, mirror: &Arc<Mirror>) {
        let mut stripe = self.lock(offset);
        mirror.retire();
        stripe.mirrors.retain(|(_, other)| !Arc::ptr_eq(other, mirror));
    }

    pub(super) fn is_exposed(&self) -> bool {
        self.exposed.is_completed()
    }

    /// Retires every mirror, and allows no more.
    pub(super) fn expose(&self) {
        self.exposed.call_once(|| {
            for stripe in &self.stripes {
                let mut stripe = lock(stripe);
                stripe.exposed = true;
                stripe.mirrors.drain(..).for_each(|(_, mirror)| mirror.retire());
            }
        });
    }
}
