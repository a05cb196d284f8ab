//! What has been given to a channel and not yet acknowledged.

use std::collections::VecDeque;
use std::ops::Range;

use crate::memory::Block;
use crate::wire::{Acks, OVERSHOOT_BYTES, Part};
use crate::{Error, Result};

#[derive(Debug)]
struct Segment<B> {
    /// Nothing, if it was written straight into shared memory, from where it cannot be lost.
    place: Option<(B, usize)>,
    start: u64,
    end: u64,
    /// The messages in it and before it.
    messages: u64,
}

impl<B: Block> Segment<B> {
    #[inline]
    fn piece(&self, position: u64) -> Option<Piece<'_, B>> {
        let ((block, offset), rest) = (self.place.as_ref()?, (self.end - position) as usize);
        Some(Piece {
            block,
            offset: offset + (position - self.start) as usize,
            part: Part { position, rest, len: rest },
            whole: position == self.start,
        })
    }
}

/// What may be sent of a segment, or of a stripe.
#[derive(Debug)]
pub struct Piece<'a, B> {
    /// The block that holds its bytes.
    pub block: &'a B,
    /// Where in the block they start.
    pub offset: usize,
    /// Where they belong in the stream.
    pub part: Part,
    /// It is the whole segment.
    pub whole: bool,
}

/// The sender's end of a stream.
#[derive(Debug)]
pub struct Outbox<B> {
    segments: VecDeque<Segment<B>>,
    /// The next byte to send, and the index of its segment.
    cursor: u64,
    index: usize,
    /// The highest that the cursor has been.
    furthest: u64,
    end: u64,
    /// The policy has let it go this far.
    pub allowed: u64,
    /// A message that ends too far beyond the peer's limit. It waits until the peer has made room for it.
    too_long: Option<Range<u64>>,
    acks: Acks,
    messages: u64,
    acknowledged: u64,
}

impl<B> Default for Outbox<B> {
    fn default() -> Self {
        Self {
            segments: VecDeque::new(),
            cursor: 0,
            index: 0,
            furthest: 0,
            end: 0,
            allowed: 0,
            too_long: None,
            acks: Acks::default(),
            messages: 0,
            acknowledged: 0,
        }
    }
}

impl<B: Block> Outbox<B> {
    /// The peer's latest word.
    #[inline]
    pub fn acks(&self) -> Acks {
        self.acks
    }

    /// The position behind the last record.
    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Messages ever added, and those of them that the peer has.
    pub fn counts(&self) -> (u64, u64) {
        (self.messages, self.acknowledged)
    }

    /// The bytes within which a message may start.
    #[inline]
    pub fn credit(&self) -> u64 {
        self.acks.limit.get().saturating_sub(self.end)
    }

    /// Whether records of `bytes` could leave with no further word from the peer.
    #[inline]
    pub fn has_credit_for(&self, bytes: usize) -> bool {
        self.end + bytes as u64 <= self.acks.limit.get().saturating_add(OVERSHOOT_BYTES)
    }

    /// How far the peer's limit lets the stream go.
    #[inline]
    pub fn sendable_end(&self) -> u64 {
        self.too_long.as_ref().map_or(self.end, |message| message.start)
    }

    /// The end of a message that waits for the peer to make room.
    #[inline]
    pub fn too_long_end(&self) -> Option<u64> {
        self.too_long.as_ref().map(|message| message.end)
    }

    /// The bytes that no lane has taken yet.
    #[inline]
    pub fn unsent_bytes(&self) -> u64 {
        self.end - self.cursor
    }

    /// Whether anything may be sent now.
    #[inline]
    pub fn has_ready(&self) -> bool {
        self.cursor < self.allowed.min(self.end)
    }

    /// The bytes that the peer is not known to have.
    pub fn unacknowledged_bytes(&self) -> u64 {
        self.end - self.acks.landed.get()
    }

    /// Whether nothing that has ever been sent can still be on its way.
    pub fn is_drained(&self) -> bool {
        self.acks.landed.get() == self.furthest
    }

    /// Whether the next bytes have been sent before.
    pub fn is_replaying(&self) -> bool {
        self.cursor < self.furthest
    }

    /// Adds whole records. They join the last segment if they follow it and it has never left.
    pub fn push(&mut self, block: &B, offset: usize, len: usize, messages: u64) {
        let start = self.end;
        if messages > 0 && !self.has_credit_for(len) {
            self.too_long = Some(start..start + len as u64);
        }
        (self.end, self.messages) = (start + len as u64, self.messages + messages);
        if self.too_long.is_none()
            && let Some(last) = self.segments.back_mut().filter(|last| last.start >= self.furthest)
            && let Some((held, at)) = &last.place
            && held.is(block)
            && at + (last.end - last.start) as usize == offset
        {
            (last.end, last.messages) = (self.end, self.messages);
            return;
        }
        let place = Some((block.clone(), offset));
        self.segments.push_back(Segment { place, start, end: self.end, messages: self.messages });
    }

    /// Counts records that are already in shared memory. Nothing may be unsent.
    #[inline]
    pub fn push_sent(&mut self, len: usize, messages: u64) {
        assert_eq!(self.cursor, self.end);
        let start = self.end;
        (self.end, self.messages) = (start + len as u64, self.messages + messages);
        self.segments.push_back(Segment {
            place: None,
            start,
            end: self.end,
            messages: self.messages,
        });
        self.advance(len);
    }

    /// What to send next.
    #[inline]
    pub fn peek(&self) -> Option<Piece<'_, B>> {
        let mut piece =
            self.segments.get(self.index).filter(|_| self.has_ready())?.piece(self.cursor)?;
        if self.allowed < piece.part.end() {
            (piece.part.len, piece.whole) = ((self.allowed - self.cursor) as usize, false);
        }
        Some(piece)
    }

    /// Where the segment starts that holds `position`, and its rest from there.
    pub fn find(&self, position: u64) -> Option<(u64, Piece<'_, B>)> {
        let segment =
            self.segments.get(self.segments.partition_point(|segment| segment.end <= position))?;
        Some((segment.start, (segment.start <= position).then(|| segment.piece(position))??))
    }

    /// Counts the first `len` bytes of the piece as sent.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.cursor += len as u64;
        self.furthest = self.furthest.max(self.cursor);
        self.index += usize::from(self.segments[self.index].end == self.cursor);
    }

    /// Goes back to the first byte that the peer may lack.
    pub fn rewind(&mut self) {
        (self.cursor, self.index) = (self.acks.landed.get(), 0);
    }

    /// Takes the peer's word. Returns whether another segment is now acknowledged.
    #[inline]
    pub fn acknowledge(&mut self, acks: Acks) -> Result<bool> {
        if acks.landed > self.furthest || acks.released > acks.landed {
            return Err(Error::Protocol("it acknowledged bytes that were never sent"));
        }
        self.acks = Acks {
            landed: self.acks.landed.max(acks.landed),
            released: self.acks.released.max(acks.released),
            limit: self.acks.limit.max(acks.limit),
            wanted: self.acks.wanted.max(acks.wanted),
        };
        let reach = self.acks.limit.get().saturating_add(OVERSHOOT_BYTES);
        self.too_long.take_if(|message| message.end <= reach);
        let (landed, before) = (self.acks.landed.get(), self.segments.len());
        while let Some(segment) = self.segments.pop_front_if(|segment| segment.end <= landed) {
            self.acknowledged = segment.messages;
            self.index = self.index.saturating_sub(1);
        }
        self.cursor = self.cursor.max(landed);
        Ok(self.segments.len() < before)
    }

    /// Frees the bytes of a channel that has ended. The counts stay.
    pub fn abandon(&mut self) {
        self.segments = VecDeque::new();
    }

    /// Gives back spare capacity.
    pub fn shrink(&mut self) {
        self.segments.shrink_to(4);
    }
}
