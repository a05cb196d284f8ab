//! Sending and receiving.

use std::io::IoSlice;

use super::{Context, Core};
use crate::memory::CHUNK_BYTES;
use crate::{Buffer, Channel, Error, Msg, Result, SendError, Slot};
use slipring_proto::wire::record_bytes;

/// Who fills a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Filler {
    /// We write every byte.
    Library,
    /// What the user leaves is sent as it is, so it must not be another peer's.
    User,
}

impl Core {
    /// Gives a channel's draft room for `len` bytes.
    #[inline]
    fn make_room(&mut self, channel: Channel, len: usize) -> Result<()> {
        // A full batch leaves now. So a sender that never polls still gets its credits back.
        if self.channel(channel)?.0.draft.messages() > 0 {
            self.turn()?;
        }
        let (connection, hub) = self.channel(channel)?;
        connection.open(len, hub)
    }

    #[inline(never)]
    fn wait_for_room(&mut self, channel: Channel, len: usize, block: bool) -> Result<()> {
        if block {
            self.block(|core| core.make_room(channel, len))
        } else {
            self.make_room(channel, len)
        }
    }

    #[inline(always)]
    fn reserve(
        &mut self,
        channel: Channel,
        len: usize,
        block: bool,
        filler: Filler,
    ) -> Result<Slot<'_>> {
        if !self.channels.get(channel).is_some_and(|connection| connection.draft.fits(len)) {
            self.wait_for_room(channel, len, block)?;
        }
        let connection = &mut self.channels[channel];
        let clears = filler == Filler::User && connection.draft_is_in_cache();
        let mut slot = Slot::new(connection.draft_for_writing(&mut self.hub), len);
        if clears {
            slot.fill(0);
        }
        Ok(slot)
    }

    #[inline(always)]
    fn next_message(&mut self, channel: Channel) -> Result<Option<usize>> {
        let (connection, hub) = self.channel(channel)?;
        connection.next_message(hub)
    }

    #[inline(always)]
    fn receive(&mut self, channel: Channel, block: bool) -> Result<Option<Msg<'_>>> {
        let len = match self.next_message(channel) {
            Err(Error::WouldBlock) if block => self.block(|core| core.next_message(channel))?,
            result => result?,
        };
        Ok(len.map(|len| Msg(self.channels[channel].take_message(len, &mut self.hub))))
    }

    fn admit_buffer(&mut self, channel: Channel, len: usize) -> Result<()> {
        let (connection, hub) = self.channel(channel)?;
        connection.admit_buffer(len, hub)
    }
}

impl Context {
    /// Copies `message` into a channel, waiting for room.
    ///
    /// Messages leave in batches: when one is full, and at the next call that flushes, polls or has to wait.
    #[inline]
    pub fn send(&mut self, channel: Channel, message: &[u8]) -> Result<()> {
        self.core_mut()?
            .reserve(channel, message.len(), true, Filler::Library)?
            .commit_copy(message);
        Ok(())
    }

    /// Like [`send`](Self::send), without waiting. [`Event::Writable`](crate::Event::Writable) follows an
    /// [`Error::WouldBlock`].
    #[inline]
    pub fn try_send(&mut self, channel: Channel, message: &[u8]) -> Result<()> {
        self.core_mut()?
            .reserve(channel, message.len(), false, Filler::Library)?
            .commit_copy(message);
        Ok(())
    }

    /// Like [`try_send`](Self::try_send), for a stream of bytes: it takes as much of `slices` as now moves fastest in one
    /// message, and at least 64 KiB. Returns how much.
    #[inline]
    #[doc(hidden)]
    pub fn try_write(&mut self, channel: Channel, slices: &[IoSlice<'_>]) -> Result<usize> {
        let core = self.core_mut()?;
        let mut len = slices.iter().fold(0, |len: usize, slice| len.saturating_add(slice.len()));
        if len > CHUNK_BYTES {
            let (connection, hub) = core.channel(channel)?;
            len = len.min(connection.chunk_bytes(hub).max(CHUNK_BYTES));
        }
        let (mut slot, mut filled) = (core.reserve(channel, len, false, Filler::Library)?, 0);
        for slice in slices {
            let part = slice.len().min(len - filled);
            slot[filled..][..part].copy_from_slice(&slice[..part]);
            filled += part;
        }
        slot.commit();
        Ok(len)
    }

    /// Lends room for a message of `len` bytes, to fill in place. It waits for that room.
    #[inline(always)]
    pub fn reserve(&mut self, channel: Channel, len: usize) -> Result<Slot<'_>> {
        self.core_mut()?.reserve(channel, len, true, Filler::User)
    }

    /// Like [`reserve`](Self::reserve), without waiting.
    #[inline(always)]
    pub fn try_reserve(&mut self, channel: Channel, len: usize) -> Result<Slot<'_>> {
        self.core_mut()?.reserve(channel, len, false, Filler::User)
    }

    /// Takes memory for a message of `len` bytes from the cache.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer> {
        let hub = &mut self.core_mut()?.hub;
        if len > hub.config.max_message_bytes {
            return Err(Error::TooLong { len, limit: hub.config.max_message_bytes });
        }
        Ok(Buffer::new(hub.pool.take(record_bytes(len))?, len))
    }

    /// Sends a buffer as one message, waiting for room.
    pub fn send_buffer(&mut self, channel: Channel, buffer: Buffer) -> Result<(), SendError> {
        let len = buffer.len();
        let admitted =
            self.core_mut().and_then(|core| core.block(|core| core.admit_buffer(channel, len)));
        self.push_buffer(channel, buffer, admitted)
    }

    /// Like [`send_buffer`](Self::send_buffer), without waiting.
    pub fn try_send_buffer(&mut self, channel: Channel, buffer: Buffer) -> Result<(), SendError> {
        let admitted = self.core_mut().and_then(|core| core.admit_buffer(channel, buffer.len()));
        self.push_buffer(channel, buffer, admitted)
    }

    fn push_buffer(
        &mut self,
        channel: Channel,
        buffer: Buffer,
        admitted: Result<()>,
    ) -> Result<(), SendError> {
        match admitted.and_then(|()| self.core_mut()?.channel(channel)) {
            Ok((connection, hub)) => connection.push_buffer(buffer, hub),
            Err(error) => return Err(SendError { buffer, error }),
        }
        Ok(())
    }

    /// Starts all batched messages on their way, without waiting. What a lane has no room for goes on
    /// as the context is polled.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.core_mut().map(Core::flush)
    }

    /// Like [`flush`](Self::flush), but only if so much of a channel has been read that its peer may need to know.
    #[inline]
    #[doc(hidden)]
    pub fn flush_credit(&mut self, channel: Channel) -> Result<()> {
        let core = self.core_mut()?;
        if core.channel(channel).is_ok_and(|(connection, hub)| connection.owes_credit(hub)) {
            core.flush();
        }
        Ok(())
    }

    /// Waits for a channel's next message. `None` means that the peer has finished.
    ///
    /// When a channel fails, the messages that had arrived come first, and then the error.
    #[inline(always)]
    pub fn recv(&mut self, channel: Channel) -> Result<Option<Msg<'_>>> {
        self.core_mut()?.receive(channel, true)
    }

    /// Like [`recv`](Self::recv), but gives only what [`poll`](Self::poll) has already brought in.
    #[inline(always)]
    pub fn try_recv(&mut self, channel: Channel) -> Result<Option<Msg<'_>>> {
        self.core_mut()?.receive(channel, false)
    }

    /// Like [`try_recv`](Self::try_recv), but leaves the message in the channel.
    #[inline(always)]
    pub fn try_peek(&mut self, channel: Channel) -> Result<Option<Msg<'_>>> {
        let core = self.core_mut()?;
        let len = core.next_message(channel)?;
        Ok(len.map(|len| Msg(core.channels[channel].view_message(len))))
    }
}
