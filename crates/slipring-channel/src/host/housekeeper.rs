//! The one thread that a process always has for its contexts. It runs handshakes, sends heartbeats, takes
//! operators' calls, finishes dropped contexts and stands in for blocked ones, and otherwise sleeps.
//!
//! Where a limit allows no further thread, whoever polls a context does its work in between.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::thread::{Pid, gettid};
use slipring_fabric::lock;
use slipring_link::{Listener, Meeting, SparePipe};

use super::control_server::Server;
use super::directory::Directory;
use super::mailbox::{Dial, Mailbox};
use super::task::Task;
use super::watched::{Closing, Watched};
use crate::error::Result;
use slipring_proto::connection::HEARTBEAT;

/// Handshakes under way with one address. A listener drops slow ones when it has many more.
const MAX_MEETINGS: usize = 64;
/// How long an exiting process waits for goodbyes, once nothing can be lost. They only spare its peers a wait.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) enum Order {
    /// Its clients go to the mailbox, for as long as `alive` is.
    Listen {
        listener: Box<Listener>,
        mailbox: Weak<Mailbox>,
        alive: Weak<()>,
    },
    Dial(Vec<SocketAddr>, Box<Dial>),
    Adopt(Box<dyn Closing>),
    Watch {
        watched: Weak<dyn Watched>,
        fd: Arc<OwnedFd>,
        alive: Weak<()>,
    },
    Exit,
}

/// What other threads share with the housekeeper.
#[derive(Debug)]
struct Shared {
    orders: Mutex<Vec<Order>>,
    bell: Arc<Mailbox>,
    event_loop: Mutex<EventLoop>,
    thread: OnceLock<Pid>,
    may_exit: Mutex<bool>,
    exit: Condvar,
}

#[derive(Debug)]
pub(super) struct Housekeeper {
    shared: Arc<Shared>,
    has_thread: bool,
}

impl Housekeeper {
    pub(super) fn start(directory: Arc<Directory>) -> Result<Self> {
        let control = Server::open().map(|server| Task::Control { server, rests_until: None });
        let event_loop = EventLoop {
            directory,
            tasks: Vec::from_iter(control),
            dial_queues: BTreeMap::new(),
            next_beat: Instant::now() + HEARTBEAT,
            exit_from: None,
        };
        let shared = Arc::new(Shared {
            orders: Mutex::default(),
            bell: Mailbox::new(0)?,
            event_loop: Mutex::new(event_loop),
            thread: OnceLock::new(),
            may_exit: Mutex::new(false),
            exit: Condvar::new(),
        });
        let theirs = shared.clone();
        let started =
            std::thread::Builder::new().name("slipring".into()).spawn(move || theirs.keep());
        if let Err(error) = &started {
            tracing::warn!(%error, "cannot start a thread, so connecting is slower and an idle process does not sleep");
        }
        Ok(Self { shared, has_thread: started.is_ok() })
    }

    #[inline]
    pub(super) fn has_thread(&self) -> bool {
        self.has_thread
    }

    pub(super) fn order(&self, order: Order) {
        let mut orders = lock(&self.shared.orders);
        orders.push(order);
        // Whoever left the first rings for all.
        let is_first = orders.len() == 1;
        drop(orders);
        if is_first {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        self.shared.bell.ring();
    }

    /// Does what can be done at once, in place of a thread.
    pub(super) fn help(&self) {
        // The housekeeper's own work may have brought us here.
        if let Ok(mut event_loop) = self.shared.event_loop.try_lock() {
            event_loop.turn(&self.shared, false);
        }
    }

    /// Closes every channel that it can reach, and waits until the process can exit with nothing lost.
    pub(super) fn finish(&self) {
        self.order(Order::Exit);
        if !self.has_thread() {
            if let Ok(mut event_loop) = self.shared.event_loop.try_lock() {
                while !event_loop.turn(&self.shared, true) {}
            }
        } else if self.shared.thread.get() != Some(&gettid()) {
            drop(self.shared.exit.wait_while(lock(&self.shared.may_exit), |may_exit| !*may_exit));
        }
    }
}

impl Shared {
    fn keep(&self) {
        /// If a user's code panics on this thread, the process must still be able to exit.
        struct LetGo<'a>(&'a Shared);
        impl Drop for LetGo<'_> {
            fn drop(&mut self) {
                self.0.allow_exit();
            }
        }
        let _let_go = LetGo(self);
        self.thread.get_or_init(gettid);
        let mut event_loop = lock(&self.event_loop);
        loop {
            if event_loop.turn(self, true) {
                self.allow_exit();
            }
        }
    }

    fn allow_exit(&self) {
        *lock(&self.may_exit) = true;
        self.exit.notify_all();
    }
}

/// The dials to one set of addresses.
#[derive(Debug, Default)]
struct DialQueue {
    under_way: usize,
    /// Each with the time at which its channel gives up.
    waiting: VecDeque<(Box<Dial>, Instant)>,
}

#[derive(Debug)]
struct EventLoop {
    directory: Arc<Directory>,
    tasks: Vec<Task>,
    dial_queues: BTreeMap<Vec<SocketAddr>, DialQueue>,
    next_beat: Instant,
    /// Present once the process is exiting: from when it no longer waits for goodbyes.
    exit_from: Option<Instant>,
}

impl EventLoop {
    /// Does all that is ready, after waiting for something if it `may_sleep`. Returns whether the process may exit.
    fn turn(&mut self, shared: &Shared, may_sleep: bool) -> bool {
        let orders = std::mem::take(&mut *lock(&shared.orders));
        orders.into_iter().for_each(|order| self.take(order));
        self.start_dials();
        let now = Instant::now();
        let mut deadline = if may_sleep { self.next_beat } else { now };
        if let Some(time) = self.exit_from {
            self.tasks.iter_mut().for_each(Task::begin_exit);
            if self.may_exit(now >= time) {
                self.exit_from = None;
                return true;
            } else if now < time {
                deadline = deadline.min(time);
            }
        }

        let mut ready = self.wait(&shared.bell, deadline).into_iter();
        let now = Instant::now();
        self.tasks.retain_mut(|task| {
            let goes_on = ready.next() != Some(true) || task.advance(&self.directory, now);
            if let (Task::Dial { addresses, .. }, false) = (task, goes_on) {
                self.dial_queues
                    .get_mut(addresses)
                    .into_iter()
                    .for_each(|queue| queue.under_way -= 1);
            }
            goes_on
        });
        if now >= self.next_beat {
            self.directory.beat();
            self.directory.publish_metrics();
            SparePipe::free_unused();
            self.tasks.iter_mut().for_each(Task::beat);
            self.next_beat = now + HEARTBEAT;
        }
        false
    }

    fn may_exit(&self, without_goodbyes: bool) -> bool {
        let mut closing = self.tasks.iter().filter_map(Task::exit_progress);
        closing.all(|progress| progress.is_done || progress.may_exit && without_goodbyes)
    }

    fn take(&mut self, order: Order) {
        match order {
            Order::Listen { listener, mailbox, alive } => {
                self.tasks.push(Task::Listen { listener, mailbox, alive, rests_until: None });
            }
            Order::Dial(addresses, dial) => {
                let expires = Instant::now() + dial.options.time_limit();
                self.dial_queues.entry(addresses).or_default().waiting.push_back((dial, expires));
            }
            Order::Adopt(context) => self.tasks.push(Task::linger(context)),
            Order::Watch { watched, fd, alive } => self.tasks.push(Task::watch(watched, fd, alive)),
            Order::Exit => self.exit_from = Some(Instant::now() + GOODBYE_TIMEOUT),
        }
    }

    fn start_dials(&mut self) {
        let now = Instant::now();
        self.dial_queues.retain(|addresses, queue| {
            while queue.under_way < MAX_MEETINGS
                && let Some((dial, expires)) = queue.waiting.pop_front()
            {
                if now >= expires {
                    self.directory.dialed(
                        &dial,
                        Err(slipring_link::Error::TimedOut(dial.options.time_limit())),
                    );
                    continue;
                }
                let mut meeting =
                    Meeting::dial(addresses.clone(), &dial.options, dial.call.clone());
                if let Some(result) = meeting.poll(now) {
                    self.directory.dialed(&dial, result);
                    continue;
                }
                self.tasks.push(Task::Dial { meeting, addresses: addresses.clone(), dial });
                queue.under_way += 1;
            }
            queue.under_way > 0
        });
    }

    /// Sleeps until `deadline` at the latest. Returns, for each task, whether it can go on.
    fn wait(&self, bell: &Mailbox, mut deadline: Instant) -> Vec<bool> {
        let (mut fds, now) = (vec![PollFd::new(bell, PollFlags::IN)], Instant::now());
        let mut spans = Vec::new();
        for task in &self.tasks {
            let (wanted, due) = task.interest(now);
            deadline = due.map_or(deadline, |due| due.min(deadline));
            spans.push((fds.len()..fds.len() + wanted.len(), due));
            fds.extend(wanted);
        }
        let left = Timespec::try_from(deadline.saturating_duration_since(now)).unwrap_or_default();
        // It fails only for a signal or for want of memory. Either way the loop comes back.
        let _ = rustix::event::poll(&mut fds, Some(&left));
        if !fds[0].revents().is_empty() {
            bell.collect();
        }
        let now = Instant::now();
        let is_ready = |(span, due): (std::ops::Range<usize>, Option<Instant>)| {
            due.is_some_and(|due| due <= now) || fds[span].iter().any(|fd| !fd.revents().is_empty())
        };
        spans.into_iter().map(is_ready).collect()
    }
}
