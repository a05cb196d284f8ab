//! Replacing a broken socket.
//!
//! Only the client can dial. It proves to the same process that it knows the channel's secret, and the
//! server proves the same. Behind a load balancer it keeps dialing until it reaches that process. A channel whose
//! data needs no socket goes on without one for as long as that takes.

use std::time::{Duration, Instant};

use slipring_link::Call;
use zerocopy::IntoBytes;

use super::{Connection, Route};
use crate::Error;
use crate::host::HEARTBEAT;
use crate::hub::{Errand, Hub};
use slipring_proto::Backoff;
use slipring_proto::wire::frame::Introduction;

/// Short, since a load balancer may send many tries to the wrong backend.
const REDIAL: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
/// For a channel that has gone on without a socket.
const REDIAL_AT_LEISURE: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

/// The search for a new socket.
#[derive(Debug)]
pub(super) struct Resume {
    deadline: Instant,
    backoff: Backoff,
    dial_at: Option<Instant>,
    /// When the fast lanes next stand in for a heartbeat.
    beat_at: Instant,
    /// The time for it has passed, but another lane works.
    overdue: bool,
    /// The old socket went unanswered, and was not closed.
    unreachable: bool,
    /// The latest answer came from another process.
    restarted: bool,
}

impl Resume {
    pub(super) fn is_overdue(&self) -> bool {
        self.overdue
    }

    pub(super) fn postpone(&mut self, time: Duration) {
        self.deadline += time;
    }

    pub(super) fn note_answer(&mut self) {
        self.restarted = false;
    }

    pub(super) fn note_failure(&mut self, error: &slipring_link::Error) {
        self.restarted |= matches!(error, slipring_link::Error::OtherProcess);
    }
}

impl Connection {
    pub(super) fn close_socket(&mut self, hub: &Hub) {
        let Some(mut socket) = self.socket.take() else { return };
        socket.congested = false;
        match (self.kin.principal, socket.update_watch()) {
            (None, _) => hub.unwatch(&socket),
            // That fails only if the principal has closed it too.
            (Some(principal), Some(wanted)) => _ = hub.watch_room(&socket, principal, wanted),
            (Some(_), None) => {}
        }
    }

    /// Closes the socket, and undoes all that depended on it.
    pub(super) fn drop_socket(&mut self, hub: &mut Hub) {
        self.close_socket(hub);
        hub.errands
            .retain(|errand| !matches!(errand, (channel, Errand::Greet(_)) if *channel == self.id));
        if self.kin.has_companion {
            hub.errands.push_back((self.id, Errand::FollowSocket));
        }
        if self.route == Route::Socket {
            self.rewind();
        }
        self.resume.get_or_insert(Resume {
            deadline: hub.now + hub.config.tuning.resume_timeout,
            backoff: REDIAL,
            dial_at: None,
            beat_at: hub.now,
            overdue: false,
            unreachable: false,
            restarted: false,
        });
        self.interrupt_upgrade(hub);
    }

    /// Acts on a socket that the peer's host has closed, or on one at which that is `unreachable`.
    pub(super) fn lose_socket(&mut self, unreachable: bool, hub: &mut Hub) {
        let never_welcomed =
            self.resume.is_none() && self.socket.as_ref().is_some_and(|socket| !socket.welcomed);
        if never_welcomed {
            return self.end(slipring_link::Error::HungUp.into(), false, hub);
        } else if self.life.fate.is_some() {
            return self.end(Error::PeerGone, false, hub);
        }
        self.drop_socket(hub);
        if self.has_no_socket_or_doorbell(hub) {
            self.drain_shm(hub);
            return self.end(Error::PeerGone, false, hub);
        }
        self.note("the socket broke".into(), hub);
        if let Some(resume) = &mut self.resume {
            resume.unreachable = unreachable;
        }
        self.redial_later(hub);
    }

    pub(super) fn redial_later(&mut self, hub: &mut Hub) {
        if let Some(resume) = self.resume.as_mut().filter(|_| self.tie.is_client) {
            resume.dial_at = Some(hub.now + resume.backoff.fail(&mut hub.random));
        }
        if let Some(time) = self.resume_due() {
            self.schedule(time, hub);
        }
    }

    /// A companion leaves that to its principal.
    fn seeks_socket(&self) -> bool {
        self.socket.is_none() && !self.is_companion()
    }

    pub(super) fn resume_due(&self) -> Option<Instant> {
        let resume = self.resume.as_ref().filter(|_| self.seeks_socket())?;
        [resume.dial_at, Some(resume.deadline), Some(resume.beat_at)].into_iter().flatten().min()
    }

    pub(super) fn handle_resume_time(&mut self, hub: &mut Hub) {
        let (seeks_socket, works, now) = (self.seeks_socket(), self.runs_without_socket(), hub.now);
        let Some(resume) = self.resume.as_mut().filter(|_| seeks_socket) else { return };
        if now >= resume.deadline {
            if !works {
                let cause = match (resume.restarted, resume.unreachable) {
                    (true, _) => Error::PeerRestarted,
                    (false, true) => Error::PeerSilent(hub.config.tuning.peer_timeout),
                    (false, false) => Error::PeerGone,
                };
                return self.end(cause, false, hub);
            }
            if !std::mem::replace(&mut resume.overdue, true) {
                resume.backoff = REDIAL_AT_LEISURE;
            }
            resume.deadline = now + HEARTBEAT;
        }
        let dials = resume.dial_at.take_if(|time| *time <= now).is_some();
        if now >= resume.beat_at {
            resume.beat_at = now + HEARTBEAT;
            self.beat_without_socket(hub);
        }
        if let Some(address) = self.tie.peer_addr.filter(|_| dials) {
            self.tie.introduction.attempt += 1;
            let introduction =
                Introduction { secret: [0; 16], ..self.tie.introduction }.as_bytes().to_vec();
            let resumes = Some((self.tie.incarnation, self.tie.introduction.secret));
            self.dial(
                address.to_string(),
                Call { introduction, resumes, greeting_timeout: None },
                hub,
            );
        }
    }
}
