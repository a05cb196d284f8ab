//! Runs channels under tokio.
//!
//! A [`Pool`] holds the contexts of one runtime and one set of settings, each in a [`Shard`] behind a
//! mutex. A task that reads or writes does so itself, through its [`Endpoint`]. Each shard's [driver]
//! task polls for the tasks that wait, and sleeps on the context's descriptor. Its [keeper] backs that up.

mod driver;
mod endpoint;
mod keeper;
mod loan;
mod luck;
mod memory;
mod shard;

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

pub(crate) use endpoint::Endpoint;
pub(crate) use keeper::within;
pub(crate) use loan::lend;
pub(crate) use luck::Luck;
pub(crate) use memory::Topic;
pub(crate) use shard::Side;
use shard::{Service, Shard};
use slipring_channel::{Channel, Context};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{self, Handle, RuntimeFlavor};

use crate::builder::Settings;
use crate::{Builder, lock};

/// Each context has its own completion queue, and this many fit the usual memlock limit.
const MAX_SHARDS: usize = 16;

static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());

/// Has the current runtime say when `fd` turns readable.
#[allow(
    deprecated,
    reason = "that is for descriptors that can be closed behind its back, and this one is owned"
)]
pub(crate) fn watch_fd(fd: Arc<OwnedFd>) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    AsyncFd::with_interest(fd, Interest::READABLE)
}

/// All that decides a pool's settings, and where it runs.
#[derive(Debug, PartialEq)]
struct Name {
    runtime: runtime::Id,
    builder: Builder,
    environment: Vec<(OsString, OsString)>,
}

#[derive(Debug)]
pub(crate) struct Pool {
    name: Name,
    pub(crate) settings: Settings,
    has_workers: bool,
    shards: Mutex<Shards>,
}

#[derive(Debug)]
struct Shards {
    /// One for each worker. Their own tasks keep them alive.
    places: Vec<Weak<Shard>>,
    /// The place whose turn is next.
    turn: usize,
    /// Dropped streams that lost data in shards that have retired.
    undelivered: u64,
}

impl Pool {
    /// The current runtime's pool for `builder`.
    pub(crate) fn current(builder: &Builder) -> io::Result<Arc<Self>> {
        let runtime = Handle::try_current().map_err(io::Error::other)?;
        let ours = |(name, _): &(OsString, _)| name.as_encoded_bytes().starts_with(b"SLIPRING_");
        let name = Name {
            runtime: runtime.id(),
            builder: builder.clone().plain_tcp(false),
            environment: std::env::vars_os().filter(ours).collect(),
        };
        // Declared first: a pool holds the user's policy, which must not be dropped under the lock.
        let mut living = Vec::new();
        let mut pools = lock(&POOLS);
        pools.retain(|pool| pool.upgrade().map(|pool| living.push(pool)).is_some());
        if let Some(pool) = living.iter().find(|pool| pool.name == name) {
            return Ok(pool.clone());
        }
        let places = runtime.metrics().num_workers().min(MAX_SHARDS);
        let pool = Arc::new(Self {
            name,
            settings: builder.settle()?,
            has_workers: runtime.runtime_flavor() != RuntimeFlavor::CurrentThread,
            shards: Mutex::new(Shards {
                places: (0..places).map(|_| Weak::new()).collect(),
                turn: 0,
                undelivered: 0,
            }),
        });
        pools.push(Arc::downgrade(&pool));
        Ok(pool)
    }

    /// The next shard in turn. It does not retire while anyone but its own tasks holds it.
    fn shard(self: &Arc<Self>) -> io::Result<Arc<Shard>> {
        let Shards { places, turn, .. } = &mut *lock(&self.shards);
        let index = std::mem::replace(turn, (*turn + 1) % places.len());
        let usable =
            |place: &Weak<Shard>| place.upgrade().filter(|shard| shard.lock().context().is_ok());
        if let Some(shard) = usable(&places[index]) {
            return Ok(shard);
        }
        match driver::start(self.clone()) {
            Ok(shard) => {
                places[index] = Arc::downgrade(&shard);
                Ok(shard)
            }
            // A context takes descriptors. Where those are short, the ones that exist must do.
            Err(error) => places.iter().find_map(usable).ok_or(error),
        }
    }

    /// Forgets a shard that only its own tasks hold. Returns whether that was so.
    fn retire(&self, shard: &Arc<Shard>) -> bool {
        let Shards { places, undelivered, .. } = &mut *lock(&self.shards);
        if Arc::strong_count(shard) > Service::COUNT {
            return false;
        }
        let usage = shard.lock().state.context.usage();
        if usage.channels == 0 {
            *undelivered += usage.undelivered;
            places
                .iter_mut()
                .filter(|place| place.as_ptr() == Arc::as_ptr(shard))
                .for_each(|place| *place = Weak::new());
        }
        usage.channels == 0
    }

    /// Fails if the settings could never work.
    pub(crate) fn check(self: &Arc<Self>) -> io::Result<()> {
        self.shard().map(drop)
    }

    /// Keeps one context polled until the result is dropped.
    pub(crate) fn hold_context(self: &Arc<Self>) -> io::Result<impl Send + use<>> {
        self.shard()
    }

    /// Has `make` start a channel in one of the contexts.
    pub(crate) fn open(
        self: &Arc<Self>,
        make: impl FnOnce(&mut Context) -> slipring_channel::Result<Channel>,
    ) -> io::Result<Endpoint> {
        Endpoint::new(self.shard()?, make)
    }

    /// Dropped streams: how many would lose data if the process exited now, and how many have lost some.
    pub(crate) fn lingering(&self) -> (usize, u64) {
        let Shards { places, undelivered, .. } = &*lock(&self.shards);
        let usages =
            places.iter().filter_map(Weak::upgrade).map(|shard| shard.lock().state.context.usage());
        usages.fold((0, *undelivered), |sum, usage| {
            (sum.0 + usage.lingering, sum.1 + usage.undelivered)
        })
    }
}
