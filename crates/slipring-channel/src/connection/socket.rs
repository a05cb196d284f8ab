//! Reading the socket under the channel's own lock, while that is [with its reader](crate::lane::SocketInput).

use std::mem::MaybeUninit;

use bytes::BufMut;
use rustix::io::Errno;
use slipring_proto::wire::frame::Frame;

use super::Connection;
use crate::error::Result;
use crate::lane::SocketInput;
use crate::message::put_received;

/// What one read takes into the inbox.
pub(crate) const READ_BYTES: usize = 32 << 10;
/// A piece this long is worth a read of its own, which saves copying it.
const LONG_BYTES: usize = 8 << 10;
/// Enough for the frames before such a piece.
const HEADERS_BYTES: usize = 256;

/// What a read of the socket has brought.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadOutcome {
    Nothing,
    /// Frames, which have been acted on.
    Frames,
    /// So many bytes of the next message, which are in the caller's buffer and not in the inbox.
    Bytes(usize),
}

impl Connection {
    #[inline]
    pub(crate) fn socket_input(&mut self) -> Option<&mut SocketInput> {
        self.lanes.socket.as_mut().map(|socket| &mut socket.input)
    }

    #[inline]
    pub(crate) fn socket_is_with_reader(&self) -> bool {
        self.lanes.socket.as_ref().is_some_and(|socket| socket.input.is_with_reader())
    }

    /// Whether all that comes is the reader's business, so that nothing is held up while that does not read.
    #[inline]
    pub(crate) fn socket_is_only_for_reader(&self) -> bool {
        let protocol = &self.protocol;
        self.lanes.ring.is_none()
            && self.lanes.paths.is_none()
            && protocol.socket_is_open()
            && !protocol.lifecycle().is_closing()
            && protocol.outbox().too_long_end().is_none()
    }

    /// Changes who reads the socket.
    pub(crate) fn change_socket_reader(&mut self, change: impl FnOnce(&mut SocketInput)) {
        self.socket_input().map(change);
        self.has_pending_work = true;
    }

    /// Acts on the error with which the socket has ended.
    pub(crate) fn lose_socket(&mut self, error: Errno) {
        self.change_socket_reader(SocketInput::give_to_context);
        self.protocol.handle_socket_lost(![Errno::PIPE, Errno::CONNRESET].contains(&error));
    }

    /// Reads frames. A message that is next and fits goes straight into `buffer`, and the rest go to the inbox. If it
    /// `expects_long_piece`, it reads little more than the header of that.
    #[inline(never)]
    pub(crate) fn read_frames(
        &mut self,
        buffer: &mut impl BufMut,
        expects_long_piece: bool,
    ) -> ReadOutcome {
        let mut space = [MaybeUninit::uninit(); READ_BYTES];
        let Some(input) = self.socket_input() else { return ReadOutcome::Nothing };
        let len = if expects_long_piece && input.decoder.pending_data().is_none() {
            HEADERS_BYTES
        } else {
            READ_BYTES
        };
        let result = match input.read_as_reader(&mut space[..len]) {
            Ok([]) => return ReadOutcome::Nothing,
            Ok(bytes) if input.decoder.leftover.is_empty() => {
                self.handle_readers_frames(bytes, buffer)
            }
            Ok(bytes) => {
                let joined = [&std::mem::take(&mut input.decoder.leftover), bytes].concat();
                self.handle_readers_frames(&joined, buffer)
            }
            Err(error) => {
                self.lose_socket(error);
                Ok(())
            }
        };
        self.finish_read(result, ReadOutcome::Frames)
    }

    fn handle_readers_frames(&mut self, mut bytes: &[u8], buffer: &mut impl BufMut) -> Result<()> {
        while let Some(socket) = &mut self.lanes.socket {
            let (input, from_frame) = (&mut socket.input, bytes);
            match input.next_frame(&mut bytes)? {
                None => break,
                Some((Frame::Data(part, bytes), false))
                    if let Some(message) =
                        self.protocol.read_directly(part, bytes, buffer.remaining_mut()) =>
                {
                    buffer.put_slice(message);
                }
                Some((
                    frame @ (Frame::Data(..)
                    | Frame::Acks(_)
                    | Frame::AckUntil(_)
                    | Frame::Heartbeat),
                    false,
                )) => {
                    self.protocol.handle_frame(frame, &mut self.cache)?;
                }
                Some((Frame::Data(..), true)) => return Err(super::NO_COMPANION),
                Some(_) => {
                    self.change_socket_reader(|input| input.leave_to_context(from_frame));
                    break;
                }
            }
        }
        Ok(())
    }

    /// Like [`read_frames`](Self::read_frames), for a reader of bytes that has had all that is in the inbox, and lacks `missing`
    /// bytes of its message. A long piece of those goes straight into its `buffer`, and leaves its place in the inbox unwritten.
    pub(crate) fn read_bytes(
        &mut self,
        buffer: &mut impl BufMut,
        missing: usize,
        expects_long_piece: bool,
    ) -> ReadOutcome {
        let landed = self.protocol.inbox().landed();
        let Some(input) = self.socket_input() else { return ReadOutcome::Nothing };
        let next = input.decoder.pending_data().filter(|part| part.position == landed);
        let longest = next.map_or(0, |part| part.len.min(missing).min(buffer.chunk_mut().len()));
        if longest < LONG_BYTES {
            return self.read_frames(buffer, expects_long_piece);
        }
        match put_received(input, longest, buffer) {
            Ok(0) => ReadOutcome::Nothing,
            Ok(len) => {
                let part = input.decoder.skip_data(len);
                let placed =
                    self.protocol.streams_mut().1.place(part, false, &mut self.cache, |_| None);
                let result = placed.map(drop).map_err(Into::into);
                self.finish_read(result, ReadOutcome::Bytes(len))
            }
            Err(error) => {
                self.lose_socket(error);
                ReadOutcome::Nothing
            }
        }
    }

    fn finish_read(&mut self, result: Result<()>, input: ReadOutcome) -> ReadOutcome {
        self.finish_frames();
        if let Err(error) = result {
            self.change_socket_reader(SocketInput::give_to_context);
            self.fail(error);
        }
        input
    }
}
