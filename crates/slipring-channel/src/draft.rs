//! The segment that is being written.

use crate::memory::Block;
use slipring_proto::wire::{RECORD_HEADER, record_bytes};

/// Makes a record of the `len` bytes that lie behind the room for its header at `offset`.
#[inline(always)]
pub(crate) fn write_record(block: &Block, offset: usize, len: usize) {
    block.write_words(offset, [len as u64]);
    // The padding is sent too, and the block may last have held another peer's bytes.
    let padding = record_bytes(len) - RECORD_HEADER - len;
    if padding > 0 {
        block.write(offset + RECORD_HEADER + len, &[0; 8][..padding]);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Draft {
    /// It stays after a segment is taken, since the next is often in the same block.
    block: Option<Block>,
    start: usize,
    at: usize,
    /// Bytes after `at` that may be filled: a multiple of eight.
    room: usize,
    /// No message may be this long or longer.
    too_long: usize,
    messages: u64,
}

impl Draft {
    /// Starts a segment of up to `room` bytes at `offset`, for messages of up to `longest`.
    #[inline]
    pub(crate) fn open(&mut self, block: &Block, offset: usize, room: usize, longest: usize) {
        if !self.block.as_ref().is_some_and(|held| held.is(block)) {
            self.block = Some(block.clone());
        }
        (self.start, self.at, self.room, self.too_long) = (offset, offset, room & !7, longest + 1);
    }

    #[inline]
    pub(crate) fn messages(&self) -> u64 {
        self.messages
    }

    #[inline]
    pub(crate) fn fits(&self, len: usize) -> bool {
        len < self.too_long && record_bytes(len) <= self.room
    }

    #[inline]
    fn block(&self) -> &Block {
        self.block.as_ref().expect("a draft with room has a block")
    }

    /// Where the next message goes.
    #[inline]
    pub(crate) fn payload(&self, len: usize) -> *mut u8 {
        self.block().pointer_to(self.at + RECORD_HEADER, len)
    }

    /// Adds a message that fits, and is in place.
    #[inline(always)]
    pub(crate) fn commit(&mut self, len: usize) {
        write_record(self.block(), self.at, len);
        self.at += record_bytes(len);
        self.room -= record_bytes(len);
        self.messages += 1;
    }

    /// Ends the segment. Returns whether there is anything to [`take`](Self::take).
    #[inline]
    pub(crate) fn close(&mut self) -> bool {
        (self.room, self.too_long) = (0, 0);
        self.messages > 0
    }

    /// The bytes of its messages, with their headers.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.at - self.start
    }

    /// Copies a closed segment to the start of `block`.
    pub(crate) fn move_to(&mut self, block: Block) {
        block.write_view(0, self.block().view(self.start, self.len()));
        (self.block, self.start, self.at) = (Some(block), 0, self.len());
    }

    /// A closed segment's block, offset, length and number of messages.
    #[inline]
    pub(crate) fn take(&mut self) -> (&Block, usize, usize, u64) {
        let messages = std::mem::take(&mut self.messages);
        (self.block(), self.start, self.at - self.start, messages)
    }
}
