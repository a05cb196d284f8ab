//! Acting on packets, and fetching what they announce.

use slipring_fabric::{Op, Remote};
use slipring_proto as proto;
use slipring_ring_core::Shape;

use super::{
    BorrowedRing, Fetch, Flight, Growth, MAX_ANNOUNCED, RdmaLane, Ring, Until, from_wire, to_wire,
    transfer_bytes,
};
use crate::event::Throttle;
use crate::lane::ring_space::{RingSpace, SLOT_BYTES};
use crate::lane::sizing::FIRST_RING_BYTES;
use crate::lane::{Rail, Registration};
use crate::memory::{Block, Cache, Need};
use crate::memory::{Inbox, Reassembler};
use crate::{Error, Result};
use slipring_proto::stream::Target;
use slipring_proto::wire::packet::{self, Item, PACKET_BYTES};
use slipring_proto::wire::{Acks, Label, Part};

const NO_RING: Item<'static> = Item::Ring(0, packet::Remote { address: 0, key: 0 });
const UNWANTED_RING: Error = Error::Protocol("it lent a ring that was not asked for");

/// Where a channel's incoming bytes go.
#[derive(Debug)]
pub(crate) struct Sink<'a> {
    pub(crate) inbox: &'a mut Inbox,
    /// Absent until the peer's first stripe.
    pub(crate) reassembler: &'a mut Option<Box<Reassembler>>,
    pub(crate) pool: &'a mut Cache,
    /// The lane is on the first path, the only one that may carry parts with no label.
    pub(crate) is_first: bool,
}

impl Sink<'_> {
    /// Whether to take a part that has no label. After a stripe, it comes from a lane that the peer has given up.
    #[inline]
    fn takes_plain(&self) -> proto::Result<bool> {
        self.is_first
            .then_some(self.reassembler.is_none())
            .ok_or(proto::Error::Protocol("it sent a part outside any stripe"))
    }

    fn announce(&mut self, label: Label) -> proto::Result<()> {
        let reassembler = self.reassembler.get_or_insert_with(|| {
            self.inbox.rewind();
            Box::default()
        });
        reassembler.announce(label, self.inbox)
    }

    /// Finds the place for what is new in a part.
    #[inline]
    fn place(
        &mut self,
        (part, label): (Part, Option<Label>),
        fetched: bool,
        preferred: impl FnOnce(usize) -> Option<Block>,
    ) -> proto::Result<Option<Target<'_, Block>>> {
        if label.is_none() && self.takes_plain()? {
            return self.inbox.place(part, fetched, self.pool, preferred);
        }
        let Some((label, reassembler)) = label.zip(self.reassembler.as_mut()) else {
            return Ok(None);
        };
        reassembler.place(label, (fetched, self.inbox.landed()), self.pool, preferred)
    }

    fn borrow(
        &mut self,
        (part, label): (Part, Option<Label>),
        ring: &Block,
        offset: usize,
    ) -> proto::Result<()> {
        if label.is_none() && self.takes_plain()? {
            return self.inbox.borrow(part, ring, offset, self.pool);
        }
        let Some((label, reassembler)) = label.zip(self.reassembler.as_mut()) else {
            return Ok(());
        };
        reassembler.borrow(label, (ring, offset), self.inbox.landed(), self.pool)
    }
}

impl RdmaLane {
    /// Copies the packet in our oldest receive to `packet`, and posts that again unless it has more than it needs.
    pub(crate) fn collect(&mut self, packet: &mut [u8], rail: &mut Rail<'_>) -> Result<()> {
        let Some(buffer) = self.receives.pop_front() else { return Ok(()) };
        buffer.view(0, packet.len()).copy_to(packet);
        if self.receives.len() < self.credit_target(rail) as usize {
            self.post_receive(buffer, rail)?;
        }
        Ok(())
    }

    /// Acts on a packet. Returns its acknowledgements, and its count of our stripes if it has one.
    pub(crate) fn receive(
        &mut self,
        packet: &[u8],
        mut sink: Sink<'_>,
        rail: &mut Rail<'_>,
    ) -> Result<(Acks, Option<u64>)> {
        if let Some(token) = self.expected_proof {
            let first = packet::open(packet).and_then(|(_, mut items)| Item::next(&mut items));
            if first.ok() != Some(Item::Proof(token)) {
                let why = "the queue pair did not prove that it belongs to this channel";
                return Err(slipring_fabric::Error::Unavailable(why.into()).into());
            }
            self.expected_proof = None;
            self.start();
        }
        let (header, mut items) = packet::open(packet)?;
        let backing = self.credits.backing();
        self.credits.receive(header.number.get(), header.grant.get())?;
        rail.release_receives((backing - self.credits.backing()) as usize);

        let mut taken = None;
        while !items.is_empty() {
            match Item::next(&mut items)? {
                Item::Inline(part, bytes) => {
                    if let Some(new) =
                        sink.place((part, self.arrivals.label(part)?), false, |_| None)?
                    {
                        new.block.write(new.offset, &bytes[part.len - new.part.len..]);
                    }
                }
                Item::InRing(part, offset) => {
                    let ring = self
                        .own_rings
                        .current
                        .as_ref()
                        .ok_or(Error::Protocol("it wrote to a ring that it was not lent"))?;
                    sink.borrow((part, self.arrivals.label(part)?), ring, offset)?;
                }
                Item::Fetch(part, from) => {
                    self.plan_fetch(part, from_wire(from), &mut sink, rail)?
                }
                Item::Stripe(label) => {
                    sink.announce(label)?;
                    self.arrivals.begin(label, self.planned())?;
                }
                Item::Taken(count) => {
                    self.free_announced(Until::Taken(count));
                    (self.taken, taken) = (count, Some(count));
                }
                Item::Proof(_) => {}
                Item::WantRing(len) => self.lend_ring(len, rail)?,
                Item::Ring(len, at) => self.borrow_ring(len, from_wire(at))?,
                Item::RingDone => self.own_rings.current = self.own_rings.next.take(),
            }
        }

        // What was just taken back always covers the least, so only a surplus can be refused.
        while self.credits.backing() < self.credit_target(rail) && self.back_credit(rail) {
            self.credits.back(1);
        }
        if self.credits.backing() < proto::Credits::LEAST {
            return Err(slipring_fabric::Error::Unavailable(
                "the shared receive queue has run dry".into(),
            )
            .into());
        }
        Ok((header.acks, taken))
    }

    /// Sees to it that a receive is posted for one more credit. Returns whether there is.
    fn back_credit(&mut self, rail: &mut Rail<'_>) -> bool {
        if !rail.has_shared_receives() {
            return self.receives.len() > self.credits.backing() as usize
                || self
                    .spare(rail, PACKET_BYTES)
                    .is_some_and(|buffer| self.post_receive(buffer, rail).is_ok());
        }
        while rail.missing_receives(1) > 0 {
            if self
                .spare(rail, PACKET_BYTES)
                .is_none_or(|buffer| rail.post_shared_receive(buffer).is_err())
            {
                return false;
            }
        }
        rail.promise_receives(1);
        true
    }

    /// Takes the peer's answer to our wish for a ring.
    fn borrow_ring(&mut self, len: usize, at: Remote) -> Result<()> {
        match &mut self.ring {
            Ring::Wanted if len < PACKET_BYTES => self.ring = Ring::Refused,
            Ring::Lent(ring) if ring.growth == Growth::Asked && len <= ring.len => {
                ring.growth = Growth::Refused
            }
            Ring::Lent(ring) if ring.growth != Growth::Asked => return Err(UNWANTED_RING),
            Ring::Absent(_) | Ring::Refused => return Err(UNWANTED_RING),
            Ring::Wanted | Ring::Lent(_) => {
                if self.has_ring() {
                    self.notes.push(Item::RingDone);
                }
                let space = RingSpace::new(0, Shape::new((len / SLOT_BYTES) as u64));
                self.ring =
                    Ring::Lent(Box::new(BorrowedRing { at, len, space, growth: Growth::NotAsked }));
            }
        }
        Ok(())
    }

    /// Begins to answer the peer's wish for a ring of `len` bytes.
    fn lend_ring(&mut self, len: usize, rail: &mut Rail<'_>) -> Result<()> {
        let rings = &mut self.own_rings;
        if rings.next.is_some()
            || rings.unregistered.is_some()
            || self.notes.iter().any(|note| matches!(note, Item::Ring(..)))
        {
            return Err(Error::Protocol("it asked for a second ring"));
        }
        // A peer cannot make us pin more than our own measure of the rail could call for.
        let len = len
            .next_power_of_two()
            .clamp(FIRST_RING_BYTES, rail.bandwidth_delay().ring_bytes(true));
        rings.unregistered = match &rings.current {
            None => rail.allocate(FIRST_RING_BYTES, Need::Speed),
            Some(ring) if len > ring.len() => rail.allocate(len, Need::Spare),
            Some(_) => None,
        };
        if rings.unregistered.is_none() {
            self.notes.push(NO_RING);
        }
        Ok(())
    }

    /// Lends the ring that the peer has asked for, once that is registered.
    pub(super) fn offer_ring(&mut self, rail: &mut Rail<'_>) {
        let rings = &mut self.own_rings;
        let Some(ring) = rings.unregistered.take() else { return };
        match rail.register_writable(&ring, self.channel) {
            Registration::Done(()) => {
                self.notes.push(Item::Ring(ring.len(), to_wire(rail.name(&ring, 0, ring.len()).1)));
                *if rings.current.is_some() { &mut rings.next } else { &mut rings.current } =
                    Some(ring);
            }
            Registration::Pending => rings.unregistered = Some(ring),
            Registration::Refused(_) => self.notes.push(NO_RING),
        }
    }

    /// How many fetches it has ever had.
    fn planned(&self) -> u64 {
        self.fetched + self.fetches.len() as u64
    }

    fn plan_fetch(
        &mut self,
        part: Part,
        from: Remote,
        sink: &mut Sink<'_>,
        rail: &mut Rail<'_>,
    ) -> Result<()> {
        if self.fetches.len() == MAX_ANNOUNCED {
            return Err(Error::Protocol("it announced too much at once"));
        }
        let label = self.arrivals.label(part)?;
        if let Some(target) =
            sink.place((part, label), true, |len| rail.allocate(len, Need::Speed))?
        {
            let (Part { position, len, .. }, offset) = (target.part, target.offset);
            let (from, block) = (from.at(part.len - len), target.block.clone());
            self.fetches.push_back(Fetch { position, from, block, offset, len, started: 0 });
            self.arrivals.await_fetches(self.planned());
        }
        Ok(())
    }

    pub(super) fn start_reads(&mut self, rail: &mut Rail<'_>, throttle: &mut Throttle) {
        while self.has_bulk_slot(rail)
            && let Some(index) = self.fetches.iter().position(|fetch| fetch.started < fetch.len)
        {
            let fetch = &self.fetches[index];
            let mut len = transfer_bytes(
                fetch.len - fetch.started,
                rail.bandwidth_delay().read_fragments(),
                rail.capabilities(),
            );
            let (local, copy) = match rail.register_writable(&fetch.block, self.channel) {
                Registration::Done(()) => {
                    (rail.name(&fetch.block, fetch.offset + fetch.started, len).0, None)
                }
                Registration::Pending => return,
                Registration::Refused(_) => {
                    let Some(copy) = self.buffer(rail, len) else { return };
                    len = len.min(copy.len());
                    (rail.name(&copy, 0, len).0, Some(copy))
                }
            };
            let Some(share) = throttle.admit(self.channel, len, rail.bandwidth_delay().bytes())
            else {
                return;
            };
            self.launch(
                Op::Read(fetch.from.at(fetch.started)),
                Some(local),
                Flight::Read { len, share, copy },
            );
            self.fetches[index].started += len;
        }
    }

    /// READs complete in order, so this one is the start of the oldest fetch.
    pub(super) fn finish_read(
        &mut self,
        len: usize,
        copy: Option<Block>,
        inbox: Option<&mut Inbox>,
    ) {
        let fetch = &mut self.fetches[0];
        if let Some(copy) = copy {
            fetch.block.write_view(fetch.offset, copy.view(0, len));
        }
        (fetch.position, fetch.from, fetch.offset) =
            (fetch.position + len as u64, fetch.from.at(len), fetch.offset + len);
        (fetch.len, fetch.started) = (fetch.len - len, fetch.started - len);
        self.fetched += u64::from(self.fetches.pop_front_if(|fetch| fetch.len == 0).is_some());
        if let Some(inbox) = inbox {
            inbox.fetched_up_to(self.fetches.front().map(|fetch| fetch.position));
        }
    }
}
