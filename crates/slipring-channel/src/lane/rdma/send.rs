//! Filling packets, and choosing each segment's way.

use slipring_fabric::Op;

use super::{Flight, MAX_ANNOUNCED, RdmaLane, Ring, SEND_DEPTH};
use crate::Result;
use crate::lane::Rail;
use crate::memory::Block;
use crate::protocol::packet::{EAGER_BYTES, ITEM_BYTES, Item, PACKET_BYTES, Packet};
use crate::protocol::{FRAGMENT_BYTES, Inbox, Outbox, Part, Piece, Throttle};

/// Signs of backlog after which a ring is asked for. One burst is not worth it.
const PROMOTE_AFTER: u32 = 4;
/// Copies that may wait for the peer to READ them.
const MAX_COPIES: usize = 16;

/// What a channel has for its lane.
#[derive(Debug)]
pub(crate) struct Load<'a> {
    /// Nothing, unless this lane is to carry data.
    pub(crate) outbox: Option<&'a mut Outbox>,
    pub(crate) inbox: &'a mut Inbox,
    pub(crate) window_bytes: usize,
    /// Acknowledgements must go even if nothing else does.
    pub(crate) acks_due: bool,
}

impl RdmaLane {
    /// Starts all the work that there is room and credit for.
    pub(crate) fn transmit(
        &mut self,
        mut load: Load<'_>,
        rail: &mut Rail,
        throttle: &mut Throttle,
    ) -> Result<()> {
        if self.withheld_proof.is_some() {
            return Ok(());
        }
        self.start_reads(rail, throttle);
        loop {
            let mut outbox = load.outbox.as_deref_mut().filter(|outbox| outbox.unsent_bytes() > 0);
            if outbox.is_some() && !self.credits.may_send_data() {
                self.note_backlog();
                outbox = None;
            }
            let control = load.acks_due || self.credits.must_return() || !self.notes.is_empty();
            let possible = self.credits.may_send_control() && self.flights.len() < SEND_DEPTH;
            let buffer = ((control || outbox.is_some()) && possible)
                .then(|| self.buffer(rail, PACKET_BYTES));
            let Some(mut packet) = buffer.flatten().map(Packet::new) else { break };

            for note in self.notes.drain(..) {
                if note == Item::RingDone {
                    self.credits.relinquish();
                }
                packet.push(note);
            }
            if let Some(outbox) = outbox {
                self.fill(&mut packet, outbox, rail, throttle);
            }
            if !control && !packet.has_items() {
                break;
            }
            packet.finish(self.credits.send(), load.inbox.tell(load.window_bytes));
            load.acks_due = false;
            let local = rail.name(&packet.block, 0, packet.len).0;
            self.launch(Op::Send, Some(local), Flight::Packet { _buffer: packet.block });
        }
        self.post(rail)
    }

    /// Registered memory of `len` bytes, or else the reserve, which may be shorter.
    pub(super) fn buffer(&self, rail: &mut Rail, len: usize) -> Option<Block> {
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
        packet: &mut Packet,
        outbox: &mut Outbox,
        rail: &mut Rail,
        throttle: &mut Throttle,
    ) {
        let acks = outbox.acks();
        if let Ring::Lent(_, space) = &mut self.ring {
            space.reclaim(acks);
        }
        while packet.room() >= ITEM_BYTES
            && let Some(piece) = outbox.peek()
        {
            let sent = if piece.part.len <= EAGER_BYTES {
                let fits = Part::HEADER + piece.part.len <= packet.room();
                fits.then(|| inline(packet, &piece))
            } else {
                self.send_large(packet, &piece, rail, throttle)
            };
            let Some(len) = sent else { break };
            outbox.advance(len);
        }
    }

    /// Sends the start of a piece that no packet can hold. Returns how much, or `None` to wait.
    fn send_large(
        &mut self,
        packet: &mut Packet,
        piece: &Piece<'_>,
        rail: &mut Rail,
        throttle: &mut Throttle,
    ) -> Option<usize> {
        let Piece { block, offset, mut part, whole } = *piece;
        let exposed = rail.expose(block);
        if exposed && part.len <= FRAGMENT_BYTES.min(rail.domain.capabilities().max_message_bytes) {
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
                }
                packet.push(Item::InRing(part, at));
                return Some(part.len);
            }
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
        self.announced.push_back((part.end(), copy));
        packet.push(Item::Fetch(part, from));
        Some(part.len)
    }

    /// Frees the copies that the peer has finished reading.
    #[inline]
    pub(crate) fn acknowledge(&mut self, landed: u64) {
        while self.announced.pop_front_if(|(end, _)| *end <= landed).is_some() {}
    }
}

/// Puts as much of `piece` in the packet as fits, and returns how much that was.
fn inline(packet: &mut Packet, piece: &Piece<'_>) -> usize {
    let len = piece.part.len.min(packet.room() - Part::HEADER);
    packet.push_inline(Part { len, ..piece.part }, piece.block, piece.offset);
    len
}
