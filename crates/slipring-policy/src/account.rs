//! What binds one process.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use slipring_fabric::{Error, OwningProcess, PerProcess, Result};

use crate::budget::Budget;
use crate::follower::Follower;
use crate::rules_file::Entry;
use crate::slots::Slots;
use crate::traffic::{self, Meter};
use crate::{Rule, Store, lock};

// A timer does what inotify cannot: the kernel reports no move of a process to another cgroup, and the users who share
// a budget change as their processes come and go. inotify also allows a user only 128 instances by default.
/// How often the rules are read while there is traffic, and while there is none.
const REFRESH_WHILE_BUSY: Duration = Duration::from_millis(200);
const REFRESH_WHILE_IDLE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct State {
    /// The rules of its cgroup and of those above, the nearest first.
    pub(crate) chain: Vec<Entry>,
    pub(crate) budget: Budget,
    /// Why the rules cannot be used.
    error: Option<Error>,
}

#[derive(Debug)]
pub(crate) struct Inner {
    /// Counts the changes of rules. It grows only under the lock.
    pub(crate) generation: AtomicU64,
    pub(crate) state: Mutex<State>,
    /// It is locked before the state.
    follower: Mutex<Follower>,
    pub(crate) meter: Meter,
    pub(crate) owner: OwningProcess,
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
        Self(Arc::new(Inner {
            generation: AtomicU64::new(0),
            state: Mutex::default(),
            follower: Mutex::default(),
            meter,
            owner: OwningProcess::current(),
            origin: (Instant::now(), reading.as_nanos() as u64),
        }))
    }

    /// This process's, under the rules of [`Store::from_env`]. There is none if those are off.
    ///
    /// A thread follows changes of the rules and of the process's cgroup, within a second. While the rules cannot be
    /// used this fails, and the gates that exist stay under the last ones.
    pub fn current() -> Result<Option<Self>> {
        Self::current_account(true)
    }

    /// The same for a broker's tenant. It shares no budget, which other tenants could spoil.
    #[doc(hidden)]
    pub fn as_tenant() -> Result<Option<Self>> {
        Self::current_account(false)
    }

    fn current_account(shares: bool) -> Result<Option<Self>> {
        static CURRENT: PerProcess<[OnceLock<CurrentAccount>; 2]> = PerProcess::new();
        let current = &CURRENT.get()[usize::from(shares)];
        let current_account = match current.get() {
            Some(current_account) => current_account,
            None => {
                let Some(store) = Store::from_env()? else { return Ok(None) };
                current.get_or_init(|| CurrentAccount::new(store, shares))
            }
        };
        current_account.account().map(Some)
    }

    /// One that only `rule` binds, and that shares nothing with other processes. It also works in a simulation.
    pub fn fixed(rule: Rule) -> Self {
        let account = Self::new(Meter::Threads);
        account.bind(vec![Entry { budget: 0, rule }], |_| Slots::default());
        account
    }

    /// A number that changes whenever the rules do.
    #[doc(hidden)]
    pub fn generation(&self) -> u64 {
        self.0.generation.load(Relaxed)
    }

    /// Whether the rules allow `peer` now.
    #[doc(hidden)]
    pub fn permits(&self, peer: IpAddr) -> bool {
        lock(&self.0.state).chain.iter().all(|entry| entry.rule.permits(peer))
    }

    /// Whether the rules allow a peer whose address is unknown, as they do unless one lists the only peers.
    #[doc(hidden)]
    pub fn permits_unknown(&self) -> bool {
        lock(&self.0.state).chain.iter().all(|entry| entry.rule.allow.is_empty())
    }

    /// Fails if the rules could not be used at the last look. No new connection may then be made.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        lock(&self.0.state).error.clone().map_or(Ok(()), Err)
    }

    /// Takes the rules that `store` now has for this process. If it cannot be read, the last ones stay.
    #[doc(hidden)]
    pub fn refresh(&self, store: &Store) {
        self.follow(store, true);
    }

    fn follow(&self, store: &Store, shares: bool) {
        let mut follower = lock(&self.0.follower);
        let error = match follower.read(store, shares) {
            Ok(Some(chain)) => {
                self.bind(chain, |budget| follower.slots(budget));
                None
            }
            Ok(None) => None,
            Err(error) => Some(error),
        };
        let known = std::mem::replace(&mut lock(&self.0.state).error, error.clone());
        if let Some(error) = error
            && known.is_none_or(|known| known.to_string() != error.to_string())
        {
            tracing::warn!(%error, "new connections are refused, and open ones keep the last rules");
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
}

/// The process's account, and the thread that keeps it current.
#[derive(Debug)]
struct CurrentAccount {
    account: Account,
    store: Store,
    shares: bool,
    has_thread: Mutex<bool>,
}

impl CurrentAccount {
    fn new(store: Store, shares: bool) -> Self {
        traffic::table();
        Self { account: Account::fixed(Rule::default()), store, shares, has_thread: false.into() }
    }

    /// The account for a new connection. Where no thread can start, each of those looks at the rules instead.
    fn account(&'static self) -> Result<Account> {
        let mut has_thread = lock(&self.has_thread);
        if !*has_thread || self.account.check().is_err() {
            self.account.follow(&self.store, self.shares);
        }
        if !*has_thread {
            let thread = std::thread::Builder::new().name("slipring-policy".into());
            match thread.spawn(move || self.watch()) {
                Ok(_) => *has_thread = true,
                Err(error) => tracing::debug!(%error, "no thread follows the policy"),
            }
        }
        self.account.check().map(|()| self.account.clone())
    }

    fn watch(&self) {
        let mut posts = None;
        loop {
            let now = traffic::own_posts();
            std::thread::sleep(if posts.replace(now) == Some(now) {
                REFRESH_WHILE_IDLE
            } else {
                REFRESH_WHILE_BUSY
            });
            self.account.follow(&self.store, self.shares);
        }
    }
}
