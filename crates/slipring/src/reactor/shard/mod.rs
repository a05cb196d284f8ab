//! One context, and the tasks that wait on it.
//!
//! # Why no wake-up is lost
//!
//! 1. A task leaves its waker under the same lock under which it found that it must wait.
//! 2. Any use of the context undoes its arming, so any use rouses a driver that is [`Pace::Asleep`].
//! 3. A driver is [`Pace::StandingBy`] only while no task waits, nothing is unsent and no channel uses remote
//!    memory. Each of those rouses it.

mod memory;
mod watched;

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::task::Waker;
use std::time::Instant;

use memory::MemoryWaiters;
use slipring_channel::{Channel, Context, Event, Progress, Section, Watchdog};
use slotmap::SecondaryMap;
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::keeper::{LOOK_IN, Timer};
use super::{Pool, loan};

/// Events taken in one go, so that a flood cannot keep the thread.
const MAX_EVENTS: usize = 256;

/// Who waits on a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Reader,
    Writer,
}

/// What the driver is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    /// It will run again soon.
    Polling,
    /// Tasks do their own polling, and the keeper sends late acknowledgements.
    StandingBy,
    /// It waits for the armed context.
    Asleep,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    /// The runtime has shut down, and streams fail. The housekeeper delivers what they had written.
    Closed,
    /// The process is exiting, and the housekeeper has closed every channel. Tasks that still run wait for ever.
    Exiting,
}

#[derive(Debug, Default)]
struct Waiters {
    wakers: [Option<Waker>; 2],
    /// The channel is on the list of those with unsent data.
    unsent: bool,
    /// The program has been given it, by `accept` or `connect`.
    accepted: bool,
    /// Present once it uses remote memory.
    memory: Option<Box<MemoryWaiters>>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) context: Context,
    life: Life,
    /// The keeper will look in soon.
    pub(super) kept: bool,
    /// The driver has polled since the keeper last looked.
    pub(super) driven: bool,
    /// When the keeper first found no channel, if none has come since.
    pub(super) vacant_since: Option<Instant>,
    pub(super) pace: Pace,
    /// A task has used the context since the driver, or while that stands by the keeper, last looked.
    pub(super) used: bool,
    waiters: SecondaryMap<Channel, Waiters>,
    /// The number of readers and writers that wait, and of channels that use remote memory.
    waiting: usize,
    unsent: Vec<Channel>,
}

#[derive(Debug)]
pub(super) struct Shard {
    pub(super) pool: Arc<Pool>,
    pub(super) rouse: Notify,
    pub(super) timer: Timer,
    state: Mutex<State>,
    /// Threads that wait for the lock. Whoever spins with it stops for them.
    contenders: AtomicU32,
    /// The driver or the keeper has run since the housekeeper last asked.
    has_run: AtomicBool,
    /// After `state`, so that an exiting process waits until the context has been handed over.
    watchdog: OnceLock<Watchdog>,
}

impl Shard {
    pub(super) fn new(pool: Arc<Pool>, context: Context, timer: Timer) -> io::Result<Arc<Self>> {
        let fd = context.shared_fd();
        let state = State {
            context,
            life: Life::Running,
            kept: false,
            driven: false,
            vacant_since: None,
            pace: Pace::Polling,
            used: false,
            waiters: SecondaryMap::new(),
            waiting: 0,
            unsent: Vec::new(),
        };
        let shard = Arc::new(Self {
            pool,
            timer,
            rouse: Notify::new(),
            state: Mutex::new(state),
            contenders: AtomicU32::new(0),
            has_run: AtomicBool::new(true),
            watchdog: OnceLock::new(),
        });
        let watchdog = Watchdog::new(Arc::downgrade(&shard) as _, fd)?;
        shard.watchdog.get_or_init(|| watchdog);
        Ok(shard)
    }

    #[inline]
    fn locked<'a>(&'a self, state: MutexGuard<'a, State>) -> Locked<'a> {
        Locked {
            state,
            _section: Section::enter(),
            news: News { shard: self, wakers: SmallVec::new(), rouse: false, served: false },
        }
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
        assert!(
            !loan::is_lending(),
            "a closure that fills or reads in place must not use a stream"
        );
        self.try_lock().unwrap_or_else(|| self.contend())
    }

    #[cold]
    fn contend(&self) -> Locked<'_> {
        self.contenders.fetch_add(1, Relaxed);
        let state = crate::lock(&self.state);
        self.contenders.fetch_sub(1, Relaxed);
        self.locked(state)
    }

    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }
}

/// A shard as its driver or its keeper holds it. When either stops, the shard is closed.
#[derive(Debug)]
pub(super) struct Service(pub(super) Arc<Shard>);

impl Service {
    pub(super) const COUNT: usize = 2;
}

impl Drop for Service {
    fn drop(&mut self) {
        let mut shard = self.0.lock();
        if shard.state.life == Life::Running {
            shard.state.life = Life::Closed;
        }
        shard.rouse();
        self.0.timer.set(LOOK_IN);
        for channel in Vec::from_iter(shard.state.waiters.keys()) {
            shard.wake_all(channel);
        }
    }
}

/// Wakes its tasks when it is dropped.
#[derive(Debug)]
struct News<'a> {
    shard: &'a Shard,
    wakers: SmallVec<[Waker; 4]>,
    rouse: bool,
    /// The context has done work for a peer.
    served: bool,
}

impl Drop for News<'_> {
    #[inline]
    fn drop(&mut self) {
        // The driver goes first, since tokio runs next the task that was woken last.
        if self.rouse {
            self.shard.rouse.notify_one();
        }
        if !self.wakers.is_empty() {
            self.wakers.drain(..).for_each(Waker::wake);
        }
    }
}

/// A locked shard.
#[derive(Debug)]
pub(super) struct Locked<'a> {
    pub(super) state: MutexGuard<'a, State>,
    /// These come after `state`, so that no destructor of the user's, and no waker, runs under the lock.
    _section: Section,
    news: News<'a>,
}

impl Locked<'_> {
    #[inline(always)]
    pub(super) fn context(&mut self) -> io::Result<&mut Context> {
        if self.state.life != Life::Running {
            return Err(shut_down());
        }
        Ok(&mut self.state.context)
    }

    #[inline]
    pub(super) fn is_exiting(&self) -> bool {
        self.state.life == Life::Exiting
    }

    /// Notes that the runtime runs our tasks. It fails if they should stop.
    #[inline]
    pub(super) fn note_run(&mut self) -> io::Result<()> {
        self.context()?.note_stalled(false);
        if !self.news.shard.has_run.load(Relaxed) {
            self.news.shard.has_run.store(true, Relaxed);
        }
        Ok(())
    }

    /// Notes that the driver is not asleep.
    #[inline]
    pub(super) fn set_polling(&mut self) {
        self.state.pace = Pace::Polling;
        if !std::mem::replace(&mut self.state.kept, true) {
            self.news.shard.timer.set(LOOK_IN);
        }
    }

    #[inline]
    pub(super) fn rouse(&mut self) {
        if self.state.pace != Pace::Polling {
            self.news.rouse = true;
            self.set_polling();
        }
    }

    /// Notes that a task uses the context.
    #[inline]
    pub(super) fn note_use(&mut self) {
        self.state.used = true;
        if self.state.pace == Pace::Asleep {
            self.rouse();
        }
    }

    /// Has the driver see to it that what `channel` could not send at once leaves.
    #[inline]
    pub(super) fn note_write(&mut self, channel: Channel) {
        let state = &mut *self.state;
        if has_unsent(&state.context, channel)
            && !std::mem::replace(&mut state.waiters[channel].unsent, true)
        {
            state.unsent.push(channel);
            self.rouse();
        }
    }

    /// Whether anything depends on the driver.
    pub(super) fn is_awaited(&mut self) -> bool {
        let State { context, unsent, waiters, waiting, .. } = &mut *self.state;
        while let Some(channel) = unsent.pop_if(|channel| !has_unsent(context, *channel)) {
            waiters.get_mut(channel).into_iter().for_each(|waiters| waiters.unsent = false);
        }
        *waiting > 0 || !unsent.is_empty()
    }

    pub(super) fn enter(&mut self, channel: Channel) {
        self.state.vacant_since = None;
        self.state.waiters.insert(channel, Waiters::default());
    }

    pub(super) fn note_accepted(&mut self, channel: Channel) {
        self.state.waiters[channel].accepted = true;
    }

    pub(super) fn leave(&mut self, channel: Channel) {
        self.wake_all(channel);
        let Waiters { unsent, memory, .. } = self.state.waiters.remove(channel).unwrap_or_default();
        self.state.waiting -= usize::from(memory.is_some());
        if unsent {
            self.state.unsent.retain(|other| *other != channel);
        }
    }

    fn wake_all(&mut self, channel: Channel) {
        self.wake(channel, &[Side::Reader, Side::Writer]);
        if let Some(memory) =
            self.state.waiters.get_mut(channel).and_then(|waiters| waiters.memory.as_mut())
        {
            self.news.wakers.extend(std::mem::take(&mut memory.wakers).into_values());
        }
    }

    #[inline]
    pub(super) fn take_waker(&mut self, channel: Channel, side: Side) -> Option<Waker> {
        let waker = self.state.waiters.get_mut(channel)?.wakers[side as usize].take()?;
        self.state.waiting -= 1;
        Some(waker)
    }

    /// Leaves a waker where there is none.
    #[inline]
    pub(super) fn wait(&mut self, channel: Channel, side: Side, waker: Waker) {
        self.state.waiters[channel].wakers[side as usize] = Some(waker);
        self.state.waiting += 1;
        self.rouse();
    }

    #[inline]
    fn wake(&mut self, channel: Channel, sides: &[Side]) {
        for &side in sides {
            if let Some(waker) = self.take_waker(channel, side) {
                self.news.wakers.push(waker);
            }
        }
    }

    /// Whether some task will be woken when the lock is released, or polling has paid as well by serving a peer.
    #[inline]
    pub(super) fn has_woken(&self) -> bool {
        !self.news.wakers.is_empty() || self.news.served
    }

    pub(super) fn has_served(&self) -> bool {
        self.news.served
    }

    /// Polls the context once, and acts on its event. Returns the channel that that was about.
    #[inline]
    pub(super) fn poll(&mut self) -> io::Result<Option<Channel>> {
        let Some(event) = self.state.context.poll()? else { return Ok(None) };
        match event {
            Event::Readable(channel) => self.wake(channel, &[Side::Reader]),
            Event::Writable(channel) | Event::Acknowledged(channel) => {
                self.wake(channel, &[Side::Writer])
            }
            Event::Memory(channel) => self.take_news(channel),
            _ => self.wake_all(event.channel()),
        }
        Ok(Some(event.channel()))
    }

    #[inline]
    pub(super) fn take_events(&mut self) -> io::Result<()> {
        for _ in 0..MAX_EVENTS {
            if self.poll()?.is_none() {
                break;
            }
        }
        Ok(())
    }
}

#[cold]
fn shut_down() -> io::Error {
    io::Error::other("the runtime that made this stream has shut down")
}

#[inline]
fn has_unsent(context: &Context, channel: Channel) -> bool {
    matches!(context.progress(channel), Ok(Progress::Unsent))
}
