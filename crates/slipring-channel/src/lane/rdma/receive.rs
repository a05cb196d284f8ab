//! Acting on packets, and fetching what they announce.

use slipring_fabric::{Op, Remote};

use super::{Fetch, Flight, MAX_ANNOUNCED, RING_BYTES, RdmaLane, Ring};
use crate::lane::Rail;
use crate::memory::{Block, Pool};
use crate::protocol::packet::{self, Item, PACKET_BYTES};
use crate::protocol::{Acks, FRAGMENT_BYTES, Inbox, Part, RingSpace, Throttle};
use crate::{Error, Result};

impl RdmaLane {
    /// Copies the packet in our own receive `token` to `packet`, and posts that receive again.
    pub(crate) fn collect(&mut self, token: u64, packet: &mut [u8], rail: &mut Rail) -> Result<()> {
        let Some(buffer) = self.receives.get(token as usize) else { return Ok(()) };
        buffer.view(0, packet.len()).copy_to(packet);
        Ok(rail.domain.post_receive(self.queue, rail.name(buffer, 0, PACKET_BYTES).0, token)?)
    }

    /// Acts on a packet, and returns its acknowledgements.
    pub(crate) fn receive(
        &mut self,
        packet: &[u8],
        inbox: &mut Inbox,
        rail: &mut Rail,
        pool: &mut Pool,
    ) -> Result<Acks> {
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
        rail.release((backing - self.credits.backing()) as usize);

        while !items.is_empty() {
            match Item::next(&mut items)? {
                Item::Inline(part, bytes) => inbox.copy(part, bytes, pool)?,
                Item::InRing(part, offset) => {
                    let ring = self
                        .own_ring
                        .as_ref()
                        .ok_or(Error::Protocol("it wrote to a ring that it was not lent"))?;
                    inbox.borrow(part, ring, offset, pool)?;
                }
                Item::Fetch(part, from) => self.plan_fetch(part, from, inbox, rail, pool)?,
                Item::Proof(_) => {}
                Item::WantRing => self.lend_ring(rail)?,
                Item::Ring(len, at) if matches!(self.ring, Ring::Wanted) => {
                    let usable = len >= PACKET_BYTES;
                    self.ring = if usable {
                        Ring::Lent(at, RingSpace::new(0, len & !63))
                    } else {
                        Ring::Refused
                    };
                }
                Item::Ring(..) => {
                    return Err(Error::Protocol("it lent a ring that was not asked for"));
                }
                Item::RingDone => self.own_ring = None,
            }
        }

        // What was just taken back always covers the least, so only a surplus can be refused.
        for _ in self.credits.backing()..self.credit_target(rail) {
            match rail.promise(1) {
                Ok(()) => self.credits.back(1),
                Err(error) if self.credits.backing() < super::Credits::LEAST => {
                    return Err(error.into());
                }
                Err(_) => break,
            }
        }
        Ok(header.acks)
    }

    fn lend_ring(&mut self, rail: &mut Rail) -> Result<()> {
        if self.own_ring.is_some() || self.notes.iter().any(|note| matches!(note, Item::Ring(..))) {
            return Err(Error::Protocol("it asked for a second ring"));
        }
        self.own_ring = rail.spare(RING_BYTES);
        self.notes.push(match &self.own_ring {
            Some(ring) => Item::Ring(RING_BYTES, rail.name(ring, 0, RING_BYTES).1),
            None => Item::Ring(0, Remote::default()),
        });
        Ok(())
    }

    fn plan_fetch(
        &mut self,
        part: Part,
        from: Remote,
        inbox: &mut Inbox,
        rail: &mut Rail,
        pool: &mut Pool,
    ) -> Result<()> {
        if self.fetches.len() == MAX_ANNOUNCED {
            return Err(Error::Protocol("it announced too much at once"));
        }
        if let Some(target) = inbox.place(part, true, pool, |len| rail.spare(len))? {
            let (Part { position, len, .. }, offset) = (target.part, target.offset);
            let (from, block) = (from.at(part.len - len), target.block.clone());
            self.fetches.push_back(Fetch { position, from, block, offset, len, started: 0 });
        }
        Ok(())
    }

    pub(super) fn start_reads(&mut self, rail: &mut Rail, throttle: &mut Throttle) {
        let longest = FRAGMENT_BYTES.min(rail.domain.capabilities().max_message_bytes);
        while self.has_bulk_slot()
            && let Some(index) = self.fetches.iter().position(|fetch| fetch.started < fetch.len)
        {
            let fetch = &self.fetches[index];
            let mut len = longest.min(fetch.len - fetch.started);
            let (local, copy) = if rail.owns(&fetch.block) {
                (rail.name(&fetch.block, fetch.offset + fetch.started, len).0, None)
            } else {
                let Some(copy) = self.buffer(rail, len) else { return };
                len = len.min(copy.len());
                (rail.name(&copy, 0, len).0, Some(copy))
            };
            if !self.admit(throttle) {
                return;
            }
            self.launch(
                Op::Read(fetch.from.at(fetch.started)),
                Some(local),
                Flight::Read(len, copy),
            );
            self.fetches[index].started += len;
        }
    }

    /// READs complete in order, so this one is the start of the oldest fetch.
    pub(super) fn finish_read(&mut self, len: usize, copy: Option<Block>, inbox: &mut Inbox) {
        let fetch = &mut self.fetches[0];
        if let Some(copy) = copy {
            fetch.block.write_view(fetch.offset, copy.view(0, len));
        }
        (fetch.position, fetch.from, fetch.offset) =
            (fetch.position + len as u64, fetch.from.at(len), fetch.offset + len);
        (fetch.len, fetch.started) = (fetch.len - len, fetch.started - len);
        self.fetches.pop_front_if(|fetch| fetch.len == 0);
        inbox.fetched_up_to(self.fetches.front().map(|fetch| fetch.position));
    }
}
