//! A queue pair. Every SEND is a packet, which carries small segments and says where others are.
//!
//! - A small segment travels inside the packet.
//! - A large one is announced, and the receiver READs it in fragments.
//! - Under backlog the receiver lends a ring. The sender WRITEs segments there, and the packet behind
//!   them is the tail. So the lane needs no order among WRITEs, and nobody polls an idle ring.
//! - On a long rail the sender asks for a larger ring, once the wire itself fills the one that it has.
//! - A stream is pushed: its chunks ask for the ring at once, and wait for room there instead of being announced.
//!
//! A stripe is a label, and then its bytes in any of those ways.
//!
//! Three things are counted apart: the peer's receives in [`Credits`], the send queue's slots in
//! `flights`, and completion space by the adapter's seats.
//!
//! A lane needs no memory but its receives and one reserve buffer. When the budget allows no more,
//! everything passes through that buffer, which only the lane's own completions hold up.

mod receive;
mod send;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub(crate) use receive::Sink;
pub(crate) use send::{Outgoing, Source};
use slipring_fabric::{Capabilities, Failure, Local, Op, QueueId, Remote, Work};

use super::ring_space::RingSpace;
use super::sizing::{LEAST_DEPTHS, Stopwatch};
use super::{Ending, LanePermit, NewQueuePair, Rail, RailId, Rails};
use crate::event::Throttle;
use crate::memory::Inbox;
use crate::memory::{Block, Need};
use crate::{Channel, Result};
use slipring_proto::stripe::Arrivals;
use slipring_proto::wire::FRAGMENT_BYTES;
use slipring_proto::wire::packet::{self, Item, PACKET_BYTES, WHOLE_BYTES};
use slipring_proto::{Credits, Share};

/// Parts that may be announced and not yet acknowledged.
const MAX_ANNOUNCED: usize = 256;
/// On iWARP a probe is a READ once the peer has been silent this long. Soft-iWARP can fail an empty READ on a busy queue pair.
const READ_PROBE_SILENCE: Duration = Duration::from_secs(2);
/// Send slots that READs and WRITEs leave for packets.
const PACKET_SLOTS: usize = 3;

/// A request in the send queue, with the memory that it uses.
#[derive(Debug)]
enum Flight {
    Probe,
    Packet {
        _buffer: Block,
    },
    Write {
        len: usize,
        share: Share,
        _source: Block,
    },
    /// Into its fetch's block, or into a `copy` that is then copied there.
    Read {
        len: usize,
        share: Share,
        copy: Option<Block>,
    },
}

impl Flight {
    fn end(&self, throttle: &mut Throttle) {
        if let Self::Write { share, .. } | Self::Read { share, .. } = self {
            throttle.release(*share);
        }
    }
}

/// An announced part, or what is left of it.
#[derive(Debug)]
struct Fetch {
    position: u64,
    from: Remote,
    block: Block,
    offset: usize,
    len: usize,
    /// How much of it has been asked for.
    started: usize,
}

/// What frees an announced part: the stream's having landed up to here, or so many stripes' having been taken.
/// Stripes come after all plain parts, and sort after them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Until {
    Landed(u64),
    Taken(u64),
}

/// The peer's ring, as its sender knows it.
#[derive(Debug)]
enum Ring {
    /// There have been this many signs of backlog.
    Absent(u32),
    Wanted,
    /// Until the lane has been idle.
    Refused,
    Lent(Box<BorrowedRing>),
}

#[derive(Debug)]
struct BorrowedRing {
    at: Remote,
    len: usize,
    space: RingSpace,
    growth: Growth,
}

/// What has come of asking for a larger ring.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Growth {
    NotAsked,
    Asked,
    Refused,
}

/// The rings that the peer may write to, or soon will.
#[derive(Debug, Default)]
struct OwnRings {
    current: Option<Block>,
    /// A larger one, which the peer writes to once it has finished with that.
    next: Option<Block>,
    /// One that the peer has asked for, until it is registered.
    unregistered: Option<Block>,
}

/// A part that the peer is to READ.
#[derive(Debug)]
struct Announced {
    until: Until,
    /// It is held here, since a READ can come for as long as the queue pair exists.
    _source: Block,
    is_copy: bool,
}

#[derive(Debug)]
pub(crate) struct RdmaLane {
    pub(crate) permit: LanePermit,
    pub(crate) route: String,
    channel: Channel,
    queue: QueueId,
    /// Its requests complete only once they have arrived. On iWARP that holds for READs alone.
    is_acknowledged: bool,
    /// When the peer's last packet came.
    pub(crate) heard_at: Option<Instant>,
    credits: Credits,
    /// In the order of their posting. There are none with a shared receive queue.
    receives: VecDeque<Block>,
    reserve: Block,

    /// What the peer's first packet must show, until it has.
    expected_proof: Option<[u8; 16]>,
    /// What ours will show, until the peer can receive it.
    withheld_proof: Option<[u8; 16]>,
    /// Items other than parts, for the next packet.
    notes: Vec<Item<'static>>,

    flights: VecDeque<Flight>,
    /// The last of the flights, which the provider has not yet taken.
    unposted: Vec<Work>,
    /// Flights that have completed.
    retired: u64,
    /// How many must have completed for the peer's adapter to have all data that was posted.
    data_flights: u64,
    /// A value of `retired`, and when it was first seen with work in flight.
    waiting_since: Option<(u64, Instant)>,
    stopwatch: Stopwatch,

    announced: VecDeque<Announced>,
    ring: Ring,
    /// The last transmit left bytes waiting for room in that ring.
    ring_is_full: bool,
    fetches: VecDeque<Fetch>,
    /// How many have ended.
    fetched: u64,
    own_rings: OwnRings,
    arrivals: Arrivals,
    /// How many of our stripes the peer has taken.
    taken: u64,
    /// Acknowledgements must go on it even if nothing else does, and even if they have gone on another.
    pub(crate) acks_due: bool,
    /// Something on its rail has failed, and it has not completed any work since.
    pub(crate) doubted: bool,
}

impl RdmaLane {
    /// The buffers for a new lane. There are none while they are being registered, and `channel` is then called back.
    pub(crate) fn buffers(
        channel: Channel,
        need: Need,
        rail: &mut Rail<'_>,
    ) -> Result<Option<Vec<Block>>> {
        let receives = if rail.has_shared_receives() {
            rail.missing_receives(Credits::LEAST as usize)
        } else {
            LEAST_DEPTHS.receive
        };
        Ok(rail.packet_buffers(receives + 1, need, channel)?)
    }

    /// Takes a connected queue pair and the [buffers](Self::buffers) that have just been given, and posts its receives. `proofs` are
    /// ours and the peer's.
    pub(crate) fn new(
        channel: Channel,
        (permit, mut buffers): (LanePermit, Vec<Block>),
        rail: &mut Rail<'_>,
        queue_pair: NewQueuePair,
        proofs: [[u8; 16]; 2],
    ) -> Result<Self> {
        let (route, reserve) =
            (queue_pair.route().to_owned(), buffers.pop().expect("one buffer is the reserve"));
        let mut lane = Self {
            queue: rail.add_lane(queue_pair, &permit, channel)?,
            permit,
            route,
            channel,
            is_acknowledged: rail.capabilities().acknowledged,
            heard_at: None,
            credits: Credits::default(),
            receives: VecDeque::new(),
            reserve,
            withheld_proof: Some(proofs[0]),
            expected_proof: Some(proofs[1]),
            notes: Vec::new(),
            flights: VecDeque::with_capacity(LEAST_DEPTHS.send),
            unposted: Vec::with_capacity(LEAST_DEPTHS.send),
            retired: 0,
            data_flights: 0,
            waiting_since: None,
            stopwatch: Stopwatch::default(),
            announced: VecDeque::new(),
            ring: Ring::Absent(0),
            ring_is_full: false,
            fetches: VecDeque::new(),
            fetched: 0,
            own_rings: OwnRings::default(),
            arrivals: Arrivals::default(),
            taken: 0,
            acks_due: false,
            doubted: false,
        };
        rail.promise_receives(Credits::LEAST as usize);
        match lane.post_first_receives(buffers, rail) {
            Ok(()) => Ok(lane),
            Err(error) => {
                lane.close(rail, Ending::default());
                Err(error.into())
            }
        }
    }

    fn post_first_receives(
        &mut self,
        buffers: Vec<Block>,
        rail: &mut Rail<'_>,
    ) -> slipring_fabric::Result<()> {
        if rail.has_shared_receives() {
            return buffers.into_iter().try_for_each(|buffer| rail.post_shared_receive(buffer));
        }
        self.credits.back(buffers.len() as u32 - Credits::LEAST);
        buffers.into_iter().try_for_each(|buffer| self.post_receive(buffer, rail))
    }

    fn post_receive(&mut self, buffer: Block, rail: &mut Rail<'_>) -> slipring_fabric::Result<()> {
        let local = rail.name(&buffer, 0, PACKET_BYTES).0;
        rail.domain().post_receive(self.queue, local, 0)?;
        self.receives.push_back(buffer);
        Ok(())
    }

    /// Lets packets go, now that the peer has posted its receives.
    pub(crate) fn start(&mut self) {
        self.notes.extend(self.withheld_proof.take().map(Item::Proof));
    }

    /// Whether a packet has gone each way, and the peer's has shown that it belongs to this channel.
    #[inline]
    pub(crate) fn is_proven(&self) -> bool {
        self.expected_proof.is_none() && self.retired > 0
    }

    pub(crate) fn is_at(&self, rail: RailId, queue: QueueId) -> bool {
        self.queue == queue && self.permit.rail == rail
    }

    /// A count that grows while what it sends arrives.
    pub(crate) fn events(&self) -> u64 {
        self.retired.wrapping_add(self.taken)
    }

    /// Whether a packet with no data could go now.
    pub(crate) fn may_speak(&self, rails: &Rails) -> bool {
        self.credits.may_send_control() && self.has_slots(1, rails.free_headroom(self.permit.rail))
    }

    /// Whether its send queue has room for `count` more requests, while its adapter has so much `headroom`.
    #[inline]
    fn has_slots(&self, count: usize, headroom: usize) -> bool {
        let used = self.flights.len() + count;
        used <= LEAST_DEPTHS.send
            || used <= self.permit.depths.send && self.unposted.len() + count <= headroom
    }

    /// Whether it is fetching a stripe.
    pub(crate) fn awaits_stripes(&self) -> bool {
        !self.fetches.is_empty() && !self.arrivals.is_empty()
    }

    pub(crate) fn untold_bytes(&self) -> u64 {
        self.arrivals.untold_bytes()
    }

    /// The number and length of the next stripe that has landed.
    pub(crate) fn next_stripe(&mut self) -> Option<(u32, usize)> {
        self.arrivals.take(self.fetched)
    }

    pub(crate) fn has_ring(&self) -> bool {
        matches!(self.ring, Ring::Lent(..))
    }

    /// Whether the peer may write to a ring of ours.
    pub(crate) fn lends_ring(&self) -> bool {
        self.own_rings.current.is_some()
    }

    /// Whether the stream's next bytes wait for room in the peer's ring, which a reader that has stopped never makes.
    pub(crate) fn waits_for_ring(&self) -> bool {
        self.ring_is_full
    }

    /// Whether work waits for the provider to take it.
    pub(crate) fn is_backlogged(&self) -> bool {
        !self.unposted.is_empty()
    }

    pub(crate) fn is_working(&self) -> bool {
        !self.flights.is_empty()
    }

    /// Whether all data that it has taken lies in the peer's memory, where it no longer needs this process.
    pub(crate) fn has_delivered(&self, adapter: &Capabilities) -> bool {
        let completed = self.retired >= self.data_flights && adapter.acknowledged;
        completed && self.announced.is_empty()
    }

    /// How many requests it has ever started.
    #[inline]
    pub(crate) fn launched(&self) -> u64 {
        self.retired + self.flights.len() as u64
    }

    fn launch(&mut self, op: Op, local: Option<Local>, flight: Flight) {
        let token = self.launched();
        // Slots come back in several steps, so that the queue never runs dry.
        self.unposted.push(Work { token, signaled: token % 4 == 3, ..Work::new(op, local) });
        self.flights.push_back(flight);
    }

    fn has_bulk_slot(&self, rail: &Rail<'_>) -> bool {
        self.has_slots(1 + PACKET_SLOTS, rail.free_headroom())
    }

    fn post(&mut self, rail: &mut Rail<'_>) -> Result<()> {
        let Some(last) = self.unposted.last_mut() else { return Ok(()) };
        last.signaled = true;
        if self.permit.depths.send > LEAST_DEPTHS.send
            && let Some(first) = self.unposted.iter().find(|work| work.signaled)
        {
            self.stopwatch.start(first.token, || rail.domain().now());
        }
        let posted = rail.domain().post(self.queue, &self.unposted)?;
        self.unposted.drain(..posted);
        Ok(())
    }

    /// Handles the completion of the request with `token`, and so of all before it. There is an `inbox`
    /// unless the peer sends stripes. Returns whether it has measured its rail's round trip.
    pub(crate) fn complete(
        &mut self,
        token: u64,
        mut inbox: Option<&mut Inbox>,
        rail: &mut Rail<'_>,
        throttle: &mut Throttle,
    ) -> bool {
        while self.retired <= token
            && let Some(flight) = self.flights.pop_front()
        {
            self.retired += 1;
            flight.end(throttle);
            if let Flight::Read { len, copy, .. } = flight {
                self.finish_read(len, copy, inbox.as_deref_mut());
            }
        }
        let time = self.stopwatch.stop(token, || rail.domain().now());
        time.map(|time| rail.note_round_trip(time)).is_some()
    }

    /// Has the peer's adapter answer an empty request, unless other work will show that it is there.
    pub(crate) fn probe(&mut self, now: Instant) {
        if self.is_proven() && self.flights.is_empty() {
            let is_silent = self.heard_at.is_none_or(|time| now >= time + READ_PROBE_SILENCE);
            let op = if is_silent && !self.is_acknowledged { Op::Read } else { Op::Write };
            self.launch(op(Remote::default()), None, Flight::Probe);
        }
    }

    /// Fails if work has gone for `patience` with neither a completion nor an error.
    pub(crate) fn check_progress(&mut self, now: Instant, patience: Duration) -> Result<()> {
        let since = self
            .waiting_since
            .filter(|since| since.0 == self.retired)
            .unwrap_or((self.retired, now));
        self.waiting_since = self.is_working().then_some(since);
        if self.is_working() && now >= since.1 + patience {
            return Err(slipring_fabric::Error::from(Failure::Unreachable).into());
        }
        Ok(())
    }

    /// Goes back to send and receive alone.
    pub(crate) fn shrink(&mut self) {
        match &self.ring {
            Ring::Wanted => return,
            Ring::Lent(ring) if ring.growth == Growth::Asked => return,
            Ring::Lent(..) => self.notes.push(Item::RingDone),
            _ => {}
        }
        self.ring = Ring::Absent(0);
        self.announced.shrink_to(0);
        self.fetches.shrink_to(0);
        self.arrivals.shrink();
    }

    /// Stops counting its work against the cap.
    pub(crate) fn leave(&self, throttle: &mut Throttle) {
        self.flights.iter().for_each(|flight| flight.end(throttle));
    }

    /// Has another thread end the queue pair. Its memory is freed only after that.
    pub(crate) fn close(self, rail: &mut Rail<'_>, ending: Ending) {
        rail.close(
            self.queue,
            ending,
            (self.credits.backing() as usize, self.reserve.clone()),
            self,
        );
    }

    /// How many receives the peer should have credits for. Bulk on a long rail takes more packets, in both directions.
    fn credit_target(&self, rail: &Rail<'_>) -> u32 {
        let has_bulk = || {
            self.lends_ring()
                || self.has_ring()
                || !self.fetches.is_empty()
                || !self.announced.is_empty()
        };
        match rail.has_shared_receives() {
            true if !self.lends_ring() => Credits::LEAST,
            false if rail.bandwidth_delay().is_long() && has_bulk() => {
                self.permit.depths.receive as u32
            }
            _ => LEAST_DEPTHS.receive as u32,
        }
    }
}

/// How much of `len` bytes the next READ or WRITE moves, if that may take so many `fragments`.
fn transfer_bytes(len: usize, fragments: usize, adapter: &Capabilities) -> usize {
    let bytes = if len <= fragments * WHOLE_BYTES { len } else { fragments * FRAGMENT_BYTES };
    bytes.min(adapter.max_message_bytes)
}

fn to_wire(Remote { address, key }: Remote) -> packet::Remote {
    packet::Remote { address, key }
}

fn from_wire(packet::Remote { address, key }: packet::Remote) -> Remote {
    Remote { address, key }
}
