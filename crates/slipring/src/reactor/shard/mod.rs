//! One context, and the state of the task that drives it.
//!
//! # Why no wake-up is lost
//!
//! [`SharedChannel`] argues it for what a task does under its channel's lock alone. For the rest:
//!
//! 1. A task that waits for remote memory leaves its waker under the shard's lock, under which it found that it must wait.
//! 2. Any use of the context undoes its arming, so any use wakes a driver that is [`DriverState::Asleep`].
//! 3. A driver is [`DriverState::StandingBy`] only while all that tasks wait for would make the context's descriptor readable. A use
//!    that changes this wakes it.

mod memory;
mod watched;

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::task::Waker;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use memory::MemoryWaiters;
pub(crate) use memory::Topic;
use slipring_channel::runtime::{DeferDrops, SharedChannel, SocketLoad, Watchdog, lock};
use slipring_channel::{Channel, Context, Event, Usage};
use slotmap::SecondaryMap;
use smallvec::SmallVec;
use tokio::runtime::{self, Handle};
use tokio::sync::Notify;

use super::timer::Timer;

/// How often the keeper looks in while the driver is not asleep.
pub(super) const KEEPER_INTERVAL: Duration = Duration::from_millis(1);
/// Why a client that nobody has accepted is reset, as TCP does, so that it does not think that it was served.
pub(crate) const UNACCEPTED: &str = "its listener closed before accepting";

/// The values of [`Shard::phase`].
const RUNNING: u8 = 0;
/// The runtime has shut down, and streams fail. The housekeeper delivers what they had written.
const STOPPED: u8 = 1;
/// The process is exiting, and the housekeeper has closed every channel. Tasks that still run wait for ever.
const EXITING: u8 = 2;

/// What the driver is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum DriverState {
    /// It will run again soon.
    Polling,
    /// It waits for the descriptor while tasks use the context themselves, and the keeper sends late acknowledgements.
    StandingBy,
    /// It waits for the armed context.
    Asleep,
}

/// What tasks have asked of the driver since its last step.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Requests {
    /// One has used the context.
    pub(super) was_used: bool,
    /// One waits, and expects its answer soon.
    pub(super) wants_spin: bool,
}

/// A channel that a task holds.
#[derive(Debug)]
struct Member {
    channel: SharedChannel,
    /// The program has been given it, by `accept` or `connect`.
    is_accepted: bool,
    /// Present once it uses remote memory.
    memory: Option<Box<MemoryWaiters>>,
}

#[derive(Debug)]
struct State {
    context: Context,
    members: SecondaryMap<Channel, Member>,
    driver_state: DriverState,
    requests: Requests,
    /// The keeper's timer is set.
    keeper_is_due: bool,
    /// The driver has polled since the keeper last looked.
    was_driven: bool,
    /// When the keeper first found no channel, if none has come since.
    vacant_since: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct Shard {
    /// On lines of its own, since every read and write of every task reads some of the other fields.
    state: CachePadded<Mutex<State>>,
    /// A task reads this under its channel's lock, and whoever changes it then takes that lock to wake the task.
    phase: AtomicU8,
    /// The driver has lately woken several tasks at once, so none should keep its thread by spinning.
    is_busy: AtomicBool,
    /// The driver's last two wakings of a task were far apart, so spinning for the next would cost more than sleeping.
    is_sparse: AtomicBool,
    /// Tasks hold more than one of its channels.
    has_several: AtomicBool,
    spin_limit: Duration,
    runtime: runtime::Id,
    /// None on a current-thread runtime.
    workers: usize,
    /// Threads that wait for the lock. Whoever spins with it stops for them.
    contenders: CachePadded<AtomicU32>,
    wakes_driver: Notify,
    keeper_timer: Timer,
    /// The driver or the keeper has run since the housekeeper last asked.
    has_run: AtomicBool,
    /// After `state`, so that an exiting process waits until the context has been handed over.
    watchdog: OnceLock<Watchdog>,
}

impl Shard {
    pub(super) fn new(
        context: Context,
        spin_limit: Duration,
        workers: usize,
    ) -> io::Result<Arc<Self>> {
        let fd = context.shared_fd();
        let state = State {
            context,
            members: SecondaryMap::new(),
            driver_state: DriverState::Polling,
            requests: Requests::default(),
            keeper_is_due: false,
            was_driven: false,
            vacant_since: None,
        };
        let shard = Arc::new(Self {
            state: Mutex::new(state).into(),
            phase: AtomicU8::new(RUNNING),
            is_busy: AtomicBool::new(false),
            is_sparse: AtomicBool::new(false),
            has_several: AtomicBool::new(false),
            runtime: Handle::current().id(),
            spin_limit,
            workers,
            contenders: CachePadded::default(),
            wakes_driver: Notify::new(),
            keeper_timer: Timer::new()?,
            has_run: AtomicBool::new(true),
            watchdog: OnceLock::new(),
        });
        let watchdog = Watchdog::new(Arc::downgrade(&shard) as _, fd)?;
        shard.watchdog.get_or_init(|| watchdog);
        Ok(shard)
    }

    #[inline]
    pub(super) fn check_running(&self) -> io::Result<()> {
        if self.phase.load(Relaxed) == RUNNING { Ok(()) } else { Err(shut_down()) }
    }

    #[inline]
    pub(super) fn is_exiting(&self) -> bool {
        self.phase.load(Relaxed) == EXITING
    }

    pub(super) fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    pub(super) fn is_sparse(&self) -> bool {
        self.is_sparse.load(Relaxed)
    }

    pub(super) fn spin_limit(&self) -> Duration {
        self.spin_limit
    }

    /// Whether the caller is a multi-thread runtime's `block_on`, which has a thread to itself.
    pub(super) fn caller_is_off_worker(&self) -> bool {
        self.workers > 0 && tokio::task::try_id().is_none()
    }

    /// Whether spinning for a socket can pay. Its input wakes any worker that sleeps, which then competes with the spin.
    pub(super) fn may_spin_for_sockets(&self) -> bool {
        self.workers <= 1
    }

    /// Whether the calling task should read a socket with this `load` itself. Short messages on a lone socket come sooner to a
    /// driver that spins.
    #[inline]
    pub(super) fn lets_reader_have(&self, load: SocketLoad) -> bool {
        let would_spin = || {
            self.may_spin_for_sockets()
                && !self.spin_limit.is_zero()
                && !self.has_several.load(Relaxed)
        };
        let is_on_runtime = || {
            !self.caller_is_off_worker()
                && Handle::try_current().is_ok_and(|handle| handle.id() == self.runtime)
        };
        match load {
            SocketLoad::Light => false,
            SocketLoad::Busy => !would_spin() && is_on_runtime(),
            SocketLoad::Bulk => is_on_runtime(),
        }
    }

    pub(super) fn keeper_timer(&self) -> &Timer {
        &self.keeper_timer
    }

    pub(super) async fn driver_is_wanted(&self) {
        self.wakes_driver.notified().await;
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    #[inline]
    fn locked<'a>(&'a self, state: MutexGuard<'a, State>) -> Locked<'a> {
        let wakeups =
            Wakeups { shard: self, tasks: SmallVec::new(), driver: false, has_served: false };
        Locked { state, _defer_drops: DeferDrops::enter(), wakeups }
    }

    #[inline]
    pub(super) fn try_lock(&self) -> Option<Locked<'_>> {
        match self.state.try_lock() {
            Ok(state) => Some(self.locked(state)),
            Err(TryLockError::Poisoned(state)) => Some(self.locked(state.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> Locked<'_> {
        self.try_lock().unwrap_or_else(|| self.contend())
    }

    #[cold]
    fn contend(&self) -> Locked<'_> {
        self.contenders.fetch_add(1, Relaxed);
        let state = lock(&self.state);
        self.contenders.fetch_sub(1, Relaxed);
        self.locked(state)
    }

    /// Locks it for a task that uses the context.
    #[inline]
    pub(super) fn lock_for_task(&self) -> Locked<'_> {
        let mut locked = self.lock();
        locked.state.requests.was_used = true;
        if locked.state.driver_state == DriverState::Asleep {
            locked.wake_driver();
        }
        locked
    }
}

#[cold]
fn shut_down() -> io::Error {
    io::Error::other("the runtime that made this stream has shut down")
}

/// A shard as its driver or its keeper holds it. When either stops, so does the shard.
#[derive(Debug)]
pub(super) struct ShardTaskGuard(pub(super) Arc<Shard>);

impl ShardTaskGuard {
    pub(super) const COUNT: usize = 2;
}

impl Drop for ShardTaskGuard {
    fn drop(&mut self) {
        let mut locked = self.0.lock();
        let _ = self.0.phase.compare_exchange(RUNNING, STOPPED, Relaxed, Relaxed);
        locked.wake_driver();
        self.0.keeper_timer.set(KEEPER_INTERVAL);
        for member in locked.state.members.values_mut() {
            member.channel.take_wakers(&mut locked.wakeups.tasks);
            member
                .memory
                .iter_mut()
                .for_each(|memory| memory.take_wakers(&mut locked.wakeups.tasks));
        }
    }
}

/// Wakes its tasks when it is dropped.
#[derive(Debug)]
struct Wakeups<'a> {
    shard: &'a Shard,
    tasks: SmallVec<[Waker; 8]>,
    driver: bool,
    /// The context has done work for a peer.
    has_served: bool,
}

impl Drop for Wakeups<'_> {
    #[inline]
    fn drop(&mut self) {
        // The driver goes first, since tokio runs next the task that was woken last.
        if self.driver {
            self.shard.wakes_driver.notify_one();
        }
        if !self.tasks.is_empty() {
            self.tasks.drain(..).for_each(Waker::wake);
        }
    }
}

/// A locked shard.
#[derive(Debug)]
pub(super) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    /// These come after `state`, so that no destructor of the user's, and no waker, runs under the lock.
    _defer_drops: DeferDrops,
    wakeups: Wakeups<'a>,
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.take_news();
        if self.state.driver_state == DriverState::StandingBy && self.state.context.needs_polling()
        {
            self.wake_driver();
        }
    }
}

/// For anyone.
impl Locked<'_> {
    #[inline(always)]
    pub(super) fn context(&mut self) -> io::Result<&mut Context> {
        self.wakeups.shard.check_running()?;
        Ok(&mut self.state.context)
    }

    /// The context, even if the runtime has shut down. It is for closing things.
    pub(super) fn context_at_any_time(&mut self) -> &mut Context {
        &mut self.state.context
    }

    pub(super) fn usage(&self) -> Usage {
        self.state.context.usage()
    }

    /// Polls the context once. Returns whether a lane had anything.
    #[inline]
    pub(super) fn poll(&mut self) -> io::Result<bool> {
        let has_news = self.state.context.drive()?;
        self.take_news();
        Ok(has_news)
    }

    /// Collects the wakers of the tasks that the context has news for.
    #[inline]
    fn take_news(&mut self) {
        self.state.context.take_woken(&mut self.wakeups.tasks);
        while let Some(event) = self.state.context.next_event() {
            match event {
                Event::Memory(channel) => self.take_memory_news(channel),
                Event::Closed(channel) => self.wake_memory_waiters(channel),
                _ => {}
            }
        }
    }

    /// Whether some task will be woken when the lock is released, or polling has paid as well by serving a peer.
    #[inline]
    pub(super) fn has_woken(&self) -> bool {
        !self.wakeups.tasks.is_empty() || self.wakeups.has_served
    }

    fn wake_driver(&mut self) {
        if self.state.driver_state != DriverState::Polling {
            self.wakeups.driver = true;
            self.keep_polling();
        }
    }

    /// Has the driver spin for a task that is about to wait, if that has been paying.
    pub(super) fn request_spin(&mut self) {
        self.state.requests.wants_spin = true;
        self.state.context.start_polling();
        self.wake_driver();
    }

    pub(super) fn add(&mut self, id: Channel, channel: SharedChannel) {
        self.state.vacant_since = None;
        self.state.members.insert(id, Member { channel, is_accepted: false, memory: None });
        self.wakeups.shard.has_several.store(self.state.members.len() > 1, Relaxed);
    }

    pub(super) fn note_accepted(&mut self, id: Channel) {
        self.state.members[id].is_accepted = true;
    }

    /// Closes a channel that no task holds any more, in the background.
    pub(super) fn release(&mut self, id: Channel) {
        self.wake_memory_waiters(id);
        if let Some(member) = self.state.members.remove(id) {
            member.channel.take_wakers(&mut self.wakeups.tasks);
        }
        self.wakeups.shard.has_several.store(self.state.members.len() > 1, Relaxed);
        self.state.context.release(id);
        let _ = self.state.context.transmit();
    }
}

/// For the driver and the keeper.
impl Locked<'_> {
    /// Notes that the runtime runs our tasks. It fails if they should stop.
    #[inline]
    fn note_run(&mut self) -> io::Result<()> {
        self.context()?.note_stalled(false);
        if !self.wakeups.shard.has_run.load(Relaxed) {
            self.wakeups.shard.has_run.store(true, Relaxed);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn begin_step(&mut self) -> io::Result<Requests> {
        self.note_run()?;
        (self.state.driver_state, self.state.was_driven) = (DriverState::Polling, true);
        self.state.context.start_polling();
        let mut requests = std::mem::take(&mut self.state.requests);
        requests.wants_spin |= requests.was_used && self.is_awaited();
        Ok(requests)
    }

    /// Whether a task depends on adapters or on remote memory, which only the driver polls for it.
    pub(super) fn is_awaited(&self) -> bool {
        self.state.context.is_awaited()
    }

    pub(super) fn has_delayed_acks(&self) -> bool {
        self.state.context.has_delayed_acks()
    }

    /// Whether its one channel has a task that will look at the ring itself before it waits.
    pub(super) fn lone_task_is_running(&self) -> bool {
        let members = &self.state.members;
        members.len() == 1
            && !self.is_awaited()
            && members.values().all(|member| member.channel.has_no_waiter())
    }

    pub(super) fn polls_lanes(&self) -> bool {
        self.state.context.polls_lanes()
    }

    pub(super) fn woken_count(&self) -> usize {
        self.wakeups.tasks.len()
    }

    /// Notes how many tasks the driver has woken at once, and whether that came long after the last time. Returns whether they are several.
    pub(super) fn note_woken(&self, is_sparse: bool) -> bool {
        let (shard, is_busy) = (self.wakeups.shard, self.wakeups.tasks.len() > 2);
        for (flag, value) in [(&shard.is_busy, is_busy), (&shard.is_sparse, is_sparse)] {
            if flag.load(Relaxed) != value {
                flag.store(value, Relaxed);
            }
        }
        is_busy
    }

    /// Notes that the driver will run again soon. The keeper stands in if it cannot.
    #[inline]
    pub(super) fn keep_polling(&mut self) -> DriverState {
        self.call_keeper();
        self.state.driver_state = DriverState::Polling;
        DriverState::Polling
    }

    fn call_keeper(&mut self) {
        if !std::mem::replace(&mut self.state.keeper_is_due, true) {
            self.wakeups.shard.keeper_timer.set(KEEPER_INTERVAL);
        }
    }

    /// Lets the driver wait, unless there is work. It only stands by if `tasks_use_context`, since each use would wake it.
    pub(super) fn stop_polling(&mut self, tasks_use_context: bool) -> io::Result<DriverState> {
        let stands_by = tasks_use_context && !self.is_awaited();
        let context = &mut self.state.context;
        let may_wait = if stands_by { context.stand_by()? } else { context.prepare_to_sleep()? };
        if !may_wait {
            return Ok(self.keep_polling());
        }
        if stands_by || self.state.context.channel_count() == 0 && self.state.vacant_since.is_none()
        {
            self.call_keeper();
        }
        self.state.driver_state =
            if stands_by { DriverState::StandingBy } else { DriverState::Asleep };
        Ok(self.state.driver_state)
    }

    /// Does the keeper's work. Returns for how long the shard has had no channel, if the driver sleeps and it has none.
    pub(super) fn back_up_driver(&mut self) -> io::Result<Option<Duration>> {
        self.note_run()?;
        self.state.keeper_is_due = false;
        if self.state.driver_state == DriverState::Asleep {
            // Not from the last waking, or whoever asks for reports would keep it alive.
            let is_vacant = self.state.context.channel_count() == 0;
            return Ok(is_vacant
                .then(|| self.state.vacant_since.get_or_insert_with(Instant::now).elapsed()));
        }
        if !std::mem::take(&mut self.state.was_driven) {
            self.poll()?;
        }
        if self.state.driver_state == DriverState::StandingBy
            && !std::mem::take(&mut self.state.requests.was_used)
        {
            self.wake_driver();
        }
        self.call_keeper();
        Ok(None)
    }
}
