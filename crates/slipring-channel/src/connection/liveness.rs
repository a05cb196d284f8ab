//! Telling a dead peer from a paused one.
//!
//! Heartbeats show that the peer's process runs. When they stop, the kernel and the adapter are asked about its host.
//! While that answers on any lane the peer is only paused, and is kept unless the user has set a limit.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Connection, Route};
use crate::Error;
use crate::hub::{Errand, Hub};

impl Connection {
    /// For how long the peer's process has said nothing, if that is longer than chance explains.
    pub(super) fn peer_silent_for(&self, hub: &Hub) -> Option<Duration> {
        hub.peers.get(self.peer)?.silent_for()
    }

    /// Whether its data travels on a lane that needs no socket.
    pub(super) fn runs_without_socket(&self) -> bool {
        self.has_fast_lane() && self.route != Route::Socket && self.wanted_route() != Route::Socket
    }

    pub(crate) fn peer_addr(&self) -> Option<SocketAddr> {
        self.tie.peer_addr
    }

    /// Logs that the peer has just fallen silent.
    pub(crate) fn note_silence(&mut self, hub: &mut Hub) {
        self.note("the peer has fallen silent".into(), hub);
    }

    /// Is called each second while the peer is silent.
    pub(crate) fn handle_silence(&mut self, silence: Duration, hub: &mut Hub) {
        let tuning = hub.config.tuning;
        if let Some(limit) = tuning.pause_timeout.filter(|&limit| silence >= limit) {
            return self.fail(Error::PeerSilent(limit), hub);
        }
        // A paused peer cannot help to replace a queue pair. Only the time after its pause counts.
        if let Some(time) = self.upgrade.as_mut().and_then(|upgrade| upgrade.gives_up_at.as_mut()) {
            *time = hub.now + tuning.peer_timeout;
        }
        if self.is_companion() {
            return;
        }
        // What the kernel reports may include the time between two of its own probes.
        let unanswered = self.socket_unanswered_for(hub).min(silence);
        if self.runs_without_socket() && unanswered >= tuning.peer_timeout / 2 {
            self.lose_socket(true, hub);
        } else if unanswered >= tuning.peer_timeout {
            self.fail(Error::PeerSilent(tuning.peer_timeout), hub);
        }
    }

    /// Replaces a socket that has stopped carrying anything although its peer is heard on others, as when
    /// a middlebox forgets one connection. The kernel would go on trying for a quarter of an hour.
    pub(crate) fn check_socket(&mut self, hub: &mut Hub) {
        if let Some(principal) = self.kin.principal {
            return hub.errands.push_back((principal, Errand::CheckSocket));
        }
        if self.peer_silent_for(hub).is_none()
            && self.socket_unanswered_for(hub) >= hub.config.tuning.peer_timeout / 2
        {
            self.lose_socket(true, hub);
        }
    }

    fn socket_unanswered_for(&self, hub: &Hub) -> Duration {
        let state = self.socket.as_ref().map(|socket| hub.host.tcp_state(&socket.wire));
        state.and_then(|state| state.unanswered_for).unwrap_or_default()
    }

    /// Has the fast lanes do the work of a missing socket: show the peer that we run, and us that it is there.
    pub(super) fn beat_without_socket(&mut self, hub: &mut Hub) {
        self.inbox.repeat_acks();
        self.probe(hub);
    }

    /// Moves the deadlines that depend on the peer by the time for which this context did not run.
    pub(crate) fn forgive_pause(&mut self, pause: Duration) {
        if let Some(resume) = &mut self.resume {
            resume.postpone(pause);
        }
        if let Some(time) = self.upgrade.as_mut().and_then(|upgrade| upgrade.gives_up_at.as_mut()) {
            *time += pause;
        }
    }
}
