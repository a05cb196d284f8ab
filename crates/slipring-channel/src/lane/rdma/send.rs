//! Filling packets, and choosing each segment's way.

use slipring_fabric::Op;

use super::{Flight, MAX_ANNOUNCED, RdmaLane, Ring, Until, to_wire};
use crate::Result;
use crate::event::Throttle;
use crate::lane::Rail;
use crate::memory::Block;
use crate::memory::{Inbox, LaneQueue, Outbox};
use slipring_proto::stream::Piece;
use slipring_proto::wire::packet::{EAGER_BYTES, ITEM_BYTES, Item, PACKET_BYTES, Packet};
use slipring_proto::wire::{Acks, FRAGMENT_BYTES, Part};

/// Signs of backlog after which a ring is asked for. One burst is not worth it.
const PROMOTE_AFTER: u32 = 4;
/// Copies that may wait for the peer to READ them.
const MAX_COPIES: usize = 16;

/// The bytes that a lane is to carry.
#[derive(Debug)]
pub(crate) enum Source<'a> {
    Stream(&'a mut Outbox),
    Stripes(&'a mut LaneQueue),
}

impl Source<'_> {
    fn has_unsent(&self) -> bool {
        match self {
            Self::Stream(outbox) => outbox.has_ready(),
            Self::Stripes(queue) => queue.has_unsent(),
        }
    }
}

/// What a channel has for its lane.
#[derive(Debug)]
pub(crate) struct Outgoing<'a> {
    /// Nothing, unless this lane is to carry data.
    pub(crate) source: Option<Source<'a>>,
    /// The peer's latest word.
    pub(crate) acks: Acks,
    pub(crate) inbox: &'a mut Inbox,
    pub(crate) window_bytes: usize,
}

impl RdmaLane {
    /// Starts all the work that there is room and credit for.
    pub(crate) fn transmit(
        &mut self,
        mut load: Outgoing<'_>,
        rail: &mut Rail<'_>,
        throttle: &mut Throttle,
    ) -> Result<()> {
        if self.withheld_proof.is_some() {
            return Ok(());
        }
        self.start_reads(rail, throttle);
        if let Ring::Lent(_, space) = &mut self.ring {
            space.reclaim_stripes(load.acks, self.taken);
        }
        loop {
            let mut source = load.source.as_mut().filter(|source| source.has_unsent());
            if source.is_some() && !self.credits.may_send_data() {
                self.note_backlog();
                source = None;
            }
            let control = self.acks_due || self.credits.must_return() || !self.notes.is_empty();
            let buffer = ((control || source.is_some()) && self.may_speak())
                .then(|| self.buffer(rail, PACKET_BYTES));
            let Some(mut packet) = buffer.flatten().map(Packet::new) else { break };

            for note in self.notes.drain(..) {
                if note == Item::RingDone {
                    self.credits.relinquish();
                }
                packet.push(note);
            }
            self.arrivals.news().into_iter().for_each(|count| packet.push(Item::Taken(count)));
            let bare = packet.len;
            match source {
                Some(Source::Stream(outbox)) => self.fill(&mut packet, outbox, rail, throttle),
                Some(Source::Stripes(queue)) => {
                    self.fill_with_stripes(&mut packet, queue, rail, throttle)
                }
                None => {}
            }
            // A count can take the room that a segment needs, and must then go first.
            if !control && packet.len == bare && self.arrivals.news().is_none() {
                break;
            }
            self.arrivals.told();
            packet.finish(self.credits.send(), load.inbox.tell(load.window_bytes));
            self.acks_due = false;
            let local = rail.name(&packet.block, 0, packet.len).0;
            if packet.len > bare {
                self.data_flights = self.launched() + 1;
            }
            self.launch(Op::Send, Some(local), Flight::Packet { _buffer: packet.block });
        }
        self.post(rail)
    }

    /// Registered memory of `len` bytes, or else the reserve, which may be shorter.
    pub(super) fn buffer(&self, rail: &mut Rail<'_>, len: usize) -> Option<Block> {
        let reserve = || self.reserve.is_unique().then(|| self.reserve.clone());
        if len <= PACKET_BYTES {
            reserve().or_else(|| rail.spare(len))
        } else {
            rail.spare(FRAGMENT_BYTES).or_else(reserve)
        }
    }

    fn note_backlog(&mut self) {
        match &mut self.ring {
            Ring::Absent(signs) if *signs + 1 < PROMOTE_AFTER => *signs += 1,
            Ring::Absent(_) => {
                self.ring = Ring::Wanted;
                self.notes.push(Item::WantRing);
            }
            _ => {}
        }
    }

    fn fill(
        &mut self,
        packet: &mut Packet<Block>,
        outbox: &mut Outbox,
        rail: &mut Rail<'_>,
        throttle: &mut Throttle,
    ) {
        while packet.room() >= ITEM_BYTES
            && let Some(piece) = outbox.peek()
        {
            let sent = if piece.part.len <= EAGER_BYTES {
                let fits = Part::HEADER + piece.part.len <= packet.room();
                fits.then(|| inline(packet, &piece))
            } else {
                self.send_large(packet, (&piece, None), rail, throttle)
            };
            let Some(len) = sent else { break };
            outbox.advance(len);
        }
    }

    fn fill_with_stripes(
        &mut self,
        packet: &mut Packet<Block>,
        queue: &mut LaneQueue,
        rail: &mut Rail<'_>,
        throttle: &mut Throttle,
    ) {
        while packet.room() >= 2 * ITEM_BYTES
            && let Some((label, piece)) = queue.peek()
        {
            let before = packet.len;
            label.into_iter().for_each(|label| packet.push(Item::Stripe(label)));
            let sent = match piece {
                None => Some(0),
                Some(piece) if piece.part.len <= EAGER_BYTES => Some(inline(packet, &piece)),
                Some(piece) => {
                    self.send_large(packet, (&piece, Some(queue.ordinal())), rail, throttle)
                }
            };
            let Some(len) = sent else { return packet.len = before };
            queue.advance(len);
        }
    }

    /// Sends the start of a piece that no packet can hold, which may be of the lane's stripe with this ordinal.
    /// Returns how much, or `None` to wait.
    fn send_large(
        &mut self,
        packet: &mut Packet<Block>,
        (piece, ordinal): (&Piece<'_, Block>, Option<u64>),
        rail: &mut Rail<'_>,
        throttle: &mut Throttle,
    ) -> Option<usize> {
        let Piece { block, offset, mut part, mut whole } = *piece;
        let (exposed, caps) = (rail.expose(block), rail.capabilities());
        let (longest, readable) = (FRAGMENT_BYTES.min(caps.max_message_bytes), caps.remote_reads);
        if !readable && part.len > longest {
            (part.len, whole) = (longest, false);
        }
        // Part of a segment would be copied out of the ring, where a READ puts it in place.
        if exposed && part.len <= longest && (whole || ordinal.is_none() || !readable) {
            self.note_backlog();
            // A full ring means a slow reader. What the window allows must still reach it.
            if let Ring::Lent(ring, space) = &self.ring
                && let Some((at, _)) = space.room(part.len)
            {
                let op = Op::Write(ring.at(at));
                self.admit(throttle).then_some(())?;
                self.launch(
                    op,
                    Some(rail.name(block, offset, part.len).0),
                    Flight::Write { _source: block.clone() },
                );
                if let Ring::Lent(_, space) = &mut self.ring {
                    space.fill(at, part.len, part.end(), whole);
                    space.keep_until(ordinal.unwrap_or(0));
                }
                packet.push(Item::InRing(part, at));
                return Some(part.len);
            }
        }

        if !readable {
            return Some(inline(packet, piece));
        }
        let copies = || self.announced.iter().filter(|(_, copy)| copy.is_some()).count();
        if self.announced.len() == MAX_ANNOUNCED || !exposed && copies() == MAX_COPIES {
            return None;
        }
        let (from, copy) = if exposed {
            part.len = part.len.min(Part::MAX_BYTES);
            (rail.name(block, offset, part.len).1, None)
        } else if let Some(copy) = rail.spare(FRAGMENT_BYTES) {
            part.len = part.len.min(FRAGMENT_BYTES);
            copy.write_view(0, block.view(offset, part.len));
            (rail.name(&copy, 0, part.len).1, Some(copy))
        } else {
            return (copies() == 0).then(|| inline(packet, piece));
        };
        self.announced.push_back((ordinal.map_or(Until::Landed(part.end()), Until::Taken), copy));
        packet.push(Item::Fetch(part, to_wire(from)));
        Some(part.len)
    }

    /// Frees the copies that the peer has finished reading.
    #[inline]
    pub(crate) fn acknowledge(&mut self, landed: u64) {
        self.free_announced(Until::Landed(landed));
    }

    #[inline]
    pub(super) fn free_announced(&mut self, now: Until) {
        while self.announced.pop_front_if(|(until, _)| *until <= now).is_some() {}
    }
}

/// Puts as much of `piece` in the packet as fits, and returns how much that was.
fn inline(packet: &mut Packet<Block>, piece: &Piece<'_, Block>) -> usize {
    let len = piece.part.len.min(packet.room() - Part::HEADER);
    packet.push_inline(Part { len, ..piece.part }, piece.block, piece.offset);
    len
}
