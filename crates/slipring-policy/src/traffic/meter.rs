//! Counting in this process's table.

use std::cell::{Cell, RefCell};
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use slipring_fabric::{CACHE_LINE, Memory, OwningProcess, PerProcess, Placement};

use super::{NAME, ROWS, Row, TENANT, THREAD, VERSION};

const ROW: usize = size_of::<Row>();
const BYTES: usize = offset_of!(Row, bytes);
const POSTS: usize = offset_of!(Row, posts);
const ID: usize = offset_of!(Row, id);

static TABLE: PerProcess<OnceLock<(Memory, OwnedFd)>> = PerProcess::new();

thread_local! {
    static OWN: RefCell<Option<ClaimedRow>> = const { RefCell::new(None) };
    /// The row of that claim, which is cheaper to reach with no destructor.
    static OWN_ROW: Cell<Option<(&'static Memory, usize, OwningProcess)>> = const { Cell::new(None) };
}

/// This process's table. There is none while the process has no memory or descriptor to spare.
pub(crate) fn table() -> Option<&'static Memory> {
    static FAILURES: PerProcess<AtomicU64> = PerProcess::new();
    let cell = TABLE.get();
    if cell.get().is_none() {
        // In a sandbox that forbids it, each batch would pay for another attempt.
        let failures = FAILURES.get();
        if failures.load(Relaxed) > 0 && !failures.fetch_add(1, Relaxed).is_power_of_two() {
            return None;
        }
        let Ok((table, file)) = Memory::shared_as(NAME, ROWS * ROW, Placement::default()) else {
            failures.fetch_max(1, Relaxed);
            return None;
        };
        table.publish(ID, std::process::id().into());
        table.publish(0, VERSION);
        let _ = cell.set((table, file));
    }
    cell.get().map(|(table, _)| table)
}

/// A number that changes when this process sends.
pub(crate) fn own_posts() -> u64 {
    let Some((table, _)) = TABLE.get().get() else { return 0 };
    (0..ROWS).fold(0, |sum, row| table.observe(row * ROW + POSTS).wrapping_add(sum))
}

fn add(table: &Memory, at: usize, bytes: u64, posts: u64) {
    table.update(at + BYTES, |sum| sum.wrapping_add(bytes));
    table.update(at + POSTS, |sum| sum.wrapping_add(posts));
}

/// Where the rows behind the header start, in the order in which they are claimed. Each thread writes its own row for
/// every batch, so two rows share a cache line only once every line is in use.
fn row_offsets() -> impl Iterator<Item = usize> {
    let in_each_line = |first| (first..ROWS * ROW).step_by(CACHE_LINE);
    (0..CACHE_LINE).step_by(ROW).flat_map(in_each_line).skip(1)
}

/// A row that is in use, or the header if none was free.
#[derive(Debug)]
pub(crate) struct ClaimedRow {
    table: &'static Memory,
    at: usize,
    owner: OwningProcess,
}

impl ClaimedRow {
    fn take(kind: u64, id: u32, name: &[u8]) -> Option<Self> {
        let table = table()?;
        let claim = |at: &usize| table.update(*at, |old| if old == 0 { kind } else { old }) == 0;
        let at = row_offsets().find(claim);
        if let Some(at) = at {
            table.publish(at + ID, id.into());
            table.write(at + offset_of!(Row, name), &name[..name.len().min(16)]);
        }
        Some(Self { table, at: at.unwrap_or(0), owner: OwningProcess::current() })
    }

    #[cold]
    fn for_this_thread() -> Option<Self> {
        let (id, name) = (rustix::thread::gettid().as_raw_nonzero(), rustix::thread::name());
        Self::take(THREAD, id.get() as u32, name.unwrap_or_default().as_bytes())
    }
}

impl Drop for ClaimedRow {
    fn drop(&mut self) {
        let Self { table, at, owner } = *self;
        if at == 0 || !owner.is_current() {
            return;
        }
        let [bytes, posts] = [BYTES, POSTS].map(|field| table.update(at + field, |_| 0));
        if table.observe(at) == THREAD {
            OWN_ROW.set(None);
            add(table, 0, bytes, posts);
        }
        table.write(at + offset_of!(Row, name), &[0; 16]);
        table.publish(at, 0);
    }
}

/// Where an account's traffic is counted.
#[derive(Debug)]
pub(crate) enum Meter {
    /// In the row of the thread that sends.
    Threads,
    Tenant(Option<ClaimedRow>),
}

impl Meter {
    pub(crate) fn tenant(pid: u32) -> Self {
        Self::Tenant(ClaimedRow::take(TENANT, pid, &[]))
    }

    #[inline]
    pub(crate) fn count(&self, bytes: u64, posts: u64) {
        match self {
            Self::Tenant(Some(row)) => add(row.table, row.at, bytes, posts),
            Self::Tenant(None) => {}
            Self::Threads if posts == 0 => {}
            Self::Threads => match OWN_ROW.get() {
                // Only this thread writes its row.
                Some((table, at, owner)) if owner.is_current() => {
                    table.publish(at + BYTES, table.observe(at + BYTES).wrapping_add(bytes));
                    table.publish(at + POSTS, table.observe(at + POSTS).wrapping_add(posts));
                }
                _ => count_slowly(bytes, posts),
            },
        }
    }
}

/// For a thread that is new, has been forked, is ending, or found no free row.
#[cold]
fn count_slowly(bytes: u64, posts: u64) {
    let at = OWN.try_with(|own| {
        let mut own = own.borrow_mut();
        if !own.as_ref().is_some_and(|row| row.owner.is_current()) {
            *own = ClaimedRow::for_this_thread();
            OWN_ROW.set(
                own.as_ref().filter(|row| row.at > 0).map(|row| (row.table, row.at, row.owner)),
            );
        }
        own.as_ref().map_or(0, |row| row.at)
    });
    if let Some(table) = table() {
        add(table, at.unwrap_or(0), bytes, posts);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_share_a_cache_line_only_when_each_line_has_one() {
        let (mut offsets, lines) = (Vec::from_iter(row_offsets()), ROWS * ROW / CACHE_LINE);
        assert!(offsets[..lines - 1].iter().map(|at| at / CACHE_LINE).eq(1..lines));
        offsets.sort_unstable();
        assert!(offsets.into_iter().eq((1..ROWS).map(|row| row * ROW)));
    }
}
