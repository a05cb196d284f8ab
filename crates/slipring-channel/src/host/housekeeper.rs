//! The one thread that a process always has for its contexts. It runs handshakes, sends heartbeats, takes
//! operators' calls and finishes dropped contexts, and otherwise sleeps.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use slipring_link::{Arrival, Listener, Meeting};

use super::{Dial, Directory, HEARTBEAT, Mailbox};
use crate::context::Core;
use crate::control::Server;
use crate::{Error, Result};

/// Handshakes under way with one address. A listener drops slow ones when it has many more.
const MAX_MEETINGS: usize = 64;
/// How long a listener rests when it cannot accept, as for want of descriptors.
const REST: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) enum Order {
    /// Its clients go to the mailbox, for as long as the last field is alive.
    Listen(Box<Listener>, Weak<Mailbox>, Weak<()>),
    Dial(Vec<SocketAddr>, Box<Dial>),
    Adopt(Box<Core>),
}

#[derive(Debug)]
pub(super) struct Housekeeper {
    orders: mpsc::Sender<Order>,
    bell: Arc<Mailbox>,
}

impl Housekeeper {
    pub(super) fn start(directory: Arc<Directory>) -> Result<Self> {
        let ((orders, received), bell) = (mpsc::channel(), Mailbox::new(0)?);
        let tasks = Vec::from_iter(
            Server::open().map(|server| Task::Control { server, rests_until: None }),
        );
        let mut house = House { directory, bell: bell.clone(), tasks, lines: BTreeMap::new() };
        let thread = std::thread::Builder::new().name("slipring".into());
        thread.spawn(move || house.keep(&received)).map_err(|e| Error::os("start a thread", e))?;
        Ok(Self { orders, bell })
    }

    pub(super) fn order(&self, order: Order) {
        let _ = self.orders.send(order);
        self.bell.ring();
    }
}

#[derive(Debug)]
enum Task {
    Listen {
        listener: Box<Listener>,
        mailbox: Weak<Mailbox>,
        alive: Weak<()>,
        rests_until: Option<Instant>,
    },
    Dial {
        meeting: Meeting,
        addresses: Vec<SocketAddr>,
        dial: Box<Dial>,
    },
    Control {
        server: Server,
        rests_until: Option<Instant>,
    },
    Linger {
        core: Box<Core>,
        asleep: bool,
    },
}

impl Task {
    /// What it waits for, and until when.
    fn interest(&self, now: Instant) -> (Vec<PollFd<'_>>, Option<Instant>) {
        match self {
            Self::Listen { rests_until: Some(time), .. }
            | Self::Control { rests_until: Some(time), .. } => (Vec::new(), Some(*time)),
            Self::Control { server, .. } => (vec![PollFd::new(server, PollFlags::IN)], None),
            Self::Listen { listener, .. } => listener.interest(),
            Self::Dial { meeting, .. } => {
                let (fd, due) = meeting.interest();
                (Vec::from_iter(fd), due.or(Some(now)))
            }
            Self::Linger { core, asleep } => {
                (vec![PollFd::new(&**core, PollFlags::IN)], (!asleep).then_some(now))
            }
        }
    }

    /// Returns whether it goes on.
    fn advance(&mut self, directory: &Arc<Directory>, now: Instant) -> bool {
        match self {
            Self::Control { server, rests_until } => {
                *rests_until = (!server.accept(directory)).then(|| now + REST);
                true
            }
            Self::Listen { listener, mailbox, alive, rests_until } => {
                let Some(mailbox) = mailbox.upgrade().filter(|_| alive.strong_count() > 0) else {
                    return false;
                };
                if mailbox.is_crowded() {
                    *rests_until = Some(now + REST);
                    return true;
                }
                let arrival = listener
                    .next(Duration::ZERO)
                    .inspect_err(|error| tracing::debug!(%error, "the listener rests"));
                *rests_until = arrival.is_err().then(|| now + REST);
                match arrival {
                    Ok(Some(Arrival::Standby(standby))) => directory
                        .receive(standby)
                        .into_iter()
                        .for_each(|guest| mailbox.usher(guest)),
                    Ok(Some(Arrival::Plain(socket, peer))) => mailbox.usher_plain(socket, peer),
                    _ => {}
                }
                true
            }
            Self::Dial { meeting, dial, .. } => {
                meeting.poll(now).map(|result| directory.dialed(dial, result)).is_none()
            }
            Self::Linger { core, asleep } => {
                core.linger().map(|may_sleep| *asleep = may_sleep).is_some()
            }
        }
    }
}

/// The dials to one set of addresses.
#[derive(Debug, Default)]
struct Line {
    under_way: usize,
    /// Each with the time at which its channel gives up.
    waiting: VecDeque<(Box<Dial>, Instant)>,
}

#[derive(Debug)]
struct House {
    directory: Arc<Directory>,
    bell: Arc<Mailbox>,
    tasks: Vec<Task>,
    lines: BTreeMap<Vec<SocketAddr>, Line>,
}

impl House {
    fn keep(&mut self, orders: &mpsc::Receiver<Order>) {
        let mut next_beat = Instant::now() + HEARTBEAT;
        loop {
            self.bell.collect();
            orders.try_iter().for_each(|order| self.take(order));
            self.start_dials();
            let mut ready = self.wait(next_beat).into_iter();
            let now = Instant::now();
            if now >= next_beat {
                self.directory.beat();
                self.directory.publish_metrics();
                next_beat = now + HEARTBEAT;
            }
            self.tasks.retain_mut(|task| {
                let goes_on = ready.next() != Some(true) || task.advance(&self.directory, now);
                if let (Task::Dial { addresses, .. }, false) = (task, goes_on) {
                    self.lines.get_mut(addresses).into_iter().for_each(|line| line.under_way -= 1);
                }
                goes_on
            });
        }
    }

    fn take(&mut self, order: Order) {
        match order {
            Order::Listen(listener, mailbox, alive) => {
                self.tasks.push(Task::Listen { listener, mailbox, alive, rests_until: None });
            }
            Order::Dial(addresses, dial) => {
                let expires = Instant::now() + dial.options.time_limit();
                self.lines.entry(addresses).or_default().waiting.push_back((dial, expires));
            }
            Order::Adopt(core) => self.tasks.push(Task::Linger { core, asleep: false }),
        }
    }

    fn start_dials(&mut self) {
        let now = Instant::now();
        self.lines.retain(|addresses, line| {
            while line.under_way < MAX_MEETINGS
                && let Some((dial, expires)) = line.waiting.pop_front()
            {
                if now >= expires {
                    self.directory.dialed(
                        &dial,
                        Err(slipring_link::Error::TimedOut(dial.options.time_limit())),
                    );
                    continue;
                }
                let meeting = Meeting::dial(addresses.clone(), &dial.options, dial.call.clone());
                self.tasks.push(Task::Dial { meeting, addresses: addresses.clone(), dial });
                line.under_way += 1;
            }
            line.under_way > 0
        });
    }

    /// Sleeps until `deadline` at the latest. Returns, for each task, whether it can go on.
    fn wait(&self, mut deadline: Instant) -> Vec<bool> {
        let (mut fds, now) = (vec![PollFd::new(&*self.bell, PollFlags::IN)], Instant::now());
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
        let now = Instant::now();
        let is_ready = |(span, due): (std::ops::Range<usize>, Option<Instant>)| {
            due.is_some_and(|due| due <= now) || fds[span].iter().any(|fd| !fd.revents().is_empty())
        };
        spans.into_iter().map(is_ready).collect()
    }
}
