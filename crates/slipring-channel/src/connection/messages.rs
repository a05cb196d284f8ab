//! Messages from the user into the outbox, and from the inbox to the user.

use super::{Connection, Route};
use crate::draft::{Draft, write_record};
use crate::hub::Hub;
use crate::lane::FRAME_MESSAGE_BYTES;
use crate::memory::{Block, CHUNK_BYTES, LONGEST_IN_CHUNK};
use crate::{Buffer, Error, Event, Result, View};
use slipring_proto::stream::Next;
use slipring_proto::wire::{END, Part, RECORD_HEADER, record_bytes};

/// What may wait outside a shared ring while a larger one is on offer.
const SHM_BACKLOG_BYTES: u64 = 256 << 10;

impl Connection {
    /// Whether a message of `len` bytes may join the stream now.
    #[inline]
    fn admit(&mut self, len: usize, hub: &mut Hub) -> Result<()> {
        self.check_alive()?;
        if self.life.finished {
            return Err(Error::Finished);
        } else if len > self.max_message_bytes {
            return Err(Error::TooLong { len, limit: self.max_message_bytes });
        } else if !self.life.announced || self.outbox.credit() == 0 {
            return self.block(hub);
        }
        if !self.outbox.has_credit_for(record_bytes(len)) && self.expects_credit(hub) {
            return self.block(hub);
        }
        Ok(())
    }

    /// Whether more credit will come by itself: the peer has yet to acknowledge, or has much of a window to read. If not,
    /// a message that needs more waits in the outbox, and the peer is asked for room.
    fn expects_credit(&self, hub: &Hub) -> bool {
        let unread = self.outbox.end() - self.outbox.acks().released.get();
        self.outbox.unacknowledged_bytes() > 0
            || unread >= hub.config.tuning.window_bytes as u64 / 2
    }

    fn block(&mut self, hub: &mut Hub) -> Result<()> {
        self.marks.wants_room = true;
        if self.shm.is_some() {
            self.watch_delivery(hub);
        }
        Err(Error::WouldBlock)
    }

    /// A socket costs most for each call. On other lanes both ends copy at once if messages are short, and each copy
    /// stays in the cache.
    pub(crate) fn chunk_bytes(&self, hub: &Hub) -> usize {
        let long = self.route == Route::Socket && !hub.budget.is_spent();
        // Several must fit in the window, or each would wait for the one before.
        let quarter =
            if long { (self.outbox.acks().window() / 4).min(self.outbox.credit()) } else { 0 };
        (quarter.clamp(CHUNK_BYTES as u64, FRAME_MESSAGE_BYTES as u64) as usize)
            .min(self.max_message_bytes)
    }

    /// Whether to hold back a message that would wait in the context's cache. The peer's word on its window does not
    /// decide how much we keep for it.
    fn send_buffer_is_full(&self, hub: &Hub) -> bool {
        self.outbox.unacknowledged_bytes() >= hub.window_bytes() as u64
    }

    /// Seals the draft, and opens one with room for `len` bytes.
    #[inline]
    pub(crate) fn open(&mut self, len: usize, hub: &mut Hub) -> Result<()> {
        self.seal(hub);
        self.admit(len, hub)?;
        self.mark_dirty(hub);
        if self.open_in_ring(record_bytes(len)) {
            return Ok(());
        }
        let (need, credit) = (record_bytes(len), self.outbox.credit() as usize);
        let on_fast_lane = self.stays_on_fast_lane() && self.outbox.has_credit_for(need);
        if let Some(can_hold) =
            self.shm.as_ref().filter(|_| on_fast_lane).map(|lane| lane.can_hold(need))
        {
            let backlog = self.outbox.unsent_bytes();
            // Copying is slower than waiting for a ring that is as large as it will get.
            let growing = self.grow_ring(need, hub) && backlog < SHM_BACKLOG_BYTES;
            if !growing && (backlog > 0 || can_hold) {
                return self.block(hub);
            }
        }
        if self.send_buffer_is_full(hub) {
            return self.block(hub);
        }
        self.draft_in_ring = false;
        // An adapter lets the peer read whole regions, so those must hold no other peer's messages.
        let pool = match hub.peers.get_mut(self.peer).filter(|_| self.upgrade.is_some()) {
            Some(peer) => peer.cache(&hub.budget),
            None => &mut hub.pool,
        };
        if need > LONGEST_IN_CHUNK {
            self.draft.open(&pool.take(need)?, 0, need, self.max_message_bytes);
        } else {
            let (block, offset) = self.chunk.room(need, pool)?;
            self.draft.open(
                block,
                offset,
                (block.len() - offset).min(need.max(credit)),
                self.max_message_bytes,
            );
        }
        Ok(())
    }

    #[inline]
    pub(super) fn stays_on_fast_lane(&self) -> bool {
        self.route == Route::Fast && self.wanted_route() == Route::Fast && self.filter.is_none()
    }

    /// Opens a draft of at least `bytes` in the shared ring, if there is one with room and credit.
    #[inline]
    pub(super) fn open_in_ring(&mut self, bytes: usize) -> bool {
        let credit = self.outbox.credit() as usize;
        let allowed = credit > 0
            && self.outbox.has_credit_for(bytes)
            && self.outbox.unsent_bytes() == 0
            && !self.life.finished
            && self.stays_on_fast_lane();
        let Some(lane) = self.shm.as_mut().filter(|_| allowed) else { return false };
        let wanted = bytes.max(lane.batch_bytes().min(credit));
        let Some((ring, offset, room)) = lane.room(bytes, self.outbox.acks()) else { return false };
        self.draft.open(ring, offset, room.min(wanted), self.max_message_bytes);
        self.draft_in_ring = true;
        true
    }

    /// The draft, for a message that [fits](Draft::fits).
    #[inline(always)]
    pub(crate) fn draft_for_writing(&mut self, hub: &mut Hub) -> &mut Draft {
        self.mark_dirty(hub);
        &mut self.draft
    }

    /// Whether the draft may lie where another peer's bytes have been.
    #[inline(always)]
    pub(crate) fn draft_is_in_cache(&self) -> bool {
        !self.draft_in_ring
    }

    /// Moves the draft's messages into the outbox.
    #[inline(always)]
    pub(super) fn seal(&mut self, hub: &mut Hub) {
        if self.draft.close() {
            self.file_draft(hub);
        }
    }

    fn file_draft(&mut self, hub: &mut Hub) {
        // A denial is given again when the channel next transmits.
        if self.draft_in_ring
            && !self.pass_policy(self.outbox.end() + self.draft.len() as u64, hub).unwrap_or(false)
        {
            self.withdraw_draft(hub);
        }
        let (block, offset, len, messages) = self.draft.take();
        if let Some(lane) = self.shm.as_mut().filter(|_| self.draft_in_ring) {
            // The peer sees it first, and the books follow.
            let part = Part { position: self.outbox.end(), rest: len, len };
            lane.write_part(offset, part);
            lane.show(self.inbox.tell(hub.window_bytes()));
            lane.count_part(offset, part, true);
            self.outbox.push_sent(len, messages);
        } else {
            self.outbox.push(block, offset, len, messages);
            self.chunk.fill(block, len);
            self.draft = Draft::default();
        }
        self.touch(hub);
    }

    /// Takes a draft that may not leave yet out of the shared ring. With no memory for that, it leaves.
    #[cold]
    fn withdraw_draft(&mut self, hub: &mut Hub) {
        match hub.pool.take(self.draft.len()) {
            Ok(block) => {
                self.draft.move_to(block);
                self.draft_in_ring = false;
                self.mark_dirty(hub);
            }
            Err(_) => self.outbox.allowed = self.outbox.end() + self.draft.len() as u64,
        }
    }

    /// Whether [`push_buffer`](Self::push_buffer) may be called for `len` bytes.
    pub(crate) fn admit_buffer(&mut self, len: usize, hub: &mut Hub) -> Result<()> {
        self.seal(hub);
        self.admit(len, hub)?;
        if self.send_buffer_is_full(hub) { self.block(hub) } else { Ok(()) }
    }

    pub(crate) fn push_buffer(&mut self, buffer: Buffer, hub: &mut Hub) {
        let (len, block) = (buffer.len(), buffer.into_block());
        write_record(&block, 0, len);
        self.push_record(&block, record_bytes(len), 1, hub);
    }

    fn push_record(&mut self, block: &Block, bytes: usize, messages: u64, hub: &mut Hub) {
        self.outbox.push(block, 0, bytes, messages);
        self.touch(hub);
        self.mark_dirty(hub);
    }

    /// Ends our stream. That needs no credit.
    pub(crate) fn finish(&mut self, hub: &mut Hub) -> Result<()> {
        self.seal(hub);
        if self.life.finished {
            return Ok(());
        }
        self.check_alive()?;
        let block = hub.pool.take(RECORD_HEADER)?;
        self.life.finished = true;
        block.write_words(0, [END.into()]);
        self.push_record(&block, RECORD_HEADER, 0, hub);
        self.watch_delivery(hub);
        Ok(())
    }

    /// Acts on bytes that have just landed.
    #[inline]
    pub(super) fn note_arrivals(&mut self, hub: &mut Hub) {
        let event = Event::Readable(self.id);
        if self.life.closing {
            self.inbox.discard();
        } else if self.life.announced && !self.has_reported(event) {
            self.inbox.tidy();
            if self.inbox.peek() != Next::Nothing {
                self.report(event, hub);
            }
        }
    }

    /// The length of the next message, or `None` at the end of the stream.
    #[inline(always)]
    pub(crate) fn next_message(&mut self, hub: &mut Hub) -> Result<Option<usize>> {
        if self.inbox.unread_bytes() == 0 && self.life.fate.is_none() && !self.life.closing {
            return Err(Error::WouldBlock);
        }
        match self.inbox.peek() {
            Next::Message(len) if !self.life.closing => Ok(Some(len)),
            _ => self.look_further(hub),
        }
    }

    #[inline]
    pub(crate) fn owes_credit(&self, hub: &Hub) -> bool {
        self.inbox.owed_bytes() >= self.ack_bytes(hub)
    }

    fn look_further(&mut self, hub: &mut Hub) -> Result<Option<usize>> {
        if self.life.closing {
            return Err(Error::Finished);
        }
        self.inbox.tidy();
        // A reader that never polls between messages must still give credit back.
        if self.owes_credit(hub) {
            self.transmit_or_fail(hub);
        }
        match self.inbox.peek() {
            Next::Message(len) => return Ok(Some(len)),
            Next::End => {
                self.life.peer_finished = true;
                return Ok(None);
            }
            Next::Garbage => self.fail(Error::Protocol("a message overruns its segment"), hub),
            Next::Nothing => {}
        }
        self.check_alive()?;
        Err(Error::WouldBlock)
    }

    /// The message that [`next_message`](Self::next_message) has just found.
    #[inline(always)]
    pub(crate) fn view_message(&self, len: usize) -> View<'_> {
        let (block, offset) = self.inbox.front();
        block.view(offset, len)
    }

    /// Reads the message that [`next_message`](Self::next_message) has just found.
    #[inline(always)]
    pub(crate) fn take_message(&mut self, len: usize, hub: &mut Hub) -> View<'_> {
        if self.inbox.is_last(len) {
            self.mark_dirty(hub);
        }
        let (block, offset) = self.inbox.take(len);
        block.view(offset, len)
    }
}
