//! The contexts of one runtime and one set of settings.

use std::ffi::OsString;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use slipring_channel::runtime::lock;
use slipring_channel::{Channel, Context};
use tokio::runtime::{self, Handle, RuntimeFlavor};

use super::endpoint::Endpoint;
use super::shard::{Shard, ShardTaskGuard};
use super::timer::watch_fd;
use super::{driver, keeper};
use crate::builder::{Builder, Settings};

/// Each context has its own completion queue, and this many fit the usual memlock limit.
const MAX_SHARDS: usize = 16;

static SETS: Mutex<Vec<Weak<ShardSet>>> = Mutex::new(Vec::new());

/// All that decides a set's settings, and where it runs.
#[derive(Debug, PartialEq)]
struct Name {
    runtime: runtime::Id,
    builder: Builder,
    environment: Vec<(OsString, OsString)>,
}

#[derive(Debug)]
pub(crate) struct ShardSet {
    name: Name,
    pub(crate) settings: Settings,
    /// None on a current-thread runtime.
    workers: usize,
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

impl ShardSet {
    /// The current runtime's set for `builder`.
    pub(crate) fn current(builder: &Builder) -> io::Result<Arc<Self>> {
        let runtime = Handle::try_current().map_err(io::Error::other)?;
        let is_ours = |(name, _): &(OsString, _)| name.as_encoded_bytes().starts_with(b"SLIPRING_");
        let name = Name {
            runtime: runtime.id(),
            builder: builder.clone().plain_tcp(false),
            environment: std::env::vars_os().filter(is_ours).collect(),
        };
        // Declared first: a set holds the user's policy, which must not be dropped under the lock.
        let mut living = Vec::new();
        let mut sets = lock(&SETS);
        sets.retain(|set| set.upgrade().map(|set| living.push(set)).is_some());
        if let Some(set) = living.iter().find(|set| set.name == name) {
            return Ok(set.clone());
        }
        let places =
            (0..runtime.metrics().num_workers().min(MAX_SHARDS)).map(|_| Weak::new()).collect();
        let set = Arc::new(Self {
            name,
            settings: builder.settle()?,
            workers: match runtime.runtime_flavor() {
                RuntimeFlavor::CurrentThread => 0,
                _ => runtime.metrics().num_workers(),
            },
            shards: Mutex::new(Shards { places, turn: 0, undelivered: 0 }),
        });
        sets.push(Arc::downgrade(&set));
        Ok(set)
    }

    /// The next shard in turn. It does not retire while anyone but its own tasks holds it.
    fn shard(self: &Arc<Self>) -> io::Result<Arc<Shard>> {
        let Shards { places, turn, .. } = &mut *lock(&self.shards);
        let index = std::mem::replace(turn, (*turn + 1) % places.len());
        let usable =
            |place: &Weak<Shard>| place.upgrade().filter(|shard| shard.check_running().is_ok());
        if let Some(shard) = usable(&places[index]) {
            return Ok(shard);
        }
        match self.start_shard() {
            Ok(shard) => {
                places[index] = Arc::downgrade(&shard);
                Ok(shard)
            }
            // A context takes descriptors. Where those are short, the ones that exist must do.
            Err(error) => places.iter().find_map(usable).ok_or(error),
        }
    }

    /// Makes a shard, and spawns its driver and its keeper on the current runtime.
    fn start_shard(self: &Arc<Self>) -> io::Result<Arc<Shard>> {
        let context = Context::with(&self.settings.config)?;
        let input = watch_fd(context.shared_fd())?;
        let shard = Shard::new(context, self.settings.spin, self.workers)?;
        let ([driving, keeping], set) =
            ([(); ShardTaskGuard::COUNT].map(|()| ShardTaskGuard(shard.clone())), self.clone());
        let log = |error: io::Error| tracing::trace!(target: "slipring", %error, "a context stops");
        tokio::spawn(
            async move { keeper::run(keeping, |shard| set.retire(shard)).await.map_err(log) },
        );
        tokio::spawn(async move { driver::run(driving, input).await.map_err(log) });
        Ok(shard)
    }

    /// Forgets a shard that only its own tasks hold. Returns whether that was so.
    fn retire(&self, shard: &Arc<Shard>) -> bool {
        let Shards { places, undelivered, .. } = &mut *lock(&self.shards);
        if Arc::strong_count(shard) > ShardTaskGuard::COUNT {
            return false;
        }
        let usage = shard.lock().usage();
        if usage.channels == 0 {
            shard.lock().context_at_any_time().close_unused_adapters();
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
        let usages = places.iter().filter_map(Weak::upgrade).map(|shard| shard.lock().usage());
        usages.fold((0, *undelivered), |sum, usage| {
            (sum.0 + usage.lingering, sum.1 + usage.undelivered)
        })
    }
}
