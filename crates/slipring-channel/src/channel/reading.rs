//! Reading from a [shared](super::SharedChannel) channel.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::BufMut;
use slipring_proto::wire::{RECORD_HEADER, record_bytes};

use super::ChannelGuard;
use crate::connection::{READ_BYTES, ReadOutcome};
use crate::error::{Error, Result};
use crate::lane::{Readiness, SocketLoad};
use crate::message::{LentMessage, put_view};

/// Messages that one read takes, so that a flood of tiny ones cannot keep the thread.
const MAX_MESSAGES: usize = 1024;
/// The same for reads of the socket.
const MAX_READS: usize = 16;

impl ChannelGuard<'_> {
    /// The length of the next whole message, or `None` at the end of the stream.
    #[inline]
    fn next_message(&mut self) -> Result<Option<usize>> {
        for _ in 0..MAX_READS {
            match self.next_landed_message() {
                Err(Error::WouldBlock) if self.read_frames() => {}
                result => return result,
            }
        }
        self.next_landed_message()
    }

    /// Reads the socket if the reader has that. Returns whether it has brought anything.
    #[inline]
    fn read_frames(&mut self) -> bool {
        let mut no_buffer: &mut [u8] = &mut [];
        let has_read = self.reader_has_socket()
            && self.state.main.read_frames(&mut no_buffer, false) != ReadOutcome::Nothing;
        self.may_transmit |= has_read;
        has_read
    }

    /// It also lets the peer send messages that are longer than the window, now that someone reads.
    #[inline]
    fn next_landed_message(&mut self) -> Result<Option<usize>> {
        if self.state.main.protocol().defers_long_messages() {
            self.state.main.protocol_mut().defer_long_messages(false);
        }
        self.retry(|state| state.main.next_message())
    }

    /// Prepares to read whole messages. Returns whether a read of bytes has stopped within one.
    pub fn start_reading_messages(&mut self) -> Result<bool> {
        self.state.main.protocol_mut().defer_long_messages(false);
        Ok(self.tasks().read_offset > 0)
    }

    /// Copies the bytes of messages until `buffer` is full or there are no more. Returns how many: none at the end of the stream.
    #[inline]
    pub fn read(&mut self, buffer: &mut impl BufMut) -> Result<usize> {
        if self.reader_has_socket() {
            self.read_with_socket(buffer)
        } else {
            self.read_landed(buffer)
        }
    }

    #[inline]
    fn read_landed(&mut self, buffer: &mut impl BufMut) -> Result<usize> {
        let (room, mut offset) = (buffer.remaining_mut(), self.tasks().read_offset);
        // As on a socket, one read takes all that has come, and not only what the context has seen.
        let known_bytes = self.state.main.protocol().inbox().unread_bytes();
        if (1..room as u64).contains(&known_bytes) && self.state.main.ring_has_news() {
            self.state.main.read_ring();
        }
        let mut next = self.next_landed_message();
        for count in 1.. {
            let len = match next {
                Ok(Some(len)) => len,
                // An error stays, and the next read gets it.
                Err(error) if buffer.remaining_mut() == room => return Err(error),
                _ => break,
            };
            let wanted = len.saturating_sub(offset).min(buffer.remaining_mut());
            let part = self.state.main.view_message(len).get(offset, wanted);
            put_view(part.ok_or(Error::Protocol("it shortened a message"))?, buffer);
            offset += wanted;
            if offset == len {
                offset = 0;
                self.tasks().last_read_len = len;
                self.state.main.take_message(len);
            }
            self.tasks().read_offset = offset;
            let has_read = buffer.remaining_mut() < room;
            if !buffer.has_remaining_mut() || has_read && count >= MAX_MESSAGES {
                break;
            }
            next =
                if has_read { self.state.main.next_message() } else { self.next_landed_message() };
        }
        Ok(room - buffer.remaining_mut())
    }

    /// Succeeds if a [`read`](Self::read) would not block. Returns whether that would give bytes, and not the end or an error.
    pub fn check_readable(&mut self) -> Result<bool> {
        loop {
            match self.next_message() {
                Err(Error::WouldBlock) => return Err(Error::WouldBlock),
                // A reader of bytes passes over empty messages.
                Ok(Some(0)) => _ = self.state.main.take_message(0),
                next => return Ok(matches!(next, Ok(Some(_)))),
            }
        }
    }

    /// Like [`read`](Self::read), but leaves the bytes in the channel.
    pub fn peek(&mut self, buffer: &mut impl BufMut) -> Result<usize> {
        self.check_readable()?;
        // A caller that peeks until it sees enough must come to see more.
        if self.state.main.ring_has_news() {
            self.state.main.read_ring();
        }
        self.read_frames();
        self.state.main.next_message()?;
        let (room, mut skipped) = (buffer.remaining_mut(), self.tasks().read_offset);
        for (block, offset, len) in self.state.main.protocol().inbox().unread_messages() {
            let start = std::mem::take(&mut skipped).min(len);
            put_view(block.view(offset + start, (len - start).min(buffer.remaining_mut())), buffer);
            if !buffer.has_remaining_mut() {
                break;
            }
        }
        Ok(room - buffer.remaining_mut())
    }

    /// A copy of the next message. `None` means that the peer has finished.
    #[inline]
    pub fn recv(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(self.next_message()?.map(|len| self.state.main.take_message(len).to_vec()))
    }

    /// Lends the next message, to be read where it lies with no lock held.
    #[inline]
    pub fn lend_message(&mut self) -> Result<Option<LentMessage>> {
        self.next_message()?;
        self.state.main.lend_message()
    }

    /// Counts a lent message as read.
    #[inline]
    pub fn return_message(&mut self, message: LentMessage) {
        self.state.main.return_message(message);
    }
}

/// A reader's own use of the socket.
impl ChannelGuard<'_> {
    /// How busy the socket is, if the reader could [take](Self::take_socket) it.
    #[inline]
    pub fn socket_load(&mut self) -> SocketLoad {
        match self.state.main.socket_input().map(|input| input.load()) {
            Some(SocketLoad::Light) | None => SocketLoad::Light,
            Some(load) if self.state.reader_may_have_socket() => load,
            Some(_) => SocketLoad::Light,
        }
    }

    /// Has the reader read the socket itself from now on, if `watch` can have its runtime watch that. The context takes it
    /// back when something else depends on it, or the reader stops.
    pub fn take_socket(&mut self, watch: impl FnOnce(Arc<OwnedFd>) -> Option<Arc<dyn Readiness>>) {
        self.state.main.change_socket_reader(|input| input.give_to_reader(watch));
    }

    /// Whether the reader has the socket.
    #[inline]
    pub fn reader_has_socket(&self) -> bool {
        self.state.main.socket_is_with_reader()
    }

    /// If the reader has the socket, what must wake it too when it waits.
    #[inline]
    pub fn socket_readiness(&mut self) -> Option<Arc<dyn Readiness>> {
        self.state.main.socket_input()?.readiness().cloned()
    }

    /// Like [`read`](Self::read). It does not wait for a message to be whole.
    fn read_with_socket(&mut self, buffer: &mut impl BufMut) -> Result<usize> {
        let room = buffer.remaining_mut();
        for reads in 0..=MAX_READS {
            match self.read_landed(buffer) {
                Ok(1..) | Err(Error::WouldBlock) => {}
                end if buffer.remaining_mut() == room => return end,
                // An error stays, and the next read gets it.
                _ => break,
            }
            let missing = self.read_unfinished_message(buffer);
            if !buffer.has_remaining_mut() || reads == MAX_READS {
                break;
            }
            // For less than one read takes, two copies are cheaper than two system calls.
            let expects_long_piece =
                self.tasks().last_read_len.max(missing).min(buffer.remaining_mut()) >= READ_BYTES;
            let room_before = buffer.remaining_mut();
            match self.state.main.read_bytes(buffer, missing, expects_long_piece) {
                ReadOutcome::Nothing => break,
                // A message that came whole was short, so expect no long piece next.
                ReadOutcome::Frames if buffer.remaining_mut() < room_before => {
                    self.tasks().last_read_len = 0
                }
                ReadOutcome::Frames => {}
                ReadOutcome::Bytes(len) => self.tasks().read_offset += len,
            }
            self.may_transmit = true;
        }
        Some(room - buffer.remaining_mut()).filter(|&len| len > 0).ok_or(Error::WouldBlock)
    }

    /// Copies what has landed of a message that is not yet whole. If that is all, it returns how much more may be read ahead of the inbox.
    ///
    /// A message with padding keeps its last byte until that has come, so that one which is still in the inbox always has bytes to read.
    fn read_unfinished_message(&mut self, buffer: &mut impl BufMut) -> usize {
        let offset = self.tasks().read_offset;
        let Some(message) = self.state.main.protocol().inbox().unfinished_message() else {
            return 0;
        };
        let total = message.landed + message.missing;
        let readable = total - usize::from(record_bytes(total) > RECORD_HEADER + total);
        let len = (message.landed - offset).min(buffer.remaining_mut());
        put_view(message.block.view(message.offset + offset, len), buffer);
        let missing = if offset + len == message.landed { readable - message.landed } else { 0 };
        self.tasks().read_offset += len;
        missing
    }
}
