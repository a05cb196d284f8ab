//! A ring in shared memory, written and read in place.
//!
//! Each end writes only its own memory: one line of words, a request to be woken, and a small ring.
//! Under backlog the sender offers a larger ring, and jumps to it once the receiver has mapped it.
//! When it is idle it jumps back.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use slipring_fabric::{CACHE_LINE, Memory, Placement};

use crate::lane::RingSpace;
use crate::memory::{Block, Budget, Pool};
use crate::memory::{Inbox, Outbox};
use crate::{Error, Result};
use slipring_proto::wire::{Acks, Part};

/// Goes up after any word of its line has changed.
const STAMP: usize = 0;
/// How many headers have ever been written.
const HEADERS: usize = 8;
const LANDED: usize = 16;
const RELEASED: usize = 24;
const LIMIT: usize = 32;
/// A count of rings offered, above the logarithm of the latest one's size.
const OFFER: usize = 40;
/// The offer that was last answered, above a bit for "mapped".
const ANSWER: usize = 48;
const WANTED: usize = 56;
/// Odd while this end must be rung. Each such time has its own number.
const NAP: usize = CACHE_LINE;
/// Nonzero once this end has given the channel up.
const CLOSED: usize = CACHE_LINE + 8;
const FIRST_RING: usize = 2 * CACHE_LINE;
/// The size of the memory with the words and the first ring.
pub(crate) const FIRST_BYTES: usize = 16 << 10;

/// The kinds of header: a part follows it; or the next header starts this ring, the offered one, or
/// the first one.
const PART: u8 = 1;
const WRAP: u8 = 2;
const JUMP: u8 = 3;
const RETURN: u8 = 4;

/// Sizes of a grown ring. Small messages gain nothing from more than the second.
const LEAST_BYTES: usize = 256 << 10;
const AMPLE_BYTES: usize = 2 << 20;
const MOST_BYTES: usize = 8 << 20;
/// Room that messages leave for the end of the stream, so that closing does not wait for a reader.
const SPARE_BYTES: usize = 64;
/// Headers read in one poll, so that one peer cannot keep the context.
const MAX_HEADERS: u64 = 256;

#[derive(Debug)]
enum Growth {
    Possible,
    Offered(Block),
    /// Until the lane is next reviewed.
    Refused,
}

#[derive(Debug)]
pub(crate) struct ShmLane {
    ours: Memory,
    theirs: Memory,
    stamp: u64,
    seen_stamp: u64,
    /// The words behind the latest stamp have not been read.
    put_off: bool,
    naps: u64,
    rung_for: u64,

    ring: Block,
    space: RingSpace,
    /// The peer has been given a part in this ring.
    used: bool,
    /// The end of the last part, in any ring, that the peer reads in place.
    held_until: u64,
    headers: u64,
    /// Something waits for [`show`](Self::show).
    unpublished: bool,
    /// Something waits for [`alert`](Self::alert).
    unrung: bool,
    growth: Growth,
    offer: u64,

    peer_ring: Block,
    peer_at: usize,
    peer_headers: u64,
    mapped: Option<Block>,
    answer: u64,
}

/// Where parts start in a ring of `len` bytes.
fn ring_start(len: usize) -> usize {
    if len < LEAST_BYTES { FIRST_RING } else { 0 }
}

impl ShmLane {
    pub(crate) fn new(ours: Memory, theirs: Memory) -> Self {
        Self {
            ring: Block::whole(ours.clone(), None),
            space: RingSpace::new(FIRST_RING, ours.len()),
            peer_ring: Block::whole(theirs.clone(), None),
            peer_at: FIRST_RING,
            ours,
            theirs,
            stamp: 0,
            seen_stamp: 0,
            put_off: false,
            naps: 0,
            rung_for: 0,
            used: false,
            held_until: 0,
            headers: 0,
            unpublished: false,
            unrung: false,
            growth: Growth::Possible,
            offer: 0,
            peer_headers: 0,
            mapped: None,
            answer: 0,
        }
    }

    /// Messages are published when they fill this much.
    #[inline]
    pub(crate) fn batch_bytes(&self) -> usize {
        (self.ring.len() / 8).min(32 << 10)
    }

    /// The peer is told at once when this much has been read.
    #[inline]
    pub(crate) fn ack_bytes(&self) -> u64 {
        (self.peer_ring.len() / 8).min(64 << 10) as u64
    }

    /// Room in the ring for a segment of at least `len` bytes: its block, offset and length.
    #[inline]
    pub(crate) fn room(&mut self, len: usize, acks: Acks) -> Option<(&Block, usize, usize)> {
        self.space.reclaim(acks);
        let (offset, room) = self.space.room(Part::HEADER + len + SPARE_BYTES)?;
        Some((&self.ring, offset + Part::HEADER, room - Part::HEADER - SPARE_BYTES))
    }

    /// Whether the ring, once it has been read, surely has [`room`](Self::room) for `len`.
    pub(crate) fn can_hold(&self, len: usize) -> bool {
        len <= self.ring.len() / 3
    }

    #[inline(always)]
    fn write_header(&mut self, offset: usize, kind: u8, part: Part) {
        self.ring.write_words(offset, part.encode(kind));
        self.headers += 1;
        self.unpublished = true;
    }

    /// Heads a part whose bytes are at `offset`, in room of this ring. It must then be counted.
    #[inline]
    pub(crate) fn write_part(&mut self, offset: usize, part: Part) {
        if offset - Part::HEADER != self.space.tail() {
            self.write_header(self.space.tail(), WRAP, Part::default());
        }
        self.write_header(offset - Part::HEADER, PART, part);
    }

    #[inline]
    pub(crate) fn count_part(&mut self, offset: usize, part: Part, whole: bool) {
        self.space.fill(offset, part.len, part.end(), whole);
        self.used = true;
        if whole {
            self.held_until = part.end();
        }
    }

    /// Copies into the ring what was written elsewhere. If that fills it, returns the length of what has no room.
    #[inline]
    pub(crate) fn carry(&mut self, outbox: &mut Outbox) -> Option<usize> {
        while let Some(piece) = outbox.peek() {
            let longest = (self.ring.len() / 4).min(256 << 10);
            let part = Part { len: piece.part.len.min(longest), ..piece.part };
            self.space.reclaim(outbox.acks());
            let Some((offset, _)) = self.space.room(Part::HEADER + part.len) else {
                return Some(part.rest);
            };
            self.ring.write_view(offset + Part::HEADER, piece.block.view(piece.offset, part.len));
            self.write_part(offset + Part::HEADER, part);
            self.count_part(offset + Part::HEADER, part, piece.whole && part.len == part.rest);
            outbox.advance(part.len);
        }
        None
    }

    /// Offers a larger ring, for messages of `len` bytes, if one would help. `pass` gives the peer its file. Returns whether
    /// an offer is open, or why there cannot be one.
    pub(crate) fn grow(
        &mut self,
        len: usize,
        budget: &Budget,
        pass: impl FnOnce(BorrowedFd<'_>) -> slipring_fabric::Result<()>,
    ) -> slipring_fabric::Result<bool> {
        let for_len = len.saturating_mul(4).min(MOST_BYTES).next_power_of_two();
        let for_len = if len > MOST_BYTES / 3 { AMPLE_BYTES } else { for_len };
        let bytes = (8 * self.ring.len()).clamp(LEAST_BYTES, AMPLE_BYTES).max(for_len);
        if matches!(self.growth, Growth::Possible) && bytes > self.ring.len() {
            self.growth = Growth::Refused;
            let spent = || slipring_fabric::Error::Unavailable("the memory budget is spent".into());
            let charge = budget.map(bytes).ok_or_else(spent)?;
            let (memory, file) =
                Memory::shared(bytes, Placement { huge_pages: true, numa_node: None })?;
            pass(file.as_fd())?;
            self.growth = Growth::Offered(Block::whole(memory, Some(charge)));
            self.offer = ((self.offer >> 8) + 1) << 8 | u64::from(bytes.ilog2());
            self.ours.publish(OFFER, self.offer);
            self.unpublished = true;
        }
        Ok(matches!(self.growth, Growth::Offered(_)))
    }

    /// Lets it try again for a larger ring, since what stood in the way may have passed.
    pub(crate) fn forget_refusal(&mut self) {
        if matches!(self.growth, Growth::Refused) {
            self.growth = Growth::Possible;
        }
    }

    fn jump(&mut self, kind: u8, ring: Block) {
        self.write_header(self.space.tail(), kind, Part::default());
        self.space = RingSpace::new(ring_start(ring.len()), ring.len());
        (self.ring, self.used) = (ring, false);
    }

    /// Goes back to the small ring if the peer has finished with every ring. Returns whether it is there.
    pub(crate) fn shrink(&mut self, acks: Acks) -> bool {
        self.space.reclaim(acks);
        self.space.shrink();
        if matches!(self.growth, Growth::Offered(_)) {
            return false;
        }
        let finished = self.used && self.space.is_empty() && acks.released >= self.held_until;
        if self.ring.len() > self.ours.len() && finished {
            self.jump(RETURN, Block::whole(self.ours.clone(), None));
        }
        self.ring.len() == self.ours.len()
    }

    #[inline]
    pub(crate) fn has_unpublished(&self) -> bool {
        self.unpublished
    }

    /// Shows a peer that polls all that has been written, and `acks`.
    #[inline]
    pub(crate) fn show(&mut self, acks: Acks) {
        self.ours.publish(HEADERS, self.headers);
        self.ours.publish(LANDED, acks.landed.get());
        self.ours.publish(RELEASED, acks.released.get());
        self.ours.publish(LIMIT, acks.limit.get());
        self.ours.publish(WANTED, acks.wanted.get());
        self.stamp += 1;
        self.ours.publish(STAMP, self.stamp);
        (self.unpublished, self.unrung) = (false, true);
    }

    /// If something has been shown since the last call, returns whether the peer does not poll and must be rung.
    #[inline]
    pub(crate) fn alert(&mut self) -> Option<bool> {
        if !std::mem::take(&mut self.unrung) {
            return None;
        }
        let nap = self.theirs.observe_after_publishing(NAP);
        Some(nap % 2 == 1 && std::mem::replace(&mut self.rung_for, nap) != nap)
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        let news = self.theirs.observe(STAMP) != self.seen_stamp;
        if news {
            // Both lines of a short message then come across at once.
            self.peer_ring.prefetch(self.peer_at);
            self.peer_ring.prefetch(self.peer_at + 64);
        }
        news
    }

    /// Asks the peer to ring. Returns `false`, and asks nothing, if there is news already.
    pub(crate) fn doze(&mut self) -> bool {
        self.naps |= 1;
        let quiet =
            self.ours.publish_then_observe(NAP, self.naps, &self.theirs, STAMP) == self.seen_stamp;
        if !quiet {
            self.wake();
        }
        quiet
    }

    pub(crate) fn wake(&mut self) {
        self.naps = (self.naps | 1) + 1;
        self.ours.publish(NAP, self.naps);
    }

    /// Says that this end has given the channel up. The peer looks for that when it is rung.
    pub(crate) fn close(self) {
        self.ours.publish(CLOSED, 1);
    }

    pub(crate) fn peer_has_closed(&self) -> bool {
        self.theirs.observe(CLOSED) != 0
    }

    /// Takes the parts that the peer has published. Returns whether its other words can wait: reading
    /// them at the next poll, after an answer has left, takes them out of a round trip.
    #[inline]
    pub(crate) fn read_parts(&mut self, inbox: &mut Inbox, pool: &mut Pool) -> Result<bool> {
        let stamp = self.theirs.observe(STAMP);
        let count = self.theirs.observe(HEADERS).wrapping_sub(self.peer_headers);
        if count > (MOST_BYTES / Part::HEADER) as u64 {
            return Err(Error::Protocol("it claims more parts than its rings can hold"));
        }
        for _ in 0..count.min(MAX_HEADERS) {
            self.read_header(inbox, pool)?;
        }
        self.put_off = count == 1 && !self.put_off;
        self.seen_stamp =
            if self.put_off || count > MAX_HEADERS { stamp.wrapping_sub(1) } else { stamp };
        Ok(self.put_off)
    }

    /// The peer's acknowledgements, and whether there may be something to [`negotiate`](Self::negotiate).
    #[inline]
    pub(crate) fn read_words(&self) -> (Acks, bool) {
        // In this order, so that no word is newer than one that bounds it.
        let (limit, released) = (self.theirs.observe(LIMIT), self.theirs.observe(RELEASED));
        let acks = Acks {
            landed: self.theirs.observe(LANDED).into(),
            released: released.into(),
            limit: limit.into(),
            wanted: self.theirs.observe(WANTED).into(),
        };
        (
            acks,
            self.theirs.observe(OFFER) != self.answer >> 1
                || matches!(self.growth, Growth::Offered(_)),
        )
    }

    /// Acts on the peer's offer of a ring, whose file `take` gives, and on its answer to ours. No draft may be open.
    pub(crate) fn negotiate(&mut self, take: impl FnOnce() -> slipring_fabric::Result<OwnedFd>) {
        let (offer, answer) = (self.theirs.observe(OFFER), self.theirs.observe(ANSWER));
        // An offer can be seen before the jump that precedes it. Another stamp then follows.
        if offer != self.answer >> 1 && self.mapped.is_none() {
            self.map(offer, take().ok());
        }
        if answer >> 1 == self.offer
            && matches!(self.growth, Growth::Offered(_))
            && let Growth::Offered(ring) = std::mem::replace(&mut self.growth, Growth::Refused)
            && answer & 1 == 1
        {
            self.jump(JUMP, ring);
            self.growth = Growth::Possible;
        }
    }

    #[inline]
    fn read_header(&mut self, inbox: &mut Inbox, pool: &mut Pool) -> Result<()> {
        const MALFORMED: Error = Error::Protocol("its ring holds a malformed header");
        let Some(header) = self.peer_ring.all().read(self.peer_at) else { return Err(MALFORMED) };
        let (kind, part) = Part::from_bytes(header);
        self.peer_headers += 1;
        match kind {
            PART => {
                inbox.borrow(part, &self.peer_ring, self.peer_at + Part::HEADER, pool)?;
                self.peer_at = (self.peer_at + Part::HEADER + part.len).next_multiple_of(64);
                return Ok(());
            }
            WRAP => {}
            JUMP => self.peer_ring = self.mapped.take().ok_or(MALFORMED)?,
            RETURN => self.peer_ring = Block::whole(self.theirs.clone(), None),
            _ => return Err(MALFORMED),
        }
        self.peer_at = ring_start(self.peer_ring.len());
        Ok(())
    }

    fn map(&mut self, offer: u64, file: Option<OwnedFd>) {
        let bytes = 1_usize
            .checked_shl(offer as u8 as u32)
            .filter(|bytes| (LEAST_BYTES..=MOST_BYTES).contains(bytes));
        self.mapped =
            bytes.and_then(|bytes| Some(Block::whole(Memory::attach(file?, bytes).ok()?, None)));
        self.answer = offer << 1 | u64::from(self.mapped.is_some());
        self.ours.publish(ANSWER, self.answer);
        self.unpublished = true;
    }
}
