//! What has arrived and not yet been read. Nothing in a part or a record is trusted.

use std::collections::VecDeque;

use super::window::Window;
use crate::memory::{Block, Budget, CHUNK_BYTES, Chunk, Pool, needs_own_block};
use crate::wire::{Acks, END, OVERSHOOT_BYTES, Part, RECORD_HEADER, record_bytes};
use crate::{Error, Result};

/// Beyond this many spans, parts in a ring are copied, which joins them.
const MAX_SPANS: usize = 4096;

pub(crate) const SKIPPED: &str = "it skipped bytes of the stream";

/// Room for whole segments, contiguous in memory.
#[derive(Debug)]
struct Span<B> {
    block: B,
    offset: usize,
    start: u64,
    end: u64,
    /// It is in a ring that the peer wrote.
    in_ring: bool,
}

impl<B: Block> Span<B> {
    /// Where the byte at `position` lies in the block.
    #[inline]
    fn offset_of(&self, position: u64) -> usize {
        self.offset + (position - self.start) as usize
    }
}

/// Where the new bytes of a part go.
#[derive(Debug)]
pub struct Target<'a, B> {
    /// The block to write to.
    pub block: &'a B,
    /// Where in the block.
    pub offset: usize,
    /// The part without the bytes that had already arrived.
    pub part: Part,
}

/// What a reader finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// No whole message has landed.
    Nothing,
    /// A message of this length.
    Message(usize),
    /// The peer will send no more.
    End,
    /// A record that overruns its segment.
    Garbage,
}

/// A message of which only the start has landed.
#[derive(Debug)]
pub struct Unfinished<'a, B> {
    /// The block that has room for it.
    pub block: &'a B,
    /// Where in the block it starts.
    pub offset: usize,
    /// How many of its bytes are here.
    pub landed: usize,
    /// How many are still to come.
    pub missing: usize,
}

/// The headers and padding of what a reader that has stopped has left unread.
#[derive(Debug, Default)]
struct Overhead {
    /// Where the reader was at the last review. The count holds while it stays there.
    read: u64,
    /// Present once it has stayed there for a whole review: the position up to which records are counted.
    counted_to: Option<u64>,
    bytes: u64,
}

/// The receiver's end of a stream.
#[derive(Debug)]
pub struct Inbox<B> {
    spans: VecDeque<Span<B>>,
    /// Bytes before this have been read, are all here, and have a place, in turn. The last two differ
    /// while a READ is under way.
    read: u64,
    landed: u64,
    arrived: u64,
    /// The first byte that a READ has yet to bring.
    fetching: Option<u64>,
    /// Nothing before this lies in a ring any more, read or not.
    evicted: u64,
    window: Window,
    overhead: Overhead,
    /// What the sender was last told.
    told: Acks,
    /// How far had been read then. Reading evicted bytes releases nothing, but raises the limit.
    read_when_told: u64,
    /// That may not have reached it.
    untold: bool,
    longest_segment: usize,
    chunk: Chunk<B>,
}

impl<B: Block> Inbox<B> {
    /// An empty one, which refuses messages longer than `max_message_bytes`.
    pub fn new(max_message_bytes: usize) -> Self {
        Self {
            spans: VecDeque::new(),
            read: 0,
            landed: 0,
            arrived: 0,
            fetching: None,
            evicted: 0,
            window: Window::default(),
            overhead: Overhead::default(),
            told: Acks::default(),
            read_when_told: 0,
            untold: false,
            longest_segment: record_bytes(max_message_bytes).max(CHUNK_BYTES),
            chunk: Chunk::default(),
        }
    }

    /// The position before which every byte is here.
    #[inline]
    pub fn landed(&self) -> u64 {
        self.landed
    }

    /// The bytes that have landed and not been read.
    #[inline]
    pub fn unread_bytes(&self) -> u64 {
        self.landed - self.read
    }

    /// What is wrong with a part.
    #[inline]
    fn refusal(&self, part: Part) -> Option<&'static str> {
        if part.position > self.arrived { Some(SKIPPED) } else { self.excess(part) }
    }

    #[inline]
    fn excess(&self, part: Part) -> Option<&'static str> {
        // The end of the stream needs no credit.
        let overshoot = OVERSHOOT_BYTES + RECORD_HEADER as u64;
        if part.len > part.rest || part.rest > self.longest_segment {
            Some("it sent a message that is over the limit")
        } else if part.position.saturating_add(part.rest as u64) > self.told.limit.get() + overshoot
        {
            Some("it sent beyond the window")
        } else {
            None
        }
    }

    /// Refuses a part that could not be taken even in its turn.
    pub(crate) fn check_bounds(&self, part: Part) -> Result<()> {
        self.excess(part).map_or(Ok(()), |why| Err(Error::Protocol(why)))
    }

    /// Whether the next byte starts a segment.
    #[inline]
    fn is_between_segments(&self) -> bool {
        self.spans.back().is_none_or(|span| span.end == self.arrived)
    }

    #[inline]
    fn arrive(&mut self, part: Part) {
        self.arrived = part.end();
        self.landed = self.fetching.unwrap_or(self.arrived);
    }

    /// Finds the place for what is new in a part. A segment that is too long to share a block gets one from
    /// `preferred` if it can. Unless the part is `fetched`, the caller must fill the place at once.
    pub fn place(
        &mut self,
        part: Part,
        fetched: bool,
        pool: &mut impl Pool<B>,
        preferred: impl FnOnce(usize) -> Option<B>,
    ) -> Result<Option<Target<'_, B>>> {
        if let Some(why) = self.refusal(part) {
            return Err(Error::Protocol(why));
        } else if part.len == 0 || part.end() <= self.arrived {
            return Ok(None);
        }
        let part = part.after((self.arrived - part.position) as usize);
        if self.is_between_segments() {
            let alone = needs_own_block(part.rest, fetched);
            self.add_span(part, alone.then(|| preferred(part.rest)), pool)?;
        } else if self.spans.back().is_some_and(|span| part.end() > span.end) {
            return Err(Error::Protocol("it sent a part that overruns its segment"));
        }
        if fetched {
            self.fetching.get_or_insert(part.position);
        }
        self.arrive(part);
        Ok(self.spans.back().map(|span| Target {
            block: &span.block,
            offset: span.offset_of(part.position),
            part,
        }))
    }

    fn add_span(
        &mut self,
        part: Part,
        alone: Option<Option<B>>,
        pool: &mut impl Pool<B>,
    ) -> Result<()> {
        let (start, end) = (part.position, part.position + part.rest as u64);
        if let Some(block) = alone {
            let block = block.map_or_else(|| pool.allocate(part.rest), Ok)?;
            self.window.note_placed(end);
            self.spans.push_back(Span { block, offset: 0, start, end, in_ring: false });
            return Ok(());
        }
        let (block, offset) = self.chunk.room(part.rest, pool)?;
        match self.spans.back_mut() {
            Some(last)
                if last.block.is(block)
                    && last.offset + (last.end - last.start) as usize == offset =>
            {
                last.end = end;
            }
            _ => self.spans.push_back(Span {
                block: block.clone(),
                offset,
                start,
                end,
                in_ring: false,
            }),
        }
        self.spans.back().into_iter().for_each(|span| self.chunk.fill(&span.block, part.rest));
        Ok(())
    }

    /// Takes a part whose bytes are at hand.
    pub fn copy(&mut self, part: Part, bytes: &[u8], pool: &mut impl Pool<B>) -> Result<()> {
        if let Some(target) = self.place(part, false, pool, |_| None)? {
            target.block.write(target.offset, &bytes[part.len - target.part.len..]);
        }
        Ok(())
    }

    /// If `part` is exactly the next message, and that has from one to `most` bytes, counts it as read and returns it without
    /// storing it. Otherwise it does nothing.
    #[inline]
    pub fn read_directly<'a>(
        &mut self,
        part: Part,
        bytes: &'a [u8],
        most: usize,
    ) -> Option<&'a [u8]> {
        let (header, rest) = bytes.split_first_chunk::<RECORD_HEADER>()?;
        let len = u64::from_le_bytes(*header) as u32;
        let is_next =
            part.position == self.read && self.arrived == self.read && self.spans.is_empty();
        let is_one_message =
            len != END && part.rest == part.len && part.len == record_bytes(len as usize);
        let message =
            rest.get(..len as usize).filter(|message| (1..=most).contains(&message.len()))?;
        (is_next && is_one_message && self.excess(part).is_none()).then(|| {
            self.arrive(part);
            self.read = part.end();
            message
        })
    }

    /// Takes a part that lies at `offset` of a ring. A whole segment is read there, and any other is
    /// copied.
    #[inline]
    pub fn borrow(
        &mut self,
        part: Part,
        ring: &B,
        offset: usize,
        pool: &mut impl Pool<B>,
    ) -> Result<()> {
        let in_ring = ring.contains(offset, part.len);
        let whole =
            part.position == self.arrived && part.len == part.rest && self.is_between_segments();
        if !(in_ring && whole && part.len > 0 && self.spans.len() < MAX_SPANS)
            || self.refusal(part).is_some()
        {
            return self.copy_block(part, ring, offset, pool);
        }
        let (start, end) = (part.position, part.end());
        match self.spans.back_mut() {
            Some(last) if last.end == self.read && last.block.is(ring) => {
                (last.offset, last.start, last.end) = (offset, start, end);
            }
            _ => self.spans.push_back(Span {
                block: ring.clone(),
                offset,
                start,
                end,
                in_ring: true,
            }),
        }
        self.arrive(part);
        Ok(())
    }

    /// Takes a part that lies at `offset` of a block, which has room behind it for the rest of its segment. It is read
    /// there, unless that segment has begun elsewhere.
    pub(crate) fn adopt(
        &mut self,
        part: Part,
        block: &B,
        offset: usize,
        pool: &mut impl Pool<B>,
    ) -> Result<()> {
        let (start, end) = (part.position, part.position + part.rest as u64);
        let (next, between) =
            (start == self.arrived && self.excess(part).is_none(), self.is_between_segments());
        let (count, last) = (self.spans.len(), self.spans.back_mut().filter(|_| next));
        match last.filter(|last| {
            last.block.is(block) && last.offset + (start - last.start) as usize == offset
        }) {
            Some(last) if between || last.end == end => last.end = end,
            None if next && between && count < MAX_SPANS => self.spans.push_back(Span {
                block: block.clone(),
                offset,
                start,
                end,
                in_ring: false,
            }),
            _ => return self.copy_block(part, block, offset, pool),
        }
        self.arrive(part);
        Ok(())
    }

    #[inline(never)]
    fn copy_block(
        &mut self,
        part: Part,
        source: &B,
        offset: usize,
        pool: &mut impl Pool<B>,
    ) -> Result<()> {
        if !source.contains(offset, part.len) {
            return Err(Error::Protocol("it named bytes outside the ring"));
        }
        if let Some(target) = self.place(part, false, pool, |_| None)? {
            let repeated = part.len - target.part.len;
            target.block.copy_from(target.offset, source, offset + repeated, target.part.len);
        }
        Ok(())
    }

    /// Notes the first byte that a READ has yet to bring, if there still is one.
    pub fn fetched_up_to(&mut self, position: Option<u64>) {
        (self.fetching, self.landed) = (position, position.unwrap_or(self.arrived));
    }

    /// Forgets what had only a place, since its lane is gone.
    pub fn rewind(&mut self) {
        (self.arrived, self.fetching) = (self.landed, None);
        while self.spans.pop_back_if(|span| span.start >= self.landed).is_some() {}
        self.repeat_acks();
    }

    /// Lets go of what has been read. A ring's last span is kept, to save a count for each message.
    #[inline]
    pub fn tidy(&mut self) {
        self.window.note_read(self.read);
        while let Some(span) = self.spans.front()
            && span.end <= self.read
            && (!span.in_ring || self.spans.len() > 1)
        {
            self.spans.pop_front();
        }
    }

    /// What is next in the front span. [`tidy`](Self::tidy) first, to see beyond a finished one.
    #[inline(always)]
    pub fn peek(&self) -> Next {
        self.spans.front().map_or(Next::Nothing, |span| self.record_at(span, self.read))
    }

    /// The next message, if its header has landed and some of its bytes have not.
    #[inline]
    pub fn unfinished_message(&self) -> Option<Unfinished<'_, B>> {
        let landed = self.unread_bytes().checked_sub(RECORD_HEADER as u64)? as usize;
        let span = self.spans.front().filter(|span| span.end > self.landed)?;
        let offset = span.offset_of(self.read);
        let len = span.block.read_u32(offset) as usize;
        let fits = record_bytes(len) as u64 <= span.end - self.read;
        (fits && len > landed).then(|| Unfinished {
            block: &span.block,
            offset: offset + RECORD_HEADER,
            landed,
            missing: len - landed,
        })
    }

    /// The block, offset and length of each message that has landed and not been read.
    pub fn unread_messages(&self) -> impl Iterator<Item = (&B, usize, usize)> {
        let (mut spans, mut position) = (self.spans.iter().peekable(), self.read);
        std::iter::from_fn(move || {
            while spans.next_if(|span| span.end <= position).is_some() {}
            let span = *spans.peek()?;
            let Next::Message(len) = self.record_at(span, position) else { return None };
            let offset = span.offset_of(position) + RECORD_HEADER;
            position += record_bytes(len) as u64;
            Some((&span.block, offset, len))
        })
    }

    #[inline(always)]
    fn record_at(&self, span: &Span<B>, position: u64) -> Next {
        let (left, here) = (span.end - position, self.landed - position);
        if left.min(here) < RECORD_HEADER as u64 {
            return if left > 0 && here >= left { Next::Garbage } else { Next::Nothing };
        }
        let len = span.block.read_u32(span.offset_of(position));
        match record_bytes(len as usize) as u64 {
            _ if len == END => Next::End,
            bytes if bytes > left => Next::Garbage,
            bytes if bytes > here => Next::Nothing,
            _ => Next::Message(len as usize),
        }
    }

    /// Whether a message of `len` that [`peek`](Self::peek) found is the last of its span, or the last
    /// that has landed.
    #[inline]
    pub fn is_last(&self, len: usize) -> bool {
        let end = self.read + record_bytes(len) as u64;
        end == self.landed || self.spans.front().is_some_and(|span| span.end == end)
    }

    /// The block and the offset of the message that [`peek`](Self::peek) found.
    #[inline]
    pub fn front(&self) -> (&B, usize) {
        let span = &self.spans[0];
        (&span.block, span.offset_of(self.read) + RECORD_HEADER)
    }

    /// Counts that message as read, and gives its place. The sender must not be told while the bytes are in use.
    #[inline]
    pub fn take(&mut self, len: usize) -> (&B, usize) {
        let span = &self.spans[0];
        let offset = span.offset_of(self.read) + RECORD_HEADER;
        self.read += record_bytes(len) as u64;
        (&span.block, offset)
    }

    /// Counts all that has landed as read.
    pub fn discard(&mut self) {
        self.read = self.landed;
        self.tidy();
    }

    /// Copies what is unread out of the peer's rings, which gives the peer room for the rest of its window. If the
    /// budget cannot afford that, the peer waits for our reader.
    pub fn evict(&mut self, pool: &mut impl Pool<B>, budget: &Budget) -> Result<()> {
        let first = self.released();
        if budget.map((self.landed - first) as usize).is_none() {
            return Ok(());
        }
        let chunk = &mut self.chunk;
        for span in self.spans.iter_mut().filter(|span| span.in_ring && span.end > first) {
            let start = span.start.max(first);
            let len = (span.end - start) as usize;
            let (block, offset) = if needs_own_block(len, false) {
                (pool.allocate(len)?, 0)
            } else {
                chunk.room(len, pool).map(|(block, offset)| (block.clone(), offset))?
            };
            chunk.fill(&block, len);
            block.copy_from(offset, &span.block, span.offset_of(start), len);
            *span = Span { block, offset, start, end: span.end, in_ring: false };
        }
        self.evicted = self.landed;
        Ok(())
    }

    #[inline]
    fn released(&self) -> u64 {
        self.read.max(self.evicted)
    }

    /// Opens the window further, to at most `window_bytes`, if the peer has used much of it.
    #[inline]
    pub fn grow_window(&mut self, window_bytes: usize, budget: &Budget) {
        self.window.grow(self.landed, window_bytes as u64, budget);
        if self.overhead.counted_to.is_some() && !budget.is_spent() {
            self.count_overhead();
        }
    }

    /// Is called at each review. If the reader has not moved since the last and the window is full, it stops counting
    /// headers and padding against that. Otherwise a stream of one-byte writes would take a sixteenth of what TCP takes.
    pub fn discount_overhead(&mut self, window_bytes: usize) {
        if self.overhead.read != self.read {
            self.overhead = Overhead { read: self.read, ..Overhead::default() };
        } else if self.overhead.counted_to.is_none() && self.unread_bytes() >= window_bytes as u64 {
            self.overhead.counted_to = Some(self.read);
            self.count_overhead();
            self.repeat_acks();
        }
    }

    #[cold]
    fn count_overhead(&mut self) {
        let Some(mut at) =
            self.overhead.counted_to.take().filter(|_| self.overhead.read == self.read)
        else {
            return;
        };
        for span in self.spans.range(self.spans.partition_point(|span| span.end <= at)..) {
            while at >= span.start && at + RECORD_HEADER as u64 <= span.end.min(self.landed) {
                let len = span.block.read_u32(span.offset_of(at)) as usize;
                // An empty message must still use the window up.
                self.overhead.bytes += (record_bytes(len) - len.max(1)) as u64;
                at += record_bytes(len) as u64;
            }
        }
        self.overhead.counted_to = Some(at);
    }

    /// Closes the window by a step, if the peer has used little of it since the last call.
    pub fn review_window(&mut self) {
        self.window.review(self.landed, self.told.limit.get());
    }

    /// Whether the peer's stream cannot reach `end` without a higher limit.
    #[inline]
    pub fn is_beyond_limit(&self, end: u64) -> bool {
        end > self.told.limit.get() + OVERSHOOT_BYTES
    }

    /// Raises the limit for the peer's next message, which ends at `end`, if there is memory for that. One that
    /// `window_bytes` do not cover must wait until its reader `is_reading`, and has read all before it.
    pub fn admit_long(&mut self, end: u64, window_bytes: usize, is_reading: bool, budget: &Budget) {
        // A peer asks only once all before the message is here.
        if end - self.landed > self.longest_segment as u64 {
            return;
        }
        let awaited = is_reading && self.unread_bytes() == 0;
        let in_window = end <= self.read + window_bytes as u64 + OVERSHOOT_BYTES;
        if (awaited || in_window) && self.window.admit_long(self.landed, end, awaited, budget) {
            self.told.limit = (end - OVERSHOOT_BYTES).into();
            self.repeat_acks();
        }
    }

    /// Has the peer told that our own stream is held up before it can reach `end`.
    pub fn ask_for_room(&mut self, end: u64) {
        if end > self.told.wanted.get() {
            self.told.wanted = end.into();
            self.repeat_acks();
        }
    }

    /// How far behind the sender's knowledge is, in bytes.
    #[inline]
    pub fn owed_bytes(&self) -> u64 {
        let behind =
            (self.landed - self.told.landed.get()).max(self.released() - self.told.released.get());
        if self.untold { u64::MAX } else { behind.max(self.read - self.read_when_told) }
    }

    /// What the sender was last told.
    #[inline]
    pub fn told(&self) -> Acks {
        self.told
    }

    /// Has the sender told again, since the last word may have been lost.
    pub fn repeat_acks(&mut self) {
        self.untold = true;
    }

    /// What to tell the sender now.
    #[inline]
    pub fn take_acks(&mut self, window_bytes: usize) -> Acks {
        let unread_end =
            self.read.max(self.overhead.read + self.overhead.bytes) + window_bytes as u64;
        let limit = unread_end.min(self.landed + self.window.ahead());
        self.told = Acks {
            landed: self.landed.into(),
            released: self.released().into(),
            limit: self.told.limit.max(limit.into()),
            wanted: self.told.wanted,
        };
        (self.untold, self.read_when_told) = (false, self.read);
        self.told
    }

    /// Gives back what was set aside for a peer that will send no more.
    pub fn close_window(&mut self) {
        self.window = Window::default();
    }

    /// Gives back all memory that holds nothing unread.
    pub fn shrink(&mut self) {
        self.window.note_read(self.read);
        self.spans.retain(|span| span.end > self.read);
        self.spans.shrink_to(4);
        self.chunk = Chunk::default();
    }
}
