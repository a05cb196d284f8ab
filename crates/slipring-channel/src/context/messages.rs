//! Sending and receiving.

use super::{Context, Core};
use crate::protocol::record_bytes;
use crate::{Buffer, Channel, Error, Msg, Result, SendError, Slot};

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
    fn reserve(&mut self, channel: Channel, len: usize, block: bool) -> Result<Slot<'_>> {
        if !self.channels.get(channel).is_some_and(|connection| connection.draft.fits(len)) {
            self.wait_for_room(channel, len, block)?;
        }
        Ok(Slot::new(self.channels[channel].draft_for_writing(&mut self.hub), len))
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
        self.reserve(channel, message.len())?.commit_copy(message);
        Ok(())
    }

    /// Like [`send`](Self::send), without waiting. [`Event::Writable`](crate::Event::Writable) follows an
    /// [`Error::WouldBlock`].
    #[inline]
    pub fn try_send(&mut self, channel: Channel, message: &[u8]) -> Result<()> {
        self.try_reserve(channel, message.len())?.commit_copy(message);
        Ok(())
    }

    /// Lends room for a message of `len` bytes, to fill in place. It waits for that room.
    #[inline(always)]
    pub fn reserve(&mut self, channel: Channel, len: usize) -> Result<Slot<'_>> {
        self.core_mut()?.reserve(channel, len, true)
    }

    /// Like [`reserve`](Self::reserve), without waiting.
    #[inline(always)]
    pub fn try_reserve(&mut self, channel: Channel, len: usize) -> Result<Slot<'_>> {
        self.core_mut()?.reserve(channel, len, false)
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
