//! Messages from the user into the outbox.
//!
//! They are written into a *draft*: straight into the shared ring where there is one with room, and otherwise into our own
//! memory. Sealing the draft hands its messages to the protocol.

use std::io::IoSlice;

use slipring_proto::connection::{Progress, Route};
use slipring_proto::wire::{Part, RECORD_HEADER, record_bytes};

use super::Connection;
use crate::draft::{Draft, write_record};
use crate::error::{Error, Result};
use crate::lane::FRAME_MESSAGE_BYTES;
use crate::memory::{CHUNK_BYTES, Cache, Chunk, LONGEST_IN_CHUNK};
use crate::message::{Buffer, LentSlot, Slot};

/// What may wait outside a shared ring while a larger one is on offer.
const SHM_BACKLOG_BYTES: u64 = 256 << 10;

#[derive(Debug)]
pub(super) struct Writer {
    draft: Draft,
    is_in_ring: bool,
    /// The user has the draft, and fills it with no lock held. Nothing else may be written meanwhile.
    is_lent: bool,
    chunk: Chunk,
    /// Memory for drafts. An adapter lets the peer read whole regions, so with one those hold no other peer's messages.
    cache: Cache,
}

impl Writer {
    pub(super) fn new(cache: Cache) -> Self {
        Self {
            draft: Draft::default(),
            is_in_ring: false,
            is_lent: false,
            chunk: Chunk::default(),
            cache,
        }
    }

    pub(super) fn set_cache(&mut self, cache: Cache) {
        self.cache = cache;
    }

    #[inline]
    pub(super) fn is_lent(&self) -> bool {
        self.is_lent
    }

    /// The messages in the draft.
    #[inline]
    pub(super) fn unsealed_messages(&self) -> u64 {
        self.draft.messages()
    }

    pub(super) fn forget_regions(&mut self) {
        self.cache.forget_regions();
    }

    /// Lets go of all its memory, and so of a draft that has not been sealed.
    pub(super) fn shrink(&mut self) {
        (self.draft, self.chunk) = (Draft::default(), Chunk::default());
        self.forget_regions();
    }
}

impl Connection {
    /// Whether the draft has room for a message of `len` bytes.
    #[inline(always)]
    pub(crate) fn has_slot_for(&self, len: usize) -> bool {
        self.writer.draft.fits(len)
    }

    #[inline]
    pub(crate) fn has_unsealed(&self) -> bool {
        self.writer.unsealed_messages() > 0
    }

    /// Room for a message that the draft [has room for](Self::has_slot_for). The caller must write every byte.
    #[inline(always)]
    pub(crate) fn slot(&mut self, len: usize) -> Slot<'_> {
        self.protocol.request_transmit();
        Slot::new(&mut self.writer.draft, len)
    }

    /// Like [`slot`](Self::slot), for a user who may leave bytes unwritten. Those must not be another peer's.
    #[inline(always)]
    pub(crate) fn clean_slot(&mut self, len: usize) -> Slot<'_> {
        let is_in_ring = self.writer.is_in_ring;
        let mut slot = self.slot(len);
        if !is_in_ring {
            slot.fill(0);
        }
        slot
    }

    /// Gives the draft room for a message of `len` bytes, after sealing what it holds if need be.
    #[inline]
    pub(crate) fn make_room(&mut self, len: usize) -> Result<()> {
        if self.has_slot_for(len) { Ok(()) } else { self.open_draft(len) }
    }

    fn open_draft(&mut self, len: usize) -> Result<()> {
        if self.writer.is_lent {
            return Err(Error::WouldBlock);
        }
        self.seal();
        self.protocol.admit(len)?;
        self.protocol.request_transmit();
        let bytes = record_bytes(len);
        if self.open_in_ring(bytes) {
            return Ok(());
        }
        if self.should_wait_for_ring(bytes) {
            return Err(self.protocol.wait_for_room().into());
        }
        self.protocol.admit_to_send_buffer()?;

        let (longest, credit) =
            (self.protocol.max_message_bytes(), self.protocol.outbox().credit() as usize);
        let Writer { draft, chunk, cache, is_in_ring, .. } = &mut self.writer;
        *is_in_ring = false;
        if bytes > LONGEST_IN_CHUNK {
            draft.open(&cache.take(bytes)?, 0, bytes, longest);
        } else {
            let (block, offset) = chunk.room(bytes, cache)?;
            draft.open(block, offset, (block.len() - offset).min(bytes.max(credit)), longest);
        }
        Ok(())
    }

    /// Whether a record of `bytes` may go straight into the shared ring, room permitting.
    #[inline]
    fn may_use_ring(&self, bytes: usize) -> bool {
        self.protocol.router().stays_on(Route::Fast)
            && self.filter.is_none()
            && self.protocol.outbox().has_credit_for(bytes)
    }

    /// Copying a record into the ring later is slower than waiting for room, once the ring is as large as it will get.
    fn should_wait_for_ring(&mut self, bytes: usize) -> bool {
        let Some(ring) = self.lanes.ring.as_ref().filter(|_| self.may_use_ring(bytes)) else {
            return false;
        };
        let (will_have_room, backlog) =
            (ring.lane.can_hold(bytes), self.protocol.outbox().unsent_bytes());
        let is_growing = self.grow_ring(bytes) && backlog < SHM_BACKLOG_BYTES;
        !is_growing && (backlog > 0 || will_have_room)
    }

    /// Offers a larger ring, for messages of `len` bytes, if one would help. Returns whether an offer is open.
    pub(super) fn grow_ring(&mut self, len: usize) -> bool {
        let Some(ring) = &mut self.lanes.ring else { return false };
        ring.grow(len, self.protocol.budget()).unwrap_or_else(|error| {
            self.note(format!("its ring cannot grow: {error}"));
            false
        })
    }

    /// Opens a draft of at least `bytes` in the shared ring, if there is one with room and credit.
    #[inline]
    fn open_in_ring(&mut self, bytes: usize) -> bool {
        let outbox = self.protocol.outbox();
        let (credit, has_finished) =
            (outbox.credit() as usize, self.protocol.lifecycle().has_finished());
        let is_allowed =
            credit > 0 && outbox.unsent_bytes() == 0 && !has_finished && self.may_use_ring(bytes);
        let Some(ring) = self.lanes.ring.as_mut().filter(|_| is_allowed) else { return false };
        let wanted = bytes.max(ring.lane.batch_bytes().min(credit));
        let Some((block, offset, room)) = ring.lane.room(bytes, outbox.acks()) else {
            return false;
        };
        self.writer.draft.open(block, offset, room.min(wanted), self.protocol.max_message_bytes());
        self.writer.is_in_ring = true;
        true
    }

    /// Opens a draft in the ring ahead of time, which takes that out of the next message's latency.
    #[inline]
    pub(super) fn prepare_draft(&mut self) {
        if !self.writer.is_lent {
            self.open_in_ring(RECORD_HEADER);
        }
    }

    /// Moves the draft's messages into the outbox.
    #[inline(always)]
    pub(super) fn seal(&mut self) {
        if self.writer.draft.close() {
            self.push_draft();
        }
    }

    fn push_draft(&mut self) {
        if self.writer.is_in_ring && !self.may_publish_draft() {
            self.withdraw_draft();
        }
        let Writer { draft, chunk, is_in_ring, .. } = &mut self.writer;
        let (block, offset, len, messages) = draft.take();
        if let Some(ring) = self.lanes.ring.as_mut().filter(|_| *is_in_ring) {
            // Publish before the bookkeeping, to keep that out of the latency.
            let part = Part { position: self.protocol.outbox().end(), rest: len, len };
            ring.lane.write_part(offset, part);
            ring.lane.publish(self.protocol.take_acks());
            ring.lane.count_part(part, true);
            self.protocol.push_sent(len, messages);
        } else {
            self.protocol.push(block, offset, len, messages);
            chunk.fill(block, len);
            *draft = Draft::default();
        }
    }

    /// Whether a draft in the ring may leave now. A policy's denial is given again at the next transmit.
    #[inline]
    fn may_publish_draft(&mut self) -> bool {
        let end = self.protocol.outbox().end() + self.writer.draft.len() as u64;
        // The route can have changed while the draft was lent.
        let is_next =
            self.protocol.router().is_on_shm() && self.protocol.outbox().unsent_bytes() == 0;
        is_next
            && self.policy.pass(end, &mut self.protocol, self.lanes.virtual_time()).unwrap_or(false)
    }

    /// Takes a draft that may not leave yet out of the shared ring.
    #[cold]
    fn withdraw_draft(&mut self) {
        self.writer.is_in_ring = false;
        match self.writer.cache.take(self.writer.draft.len()) {
            Ok(block) => self.writer.draft.move_to(block),
            Err(error) => self.protocol.fail(Error::from(error).into()),
        }
    }

    /// Copies `slices` into one message, and returns its length. Beyond 64 KiB it may take only a part, sized for the current lane.
    #[inline]
    pub(crate) fn write(&mut self, slices: &[IoSlice<'_>]) -> Result<usize> {
        let mut len = slices.iter().fold(0, |len: usize, slice| len.saturating_add(slice.len()));
        if len > CHUNK_BYTES {
            len = len.min(self.best_write_bytes());
        }
        self.make_room(len)?;
        let (mut slot, mut filled) = (self.slot(len), 0);
        for slice in slices {
            let part = slice.len().min(len - filled);
            slot[filled..][..part].copy_from_slice(&slice[..part]);
            filled += part;
        }
        slot.commit();
        Ok(len)
    }

    /// A socket costs most for each call. On other lanes both ends copy at once if messages are short, and each copy
    /// stays in the cache.
    fn best_write_bytes(&self) -> usize {
        if self.protocol.router().route() != Route::Socket || self.protocol.budget().is_spent() {
            return CHUNK_BYTES;
        }
        // Several must fit in the window, or each would wait for the one before.
        let outbox = self.protocol.outbox();
        let quarter =
            (outbox.acks().window() / 4).min(outbox.credit()).min(FRAME_MESSAGE_BYTES as u64);
        (quarter as usize).min(self.protocol.max_message_bytes()).max(CHUNK_BYTES)
    }

    /// Lends room for a message of `len` bytes, to be filled with no lock held.
    pub(crate) fn lend_slot(&mut self, len: usize) -> Result<LentSlot> {
        if self.has_unsealed() {
            self.seal();
        }
        self.make_room(len)?;
        drop(self.clean_slot(len));
        self.writer.is_lent = true;
        Ok(LentSlot::new(std::mem::take(&mut self.writer.draft), len, self.identity.serial))
    }

    /// Takes a lent slot back, and with `sends` adds its message to the stream.
    pub(crate) fn return_slot(&mut self, slot: LentSlot, sends: bool) -> Result<()> {
        let (mut draft, len) = slot.into_draft(self.identity.serial);
        self.writer.is_lent = false;
        self.has_pending_work |= self.lanes.ring.as_ref().is_some_and(|ring| ring.must_negotiate);
        self.protocol.request_transmit();
        self.check_alive()?;
        if self.protocol.lifecycle().has_finished() {
            return Err(Error::Finished);
        } else if sends {
            draft.commit(len);
            self.writer.draft = draft;
        }
        Ok(())
    }

    /// Whether [`push_buffer`](Self::push_buffer) may be called for `len` bytes.
    pub(crate) fn admit_buffer(&mut self, len: usize) -> Result<()> {
        self.seal();
        self.protocol.admit(len)?;
        Ok(self.protocol.admit_to_send_buffer()?)
    }

    pub(crate) fn push_buffer(&mut self, buffer: Buffer) {
        let (len, block) = (buffer.len(), buffer.into_block());
        write_record(&block, 0, len);
        self.protocol.push(&block, 0, record_bytes(len), 1);
    }

    /// Ends our stream.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.seal();
        Ok(self.protocol.finish(&mut self.cache)?)
    }

    /// How far its messages have come. If some will never arrive, it gives the cause.
    #[inline]
    pub(crate) fn progress(&self) -> Result<Progress> {
        if self.has_unsealed() {
            return self.check_alive().map(|()| Progress::Unsent);
        }
        Ok(self.protocol.progress(&self.lanes.status())?)
    }

    /// Fails with [`Error::WouldBlock`] until all would survive `kill -9`.
    #[inline]
    pub(crate) fn check_flushed(&mut self) -> Result<()> {
        Ok(self.protocol.check_flushed(&self.lanes.status())?)
    }

    /// Fails with [`Error::WouldBlock`] until all that has been sealed would outlive this process.
    pub(crate) fn check_safe(&mut self) -> Result<()> {
        Ok(self.protocol.check_safe(&self.lanes.status())?)
    }

    /// Whether the process could exit with nothing lost.
    pub(crate) fn may_exit(&self) -> bool {
        self.protocol.may_exit(&self.lanes.status())
    }
}
