//! The ways in which a connection ends.

use std::time::Duration;

use super::lanes::{Lanes, Route};
use super::output::{Action, Events};
use super::timers::{Timer, TimerTable};
use super::{Connection, Progress};
use crate::memory::{Block, Pool};
use crate::wire::frame::{self, Frame};
use crate::wire::{Acks, END, RECORD_HEADER};
use crate::{Error, Result};

/// How long to wait for the peer's goodbye. Without it, a queue pair is not used again.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);

impl<B: Block> Connection<B> {
    /// Ends our stream. That needs no credit.
    pub fn finish(&mut self, pool: &mut impl Pool<B>) -> Result<()> {
        if self.lifecycle.has_finished {
            return Ok(());
        }
        self.lifecycle.check_alive()?;
        let block = pool.allocate(RECORD_HEADER)?;
        block.write(0, &u64::from(END).to_le_bytes());
        self.lifecycle.has_finished = true;
        self.push(&block, 0, RECORD_HEADER, 0);
        // See `try_leave`.
        if !(self.lifecycle.is_closing && self.router.is_on_shm()) {
            self.request_acks();
        }
        self.watch_delivery();
        Ok(())
    }

    /// Ends our stream and stops reading. Call [`try_leave`](Self::try_leave) after each transmit from then on.
    pub fn close(&mut self, pool: &mut impl Pool<B>) {
        if std::mem::replace(&mut self.lifecycle.is_closing, true) {
            return;
        }
        if let Err(error) = self.finish(pool) {
            self.fail(error);
        }
        self.receiving.inbox.discard();
        self.defer_long_messages(false);
    }

    /// Closes with nobody waiting, for as long as [`Settings::linger`](super::Settings::linger) allows.
    pub fn release(&mut self, pool: &mut impl Pool<B>) {
        if std::mem::replace(&mut self.lifecycle.is_released, true) {
            return;
        }
        self.close(pool);
        if !self.lifecycle.has_ended()
            && let Some(linger) = self.settings.linger
        {
            self.timers.restart(Timer::Deadline, linger);
        }
    }

    /// Has a closing connection say goodbye, if the peer has everything. In shared memory the end of the stream needs no word
    /// from the peer, which reads its ring before it takes a goodbye.
    pub fn try_leave(&mut self) {
        if self.lifecycle.has_ended() {
            return;
        }
        let outbox = &self.sending.outbox;
        let (sent, acknowledged) = outbox.counts();
        let only_end_waits_in_ring =
            sent == acknowledged && self.router.is_on_shm() && outbox.unsent_bytes() == 0;
        if outbox.unacknowledged_bytes() > 0 && !only_end_waits_in_ring {
            return self.request_acks();
        } else if self.socket.is_expected_back() {
            return;
        }
        self.say_goodbye("");
        self.note_end(Error::Finished);
        if self.socket.is_absent() {
            self.close_lanes(false);
        } else {
            self.lifecycle.is_leaving = true;
            self.timers.restart(Timer::Deadline, GOODBYE_TIMEOUT);
        }
    }

    fn say_goodbye(&mut self, reason: &str) {
        if !self.lifecycle.has_ended() {
            let acks = self.receiving.inbox.take_acks(0);
            self.send_frame(Frame::Goodbye { acks, reason: reason.as_bytes() });
        }
    }

    pub(super) fn handle_goodbye(&mut self, acks: Acks, reason: &[u8]) -> Result<()> {
        if !self.lifecycle.has_ended() {
            self.handle_acks(acks)?;
        }
        self.say_goodbye("");
        self.note_end(if reason.is_empty() {
            Error::PeerClosed
        } else {
            Error::Aborted(frame::text(reason))
        });
        self.close_lanes(reason.is_empty());
        Ok(())
    }

    /// Makes it fail at both ends, so that the peer does not take what it has for the whole.
    pub fn abort(&mut self, reason: &str) {
        if !self.lifecycle.has_ended() {
            let reason = if reason.is_empty() { "no reason was given" } else { reason };
            self.say_goodbye(reason);
            self.end(Error::GivenUp(reason.into()));
        }
    }

    /// Ends it, and tells the peer why.
    #[cold]
    pub fn fail(&mut self, cause: Error) {
        self.say_goodbye(&cause.to_string());
        self.end(cause);
    }

    /// Ends it without a word to the peer.
    #[cold]
    pub fn end(&mut self, cause: Error) {
        self.note_end(cause);
        self.close_lanes(false);
    }

    /// Records the first cause of its end, and tells the user.
    fn note_end(&mut self, cause: Error) {
        if self.lifecycle.has_ended() {
            return;
        }
        let (sent, acknowledged) = self.sending.outbox.counts();
        let were_wanted = sent > acknowledged && !matches!(cause, Error::PeerClosed);
        let lost_messages = were_wanted && self.is_lingering();
        // A client can send and leave before the server has seen its own queue pair work.
        if !self.role.is_client && self.receiving.inbox.landed() > 0 {
            self.announce();
        }
        self.lifecycle.error = Some(cause);
        self.socket.stop_searching();
        self.timers = TimerTable::default();
        self.note_readable();
        self.output.events |= Events::CLOSED;
        self.output.push(Action::Ended { lost_messages });
    }

    fn close_lanes(&mut self, clean: bool) {
        let peer_may_be_sending = self.lifecycle.is_leaving && !self.lifecycle.peer_has_finished;
        self.output.push(Action::CloseLanes { clean, peer_may_be_sending });
        self.lifecycle.is_leaving = false;
        self.socket.close();
        self.router.set_fast_lane(None);
        self.timers = TimerTable::default();
    }

    /// Frees all but the messages that can still be read. Call it once the lanes are closed.
    pub fn free_buffers(&mut self) {
        self.sending.outbox.abandon();
        self.receiving.inbox.shrink();
        self.receiving.inbox.close_window();
    }

    /// Whether it has been released or finished with messages that are not yet safe.
    pub fn is_lingering(&self) -> bool {
        let lifecycle = &self.lifecycle;
        (lifecycle.is_released || lifecycle.has_finished)
            && !lifecycle.has_ended()
            && !self.is_safe()
    }

    /// Whether the process could exit with nothing lost. The end of the stream alone needs only the word of the peer's host.
    pub fn may_exit(&self, lanes: &impl Lanes) -> bool {
        let (sent, acknowledged) = self.sending.outbox.counts();
        let only_end_is_left = sent == acknowledged;
        self.lifecycle.has_ended()
            || self.is_safe()
            || only_end_is_left && (!self.lifecycle.is_connected || self.peer_host_has_all(lanes))
    }

    pub(super) fn peer_host_has_all(&self, lanes: &impl Lanes) -> bool {
        match (self.router.route(), lanes.tcp_state()) {
            (Route::Socket, Some(state)) => {
                state.is_acknowledged && matches!(self.progress(lanes), Ok(Progress::Sent))
            }
            _ => self.is_flushed(lanes).unwrap_or(false),
        }
    }
}
