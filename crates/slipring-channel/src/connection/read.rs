//! Bytes from the lanes into the inbox, and messages from there to the user.

use slipring_fabric::{Event as Completion, View};
use slipring_proto::wire::frame::Frame;

use super::Connection;
use super::paths::Scope;
use crate::error::{Error, Result};
use crate::lane::{RailId, RingWatch};
use crate::message::LentMessage;
use crate::resources::{Listing, Resources};

/// The user's side.
impl Connection {
    /// The length of the next message, or `None` at the end of the stream.
    #[inline(always)]
    pub(crate) fn next_message(&mut self) -> Result<Option<usize>> {
        Ok(self.protocol.next_message()?)
    }

    /// The message that [`next_message`](Self::next_message) has just found.
    #[inline(always)]
    pub(crate) fn view_message(&self, len: usize) -> View<'_> {
        let (block, offset) = self.protocol.inbox().front();
        block.view(offset, len)
    }

    /// Reads the message that [`next_message`](Self::next_message) has just found.
    #[inline(always)]
    pub(crate) fn take_message(&mut self, len: usize) -> View<'_> {
        let (block, offset) = self.protocol.take_message(len);
        block.view(offset, len)
    }

    /// Lends the next message, to be read where it lies with no lock held.
    pub(crate) fn lend_message(&mut self) -> Result<Option<LentMessage>> {
        let Some(len) = self.next_message()? else { return Ok(None) };
        let (block, offset) = self.protocol.inbox().front();
        self.message_is_lent = true;
        Ok(Some(LentMessage::new(block.clone(), offset, len)))
    }

    /// Counts a lent message as read.
    pub(crate) fn return_message(&mut self, message: LentMessage) {
        // Closing has discarded it already.
        if std::mem::take(&mut self.message_is_lent) && !self.protocol.lifecycle().is_closing() {
            self.protocol.take_message(message.view().len());
        }
    }
}

/// Shared memory.
impl Connection {
    pub(crate) fn has_shm_ring(&self) -> bool {
        self.lanes.ring.is_some()
    }

    #[inline]
    pub(crate) fn ring_has_news(&self) -> bool {
        self.lanes.ring.as_ref().is_some_and(|ring| ring.lane.has_news())
    }

    /// Like [`ring_has_news`](Self::ring_has_news), for a caller that spins for one message.
    #[inline]
    pub(crate) fn look_for_message(&self) -> bool {
        self.lanes.ring.iter().for_each(|ring| ring.lane.prefetch());
        self.ring_has_news()
    }

    /// Takes what the peer has published, or a good part of it.
    #[inline]
    pub(crate) fn read_ring(&mut self) {
        let Some(ring) = &mut self.lanes.ring else { return };
        ring.note_activity();
        match ring.lane.read_parts(self.protocol.streams_mut().1, &mut self.cache) {
            Ok(true) => self.protocol.note_readable(),
            Ok(false) => self.read_ring_control(),
            Err(error) => self.fail(error),
        }
    }

    /// Takes the peer's latest acknowledgements, which one read of the ring can leave for the next.
    #[inline]
    pub(crate) fn catch_up_with_ring(&mut self) {
        for _ in 0..2 {
            if self.ring_has_news() {
                self.read_ring();
            }
        }
    }

    #[inline(never)]
    fn read_ring_control(&mut self) {
        let Some(ring) = &mut self.lanes.ring else { return };
        let (acks, must_negotiate) = ring.lane.read_control();
        ring.must_negotiate |= must_negotiate;
        self.has_pending_work |= must_negotiate;
        self.protocol.handle_arrivals();
        // In a ping-pong the answer has left by now, and there is nothing more to do.
        if !self.protocol.has_nothing_to_send() {
            self.protocol.request_transmit();
        }
        if let Err(error) = self.protocol.handle_acks(acks) {
            self.fail(error.into());
        }
    }

    /// Takes all that the peer has put in shared memory.
    pub(crate) fn drain_ring(&mut self) {
        let mut before = None;
        while !self.protocol.lifecycle().has_ended()
            && before != Some(self.protocol.inbox().landed())
        {
            before = Some(self.protocol.inbox().landed());
            self.read_ring();
        }
    }

    /// Tells the peer that it need not ring the doorbell, since somebody polls.
    #[inline]
    pub(crate) fn disarm_doorbell(&mut self) {
        if let Some(ring) = &mut self.lanes.ring {
            self.has_pending_work |= ring.wake();
        }
    }

    /// Has each send wake the ring, so that the answer needs no doorbell. It suits a caller that then polls for that.
    pub(crate) fn set_disarm_on_send(&mut self, wanted: bool) {
        self.lanes.disarms_on_send = wanted;
    }

    /// A way to notice the peer's next word without the lock, if that comes through shared memory.
    #[inline]
    pub(crate) fn watch_ring(&self) -> Option<RingWatch> {
        self.lanes
            .ring
            .as_ref()
            .filter(|_| self.protocol.router().is_on_shm())
            .map(|ring| ring.watch())
    }

    /// Whether the peer relies on our polling.
    #[inline]
    pub(crate) fn ring_is_awake(&self) -> bool {
        self.lanes.ring.as_ref().is_some_and(|ring| ring.is_awake())
    }

    /// Asks the peer to ring the doorbell. Returns `false` if there is news already.
    pub(crate) fn arm_doorbell(&mut self) -> bool {
        self.lanes.ring.as_mut().is_none_or(|ring| ring.sleep())
    }

    /// Has its ring sleep, unless that has news.
    pub(crate) fn unlist_ring(&mut self) -> Listing {
        self.lanes.ring.as_mut().map_or(Listing::Leaves, |ring| ring.unlist())
    }

    /// Has its ring sleep, unless that has been used since the last call.
    pub(crate) fn sweep_ring(&mut self) -> Listing {
        self.lanes.ring.as_mut().map_or(Listing::Leaves, |ring| ring.sweep())
    }

    /// Acts on being woken, or on a change of doorbell. Returns whether the peer has given the channel up.
    pub(crate) fn handle_doorbell(
        &mut self,
        wakeup_was_lost: bool,
        resources: &mut Resources,
    ) -> bool {
        if self.lanes.ring.as_mut().is_some_and(|ring| ring.count_wakeup()) {
            self.share_doorbell(resources);
        }
        let Some(ring) = &mut self.lanes.ring else { return false };
        // Read first, so that nothing is missed that the peer wrote before it.
        let peer_has_closed = ring.lane.peer_has_closed();
        ring.set_doorbell(resources.doorbells.of(self.identity.channel));
        if wakeup_was_lost {
            ring.wake_peer(&mut self.protocol);
        }
        self.disarm_doorbell();
        self.read_ring();
        peer_has_closed
    }

    /// Ends a connection on shared memory that has neither a doorbell nor a socket, since nothing would then show whether
    /// its peer lives. Returns whether it was one.
    pub(crate) fn end_if_unreachable(&mut self, resources: &Resources) -> bool {
        let has_doorbell = resources.doorbells.serves(self.identity.channel);
        let is_unreachable = self.has_shm_ring() && self.lanes.socket.is_none() && !has_doorbell;
        if is_unreachable {
            self.drain_ring();
            self.protocol.end(Error::PeerGone.into());
        }
        is_unreachable
    }
}

/// The socket and the queue pairs.
impl Connection {
    pub(crate) fn has_socket(&self) -> bool {
        self.lanes.socket.is_some()
    }

    /// Acts on a frame from the socket. Returns whether the channel as a whole should act on it too.
    pub(crate) fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        resources: &mut Resources,
    ) -> Result<bool> {
        if matches!(frame, Frame::Data(..) | Frame::Goodbye { .. }) {
            // The peer may have gone on here from where its ring ends.
            self.drain_ring();
        }
        if !self.protocol.handle_frame(frame, &mut self.cache)? {
            return Ok(false);
        }
        match frame {
            Frame::Offer { .. } if self.lanes.paths.is_none() => {
                return Err(Error::Protocol("it offered a queue pair that was ruled out"));
            }
            Frame::Offer { .. } | Frame::Ready(_) | Frame::Down { .. } => {
                self.with_paths(resources, |paths, scope| paths.handle_frame(frame, scope));
            }
            Frame::Welcome(welcome) => self.handle_welcome(welcome.context.get(), resources),
            Frame::Wake => resources.doorbells.note_rung(self.identity.channel),
            _ => return Ok(true),
        }
        Ok(false)
    }

    /// Follows up on the frames of one read of the socket.
    pub(crate) fn finish_frames(&mut self) {
        self.protocol.handle_arrivals();
        self.protocol.request_transmit();
        if let Some(paths) = &mut self.lanes.paths {
            paths.free_acknowledged(self.protocol.outbox().acks().landed.get());
        }
    }

    /// Handles an event of one of its queue pairs. For a shared receive, `buffer` already holds the packet. Returns `false`
    /// if it has no such queue pair.
    pub(crate) fn handle_completion(
        &mut self,
        rail: RailId,
        completion: Completion,
        buffer: &mut [u8],
        resources: &mut Resources,
    ) -> bool {
        let Self { protocol, identity, history, lanes, cache, policy, .. } = self;
        let Some(paths) = &mut lanes.paths else { return false };
        let Some(index) = paths.find(rail, completion.queue()) else { return false };
        if let Completion::Completed { token, .. } = completion {
            policy.checkpoint.completed((index as u64, token), || lanes.host.now());
        }
        let scope = &mut Scope { protocol, identity, history, resources };
        if paths.handle_completion((index, completion), buffer, cache, scope) {
            resources.peers.note_heard(identity.peer);
        }
        true
    }

    /// Moves the stripes whose turn has come into the inbox.
    pub(crate) fn reassemble(&mut self, resources: &mut Resources) {
        let Self { protocol, identity, history, lanes, cache, .. } = self;
        if let Some(paths) = &mut lanes.paths {
            paths.reassemble(cache, &mut Scope { protocol, identity, history, resources });
        }
    }
}
