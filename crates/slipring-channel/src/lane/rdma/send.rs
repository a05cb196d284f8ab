//! Filling packets, and choosing each segment's way.

use slipring_fabric::Op;

use super::{
    Announced, Flight, Growth, MAX_ANNOUNCED, RdmaLane, Ring, Until, to_wire, transfer_bytes,
};
use crate::Result;
use crate::event::Throttle;
use crate::lane::ring_space::Release;
use crate::lane::sizing::FIRST_RING_BYTES;
use crate::lane::{Rail, Registration};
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
    /// The channel carries a stream of bytes, which is pushed.
    pub(crate) is_stream: bool,
}

/// What a piece is part of, which decides what it does when the ring has no room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Traffic {
    /// It waits for the ring.
    Stream,
    /// It is announced.
    Messages,
    /// The lane's stripe with this `ordinal`. It is announced too, since what fills the ring may be waiting for it. But a stream's
    /// stripe `waits` for room if no stripe already sent depends on it, and the rail is too long for short READs.
    Stripe { ordinal: u64, waits: bool },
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
        self.offer_ring(rail);
        self.start_reads(rail, throttle);
        self.ring_is_full = false;
        let traffic = if load.is_stream { Traffic::Stream } else { Traffic::Messages };
        if let Ring::Lent(ring) = &mut self.ring {
            ring.space.reclaim(load.acks, self.taken);
        }
        loop {
            let mut source = load.source.as_mut().filter(|source| source.has_unsent());
            if source.is_some() && !self.credits.may_send_data() {
                self.note_backlog();
                source = None;
            }
            let control = self.acks_due || self.credits.must_return() || !self.notes.is_empty();
            let may_speak =
                self.credits.may_send_control() && self.has_slots(1, rail.free_headroom());
            let buffer = ((control || source.is_some()) && may_speak)
                .then(|| self.buffer(rail, PACKET_BYTES));
            let Some(mut packet) = buffer.flatten().map(Packet::new) else { break };

            for note in self.notes.drain(..) {
                if note == Item::RingDone && !matches!(self.ring, Ring::Lent(_)) {
                    self.credits.relinquish();
                }
                packet.push(note);
            }
            self.arrivals.news().into_iter().for_each(|count| packet.push(Item::Taken(count)));
            let bare = packet.len;
            match source {
                Some(Source::Stream(outbox)) => {
                    self.fill(&mut packet, (outbox, traffic), rail, throttle)
                }
                Some(Source::Stripes(queue)) => {
                    self.fill_with_stripes(&mut packet, (queue, load.is_stream), rail, throttle)
                }
                None => {}
            }
            // No empty packet is sent. But a count of stripes that has left too little room for a segment goes alone.
            if !control && packet.len == bare && self.arrivals.news().is_none() {
                if self.notes.is_empty() {
                    break;
                }
                // The segment has asked for a ring, and that request needs a packet.
                continue;
            }
            self.arrivals.told();
            packet.finish(self.credits.send(), load.inbox.take_acks(load.window_bytes));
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
            reserve().or_else(|| self.spare(rail, len))
        } else {
            self.spare(rail, FRAGMENT_BYTES).or_else(reserve)
        }
    }

    /// Memory of `len` bytes that is registered now.
    pub(super) fn spare(&self, rail: &mut Rail<'_>, len: usize) -> Option<Block> {
        match rail.spare(len, self.channel) {
            Registration::Done(block) => Some(block),
            Registration::Pending | Registration::Refused(_) => None,
        }
    }

    fn note_backlog(&mut self) {
        match &mut self.ring {
            Ring::Absent(signs) if *signs + 1 < PROMOTE_AFTER => *signs += 1,
            _ => self.ask_for_ring(),
        }
    }

    fn ask_for_ring(&mut self) {
        if matches!(self.ring, Ring::Absent(_)) {
            self.ring = Ring::Wanted;
            self.notes.push(Item::WantRing(FIRST_RING_BYTES));
        }
    }

    /// Asks for a larger ring in place of one that is full, if the wire fills it and not a slow reader.
    fn ask_for_larger_ring(&mut self, traffic: Traffic, rail: &Rail<'_>) {
        // Stripes also wait there for those of other rails.
        let wanted = rail.bandwidth_delay().ring_bytes(matches!(traffic, Traffic::Stripe { .. }));
        let Ring::Lent(ring) = &mut self.ring else { return };
        let written =
            |flight: &Flight| if let Flight::Write { len, .. } = flight { *len } else { 0 };
        if ring.growth == Growth::NotAsked
            && ring.len < wanted
            && self.flights.iter().map(written).sum::<usize>() >= ring.len / 4
        {
            ring.growth = Growth::Asked;
            self.notes.push(Item::WantRing(wanted));
        }
    }

    fn fill(
        &mut self,
        packet: &mut Packet<Block>,
        (outbox, traffic): (&mut Outbox, Traffic),
        rail: &mut Rail<'_>,
        throttle: &mut Throttle,
    ) {
        let mut burst = rail.bandwidth_delay().burst_bytes();
        while packet.room() >= ITEM_BYTES
            && burst > 0
            && let Some(piece) = outbox.peek()
        {
            let sent = if piece.part.len <= EAGER_BYTES {
                let fits = Part::HEADER + piece.part.len <= packet.room();
                fits.then(|| inline(packet, &piece))
            } else {
                self.send_large(packet, (&piece, traffic), rail, throttle)
            };
            let Some(len) = sent else { break };
            outbox.advance(len);
            burst = burst.saturating_sub(len);
        }
    }

    fn fill_with_stripes(
        &mut self,
        packet: &mut Packet<Block>,
        (queue, is_stream): (&mut LaneQueue, bool),
        rail: &mut Rail<'_>,
        throttle: &mut Throttle,
    ) {
        let mut burst = rail.bandwidth_delay().burst_bytes();
        while packet.room() >= 2 * ITEM_BYTES
            && burst > 0
            && let Some((label, piece)) = queue.peek()
        {
            let waits =
                is_stream && queue.is_in_order() && rail.bandwidth_delay().read_fragments() > 1;
            let before = packet.len;
            label.into_iter().for_each(|label| packet.push(Item::Stripe(label)));
            let sent = match piece {
                None => Some(0),
                Some(piece) if piece.part.len <= EAGER_BYTES => Some(inline(packet, &piece)),
                Some(piece) => self.send_large(
                    packet,
                    (&piece, Traffic::Stripe { ordinal: queue.ordinal(), waits }),
                    rail,
                    throttle,
                ),
            };
            let Some(len) = sent else { return packet.len = before };
            queue.advance(len);
            burst = burst.saturating_sub(len);
        }
    }

    /// Sends the start of a piece that no packet can hold. Returns how much, or `None` to wait.
    fn send_large(
        &mut self,
        packet: &mut Packet<Block>,
        (piece, traffic): (&Piece<'_, Block>, Traffic),
        rail: &mut Rail<'_>,
        throttle: &mut Throttle,
    ) -> Option<usize> {
        let Piece { block, offset, mut part, mut whole } = *piece;
        let ordinal =
            if let Traffic::Stripe { ordinal, .. } = traffic { Some(ordinal) } else { None };
        let exposed = match rail.register_readable(block, self.channel) {
            Registration::Done(()) => true,
            Registration::Pending => return None,
            Registration::Refused(_) => false,
        };
        let adapter = rail.capabilities();
        let (longest, readable) = (transfer_bytes(part.len, 1, adapter), adapter.remote_reads);
        if !readable && part.len > longest {
            (part.len, whole) = (longest, false);
        }
        // Part of a segment would be copied out of the ring, where a READ puts it in place.
        if exposed && part.len <= longest && (whole || ordinal.is_none() || !readable) {
            let pushed = matches!(traffic, Traffic::Stream | Traffic::Stripe { waits: true, .. });
            if pushed {
                self.ask_for_ring()
            } else {
                self.note_backlog()
            }
            let may_start = self.has_bulk_slot(rail);
            match &mut self.ring {
                Ring::Wanted if pushed => return None,
                Ring::Lent(ring) => {
                    let space = &mut ring.space;
                    if let Some((at, _)) = space.room(part.len) {
                        let share = may_start.then(|| {
                            throttle.admit(self.channel, part.len, rail.bandwidth_delay().bytes())
                        })??;
                        let (position, stripes) = (part.end(), ordinal.unwrap_or(0));
                        space.commit(at, part.len);
                        space.keep_until(Release { position, in_place: whole, stripes });
                        // The packet behind the WRITE is the tail.
                        space.flush();
                        packet.push(Item::InRing(part, at));
                        let (op, source) =
                            (Op::Write(ring.at.at(at)), rail.name(block, offset, part.len).0);
                        self.launch(
                            op,
                            Some(source),
                            Flight::Write { len: part.len, share, _source: block.clone() },
                        );
                        return Some(part.len);
                    }
                    let will_have_room = space.can_hold(part.len);
                    self.ask_for_larger_ring(traffic, rail);
                    if pushed && will_have_room {
                        self.ring_is_full = true;
                        return None;
                    }
                }
                _ => {}
            }
        }

        if !readable {
            return Some(inline(packet, piece));
        }
        let copies = || self.announced.iter().filter(|announced| announced.is_copy).count();
        if self.announced.len() == MAX_ANNOUNCED || !exposed && copies() == MAX_COPIES {
            return None;
        }
        let (from, source) = if exposed {
            part.len = part.len.min(Part::MAX_BYTES);
            (rail.name(block, offset, part.len).1, block.clone())
        } else if let Some(copy) = self.spare(rail, FRAGMENT_BYTES) {
            part.len = part.len.min(FRAGMENT_BYTES);
            copy.write_view(0, block.view(offset, part.len));
            (rail.name(&copy, 0, part.len).1, copy)
        } else {
            return (copies() == 0).then(|| inline(packet, piece));
        };
        let until = ordinal.map_or(Until::Landed(part.end()), Until::Taken);
        self.announced.push_back(Announced { until, _source: source, is_copy: !exposed });
        packet.push(Item::Fetch(part, to_wire(from)));
        Some(part.len)
    }

    /// Frees the parts that the peer has finished reading.
    #[inline]
    pub(crate) fn acknowledge(&mut self, landed: u64) {
        self.free_announced(Until::Landed(landed));
    }

    #[inline]
    pub(super) fn free_announced(&mut self, now: Until) {
        while self.announced.pop_front_if(|announced| announced.until <= now).is_some() {}
    }
}

/// Puts as much of `piece` in the packet as fits, and returns how much that was.
fn inline(packet: &mut Packet<Block>, piece: &Piece<'_, Block>) -> usize {
    let len = piece.part.len.min(packet.room() - Part::HEADER);
    packet.push_inline(Part { len, ..piece.part }, piece.block, piece.offset);
    len
}
