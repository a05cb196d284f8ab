//! A ring in shared memory, written and read in place.
//!
//! Each end writes only its own memory: one line of words, a request to be woken, and a small ring.
//! Under backlog the sender offers a larger ring, and jumps to it once the receiver has mapped it.
//! When it is idle it jumps back. The tail counts on across a jump.
//!
//! Short requests and replies keep to the small ring's first page, and the others take no memory until they are needed.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use slipring_fabric::{CACHE_LINE, Memory, Placement};
use slipring_ring_core::{ReceiveCore, Shape, WakeRequests};

use super::ring_space::{Release, RingSpace, SLOT_BYTES, slots_for};
use super::ring_watch::{RingWatch, prefetch_message};
use crate::memory::{Block, Budget, Cache};
use crate::memory::{Inbox, Outbox};
use crate::{Error, Result};
use slipring_proto::wire::{Acks, Part};

/// Goes up after any word of its line has changed.
const STAMP: usize = 0;
/// The slots that have been published, in all rings together.
const TAIL: usize = 8;
const LANDED: usize = 16;
const RELEASED: usize = 24;
const LIMIT: usize = 32;
/// A count of rings offered, above the logarithm of the latest one's size.
const OFFER: usize = 40;
/// The offer that was last answered, above a bit for "mapped".
const ANSWER: usize = 48;
const WANTED: usize = 56;
/// This end's request to be woken. It changes seldom, so it keeps out of the stamp's line.
const WAKE_REQUEST: usize = CACHE_LINE;
/// Nonzero once this end has given the channel up.
const CLOSED: usize = CACHE_LINE + 8;
const FIRST_RING: usize = slipring_link::WORD_BYTES;
/// The size of the memory with the words and the first ring.
pub(crate) const FIRST_BYTES: usize = 16 << 10;
/// How much of that is in memory at first.
const FIRST_PAGE: usize = Memory::SPARSE_BYTES;

/// The kinds of header: a part follows it; the rest of this ring is padding; or the tail goes on in the
/// offered ring, or in the first one.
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
/// How far the peer's tail can be ahead. What is unread lies in at most two grown rings and the first.
const MAX_UNREAD_SLOTS: u64 = (3 * MOST_BYTES / SLOT_BYTES) as u64;

const MALFORMED: Error = Error::Protocol("its ring holds a malformed header");
const BAD_TAIL: Error =
    Error::Protocol("it claims more parts than its rings can hold, or takes some back");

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
    wake_requests: WakeRequests,
    /// Only the first page is known to be in memory, of `ours` and of `theirs`.
    ours_is_sparse: bool,
    theirs_is_sparse: bool,

    ring: Block,
    space: RingSpace,
    /// The peer has been given a part in this ring.
    used: bool,
    /// The end of the last part, in any ring, that the peer reads in place.
    held_until: u64,
    /// Something waits for [`publish`](Self::publish).
    unpublished: bool,
    /// Something waits for [`take_published`](Self::take_published).
    has_published: bool,
    growth: Growth,
    offer: u64,

    peer_ring: Block,
    receiver: ReceiveCore,
    mapped: Option<Block>,
    answer: u64,
}

/// Where parts start in a ring of `len` bytes.
fn ring_start(len: usize) -> usize {
    if len < LEAST_BYTES { FIRST_RING } else { 0 }
}

/// The shape of a ring in `len` bytes of memory, which the tail enters at `start`.
fn ring_shape(len: usize, start: u64) -> Shape {
    let (slots, publish_every) =
        (slots_for(len - ring_start(len)), slots_for((len / 8).min(32 << 10)));
    Shape {
        slots,
        longest: slots / 2,
        publish_every,
        transmit_every: publish_every,
        release_every: slots_for((len / 8).min(64 << 10)),
        elastic: false,
        start,
    }
}

impl ShmLane {
    pub(crate) fn new(ours: Memory, theirs: Memory) -> Self {
        Self {
            ring: Block::whole(ours.clone(), None),
            space: RingSpace::new(FIRST_RING, ring_shape(ours.len(), 0)),
            peer_ring: Block::whole(theirs.clone(), None),
            receiver: ReceiveCore::new(ring_shape(theirs.len(), 0)),
            ours,
            theirs,
            stamp: 0,
            seen_stamp: 0,
            put_off: false,
            wake_requests: WakeRequests::default(),
            ours_is_sparse: true,
            theirs_is_sparse: true,
            used: false,
            held_until: 0,
            unpublished: false,
            has_published: false,
            growth: Growth::Possible,
            offer: 0,
            mapped: None,
            answer: 0,
        }
    }

    /// Messages are published when they fill this much.
    #[inline]
    pub(crate) fn batch_bytes(&self) -> usize {
        self.space.core().shape().publish_every as usize * SLOT_BYTES
    }

    /// The peer is told at once when this much has been read.
    #[inline]
    pub(crate) fn ack_bytes(&self) -> u64 {
        self.receiver.release_every() * SLOT_BYTES as u64
    }

    /// Room in the ring for a segment of at least `len` bytes: its block, offset and length.
    #[inline]
    pub(crate) fn room(&mut self, len: usize, acks: Acks) -> Option<(&Block, usize, usize)> {
        self.space.reclaim(acks, 0);
        let (offset, room) = self.find_room(Part::HEADER + len + SPARE_BYTES)?;
        Some((&self.ring, offset + Part::HEADER, room - Part::HEADER - SPARE_BYTES))
    }

    /// The offset and length of room for at least `len` bytes. There is none while the host has no memory for it.
    #[inline]
    fn find_room(&mut self, len: usize) -> Option<(usize, usize)> {
        if !self.ours_is_sparse {
            return self.space.room(len);
        }
        // Wrap early, to stay in the first page.
        let nears_page_end = self.space.tail_offset() + len > FIRST_PAGE * 3 / 4;
        let at_start = nears_page_end.then(|| self.space.room_at_start(len)).flatten();
        let (offset, room) = at_start.or_else(|| self.space.room(len))?;
        // The slot behind a part may get a marker.
        let in_page = FIRST_PAGE - SLOT_BYTES - offset;
        if len <= in_page {
            return Some((offset, room.min(in_page)));
        }
        self.fill_ours().ok().map(|()| (offset, room))
    }

    #[cold]
    fn fill_ours(&mut self) -> slipring_fabric::Result<()> {
        if self.ours_is_sparse {
            self.ours.fill_holes()?;
            self.ours_is_sparse = false;
        }
        Ok(())
    }

    /// Makes sure that the peer's first ring can be read up to `end`. Reading a hole would end the process if the host had no memory.
    #[inline]
    fn reach_theirs(&mut self, end: usize) -> Result<()> {
        if self.theirs_is_sparse && end > FIRST_PAGE {
            self.theirs.fill_holes()?;
            self.theirs_is_sparse = false;
        }
        Ok(())
    }

    /// Whether the ring, once it has been read, surely has [`room`](Self::room) for `len`.
    pub(crate) fn can_hold(&self, len: usize) -> bool {
        !self.ours_is_sparse && len <= self.ring.len() / 3
    }

    #[inline(always)]
    fn write_header(&mut self, offset: usize, kind: u8, part: Part) {
        self.ring.write_words(offset, part.encode(kind));
        self.unpublished = true;
    }

    /// Heads a part whose bytes are at `offset`, in room of this ring. It must then be counted.
    #[inline]
    pub(crate) fn write_part(&mut self, offset: usize, part: Part) {
        let start = offset - Part::HEADER;
        if start != self.space.tail_offset() {
            self.write_header(self.space.tail_offset(), WRAP, Part::default());
        }
        self.write_header(start, PART, part);
        self.space.commit(start, Part::HEADER + part.len);
    }

    /// Keeps the room of the part just written until the peer has finished with it. It reads a `whole` segment in place.
    #[inline]
    pub(crate) fn count_part(&mut self, part: Part, whole: bool) {
        self.space.keep_until(Release { position: part.end(), in_place: whole, stripes: 0 });
        self.used = true;
        if whole {
            self.held_until = part.end();
        }
    }

    /// Copies into the ring what was written elsewhere. If that fills it, returns the length of what has no room.
    #[inline]
    pub(crate) fn copy_backlog(&mut self, outbox: &mut Outbox) -> Option<usize> {
        while let Some(piece) = outbox.peek() {
            // The peer reads one batch while we copy the next.
            if self.space.core().batch_is_full() {
                self.ours.publish(TAIL, self.space.flush());
                self.raise_stamp();
            }
            let longest = (self.ring.len() / 4).min(256 << 10);
            let part = Part { len: piece.part.len.min(longest), ..piece.part };
            self.space.reclaim(outbox.acks(), 0);
            let Some((offset, _)) = self.find_room(Part::HEADER + part.len) else {
                return Some(part.rest);
            };
            self.ring.write_view(offset + Part::HEADER, piece.block.view(piece.offset, part.len));
            self.write_part(offset + Part::HEADER, part);
            self.count_part(part, piece.whole && part.len == part.rest);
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
            // The tail can come back anywhere in the first ring.
            self.fill_ours()?;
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
        self.write_header(self.space.tail_offset(), kind, Part::default());
        let shape = ring_shape(ring.len(), self.space.core().tail() + 1);
        self.space = RingSpace::new(ring_start(ring.len()), shape);
        (self.ring, self.used) = (ring, false);
    }

    /// Goes back to the small ring if the peer has finished with every ring. Returns whether it is there.
    pub(crate) fn shrink(&mut self, acks: Acks) -> bool {
        self.space.reclaim(acks, 0);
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
    pub(crate) fn publish(&mut self, acks: Acks) {
        self.ours.publish(TAIL, self.space.flush());
        self.ours.publish(LANDED, acks.landed.get());
        self.ours.publish(RELEASED, acks.released.get());
        self.ours.publish(LIMIT, acks.limit.get());
        self.ours.publish(WANTED, acks.wanted.get());
        self.raise_stamp();
        self.unpublished = false;
    }

    #[inline]
    fn raise_stamp(&mut self) {
        self.stamp += 1;
        self.ours.publish(STAMP, self.stamp);
        self.has_published = true;
    }

    /// Whether something has been shown since the last call.
    #[inline]
    pub(crate) fn take_published(&mut self) -> bool {
        std::mem::take(&mut self.has_published)
    }

    /// Is called after showing something. Returns whether the peer does not poll, and has yet to be woken.
    #[inline]
    pub(crate) fn take_wake_request(&mut self) -> bool {
        self.wake_requests.answer(self.theirs.observe_after_publishing(WAKE_REQUEST))
    }

    /// Notices what the peer publishes from now on.
    #[inline]
    pub(crate) fn watch(&self) -> RingWatch {
        RingWatch::new(self.theirs.clone(), STAMP, self.next_header())
    }

    /// See [`RingWatch::prefetch`].
    #[inline]
    pub(crate) fn prefetch(&self) {
        prefetch_message(self.next_header());
    }

    #[inline]
    fn next_header(&self) -> *const u8 {
        self.peer_ring.pointer_to(self.head_offset(), 0)
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        let news = self.theirs.observe(STAMP) != self.seen_stamp;
        if news {
            self.prefetch();
        }
        news
    }

    /// Asks the peer to ring. Returns `false`, and asks nothing, if there is news already.
    pub(crate) fn arm(&mut self) -> bool {
        let request = self.wake_requests.request();
        let quiet = self.ours.publish_then_observe(WAKE_REQUEST, request, &self.theirs, STAMP)
            == self.seen_stamp;
        if !quiet {
            self.wake();
        }
        quiet
    }

    /// Tells the peer that it need not ring.
    pub(crate) fn wake(&mut self) {
        self.ours.publish(WAKE_REQUEST, self.wake_requests.withdraw());
    }

    /// Says that this end has given the channel up. The peer looks for that when it is rung. Returns our memory, how much of
    /// that it may have written, and the peer's.
    pub(crate) fn close(self) -> (Memory, usize, Memory) {
        self.ours.publish(CLOSED, 1);
        (self.ours, if self.ours_is_sparse { FIRST_PAGE } else { FIRST_BYTES }, self.theirs)
    }

    pub(crate) fn peer_has_closed(&self) -> bool {
        self.theirs.observe(CLOSED) != 0
    }

    /// Takes the parts that the peer has published. Returns whether its other words can wait: reading
    /// them at the next poll, after an answer has left, takes them out of a round trip.
    #[inline]
    pub(crate) fn read_parts(&mut self, inbox: &mut Inbox, pool: &mut Cache) -> Result<bool> {
        let stamp = self.theirs.observe(STAMP);
        let tail = self.theirs.observe(TAIL);
        if tail.wrapping_sub(self.receiver.head()) > MAX_UNREAD_SLOTS {
            return Err(BAD_TAIL);
        }
        let mut headers = 0;
        while self.receiver.head() < tail && headers < MAX_HEADERS {
            // What this ring cannot hold lies behind a jump.
            self.receiver.set_tail(tail.min(self.receiver.tail_limit())).map_err(|_| BAD_TAIL)?;
            self.read_header(inbox, pool)?;
            headers += 1;
        }
        self.put_off = headers == 1 && !self.put_off;
        let unfinished = self.put_off || self.receiver.head() < tail;
        self.seen_stamp = if unfinished { stamp.wrapping_sub(1) } else { stamp };
        Ok(self.put_off)
    }

    /// The peer's acknowledgements, and whether there may be something to [`negotiate`](Self::negotiate).
    #[inline]
    pub(crate) fn read_control(&self) -> (Acks, bool) {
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

    /// Where the next header lies in the peer's ring.
    #[inline]
    fn head_offset(&self) -> usize {
        ring_start(self.peer_ring.len()) + self.receiver.index() as usize * SLOT_BYTES
    }

    /// Takes the next header, which is published. Its slots go back to the peer with the inbox's acknowledgements.
    #[inline]
    fn read_header(&mut self, inbox: &mut Inbox, pool: &mut Cache) -> Result<()> {
        let (readable, offset) = (self.receiver.find_readable(), self.head_offset());
        self.reach_theirs(offset + Part::HEADER)?;
        let Some(header) = self.peer_ring.all().read(offset) else { return Err(MALFORMED) };
        let (kind, part) = Part::from_bytes(header);
        let slots = slots_for(Part::HEADER + part.len);
        match (kind, self.receiver.padding()) {
            (PART, _) if slots <= readable => {
                self.reach_theirs(offset + Part::HEADER + part.len)?;
                inbox.borrow(part, &self.peer_ring, offset + Part::HEADER, pool)?;
                self.receiver.release(slots);
            }
            (WRAP, Some(padding)) => _ = self.receiver.release(padding),
            (JUMP, _) => {
                let Some(ring) = self.mapped.take() else { return Err(MALFORMED) };
                self.follow_jump(ring);
            }
            (RETURN, _) => self.follow_jump(Block::whole(self.theirs.clone(), None)),
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    #[cold]
    fn follow_jump(&mut self, ring: Block) {
        self.receiver = ReceiveCore::new(ring_shape(ring.len(), self.receiver.head() + 1));
        self.peer_ring = ring;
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
