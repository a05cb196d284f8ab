//! The ways in which a channel ends.

use std::time::Duration;

use super::{Connection, Delivery};
use crate::draft::Draft;
use crate::hub::Hub;
use crate::memory::Chunk;
use crate::{CloseError, Error, Event, Result};
use slipring_proto::wire::Acks;
use slipring_proto::wire::frame::{self, Frame};

/// How long to wait for the peer's goodbye. Without it, the queue pair is not used again.
const FAREWELL: Duration = Duration::from_secs(2);

impl Connection {
    /// Ends our stream and stops reading. Once that has all arrived, or cannot, it gives the result.
    pub(crate) fn close(&mut self, hub: &mut Hub) -> Option<Result<(), CloseError>> {
        if !std::mem::replace(&mut self.life.closing, true) {
            if let Err(error) = self.finish(hub) {
                self.fail(error, hub);
            }
            self.inbox.discard();
            self.defers_long_messages = false;
            self.kin.awaits_companion = self.kin.has_companion;
            self.stir(hub);
            self.mark_dirty(hub);
        }
        let ((sent, acknowledged), error) = (self.outbox.counts(), self.life.fate.clone()?);
        self.life.released = true;
        Some(if self.life.announced && sent == acknowledged {
            Ok(())
        } else {
            Err(CloseError { acknowledged, error })
        })
    }

    /// Closes with nobody waiting.
    pub(crate) fn release(&mut self, hub: &mut Hub) {
        if !std::mem::replace(&mut self.life.released, true)
            && self.close(hub).is_none()
            && let Some(linger) = hub.config.tuning.linger
        {
            self.set_deadline(hub.now + linger, hub);
        }
    }

    /// Says goodbye, if the peer has everything.
    pub(super) fn try_leave(&mut self, hub: &mut Hub) {
        // A goodbye that finds no socket would leave the peer waiting for us to resume.
        if self.life.fate.is_some()
            || self.outbox.unacknowledged_bytes() > 0
            || self.resume.as_ref().is_some_and(|resume| !resume.is_overdue())
            || self.kin.awaits_companion
        {
            return;
        }
        self.say_goodbye("", hub);
        self.life.leaving = self.socket.is_some();
        self.seal_fate(Error::Finished, hub);
        if self.life.leaving {
            self.set_deadline(hub.now + FAREWELL, hub);
        } else {
            self.end(Error::Finished, false, hub);
        }
    }

    fn say_goodbye(&mut self, reason: &str, hub: &mut Hub) {
        let acks = self.inbox.tell(0);
        self.say(Frame::Goodbye { acks, reason: reason.as_bytes() }, hub);
    }

    pub(super) fn handle_goodbye(
        &mut self,
        acks: Acks,
        reason: &[u8],
        hub: &mut Hub,
    ) -> Result<()> {
        if self.life.fate.is_none() {
            self.read_shm(hub);
        }
        if self.life.fate.is_none() {
            self.take_acks(acks, hub)?;
            self.say_goodbye("", hub);
        }
        let cause =
            if reason.is_empty() { Error::PeerClosed } else { Error::Aborted(frame::text(reason)) };
        self.end(cause, reason.is_empty(), hub);
        Ok(())
    }

    pub(crate) fn abort(&mut self, reason: &str, hub: &mut Hub) {
        if self.life.fate.is_none() {
            let reason = if reason.is_empty() { "no reason was given" } else { reason };
            self.say_goodbye(reason, hub);
            self.end(Error::GivenUp(reason.into()), false, hub);
        }
    }

    pub(crate) fn limit_connecting(&mut self, limit: Duration, hub: &mut Hub) {
        if !self.life.announced
            && self.life.fate.is_none()
            && let Some(time) = hub.now.checked_add(limit)
        {
            self.life.hurried = true;
            self.set_deadline(time, hub);
        }
    }

    /// Handles the deadline for connecting, lingering or leaving.
    pub(super) fn expire(&mut self, hub: &mut Hub) {
        let connecting = slipring_link::Error::TimedOut(hub.config.options.time_limit());
        self.fail(if self.life.announced { Error::TimedOut } else { connecting.into() }, hub);
    }

    /// Ends the channel, and tells the peer why.
    #[cold]
    pub(crate) fn fail(&mut self, cause: Error, hub: &mut Hub) {
        if self.life.fate.is_none() {
            self.say_goodbye(&cause.to_string(), hub);
        }
        self.end(cause, false, hub);
    }

    fn seal_fate(&mut self, cause: Error, hub: &mut Hub) {
        if self.life.fate.is_some() {
            return;
        }
        self.seal(hub);
        self.note_end(&cause, hub);
        let (sent, acknowledged) = self.outbox.counts();
        let wanted = sent > acknowledged && !matches!(cause, Error::PeerClosed);
        hub.undelivered += u64::from(wanted && self.is_lingering());
        // A client can send and leave before the server has seen its own proof arrive.
        if !self.tie.is_client && self.inbox.landed() > 0 {
            self.announce(hub);
        }
        self.life.released |= !self.tie.awaited && !self.life.announced;
        self.life.fate = Some(cause);
        (self.resume, self.delivery) = (None, Delivery::default());
        self.stop_upgrading(hub);
        self.note_arrivals(hub);
        self.report(Event::Closed(self.id), hub);
        self.stir(hub);
    }

    /// Frees all but the messages that can still be read. A `clean` queue pair can be used again.
    pub(crate) fn end(&mut self, cause: Error, clean: bool, hub: &mut Hub) {
        self.seal_fate(cause, hub);
        (0..self.paths.len()).for_each(|index| self.close_rdma(index, clean, hub));
        self.upgrade = None;
        self.stop_striping(hub);
        self.close_socket(hub);
        self.close_shm(hub);
        (self.draft, self.chunk) = (Draft::default(), Chunk::default());
        self.outbox.abandon();
        self.inbox.shrink();
        self.inbox.close_window();

        (self.life.leaving, self.life.deadline, self.review_at) = (false, None, None);
        self.cancel_timer(hub);
        hub.peers.leave(self.peer, self.id);
    }
}
