//! How far a channel's bytes have come, and what it does for them when they stop moving.
//!
//! Bytes pass three marks. They are *sent* when a lane has taken them. They are *flushed* when they would survive
//! `kill -9`: they lie in shared memory, the peer's adapter has them, or our kernel has put them on the wire. They are
//! *safe* when the process may exit. On a socket that needs more, since a kernel resets the connection of a process that
//! has gone at the first byte that comes for it, and then repeats nothing that was lost.

use std::time::{Duration, Instant};

use super::{Connection, Route};
use crate::hub::Hub;
use crate::{Error, Event, Progress, Result};

/// The times between two looks at bytes that someone waits for. No event says that a kernel has sent them, or that a
/// peer has stopped reading.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(5);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A peer that acknowledges nothing for this long is not running, so we accept its host's acknowledgement instead.
const UNRESPONSIVE_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Delivery {
    /// The user waits for all to be flushed.
    flushing: bool,
    /// The stream is safe up to here, although the peer has not said so.
    safe_end: u64,
    watch: Option<StallTimer>,
}

/// A time in which someone waits for the stream to move.
#[derive(Debug, Clone, Copy)]
struct StallTimer {
    check_at: Instant,
    /// The sum of the peer's acknowledgements, and since when it has been that.
    acknowledged: u64,
    unchanged_since: Instant,
}

impl Delivery {
    pub(super) fn due(&self) -> Option<Instant> {
        self.watch.map(|watch| watch.check_at)
    }

    /// Bytes that must be sent again are no longer safe.
    pub(super) fn rewind(&mut self) {
        self.safe_end = 0;
    }

    #[inline]
    pub(super) fn is_flushing(&self) -> bool {
        self.flushing
    }
}

impl Connection {
    #[inline]
    pub(crate) fn progress(&self) -> Result<Progress> {
        let has_draft = self.draft.messages() > 0;
        if self.outbox.unacknowledged_bytes() == 0 && !has_draft {
            return Ok(Progress::Safe);
        }
        self.check_alive()?;
        if has_draft || self.outbox.unsent_bytes() > 0 {
            return Ok(Progress::Unsent);
        }
        let held_up = match self.route {
            Route::Fast if self.shm.is_some() => return Ok(Progress::Safe),
            _ if self.delivery.safe_end == self.outbox.end() => return Ok(Progress::Safe),
            Route::Fast => self.marks.backlogged,
            Route::Striped => {
                self.marks.backlogged
                    || self.scheduler.as_ref().is_some_and(|scheduler| scheduler.has_unsent())
            }
            Route::Socket => self.socket.as_ref().is_none_or(|socket| socket.congested),
        };
        Ok(if held_up { Progress::Unsent } else { Progress::Sent })
    }

    /// Whether it has been released or finished with messages that are not yet safe.
    pub(crate) fn is_lingering(&self) -> bool {
        (self.life.released || self.life.finished)
            && matches!(self.progress(), Ok(Progress::Unsent | Progress::Sent))
    }

    fn is_flushed(&self, hub: &Hub) -> Result<bool> {
        Ok(match (self.progress()?, self.route, &self.socket) {
            (Progress::Safe, ..) => true,
            (Progress::Sent, Route::Socket, Some(socket)) => {
                !hub.host.tcp_state(&socket.wire).has_unsent
            }
            (Progress::Sent, ..) => {
                self.has_fast_lane()
                    && self
                        .lanes()
                        .all(|lane| lane.has_delivered(hub.rails.capabilities(lane.permit.rail)))
            }
            (Progress::Unsent, ..) => false,
        })
    }

    /// Fails with [`Error::WouldBlock`] until all is flushed. [`Event::Writable`] then follows.
    #[inline]
    pub(crate) fn check_flushed(&mut self, hub: &mut Hub) -> Result<()> {
        self.delivery.flushing = !self.is_flushed(hub)?;
        if !self.delivery.flushing {
            return Ok(());
        }
        self.watch_delivery(hub);
        Err(Error::WouldBlock)
    }

    /// Tells a user who waits for that, if all is flushed.
    pub(super) fn note_flushed(&mut self, hub: &mut Hub) {
        if self.is_flushed(hub).unwrap_or(true) {
            self.delivery.flushing = false;
            self.report(Event::Writable(self.id), hub);
        }
    }

    /// Whether the process could exit with nothing lost. The end of the stream alone needs only the word of the peer's
    /// host. A companion's messages promise nothing until they are answered.
    pub(crate) fn may_exit(&self, hub: &Hub) -> bool {
        let (sent, acknowledged) = self.outbox.counts();
        let only_end_is_left = sent == acknowledged && self.draft.messages() == 0;
        match self.progress() {
            Ok(Progress::Safe) | Err(_) => true,
            Ok(_) => {
                self.is_companion()
                    || only_end_is_left && (!self.life.announced || self.peer_host_has_all(hub))
            }
        }
    }

    fn peer_host_has_all(&self, hub: &Hub) -> bool {
        match (self.route, &self.socket) {
            (Route::Socket, Some(socket)) => {
                matches!(self.progress(), Ok(Progress::Sent))
                    && hub.host.tcp_state(&socket.wire).is_acknowledged
            }
            _ => self.is_flushed(hub).unwrap_or(false),
        }
    }

    /// Starts to look by the clock whether the stream moves.
    pub(super) fn watch_delivery(&mut self, hub: &mut Hub) {
        if self.delivery.watch.is_none() && self.life.fate.is_none() {
            let (check_at, acknowledged) = (hub.now + MIN_CHECK_INTERVAL, self.acknowledged_sum());
            self.delivery.watch =
                Some(StallTimer { check_at, acknowledged, unchanged_since: hub.now });
            self.schedule(check_at, hub);
        }
    }

    fn acknowledged_sum(&self) -> u64 {
        self.outbox.acks().landed.get() + self.outbox.acks().released.get()
    }

    pub(super) fn handle_delivery_time(&mut self, hub: &mut Hub) {
        let Some(mut watch) = self.delivery.watch.take_if(|watch| watch.check_at <= hub.now) else {
            return;
        };
        let moved = std::mem::replace(&mut watch.acknowledged, self.acknowledged_sum())
            != watch.acknowledged;
        if moved {
            watch.unchanged_since = hub.now;
            self.held_for_paused_peer = false;
        }
        let (stalled_for, waits_for_ring) =
            (hub.now - watch.unchanged_since, self.waits_for_ring());
        let awaited = self.delivery.flushing || self.is_lingering();
        if waits_for_ring && !moved {
            let next_message = u64::from(self.outbox.unsent_bytes() == 0);
            self.inbox.ask_for_room(
                self.outbox.too_long_end().unwrap_or(self.outbox.end() + next_message),
            );
        }
        if awaited && stalled_for >= UNRESPONSIVE_AFTER {
            self.handle_unresponsive_peer(hub);
        }
        if awaited || waits_for_ring || self.held_for_paused_peer {
            watch.check_at =
                hub.now + (stalled_for / 2).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL);
            self.delivery.watch = Some(watch);
        }
        self.mark_dirty(hub);
    }

    /// Whether it is a full ring that holds the stream up, and not the window.
    fn waits_for_ring(&self) -> bool {
        let is_held_up =
            self.outbox.has_ready() || self.marks.wants_room && self.outbox.credit() > 0;
        is_held_up && self.shm.is_some() && self.route == Route::Fast
            || self.lanes().any(|lane| lane.waits_for_ring())
    }

    /// Has the host of a peer that does not answer keep the bytes for it, as with TCP.
    fn handle_unresponsive_peer(&mut self, hub: &mut Hub) {
        if self.peer_host_has_all(hub) {
            self.delivery.safe_end = self.outbox.end();
            if self.reports_acks {
                self.report(Event::Acknowledged(self.id), hub);
            }
        } else if self.waits_only_for_peers_process(hub) && self.tcp_allowed {
            let state = self.socket.as_ref().map(|socket| hub.host.tcp_state(&socket.wire));
            if state.is_some_and(|state| state.unanswered_for.is_none()) {
                self.move_to_socket(hub);
            }
        }
    }

    /// Whether nothing else explains a stream that does not move: no policy, filter, window or adapter holds it up.
    fn waits_only_for_peers_process(&self, hub: &Hub) -> bool {
        let adapters_are_idle =
            self.peer_silent_for(hub).is_some() || self.lanes().all(|lane| !lane.is_working());
        self.outbox.allowed >= self.outbox.end() && self.filter.is_none() && adapters_are_idle
    }

    /// A fast lane takes little while the peer does not poll, but the peer's kernel takes megabytes.
    fn move_to_socket(&mut self, hub: &mut Hub) {
        if self.shm.is_some() && self.route == Route::Fast {
            // The ring loses nothing, so the socket goes on where that stopped.
            self.seal(hub);
            (self.held_for_paused_peer, self.route) = (true, Route::Socket);
            self.note_transport(hub);
        }
        for index in 0..self.paths.len() {
            if self.paths[index].lane.is_some() {
                self.lose_rdma(index, "the peer does not run, and only its kernel takes data", hub);
            }
        }
    }
}
