//! Sending and receiving.

use slipring_fabric::lock;
use slipring_proto::wire::record_bytes;

use super::Context;
use super::poll_loop::PollLoop;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::event::Channel;
use crate::message::{Buffer, Msg, SendError, Slot};

/// Gives a channel's draft room for `len` bytes.
fn make_room(poll_loop: &mut PollLoop, channel: Channel, len: usize) -> Result<()> {
    // A full batch leaves now. So a sender that never polls still gets its credits back.
    if poll_loop.channels.owned(channel)?.0.main.has_unsealed() {
        poll_loop.turn()?;
    }
    poll_loop.channels.call(channel, |state, _| state.main.make_room(len))
}

#[inline(never)]
fn wait_for_room(
    poll_loop: &mut PollLoop,
    channel: Channel,
    len: usize,
    blocks: bool,
) -> Result<()> {
    if blocks {
        poll_loop.block(|poll_loop| make_room(poll_loop, channel, len))
    } else {
        make_room(poll_loop, channel, len)
    }
}

/// A channel's connection, whose draft has room for `len` bytes and will be sent at the next flush.
#[inline(always)]
fn writer(
    poll_loop: &mut PollLoop,
    channel: Channel,
    len: usize,
    blocks: bool,
) -> Result<&mut Connection> {
    if !poll_loop.channels.owned(channel)?.0.main.has_slot_for(len) {
        wait_for_room(poll_loop, channel, len, blocks)?;
    }
    let (state, resources) = poll_loop.channels.owned(channel)?;
    state.queue_transmit(resources);
    Ok(&mut state.main)
}

/// The length of a channel's next message, or `None` at the end of the stream.
#[inline(always)]
fn next_message(poll_loop: &mut PollLoop, channel: Channel) -> Result<Option<usize>> {
    let protocol = poll_loop.channels.owned(channel)?.0.main.protocol();
    match protocol.ready_message() {
        Some(len) => Ok(Some(len)),
        None if protocol.is_waiting_for_data() => Err(Error::WouldBlock),
        None => find_message(poll_loop, channel),
    }
}

#[inline(never)]
fn find_message(poll_loop: &mut PollLoop, channel: Channel) -> Result<Option<usize>> {
    poll_loop.channels.call(channel, |state, resources| {
        // A reader that never polls between messages must still give credit back.
        if state.main.owes_credit() {
            state.transmit(resources);
        }
        state.main.next_message()
    })
}

#[inline(always)]
fn receive(poll_loop: &mut PollLoop, channel: Channel, blocks: bool) -> Result<Option<Msg<'_>>> {
    let next = match next_message(poll_loop, channel) {
        Err(Error::WouldBlock) if blocks => {
            poll_loop.block_on_message(channel, |poll_loop| next_message(poll_loop, channel))?
        }
        result => result?,
    };
    let Some(len) = next else { return Ok(None) };
    let (state, resources) = poll_loop.channels.owned(channel)?;
    if state.main.protocol().inbox().is_last(len) {
        state.queue_transmit(resources);
    }
    Ok(Some(Msg(state.main.take_message(len))))
}

fn admit_buffer(poll_loop: &mut PollLoop, channel: Channel, len: usize) -> Result<()> {
    poll_loop.channels.call(channel, |state, _| state.main.admit_buffer(len))
}

impl Context {
    /// Copies `message` into a channel, waiting for room.
    ///
    /// Messages leave in batches: when one is full, and at the next call that flushes, polls or has to wait.
    #[inline]
    pub fn send(&mut self, channel: Channel, message: &[u8]) -> Result<()> {
        writer(self.poll_loop_mut()?, channel, message.len(), true)?
            .slot(message.len())
            .commit_copy(message);
        Ok(())
    }

    /// Like [`send`](Self::send), without waiting. [`Event::Writable`](crate::Event::Writable) follows an
    /// [`Error::WouldBlock`].
    #[inline]
    pub fn try_send(&mut self, channel: Channel, message: &[u8]) -> Result<()> {
        writer(self.poll_loop_mut()?, channel, message.len(), false)?
            .slot(message.len())
            .commit_copy(message);
        Ok(())
    }

    /// Lends room for a message of `len` bytes, to fill in place. It waits for that room.
    #[inline(always)]
    pub fn reserve(&mut self, channel: Channel, len: usize) -> Result<Slot<'_>> {
        Ok(writer(self.poll_loop_mut()?, channel, len, true)?.clean_slot(len))
    }

    /// Like [`reserve`](Self::reserve), without waiting.
    #[inline(always)]
    pub fn try_reserve(&mut self, channel: Channel, len: usize) -> Result<Slot<'_>> {
        Ok(writer(self.poll_loop_mut()?, channel, len, false)?.clean_slot(len))
    }

    /// Takes memory for a message of `len` bytes from the cache.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer> {
        let resources = &self.poll_loop_mut()?.channels.resources;
        if len > resources.config.max_message_bytes {
            return Err(Error::TooLong { len, limit: resources.config.max_message_bytes });
        }
        Ok(Buffer::new(lock(&resources.pool).take(record_bytes(len))?, len))
    }

    /// Sends a buffer as one message, waiting for room.
    pub fn send_buffer(&mut self, channel: Channel, buffer: Buffer) -> Result<(), SendError> {
        let len = buffer.len();
        let admitted = self.poll_loop_mut().and_then(|poll_loop| {
            poll_loop.block(|poll_loop| admit_buffer(poll_loop, channel, len))
        });
        self.push_buffer(channel, buffer, admitted)
    }

    /// Like [`send_buffer`](Self::send_buffer), without waiting.
    pub fn try_send_buffer(&mut self, channel: Channel, buffer: Buffer) -> Result<(), SendError> {
        let admitted = self
            .poll_loop_mut()
            .and_then(|poll_loop| admit_buffer(poll_loop, channel, buffer.len()));
        self.push_buffer(channel, buffer, admitted)
    }

    fn push_buffer(
        &mut self,
        channel: Channel,
        buffer: Buffer,
        admitted: Result<()>,
    ) -> Result<(), SendError> {
        match admitted.and_then(|()| self.poll_loop_mut()?.channels.owned(channel)) {
            Ok((state, resources)) => {
                state.main.push_buffer(buffer);
                state.queue_transmit(resources);
            }
            Err(error) => return Err(SendError { buffer, error }),
        }
        Ok(())
    }

    /// Starts all batched messages on their way, without waiting for any peer. What a lane has no room for goes on
    /// as the context is polled.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.poll_loop_mut().map(|poll_loop| poll_loop.channels.flush_everything())
    }

    /// Waits for a channel's next message. `None` means that the peer has finished.
    ///
    /// When a channel fails, the messages that had arrived come first, and then the error.
    #[inline(always)]
    pub fn recv(&mut self, channel: Channel) -> Result<Option<Msg<'_>>> {
        receive(self.poll_loop_mut()?, channel, true)
    }

    /// Like [`recv`](Self::recv), but gives only what [`poll`](Self::poll) has already brought in.
    #[inline(always)]
    pub fn try_recv(&mut self, channel: Channel) -> Result<Option<Msg<'_>>> {
        receive(self.poll_loop_mut()?, channel, false)
    }

    /// Like [`try_recv`](Self::try_recv), but leaves the message in the channel.
    #[inline(always)]
    pub fn try_peek(&mut self, channel: Channel) -> Result<Option<Msg<'_>>> {
        let poll_loop = self.poll_loop_mut()?;
        let Some(len) = next_message(poll_loop, channel)? else { return Ok(None) };
        Ok(Some(Msg(poll_loop.channels.owned(channel)?.0.main.view_message(len))))
    }
}
