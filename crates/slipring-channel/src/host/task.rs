//! The things that the housekeeper waits for.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use slipring_link::{Arrival, Listener, Meeting};

use super::control_server::Server;
use super::directory::Directory;
use super::mailbox::{Dial, Mailbox};
use super::watched::{Closing, ExitProgress, StandIn, Watched};

/// How long a listener rests when it cannot accept, as for want of descriptors.
const REST: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) enum Task {
    /// Its clients go to the mailbox, for as long as `alive` is.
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
    /// A dropped context, whose channels still deliver.
    Linger {
        context: Box<dyn Closing>,
        exit_progress: ExitProgress,
    },
    Watch(WatchedLoop),
}

#[derive(Debug)]
pub(super) struct WatchedLoop {
    watched: Weak<dyn Watched>,
    fd: Arc<OwnedFd>,
    alive: Weak<()>,
    next: StandIn,
    /// Present once the process is exiting.
    exit_progress: Option<ExitProgress>,
}

/// A context that has yet to take its first turn at closing.
const UNSTARTED: ExitProgress = ExitProgress { may_sleep: false, may_exit: false, is_done: false };

impl Task {
    pub(super) fn linger(context: Box<dyn Closing>) -> Self {
        Self::Linger { context, exit_progress: UNSTARTED }
    }

    pub(super) fn watch(watched: Weak<dyn Watched>, fd: Arc<OwnedFd>, alive: Weak<()>) -> Self {
        Self::Watch(WatchedLoop {
            watched,
            fd,
            alive,
            next: StandIn::NotNeeded,
            exit_progress: None,
        })
    }

    /// What it waits for, and until when.
    pub(super) fn interest(&self, now: Instant) -> (Vec<PollFd<'_>>, Option<Instant>) {
        match self {
            Self::Listen { rests_until: Some(time), .. }
            | Self::Control { rests_until: Some(time), .. } => (Vec::new(), Some(*time)),
            Self::Control { server, .. } => (vec![PollFd::new(server, PollFlags::IN)], None),
            Self::Listen { listener, .. } => listener.interest(),
            Self::Dial { meeting, .. } => {
                let (fd, due) = meeting.interest();
                (Vec::from_iter(fd), due.or(Some(now)))
            }
            Self::Linger { context, exit_progress } => (
                vec![PollFd::new(context, PollFlags::IN)],
                (!exit_progress.may_sleep).then_some(now),
            ),
            Self::Watch(watch) => match watch.next {
                _ if watch.alive.strong_count() == 0 => (Vec::new(), Some(now)),
                StandIn::NotNeeded => (Vec::new(), None),
                StandIn::PollAgain => (Vec::new(), Some(now)),
                StandIn::WaitForFd => (vec![PollFd::new(&watch.fd, PollFlags::IN)], None),
            },
        }
    }

    /// Is called once a second.
    pub(super) fn beat(&mut self) {
        if let Self::Watch(
            watch @ WatchedLoop { next: StandIn::NotNeeded, exit_progress: None, .. },
        ) = self
            && watch.watched.upgrade().is_some_and(|watched| !watched.has_run())
        {
            watch.next = StandIn::PollAgain;
        }
    }

    /// Starts closing a watched context's channels, once.
    pub(super) fn begin_exit(&mut self) {
        if let Self::Watch(watch @ WatchedLoop { exit_progress: None, .. }) = self {
            (watch.next, watch.exit_progress) = (StandIn::PollAgain, Some(UNSTARTED));
        }
    }

    /// How far its channels have come, if they are closing.
    pub(super) fn exit_progress(&self) -> Option<ExitProgress> {
        match self {
            Self::Linger { exit_progress, .. } => Some(*exit_progress),
            Self::Watch(watch) => watch.exit_progress,
            _ => None,
        }
    }

    /// Returns whether it goes on.
    pub(super) fn advance(&mut self, directory: &Arc<Directory>, now: Instant) -> bool {
        match self {
            Self::Control { server, rests_until } => {
                *rests_until = (!server.accept(directory)).then(|| now + REST);
                true
            }
            Self::Listen { listener, mailbox, alive, rests_until } => {
                let Some(mailbox) = mailbox.upgrade().filter(|_| alive.strong_count() > 0) else {
                    return false;
                };
                *rests_until = (!listen(listener, &mailbox, directory)).then(|| now + REST);
                true
            }
            Self::Dial { meeting, dial, .. } => {
                meeting.poll(now).map(|result| directory.dialed(dial, result)).is_none()
            }
            Self::Linger { context, exit_progress } => {
                *exit_progress = context.wind_down();
                !exit_progress.is_done
            }
            Self::Watch(watch) => watch.advance(),
        }
    }
}

/// Passes on the clients that a listener has ready. Returns `false` if it can take none for now.
fn listen(listener: &mut Listener, mailbox: &Mailbox, directory: &Directory) -> bool {
    let room = mailbox.backlog_room();
    if room == 0 {
        return false;
    }
    let result = listener.take_arrivals(room, |arrival| match arrival {
        Arrival::AdmittedSocket(admitted) => {
            directory.receive(admitted).into_iter().for_each(|socket| mailbox.post_client(socket))
        }
        Arrival::Plain(socket, peer) => mailbox.post_plain_client(socket, peer),
        _ => {}
    });
    result.inspect_err(|error| tracing::debug!(%error, "the listener rests")).is_ok()
}

impl WatchedLoop {
    fn advance(&mut self) -> bool {
        match (self.watched.upgrade(), &mut self.exit_progress) {
            (Some(watched), None) => self.next = watched.stand_in(),
            (Some(watched), Some(exit_progress)) => {
                *exit_progress = watched.wind_down();
                self.next = match exit_progress {
                    ExitProgress { is_done: true, .. } => StandIn::NotNeeded,
                    ExitProgress { may_sleep: true, .. } => StandIn::WaitForFd,
                    _ => StandIn::PollAgain,
                };
            }
            // It is being dropped, and its context is on its way here.
            (None, None) => self.next = StandIn::NotNeeded,
            (None, Some(_)) => self.next = StandIn::PollAgain,
        }
        self.alive.strong_count() > 0
    }
}
