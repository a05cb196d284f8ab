//! A channel's lane in shared memory: polling it, waking its peer, and growing its ring.

use super::Connection;
use crate::hub::Hub;
use crate::lane::FileKind;
use crate::{Channel, Error};
use slipring_proto::wire::frame::Frame;

impl Connection {
    /// The channel whose doorbell it uses.
    #[inline]
    pub(crate) fn principal(&self) -> Channel {
        self.kin.principal.unwrap_or(self.id)
    }

    pub(super) fn ring_file(&self) -> FileKind {
        if self.is_companion() { FileKind::CompanionRing } else { FileKind::Ring }
    }

    pub(crate) fn has_shm(&self) -> bool {
        self.shm.is_some()
    }

    /// Wakes a peer that does not poll. A doorbell can be full, or absent.
    pub(super) fn ring_peer(&mut self, hub: &mut Hub) {
        if !hub.doorbells.ring(self.principal()) {
            self.say(Frame::Wake, hub);
        }
    }

    /// Offers a larger ring, for messages of `len` bytes, if one would help. Returns whether an offer is open.
    pub(super) fn grow_ring(&mut self, len: usize, hub: &mut Hub) -> bool {
        let (principal, kind) = (self.principal(), self.ring_file());
        let Some(lane) = &mut self.shm else { return false };
        match lane.grow(len, &hub.budget, |file| hub.doorbells.pass_file(principal, kind, file)) {
            Ok(is_offered) => is_offered,
            Err(error) => {
                self.note(format!("its ring cannot grow: {error}"), hub);
                false
            }
        }
    }

    /// Tells the peer that this end is gone, which a doorbell that other channels share cannot.
    pub(super) fn close_shm(&mut self, hub: &mut Hub) {
        if let Some(lane) = self.shm.take().filter(|_| !self.is_companion()) {
            lane.close();
            hub.doorbells.ring(self.id);
            hub.doorbells.remove(self.id);
        }
    }

    /// Whether it has neither a doorbell nor a socket, so that nothing would show whether its peer lives.
    pub(super) fn has_no_socket_or_doorbell(&self, hub: &Hub) -> bool {
        self.shm.is_some() && self.socket.is_none() && !hub.doorbells.has_one_for(self.id)
    }

    /// Has the context poll the shared-memory lane, so that the peer need not ring.
    #[inline]
    pub(crate) fn heat(&mut self, hub: &mut Hub) {
        self.marks.warm = true;
        if let Some(lane) = self.shm.as_mut().filter(|_| !self.marks.hot) {
            lane.wake();
            self.marks.hot = true;
            hub.hot.push(self.id);
        }
    }

    /// Stops polling the lane, unless it has news, or with `if_quiet` has had any since the last such
    /// call. Returns whether it stopped.
    pub(crate) fn cool(&mut self, if_quiet: bool) -> bool {
        let keep = std::mem::take(&mut self.marks.warm) && if_quiet;
        self.marks.hot = self.shm.as_mut().is_some_and(|lane| keep || !lane.doze());
        !self.marks.hot
    }

    #[inline]
    pub(crate) fn has_shm_news(&self) -> bool {
        self.shm.as_ref().is_some_and(|lane| lane.has_news())
    }

    #[inline]
    pub(crate) fn read_shm(&mut self, hub: &mut Hub) {
        let Some(lane) = &mut self.shm else { return };
        match lane.read_parts(&mut self.inbox, &mut hub.pool) {
            Ok(true) => self.note_arrivals(hub),
            Ok(false) => self.read_shm_words(hub),
            Err(error) => self.fail(error, hub),
        }
    }

    #[inline(never)]
    fn read_shm_words(&mut self, hub: &mut Hub) {
        let Some(lane) = &mut self.shm else { return };
        let (acks, negotiates) = lane.read_words();
        if negotiates {
            self.seal(hub);
            let (principal, kind) = (self.principal(), self.ring_file());
            if let Some(lane) = &mut self.shm {
                lane.negotiate(|| hub.doorbells.take_file(principal, kind));
            }
        }
        self.note_input(hub);
        // In a ping-pong the answer has left by now, and there is nothing more to do.
        let settled =
            !self.life.closing && self.outbox.unsent_bytes() == 0 && self.stays_on_fast_lane();
        if negotiates || !settled || self.inbox.owed_bytes() > 0 {
            self.mark_dirty(hub);
        }
        if let Err(error) = self.take_acks(acks, hub) {
            self.fail(error, hub);
        }
    }

    /// Takes all that the peer has put in shared memory.
    pub(super) fn drain_shm(&mut self, hub: &mut Hub) {
        let mut before = None;
        while before.replace(self.inbox.landed()) != Some(self.inbox.landed()) {
            self.read_shm(hub);
        }
    }

    /// Acts on being woken, or on the loss of a doorbell.
    pub(crate) fn handle_doorbell(&mut self, buffer: &mut [u8], hub: &mut Hub) {
        let Some(lane) = &self.shm else { return };
        // Read first, so that nothing is missed that the peer wrote before it.
        let has_closed = lane.peer_has_closed();
        self.heat(hub);
        self.read_shm(hub);
        if hub.doorbells.take_lost_ring(self.id) {
            self.ring_peer(hub);
        }
        if self.is_companion() || !has_closed && hub.doorbells.has_one_for(self.id) {
            return;
        }
        // Its last messages, and its goodbye, come before the news that it has gone.
        self.drain_shm(hub);
        self.handle_socket(buffer, hub);
        if has_closed || self.has_no_socket_or_doorbell(hub) {
            self.end(Error::PeerGone, false, hub);
        }
    }
}
