//! A block device's bytes, on one memory server or mirrored on several.
//!
//! A write is answered only when each copy has it or has been given up for good. So any copy that is left has all
//! that was ever acknowledged.

mod nbd;

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, try_join_all};
use slipring::remote::{Grant, Region, Request, Shared, Transfer};

use crate::client::{Buffers, Client};
use crate::server::MAX_EXTENT_BYTES;
use crate::{PAGE, lock};

#[derive(Debug)]
struct Replica {
    client: Client,
    /// All but the last are as long as can be.
    extents: Vec<Grant>,
    lost: AtomicBool,
}

impl Replica {
    async fn create(address: &str, len: u64) -> io::Result<Self> {
        let (client, mut extents) = (Client::connect(address).await?, Vec::new());
        let available = client.available().await?;
        if available < len {
            let why = format!(
                "the memory server at {address} is too full: it has {available} bytes left, and the disk needs {len}"
            );
            return Err(io::Error::new(io::ErrorKind::StorageFull, why));
        }
        for start in (0..len).step_by(MAX_EXTENT_BYTES as usize) {
            extents.push(client.allocate(MAX_EXTENT_BYTES.min(len - start)).await?);
        }
        Ok(Self { client, extents, lost: AtomicBool::new(false) })
    }

    /// Starts a request for each extent that `buffer` covers at `offset`.
    fn start(
        &self,
        offset: u64,
        buffer: &Shared,
        request: fn(Grant, u64, Shared) -> Request,
    ) -> Vec<Transfer> {
        let (mut done, mut transfers) = (0, Vec::new());
        while done < buffer.len() {
            let (extent, within) = (
                (offset + done as u64) / MAX_EXTENT_BYTES,
                (offset + done as u64) % MAX_EXTENT_BYTES,
            );
            let part: Range<usize> =
                done..buffer.len().min(done + (MAX_EXTENT_BYTES - within) as usize);
            done = part.end;
            transfers.push(self.client.peer.submit(request(
                self.extents[extent as usize],
                within,
                buffer.slice(part),
            )));
        }
        transfers
    }

    /// Waits for them all. If one has failed, this copy is given up.
    async fn finish(&self, transfers: Vec<Transfer>) -> bool {
        let failure = join_all(transfers).await.into_iter().find_map(Result::err);
        failure.inspect(|failed| self.lose(failed)).is_none()
    }

    fn lose(&self, cause: &dyn std::error::Error) {
        if !self.lost.swap(true, SeqCst) {
            tracing::error!(server = self.client.address, %cause, "a copy of the disk is lost");
        }
    }
}

/// A disk in far memory, which starts as zeros. Clones share it.
///
/// With several servers each has a whole copy, and the disk works while one is left. A lost copy is not rebuilt.
#[derive(Debug, Clone)]
pub struct Disk(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    len: u64,
    replicas: Vec<Replica>,
    buffers: Buffers,
    /// Held while a write starts, so that overlapping ones take the same order on every copy.
    order: Mutex<()>,
}

fn all_lost() -> io::Error {
    io::Error::other("no copy of the disk is left")
}

impl Disk {
    /// Takes `len` bytes, a multiple of 4096, from each of `servers`. It fails as
    /// [`StorageFull`](io::ErrorKind::StorageFull) if one has less.
    pub async fn connect(servers: &[impl AsRef<str>], len: u64) -> io::Result<Self> {
        let invalid = |why: String| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        let servers = Vec::from_iter(servers.iter().map(AsRef::as_ref));
        if len == 0 || !len.is_multiple_of(PAGE as u64) {
            return invalid(format!(
                "the disk's size is {len}, but must be a positive multiple of {PAGE}"
            ));
        } else if servers.is_empty()
            || (1..servers.len()).any(|index| servers[..index].contains(&servers[index]))
        {
            return invalid(format!(
                "the disk's servers are {servers:?}, but must be one or more different ones"
            ));
        }
        let replicas =
            try_join_all(servers.into_iter().map(|server| Replica::create(server, len))).await?;
        Ok(Self(Arc::new(Inner {
            len,
            replicas,
            buffers: Buffers::new()?,
            order: Mutex::default(),
        })))
    }

    /// Logs each copy as it is lost, even while the disk is idle, and returns when none is left.
    pub async fn watch(&self) {
        join_all(
            self.0
                .replicas
                .iter()
                .map(async |replica| replica.lose(&replica.client.peer.closed().await)),
        )
        .await;
    }

    fn live(&self) -> impl Iterator<Item = &Replica> {
        self.0.replicas.iter().filter(|replica| !replica.lost.load(SeqCst))
    }

    /// The range must lie inside.
    async fn read(&self, offset: u64, len: usize) -> io::Result<Region> {
        let buffer = self.0.buffers.take(len).share();
        while let Some(replica) = self.live().next() {
            if replica.finish(replica.start(offset, &buffer, Request::read)).await {
                return buffer.try_into_region().map_err(|_| all_lost());
            }
        }
        Err(all_lost())
    }

    /// The range must lie inside. It must not be cancelled, or the copies could differ.
    async fn write(&self, offset: u64, data: Region) -> io::Result<()> {
        let data = data.share();
        let started = {
            let _order = lock(&self.0.order);
            Vec::from_iter(
                self.live()
                    .map(|replica| replica.finish(replica.start(offset, &data, Request::write))),
            )
        };
        join_all(started).await.contains(&true).then_some(()).ok_or_else(all_lost)
    }
}
