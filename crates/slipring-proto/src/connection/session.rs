//! Getting a socket, acting on its frames, and gaining and losing lanes.

use std::time::Duration;

use super::Connection;
use super::lanes::{LaneKind, Route};
use super::output::{Action, Events};
use super::timers::Timer;
use crate::memory::{Block, Pool};
use crate::wire::Acks;
use crate::wire::frame::{Frame, Introduction, Welcome};
use crate::{Error, Result};

/// What the first handshake has settled.
#[derive(Debug, Clone, Copy)]
pub struct Terms {
    /// Data may go on the socket.
    pub tcp_allowed: bool,
    /// The caller tries for a queue pair, and calls [`Connection::announce`] when it has one or does without.
    pub tries_verbs: bool,
}

/// The socket.
impl<B: Block> Connection<B> {
    /// Starts a client. Returns what its handshake must say.
    pub fn introduce(&mut self, context: u64, secret: [u8; 16]) -> Introduction {
        self.timers.restart(Timer::Deadline, self.settings.connect_timeout);
        self.socket.introduction = Introduction {
            context: context.into(),
            max_message_bytes: (self.max_message_bytes() as u64).into(),
            limit: self.take_acks().limit,
            secret,
            prompt_until: if self.settings.carries_stream { 0 } else { u64::MAX }.into(),
            ..Introduction::default()
        };
        self.socket.introduction
    }

    /// Gives up on a client unless it works within `limit`, even if its server has answered and is only slow to poll.
    pub fn limit_connecting(&mut self, limit: Duration) {
        if !self.lifecycle.is_connected && !self.lifecycle.has_ended() {
            self.lifecycle.must_connect_in_time = true;
            self.timers.restart(Timer::Deadline, limit);
        }
    }

    /// Starts a server with what its client has said.
    pub fn handle_introduction(&mut self, introduction: Introduction) -> Result<()> {
        self.socket.introduction = introduction;
        self.limit_messages(introduction.max_message_bytes.get());
        self.receiving.acks.handle_request(introduction.prompt_until.get());
        self.handle_acks(Acks { limit: introduction.limit, ..Acks::default() })
    }

    fn limit_messages(&mut self, peers_limit: u64) {
        self.sending.max_message_bytes =
            (self.max_message_bytes() as u64).min(peers_limit) as usize;
    }

    /// What the client and the server prove to each other when they resume.
    pub fn secret(&self) -> [u8; 16] {
        self.socket.introduction.secret
    }

    /// Takes what the first handshake has settled.
    pub fn handle_terms(&mut self, terms: Terms) {
        self.router.allow_tcp(terms.tcp_allowed);
        self.awaits_verbs = terms.tries_verbs;
        // From here on its host shows whether the peer is there, and it may be slow to poll.
        let lingers = self.lifecycle.is_released && self.settings.linger.is_some();
        if !lingers && !self.lifecycle.must_connect_in_time {
            self.timers.stop(Timer::Deadline);
        }
    }

    /// Takes a socket on which nothing may be said yet. At a client, a welcome with `countersign` opens it.
    pub fn attach_socket(&mut self, countersign: [u8; 32]) {
        self.socket.attach(countersign);
        if self.role.is_companion {
            self.receiving.inbox.repeat_acks();
        }
    }

    /// Opens a server's socket, and tells the client which `context` and `channel` have it.
    pub fn welcome(&mut self, context: u64, channel: u64) {
        let welcome = Welcome {
            context: context.into(),
            channel: channel.into(),
            max_message_bytes: (self.max_message_bytes() as u64).into(),
            acks: self.take_acks(),
            countersign: self.socket.countersign(),
        };
        self.output.send(Frame::Welcome(welcome), 0);
        self.open_socket();
    }

    /// Opens the socket that a companion borrows. A client's first says whether it `has_ring`.
    pub fn open_borrowed_socket(&mut self, has_ring: Option<bool>) {
        if let Some(has_ring) = has_ring {
            self.output.send(Frame::Companion(has_ring), self.frame_tag());
        }
        self.open_socket();
    }

    /// Starts to use a socket that both ends have taken, and says again what the last one may have lost.
    fn open_socket(&mut self) {
        let resumed = self.socket.open();
        for timer in [Timer::Redial, Timer::Resume, Timer::Heartbeat] {
            self.timers.stop(timer);
        }
        if resumed {
            self.receiving.inbox.repeat_acks();
        }
        if resumed || self.router.holds().here {
            self.send_frame(Frame::Hold(self.router.holds().here));
        }
        if self.settings.carries_stream && !self.role.is_companion {
            let end = self.sending.outbox.end();
            self.receiving.acks.reset_request(end);
            let was_in_introduction = self.role.is_client && !resumed && end == 0;
            if !was_in_introduction {
                self.send_frame(Frame::AckUntil(end));
            }
        }
        self.output.push(Action::SocketOpened { resumed });
        if !self.awaits_verbs {
            self.announce();
        }
    }

    /// Whether both ends have taken its socket.
    #[inline]
    pub fn socket_is_open(&self) -> bool {
        self.socket.is_open()
    }

    /// Whether its socket has broken, and no new one is open yet.
    pub fn is_resuming(&self) -> bool {
        self.socket.is_being_replaced()
    }

    /// Acts on a frame from the socket. Returns whether the caller should act on it too, as it must on those about queue
    /// pairs, companions and wake-ups.
    pub fn handle_frame(&mut self, frame: Frame<'_>, pool: &mut impl Pool<B>) -> Result<bool> {
        let is_open = self.socket.is_open();
        match frame {
            // Until it has shown that it is our peer, its word on what it holds is worth nothing.
            Frame::Goodbye { reason, .. } if !is_open => {
                self.handle_goodbye(Acks::default(), reason)?
            }
            Frame::Goodbye { acks, reason } => self.handle_goodbye(acks, reason)?,
            Frame::Heartbeat => {}
            _ if self.lifecycle.has_ended() => {}
            Frame::Welcome(_) if is_open || self.role.is_companion => {
                return Err(Error::Protocol("it sent a second welcome"));
            }
            Frame::Welcome(welcome) => {
                self.socket.check_welcome(&welcome)?;
                self.limit_messages(welcome.max_message_bytes.get());
                self.handle_acks(welcome.acks)?;
                self.open_socket();
                return Ok(true);
            }
            Frame::Companion(_) if self.role.is_companion => return Ok(true),
            _ if !is_open => return Err(Error::Protocol("it sent no welcome")),
            Frame::Data(part, bytes) => self.receiving.inbox.copy(part, bytes, pool)?,
            Frame::Acks(acks) => self.handle_acks(acks)?,
            Frame::AckUntil(position) => self.receiving.acks.handle_request(position),
            Frame::Hold(held) => {
                self.router.holds_mut().by_peer = held;
                return Ok(true);
            }
            Frame::Offer { .. }
            | Frame::Ready(_)
            | Frame::Down { .. }
            | Frame::Companion(_)
            | Frame::Wake => {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Acts on a socket that the peer's host has closed, or on one at which that host is `unreachable`.
    pub fn handle_socket_lost(&mut self, unreachable: bool) {
        if self.socket.was_never_open() && !self.role.is_companion {
            return self.end(Error::HungUp);
        } else if self.lifecycle.has_ended() {
            return self.end(Error::PeerGone);
        }
        let is_first_loss = !self.socket.is_being_replaced();
        self.drop_socket(unreachable);
        self.output.push(Action::CloseSocket { is_lost: !self.role.is_companion });
        // A companion leaves the search to the connection whose socket it borrows.
        if !self.role.is_companion {
            let time_left =
                if is_first_loss { self.settings.resume_timeout } else { Duration::ZERO };
            self.timers.start(Timer::Resume, time_left);
            self.timers.start(Timer::Heartbeat, Duration::ZERO);
            self.redial_later();
        }
    }

    fn drop_socket(&mut self, unreachable: bool) {
        self.socket.lose(unreachable);
        if self.router.route() == Route::Socket {
            self.rewind();
        }
    }

    fn redial_later(&mut self) {
        if self.role.is_client
            && let Some(delay) = self.socket.redial_delay(&mut self.random)
        {
            self.timers.restart(Timer::Redial, delay);
        }
    }

    /// Notes that a redial has failed, perhaps because `another_process` answered.
    pub fn handle_redial_failed(&mut self, another_process: bool) {
        if another_process {
            self.socket.note_other_process();
        }
        self.redial_later();
    }

    /// Gives up a server's socket for a new one, whose client knows the secret and says that this is its `attempt`. Returns
    /// `false` if that is not its latest. Otherwise do the actions, and then call [`welcome`](Self::welcome).
    pub fn handle_resume(&mut self, attempt: u64) -> bool {
        let is_latest = attempt > self.socket.introduction.attempt.get();
        if self.role.is_client || self.lifecycle.has_ended() || !is_latest {
            return false;
        }
        self.socket.introduction.attempt = attempt.into();
        self.drop_socket(false);
        self.output.push(Action::CloseSocket { is_lost: false });
        true
    }
}

/// The fast lanes.
impl<B: Block> Connection<B> {
    /// Tells the user that the connection works.
    pub fn announce(&mut self) {
        if std::mem::replace(&mut self.lifecycle.is_connected, true) {
            return;
        }
        if self.lifecycle.must_connect_in_time && !self.lifecycle.is_released {
            self.timers.stop(Timer::Deadline);
        }
        self.router.begin();
        self.output.events |= Events::CONNECTED;
        self.output.push(Action::Connected);
        self.note_readable();
        self.note_room();
    }

    /// Notes that it has a ring in shared memory, which it keeps for life.
    pub fn handle_shm_lane(&mut self) {
        self.router.set_fast_lane(Some(LaneKind::Shm));
    }

    /// Notes that the queue pair of `path` works.
    pub fn handle_path_up(&mut self, path: usize, first_path_works: bool) {
        self.router.set_fast_lane(Some(LaneKind::Verbs));
        if path > 0 {
            self.router.start_striping(first_path_works);
        }
        self.announce();
        self.note_move();
    }

    /// Has the other lanes carry what the queue pair of `path` did not deliver. That must have been destroyed.
    pub fn handle_path_down(&mut self, path: usize, another_works: bool) {
        if !another_works {
            self.router.set_fast_lane(None);
        }
        if self.lifecycle.has_ended() {
            return;
        }
        if self.router.is_stranded_without(path) {
            self.rewind();
            self.router.take_wanted_route();
        }
        self.note_move();
        self.plan_review();
        self.request_transmit();
    }

    /// Asks for TCP in both directions, or with `false` withdraws that. It has no effect unless TCP is allowed.
    pub fn hold_on_tcp(&mut self, held: bool) {
        self.router.holds_mut().here = held && self.router.tcp_allowed();
        self.send_frame(Frame::Hold(self.router.holds().here));
    }
}
