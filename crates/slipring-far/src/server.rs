//! The memory server, and the methods by which clients reach it.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use rustix::process::{Resource, getrlimit};
use slipring::remote::{Grant, Peer, Pool, Rights};
use slipring::rpc::{Error, Method, Result, Router};
use tokio::sync::oneshot;

use crate::{PAGE, lock};

/// Gives an extent of that many zeros, until it is freed or the connection ends.
pub(crate) const ALLOCATE: Method<u64, Grant> = Method::new("slipring.far.allocate");
/// Answers when the capacity is available again.
pub(crate) const FREE: Method<Grant, ()> = Method::new("slipring.far.free");
/// Gives the bytes that are available.
pub(crate) const AVAILABLE: Method<(), u64> = Method::new("slipring.far.available");

/// The codes of its errors.
pub(crate) const FULL: u32 = 1;
const INVALID: u32 = 2;

/// Reserving and registering more at once would hold up the server's other clients.
pub(crate) const MAX_EXTENT_BYTES: u64 = 256 << 20;

#[derive(Debug)]
struct Books {
    capacity: u64,
    used: u64,
    /// Each extent holds a descriptor, and connections need the others.
    spare_descriptors: u64,
    /// Each extent's task, which is sent whom to tell when it has finished.
    extents: HashMap<Grant, oneshot::Sender<oneshot::Sender<()>>>,
}

/// Capacity that is taken until this is dropped.
#[derive(Debug)]
struct Share(Arc<Mutex<Books>>, u64);

impl Share {
    fn take(books: &Arc<Mutex<Books>>, len: u64) -> Result<Self> {
        let Books { capacity, used, spare_descriptors, .. } = &mut *lock(books);
        if len > *capacity - *used {
            return Err(Error::new(
                FULL,
                format_args!(
                    "it is full: {used} of its {capacity} bytes are taken, and {len} more were asked for"
                ),
            ));
        }
        let few = || Error::new(FULL, "it is full: raise its limit on open files");
        (*spare_descriptors, *used) =
            (spare_descriptors.checked_sub(1).ok_or_else(few)?, *used + len);
        Ok(Self(books.clone(), len))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut books = lock(&self.0);
        (books.used, books.spare_descriptors) = (books.used - self.1, books.spare_descriptors + 1);
    }
}

/// The methods of a memory server that hands out at most `capacity` bytes, for a [`slipring::rpc::Server`].
///
/// Each extent is fresh memory that only one client ever sees. It returns when that client's connection ends.
pub fn router(capacity: u64) -> Router {
    let spare_descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
    let books = Arc::new(Mutex::new(Books {
        capacity,
        used: 0,
        spare_descriptors,
        extents: HashMap::new(),
    }));
    let (for_free, for_available) = (books.clone(), books.clone());
    Router::new()
        .method(ALLOCATE, move |len, call| {
            let books = books.clone();
            async move { allocate(books, len, call.remote()?).await }
        })
        .method(FREE, move |grant, _| {
            let (extent, (done, finished)) =
                (lock(&for_free).extents.remove(&grant), oneshot::channel());
            async move {
                let _ = extent
                    .ok_or_else(|| Error::new(INVALID, "there is no such extent"))?
                    .send(done);
                let _ = finished.await;
                Ok(())
            }
        })
        .method(AVAILABLE, move |(), _| {
            let books = lock(&for_available);
            std::future::ready(Ok(books.capacity - books.used))
        })
}

async fn allocate(books: Arc<Mutex<Books>>, len: u64, peer: Peer) -> Result<Grant> {
    if !(1..=MAX_EXTENT_BYTES).contains(&len) || !len.is_multiple_of(PAGE as u64) {
        return Err(Error::new(
            INVALID,
            format_args!("an extent is whole pages, up to {MAX_EXTENT_BYTES} bytes"),
        ));
    }
    let share = Share::take(&books, len)?;
    // The share goes along, since the reservation goes on even if the call is cancelled.
    let reserved = tokio::task::spawn_blocking(move || (Pool::mappable(len as usize), share));
    let (pool, share) = reserved.await.map_err(io::Error::from)?;
    let region = pool.map_err(io::Error::from)?.take(len as usize).expect("a new pool is free");
    let lease = peer.lend(region, Rights::READ | Rights::WRITE)?;
    let (grant, (free, freed)) = (lease.grant(), oneshot::channel());
    lock(&books).extents.insert(grant, free);
    tokio::spawn(async move {
        let done = tokio::select! {
            done = freed => done.ok(),
            _ = peer.closed() => None,
        };
        lock(&books).extents.remove(&grant);
        drop((lease.revoke().await, share, done));
    });
    Ok(grant)
}
