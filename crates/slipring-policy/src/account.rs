//! What binds one process.

use std::net::IpAddr;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use slipring_fabric::{Owner, PerProcess, Result};

use crate::budget::Budget;
use crate::slots::Slots;
use crate::store::Entry;
use crate::traffic::{self, Meter};
use crate::{Cgroup, Gate, Rule, Store, lock};

/// How often the rules are read while there is traffic, and while there is none.
const LOOK_BUSY: Duration = Duration::from_millis(200);
const LOOK_IDLE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct State {
    /// The rules of its cgroup and of those above, the nearest first.
    pub(crate) chain: Vec<Entry>,
    pub(crate) budget: Budget,
    /// Why the rules could last not be read.
    trouble: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Inner {
    /// Counts the changes of rules. It grows only under the lock.
    pub(crate) generation: AtomicU64,
    pub(crate) state: Mutex<State>,
    pub(crate) meter: Meter,
    pub(crate) owner: Owner,
    /// One moment, and the monotonic clock's reading of it.
    origin: (Instant, u64),
}

impl Inner {
    pub(crate) fn nanoseconds(&self, time: Instant) -> u64 {
        match time.checked_duration_since(self.origin.0) {
            Some(later) => self.origin.1 + later.as_nanos() as u64,
            None => self.origin.1.saturating_sub((self.origin.0 - time).as_nanos() as u64),
        }
    }
}

/// The rules that bind a process, and its share of their budgets. Clones share them.
#[derive(Debug, Clone)]
pub struct Account(pub(crate) Arc<Inner>);

impl Account {
    pub(crate) fn new(meter: Meter) -> Self {
        let reading = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let (origin, (generation, state)) =
            ((Instant::now(), reading.as_nanos() as u64), Default::default());
        Self(Arc::new(Inner { generation, state, meter, owner: Owner::current(), origin }))
    }

    /// This process's, under the rules of [`Store::from_env`]. There is none if those are off.
    ///
    /// A thread follows changes of the rules and of the process's cgroup, within a second.
    pub fn current() -> Result<Option<Self>> {
        Self::watched(true)
    }

    /// The same for a broker's tenant. It shares no budget, which other tenants could spoil.
    #[doc(hidden)]
    pub fn as_tenant() -> Result<Option<Self>> {
        Self::watched(false)
    }

    fn watched(shares: bool) -> Result<Option<Self>> {
        static CURRENT: PerProcess<[OnceLock<Account>; 2]> = PerProcess::new();
        let current = &CURRENT.get()[usize::from(shares)];
        if let Some(account) = current.get() {
            return Ok(Some(account.clone()));
        }
        let follow = |store: Store| {
            let account = Self::fixed(Rule::default());
            account.follow(&store, shares);
            traffic::table();
            let watcher = std::thread::Builder::new().name("slipring-policy".into());
            let watched = account.clone();
            if let Err(error) = watcher.spawn(move || watched.watch(&store, shares)) {
                tracing::warn!(%error, "cannot start a thread, so changes of policy are not followed");
            }
            account
        };
        Ok(Store::from_env()?.map(|store| current.get_or_init(|| follow(store)).clone()))
    }

    /// One that only `rule` binds, and that shares nothing with other processes. It also works in a simulation.
    pub fn fixed(rule: Rule) -> Self {
        let account = Self::new(Meter::Threads);
        account.bind(vec![Entry { budget: 0, rule }], |_| Slots::default());
        account
    }

    /// The policy for one sender. With no `peer`, it denies nothing.
    pub fn gate(&self, peer: impl Into<Option<IpAddr>>) -> Gate {
        Gate::new(self.0.clone(), peer.into())
    }

    /// Whether the rules allow `peer` now.
    #[doc(hidden)]
    pub fn permits(&self, peer: IpAddr) -> bool {
        lock(&self.0.state).chain.iter().all(|entry| entry.rule.permits(peer))
    }

    /// Takes the rules that `store` now has for this process. If it cannot be read, the last ones stay.
    #[doc(hidden)]
    pub fn refresh(&self, store: &Store) {
        self.follow(store, true);
    }

    fn follow(&self, store: &Store, shares: bool) {
        let chain = store.book().and_then(|book| {
            if book.is_empty() {
                return Ok(Vec::new());
            }
            let cgroup = Cgroup::of(Path::new("/proc/self"));
            Ok(book.chain(&cgroup.map_err(|e| crate::Error::os("read /proc/self/cgroup", e))?))
        });
        let trouble = chain.as_ref().err().map(ToString::to_string);
        let known = std::mem::replace(&mut lock(&self.0.state).trouble, trouble.clone());
        let share = |budget| {
            store.open_budget(budget).map(|file| Slots::Shared(file.into())).unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot share a group's budget, so this process has one of its own");
                Slots::default()
            })
        };
        match chain {
            Ok(chain) if shares => self.bind(chain, share),
            Ok(chain) => self.bind(chain, |_| Slots::default()),
            Err(error) if known != trouble => tracing::warn!(%error, "the policy stays as it was"),
            Err(_) => {}
        }
    }

    /// Puts it under other rules. `share` gives the slots of a group's budget.
    pub(crate) fn bind(&self, chain: Vec<Entry>, mut share: impl FnMut(u64) -> Slots) {
        if lock(&self.0.state).chain == chain {
            return;
        }
        let own = chain.iter().filter_map(|entry| entry.rule.rate_per_process).min();
        let shared = chain.iter().filter_map(|entry| Some((entry.rule.rate?, share(entry.budget))));
        let budget =
            Budget::new(own.map(|rate| (rate, Slots::default())).into_iter().chain(shared));
        let mut state = lock(&self.0.state);
        (state.chain, state.budget) = (chain, budget);
        self.0.generation.fetch_add(1, Relaxed);
    }

    fn watch(&self, store: &Store, shares: bool) {
        let mut posts = None;
        loop {
            let now = traffic::own_posts();
            std::thread::sleep(if posts.replace(now) == Some(now) { LOOK_IDLE } else { LOOK_BUSY });
            self.follow(store, shares);
        }
    }
}
