//! The state of a connection's socket, and of the search for a new one.
//!
//! Only the client can dial. It proves to the same process that it knows the connection's secret, and the server proves
//! the same. Behind a load balancer it keeps dialing until it reaches that process. A connection whose data needs no
//! socket goes on without one for as long as that takes.

use std::time::Duration;

use crate::wire::frame::{Introduction, Welcome};
use crate::{Backoff, Error, Result};

/// Short, since a load balancer may send many tries to the wrong backend.
const REDIAL: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
/// For a connection that has gone on without a socket.
const REDIAL_SLOWLY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Absent,
    /// The handshake is done, and the server has not yet taken it for this connection.
    AwaitingWelcome,
    Open,
}

/// The search for a new socket.
#[derive(Debug)]
struct Search {
    backoff: Backoff,
    /// The time for it has passed, but another lane works.
    is_overdue: bool,
    /// The old socket went unanswered, and was not closed.
    host_is_unreachable: bool,
    /// The latest answer came from another process.
    peer_has_restarted: bool,
}

#[derive(Debug, Default)]
pub(super) struct Socket {
    stage: Stage,
    search: Option<Search>,
    /// What the client last said in a handshake, with the secret.
    pub(super) introduction: Introduction,
    /// What the server's welcome must hold.
    countersign: [u8; 32],
}

impl Socket {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub(super) fn is_absent(&self) -> bool {
        self.stage == Stage::Absent
    }

    pub(super) fn is_being_replaced(&self) -> bool {
        self.search.is_some()
    }

    /// Whether a goodbye should wait, since it would find no socket and leave the peer waiting for us to resume.
    pub(super) fn is_expected_back(&self) -> bool {
        self.search.as_ref().is_some_and(|search| !search.is_overdue)
    }

    /// Whether this is the first socket, and the server has yet to take it.
    pub(super) fn was_never_open(&self) -> bool {
        self.stage == Stage::AwaitingWelcome && self.search.is_none()
    }

    pub(super) fn attach(&mut self, countersign: [u8; 32]) {
        (self.stage, self.countersign) = (Stage::AwaitingWelcome, countersign);
        if let Some(search) = &mut self.search {
            search.peer_has_restarted = false;
        }
    }

    pub(super) fn countersign(&self) -> [u8; 32] {
        self.countersign
    }

    pub(super) fn check_welcome(&mut self, welcome: &Welcome) -> Result<()> {
        if welcome.countersign != self.countersign {
            return Err(Error::Protocol("it does not know the channel's secret"));
        }
        self.introduction.server_context = welcome.context;
        self.introduction.server_channel = welcome.channel;
        Ok(())
    }

    /// Returns whether it replaces an earlier one.
    pub(super) fn open(&mut self) -> bool {
        self.stage = Stage::Open;
        self.search.take().is_some()
    }

    /// Starts the search for another, or goes on with it.
    pub(super) fn lose(&mut self, host_is_unreachable: bool) {
        self.stage = Stage::Absent;
        let search = self.search.get_or_insert(Search {
            backoff: REDIAL,
            is_overdue: false,
            host_is_unreachable,
            peer_has_restarted: false,
        });
        search.host_is_unreachable = host_is_unreachable;
    }

    pub(super) fn stop_searching(&mut self) {
        self.search = None;
    }

    pub(super) fn close(&mut self) {
        (self.stage, self.search) = (Stage::Absent, None);
    }

    pub(super) fn note_other_process(&mut self) {
        if let Some(search) = &mut self.search {
            search.peer_has_restarted = true;
        }
    }

    pub(super) fn note_overdue(&mut self) {
        if let Some(search) = self.search.as_mut().filter(|search| !search.is_overdue) {
            (search.is_overdue, search.backoff) = (true, REDIAL_SLOWLY);
        }
    }

    /// How long to wait before the next dial, if it is searching.
    pub(super) fn redial_delay(&mut self, random: &mut fastrand::Rng) -> Option<Duration> {
        Some(self.search.as_mut()?.backoff.fail(random))
    }

    /// What the next dial says. The secret travels only in the first.
    pub(super) fn next_introduction(&mut self) -> Introduction {
        self.introduction.attempt += 1;
        Introduction { secret: [0; 16], ..self.introduction }
    }

    /// Why the search has failed.
    pub(super) fn cause(&self, outage_timeout: Duration) -> Error {
        match self.search {
            Some(Search { peer_has_restarted: true, .. }) => Error::PeerRestarted,
            Some(Search { host_is_unreachable: true, .. }) => Error::PeerSilent(outage_timeout),
            _ => Error::PeerGone,
        }
    }
}
