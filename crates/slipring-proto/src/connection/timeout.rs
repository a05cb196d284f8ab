//! What a connection does by the clock.
//!
//! Heartbeats show that the peer's process runs. When they stop, the kernel is asked about its host. While that answers
//! on any lane the peer is only paused, and is kept unless the user has set a limit.

use std::time::{Duration, Instant};

use super::lanes::{LaneKind, Lanes, Route};
use super::output::{Action, Events};
use super::timers::Timer;
use super::{Connection, HEARTBEAT};
use crate::Error;
use crate::memory::Block;

fn unanswered_for(lanes: &impl Lanes) -> Duration {
    lanes.tcp_state().and_then(|state| state.unanswered_for).unwrap_or_default()
}

impl<B: Block> Connection<B> {
    /// When to call [`handle_timeout`](Self::handle_timeout). Timers that have just been started run from `now`.
    pub fn poll_timeout(&mut self, now: Instant) -> Option<Instant> {
        self.timers.next(now)
    }

    /// Does all that is due.
    pub fn handle_timeout(&mut self, now: Instant, lanes: &impl Lanes) {
        if self.timers.take_expired(Timer::Deadline, now) {
            let connecting = Error::ConnectTimedOut(self.settings.connect_timeout);
            self.fail(if self.lifecycle.is_connected { Error::TimedOut } else { connecting });
        }
        self.search_for_socket(now);
        if self.timers.take_expired(Timer::Delivery, now) {
            self.check_delivery(now, lanes);
        }
        if self.timers.take_expired(Timer::Review, now) && !self.lifecycle.has_ended() {
            self.review();
        }
        if self.timers.take_expired(Timer::Budget, now) {
            self.request_transmit();
        }
    }

    fn search_for_socket(&mut self, now: Instant) {
        let [is_overdue, beats, dials] = [Timer::Resume, Timer::Heartbeat, Timer::Redial]
            .map(|timer| self.timers.take_expired(timer, now));
        // While a new socket waits for its welcome, heartbeats show whether the peer is there.
        if !self.socket.is_absent() {
            return;
        }
        if is_overdue {
            if !self.router.runs_without_socket() {
                return self.end(self.socket.cause(self.settings.outage_timeout));
            }
            self.socket.note_overdue();
            self.timers.restart(Timer::Resume, HEARTBEAT);
        }
        if beats {
            // The fast lanes show the peer that we run, and us that it is there.
            self.timers.restart(Timer::Heartbeat, HEARTBEAT);
            self.receiving.inbox.repeat_acks();
            self.output.push(Action::ProbeQueuePairs);
        }
        if dials {
            self.output.push(Action::Redial(self.socket.next_introduction()));
        }
    }

    fn check_delivery(&mut self, now: Instant, lanes: &impl Lanes) {
        let stall = self.sending.stall.check(self.sending.outbox.acks(), now);
        if stall.has_moved {
            self.router.holds_mut().for_paused_peer = false;
        }
        let (outbox, waits_for_ring) = (&self.sending.outbox, self.waits_for_ring(lanes));
        if waits_for_ring && !stall.has_moved {
            let next_message = u64::from(outbox.unsent_bytes() == 0);
            self.receiving
                .inbox
                .ask_for_room(outbox.too_long_end().unwrap_or(outbox.end() + next_message));
        }
        let is_awaited = self.sending.waits_for_flush || self.is_lingering();
        if is_awaited {
            self.request_acks();
            if stall.peer_is_unresponsive {
                self.leave_bytes_with_peers_host(lanes);
            }
        }
        if is_awaited || waits_for_ring || self.router.holds().for_paused_peer {
            self.timers.restart(Timer::Delivery, stall.next_check);
        }
        self.request_transmit();
    }

    /// Whether it is a full ring that holds the stream up, and not the window.
    fn waits_for_ring(&self, lanes: &impl Lanes) -> bool {
        let outbox = &self.sending.outbox;
        let is_held_up = outbox.has_ready() || self.sending.waits_for_room && outbox.credit() > 0;
        is_held_up && self.router.is_on_shm() || lanes.queue_pair_waits_for_ring()
    }

    /// Has the host of a peer that does not answer keep the bytes for it, as with TCP.
    fn leave_bytes_with_peers_host(&mut self, lanes: &impl Lanes) {
        let outbox = &self.sending.outbox;
        if self.peer_host_has_all(lanes) {
            self.sending.safe_end = outbox.end();
            if self.sending.reports_acks {
                self.output.events |= Events::ACKNOWLEDGED;
            }
            return;
        }
        let waits_only_for_peer = outbox.allowed >= outbox.end() && !lanes.may_be_holding_back();
        let host_answers = lanes.tcp_state().is_some_and(|state| state.unanswered_for.is_none());
        if !(waits_only_for_peer && host_answers && self.router.tcp_allowed()) {
            return;
        }
        // A fast lane takes little while the peer does not poll, but the peer's kernel takes megabytes.
        if self.router.is_on_shm() {
            // The ring loses nothing, so the socket goes on where that stopped.
            self.router.holds_mut().for_paused_peer = true;
            self.router.take_wanted_route();
            self.note_move();
        } else if self.router.fast_lane() != Some(LaneKind::Shm) {
            self.output.push(Action::DropQueuePairs);
        }
    }

    /// Looks for stuck work, and gives back what a quiet connection does not need.
    fn review(&mut self) {
        let waits_on_socket =
            self.router.route() == Route::Socket && self.sending.outbox.unacknowledged_bytes() > 0;
        if waits_on_socket {
            self.output.push(Action::CheckSocket);
        }
        let (window, inbox) = (self.window_bytes(), &mut self.receiving.inbox);
        inbox.review_window();
        if self.settings.carries_stream && !self.budget.is_spent() {
            inbox.discount_overhead(window);
        }
        let is_idle = !std::mem::take(&mut self.was_busy);
        if is_idle {
            inbox.shrink();
            self.sending.outbox.shrink();
        }
        if !is_idle || waits_on_socket || inbox.unread_bytes() > 0 {
            self.plan_review();
        }
        self.stop_delaying_acks();
        self.output.push(Action::Review { is_idle });
    }

    /// Replaces a socket that has stopped carrying anything although its peer is heard on others, as when a middlebox
    /// forgets one connection. The kernel would go on trying for a quarter of an hour.
    pub fn check_socket(&mut self, lanes: &impl Lanes) {
        if !self.socket.is_absent() && unanswered_for(lanes) >= self.settings.lane_timeout() {
            self.handle_socket_lost(true);
        }
    }

    /// Is called each second while the peer's process is silent, with how long it has been.
    pub fn handle_silence(&mut self, silence: Duration, lanes: &impl Lanes) {
        if let Some(limit) = self.settings.pause_timeout.filter(|&limit| silence >= limit) {
            return self.fail(Error::PeerSilent(limit));
        }
        // What the kernel reports may include the time between two of its own probes.
        let unanswered = unanswered_for(lanes).min(silence);
        if self.router.runs_without_socket() && unanswered >= self.settings.lane_timeout() {
            self.handle_socket_lost(true);
        } else if unanswered >= self.settings.outage_timeout {
            self.fail(Error::PeerSilent(self.settings.outage_timeout));
        }
    }

    /// Moves the deadlines that depend on the peer by a time for which this process did not run.
    pub fn forgive_pause(&mut self, pause: Duration) {
        self.timers.postpone(Timer::Resume, pause);
    }
}
