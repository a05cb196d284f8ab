//! Keeping a disk's replicas alike, while servers pause, are cut off and return.
//!
//! 1. A write is answered only when some replica has it, and its range is marked stale on each that may not.
//! 2. A read never uses a stale range. It waits while any replica that could answer it may still return.
//! 3. Writes and repairs lock their range, so they take the same order on every replica.
//! 4. Before a write that has not finished lets go of its range, its session is suspended. It then cannot land on top
//!    of a later one.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::select_all;
use futures_util::stream::FuturesUnordered;
use rangemap::RangeSet;
use slipring::remote::{Region, Request, Shared};
use tokio::sync::watch;
use tokio::time::timeout;

use super::range_lock::RangeLock;
use super::replica::Replica;
use crate::client::{Buffers, Session};

/// How long a replica may hold up a request that another can serve. Going on without it loses nothing.
const SLOW_REPLICA_TIMEOUT: Duration = Duration::from_secs(3);
const TOO_SLOW: &str = "it does not answer";
/// Writes to a range wait while it is repaired.
const REPAIR_BYTES: u64 = 256 << 10;

/// A replica that is within reach: its index, and its session.
type Reachable = (usize, Arc<Session>);

#[derive(Debug)]
pub(super) struct Mirror {
    replicas: Vec<Replica>,
    /// For each replica, the ranges in which it has missed writes.
    stale: watch::Sender<Vec<RangeSet<u64>>>,
    writing: RangeLock,
    buffers: Buffers,
}

fn no_copy() -> io::Error {
    io::Error::other("no copy of those bytes is left")
}

impl Mirror {
    pub(super) fn new(replicas: Vec<Replica>, buffers: Buffers) -> Self {
        let stale = watch::Sender::new(vec![RangeSet::new(); replicas.len()]);
        Self { replicas, stale, writing: RangeLock::default(), buffers }
    }

    pub(super) fn replicas(&self) -> &[Replica] {
        &self.replicas
    }

    pub(super) fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    pub(super) fn has_ended(&self) -> bool {
        self.replicas.iter().all(|replica| replica.client().has_ended())
    }

    /// Waits until `check` gives something. It may depend on the replicas' states and on what is stale.
    pub(super) async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        if let Some(found) = check() {
            return found;
        }
        let mut stale = self.stale.subscribe();
        let mut states = Vec::from_iter(self.replicas.iter().map(|one| one.client().subscribe()));
        loop {
            if let Some(found) = check() {
                return found;
            }
            tokio::select! {
                _ = stale.changed() => {}
                _ = select_all(states.iter_mut().map(|state| Box::pin(state.changed()))) => {}
            }
        }
    }

    fn reachable(&self) -> impl Iterator<Item = Reachable> {
        let replicas = self.replicas.iter().enumerate();
        replicas.filter_map(|(index, replica)| Some((index, replica.client().try_session()?)))
    }

    /// The replicas that can answer a read of `range` now.
    fn readable(&self, range: &Range<u64>) -> impl Iterator<Item = Reachable> {
        self.reachable().filter(|(index, _)| !self.stale.borrow()[*index].overlaps(range))
    }

    /// Whether some of `range` is on no replica that is left.
    fn is_lost(&self, range: &Range<u64>) -> bool {
        let (stale, mut missing) = (self.stale.borrow(), RangeSet::from_iter([range.clone()]));
        for (replica, stale) in self.replicas.iter().zip(stale.iter()) {
            if !replica.client().has_ended() {
                stale.gaps(range).for_each(|fresh| missing.remove(fresh));
            }
        }
        !missing.is_empty()
    }

    /// The range must lie inside.
    pub(super) async fn read(&self, offset: u64, len: usize) -> io::Result<Region> {
        if len == 0 {
            return Ok(self.buffers.take(0));
        }
        let (range, mut time_limit) = (offset..offset + len as u64, SLOW_REPLICA_TIMEOUT);
        loop {
            let choose = || match self.readable(&range).next() {
                Some(reachable) => Some(Ok(reachable)),
                None => self.is_lost(&range).then(|| Err(no_copy())),
            };
            let (index, session) = self.until(choose).await?;
            let (replica, buffer) = (&self.replicas[index], self.buffers.take(len).share());
            let another_can_answer = async {
                tokio::time::sleep(time_limit).await;
                self.until(|| self.readable(&range).find(|(other, _)| *other != index)).await;
            };
            let succeeded = tokio::select! {
                biased;
                succeeded = replica.transfer(&session, offset, &buffer, Request::read) => succeeded,
                () = another_can_answer => {
                    replica.client().suspend(&session, &TOO_SLOW);
                    // Every replica may be slow, so the next attempt waits longer.
                    time_limit *= 2;
                    false
                }
            };
            if succeeded {
                let kept = |_| io::Error::other("a transfer has kept its buffer");
                return buffer.try_into_region().map_err(kept);
            }
        }
    }

    /// The range must lie inside. It must not be cancelled, or the replicas could differ.
    pub(super) async fn write(&self, offset: u64, data: Region) -> io::Result<()> {
        let (range, data) = (offset..offset + data.len() as u64, data.share());
        if range.is_empty() {
            return Ok(());
        }
        loop {
            let can_try = || (self.reachable().next().is_some() || self.has_ended()).then_some(());
            self.until(can_try).await;
            if self.has_ended() {
                return Err(no_copy());
            }
            let _writing = self.writing.lock(&range).await;
            let written = self.write_reachable(offset, &data).await;
            if !written.is_empty() {
                self.note_write(&range, &written);
                return Ok(());
            }
        }
    }

    /// Writes to each replica that is within reach, and gives the indices of those that have it.
    async fn write_reachable(&self, offset: u64, data: &Shared) -> Vec<usize> {
        let (targets, mut written) = (Vec::from_iter(self.reachable()), Vec::new());
        let mut pending =
            FuturesUnordered::from_iter(targets.iter().map(async |(index, session)| {
                (
                    *index,
                    self.replicas[*index].transfer(session, offset, data, Request::write).await,
                )
            }));
        loop {
            match timeout(SLOW_REPLICA_TIMEOUT, pending.next()).await {
                Ok(Some((index, true))) => written.push(index),
                Ok(Some((_, false))) => {}
                Ok(None) => return written,
                Err(_) => {
                    let is_new = |index| targets.iter().all(|target| target.0 != index);
                    if !written.is_empty() || self.reachable().any(|(index, _)| is_new(index)) {
                        break;
                    }
                }
            }
        }
        for (index, session) in targets.iter().filter(|(index, _)| !written.contains(index)) {
            self.replicas[*index].client().suspend(session, &TOO_SLOW);
        }
        written
    }

    fn note_write(&self, range: &Range<u64>, written: &[usize]) {
        self.stale.send_if_modified(|stale| {
            let mut changed = false;
            for (index, stale) in stale.iter_mut().enumerate() {
                if written.contains(&index) {
                    changed |= stale.overlaps(range);
                    stale.remove(range.clone());
                } else if !self.replicas[index].client().has_ended() {
                    changed = true;
                    stale.insert(range.clone());
                }
            }
            changed
        });
    }

    /// Copies to each replica what it has missed, whenever it and a replica that has that are within reach.
    pub(super) async fn repair(&self) {
        loop {
            let (index, range) = self.until(|| self.next_repair()).await;
            let writing = self.writing.lock(&range).await;
            let read = self.read(range.start, (range.end - range.start) as usize);
            let Ok(Ok(data)) = timeout(SLOW_REPLICA_TIMEOUT, read).await else {
                // Its source is slow or paused. Writes to the range need not wait for that.
                drop(writing);
                tokio::time::sleep(SLOW_REPLICA_TIMEOUT).await;
                continue;
            };
            let (replica, data) = (&self.replicas[index], data.share());
            let Some(session) = replica.client().try_session() else { continue };
            let write = replica.transfer(&session, range.start, &data, Request::write);
            match timeout(SLOW_REPLICA_TIMEOUT, write).await {
                Ok(true) => self.stale.send_modify(|stale| stale[index].remove(range)),
                Ok(false) => continue,
                Err(_) => replica.client().suspend(&session, &TOO_SLOW),
            }
            if self.stale.borrow()[index].is_empty() {
                tracing::warn!(
                    server = replica.client().name(),
                    "a copy of the disk is whole again"
                );
            }
        }
    }

    /// A replica's index, and a range to copy to it.
    fn next_repair(&self) -> Option<(usize, Range<u64>)> {
        let stale = self.stale.borrow();
        for (target, _) in self.reachable() {
            for (source, _) in self.reachable().filter(|(source, _)| *source != target) {
                let mut missed = stale[target].iter();
                if let Some(range) = missed.find_map(|range| stale[source].gaps(range).next()) {
                    let end = range.end.min(range.start + REPAIR_BYTES);
                    return Some((target, range.start..end));
                }
            }
        }
        None
    }
}
