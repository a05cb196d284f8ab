//! The things that the housekeeper waits for.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use slipring_link::{Arrival, Listener, Meeting};

use super::{Dial, Directory, Leaving, Mailbox, Standing, Watched};
use crate::context::Core;
use crate::control::Server;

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
        core: Box<Core>,
        leaving: Leaving,
    },
    Watch(Watch),
}

#[derive(Debug)]
pub(super) struct Watch {
    watched: Weak<dyn Watched>,
    fd: Arc<OwnedFd>,
    alive: Weak<()>,
    standing: Standing,
    /// Present once the process is exiting.
    leaving: Option<Leaving>,
}

/// A context that has yet to take its first turn at closing.
const UNSTARTED: Leaving = Leaving { may_sleep: false, may_exit: false, is_done: false };

impl Task {
    pub(super) fn linger(core: Box<Core>) -> Self {
        Self::Linger { core, leaving: UNSTARTED }
    }

    pub(super) fn watch(watched: Weak<dyn Watched>, fd: Arc<OwnedFd>, alive: Weak<()>) -> Self {
        Self::Watch(Watch { watched, fd, alive, standing: Standing::Attended, leaving: None })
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
            Self::Linger { core, leaving } => {
                (vec![PollFd::new(&**core, PollFlags::IN)], (!leaving.may_sleep).then_some(now))
            }
            Self::Watch(watch) => match watch.standing {
                _ if watch.alive.strong_count() == 0 => (Vec::new(), Some(now)),
                Standing::Attended => (Vec::new(), None),
                Standing::Busy => (Vec::new(), Some(now)),
                Standing::Asleep => (vec![PollFd::new(&watch.fd, PollFlags::IN)], None),
            },
        }
    }

    /// Is called once a second.
    pub(super) fn beat(&mut self) {
        if let Self::Watch(watch @ Watch { standing: Standing::Attended, leaving: None, .. }) = self
            && watch.watched.upgrade().is_some_and(|watched| !watched.has_run())
        {
            watch.standing = Standing::Busy;
        }
    }

    /// Has it start to close its channels, if it has any and has not.
    pub(super) fn begin_exit(&mut self) {
        if let Self::Watch(watch @ Watch { leaving: None, .. }) = self {
            (watch.standing, watch.leaving) = (Standing::Busy, Some(UNSTARTED));
        }
    }

    /// How far its channels have come, if they are closing.
    pub(super) fn leaving(&self) -> Option<Leaving> {
        match self {
            Self::Linger { leaving, .. } => Some(*leaving),
            Self::Watch(watch) => watch.leaving,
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
            Self::Linger { core, leaving } => {
                *leaving = core.wind_down();
                !leaving.is_done
            }
            Self::Watch(watch) => watch.advance(),
        }
    }
}

/// Passes on a listener's next client, if it has one. Returns `false` if it can take none for now.
fn listen(listener: &mut Listener, mailbox: &Mailbox, directory: &Directory) -> bool {
    if mailbox.is_crowded() {
        return false;
    }
    match listener.next(Duration::ZERO) {
        Ok(Some(Arrival::Standby(standby))) => {
            if let Some(guest) = directory.receive(standby) {
                mailbox.usher(guest);
            }
        }
        Ok(Some(Arrival::Plain(socket, peer))) => mailbox.usher_plain(socket, peer),
        Ok(_) => {}
        Err(error) => {
            tracing::debug!(%error, "the listener rests");
            return false;
        }
    }
    true
}

impl Watch {
    fn advance(&mut self) -> bool {
        match (self.watched.upgrade(), &mut self.leaving) {
            (Some(watched), None) => self.standing = watched.stand_in(),
            (Some(watched), Some(leaving)) => {
                *leaving = watched.wind_down();
                self.standing = match leaving {
                    Leaving { is_done: true, .. } => Standing::Attended,
                    Leaving { may_sleep: true, .. } => Standing::Asleep,
                    _ => Standing::Busy,
                };
            }
            // It is being dropped, and its context is on its way here.
            (None, None) => self.standing = Standing::Attended,
            (None, Some(_)) => self.standing = Standing::Busy,
        }
        self.alive.strong_count() > 0
    }
}
