//! A queue pair. Every SEND is a packet, which carries small segments and says where others are.
//!
//! - A small segment travels inside the packet.
//! - A large one is announced, and the receiver READs it in fragments.
//! - Under backlog the receiver lends a ring. The sender WRITEs segments there, and the packet behind
//!   them is the tail. So the lane needs no order among WRITEs, and nobody polls an idle ring.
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
use slipring_link::Prepared;

use super::adapter::{RECEIVE_DEPTH, SEND_DEPTH};
use super::ring_space::RingSpace;
use super::{Ending, LanePermit, Rail, RailId};
use crate::event::Throttle;
use crate::memory::Inbox;
use crate::memory::{Block, Need};
use crate::{Channel, Result};
use slipring_proto::Credits;
use slipring_proto::stripe::Arrivals;
use slipring_proto::wire::FRAGMENT_BYTES;
use slipring_proto::wire::packet::{self, Item, PACKET_BYTES, WHOLE_BYTES};

/// Parts that may be announced and not yet acknowledged.
const MAX_ANNOUNCED: usize = 256;
/// Send slots that READs and WRITEs leave for packets.
const PACKET_SLOTS: usize = 3;
const RING_BYTES: usize = 512 << 10;

/// A request in the send queue, with the memory that it uses.
#[derive(Debug)]
enum Flight {
    Probe,
    Packet {
        _buffer: Block,
    },
    Write {
        _source: Block,
    },
    /// Of this many bytes, into its fetch's block or into one that is then copied there.
    Read(usize, Option<Block>),
}

impl Flight {
    fn end(&self, throttle: &mut Throttle) {
        if matches!(self, Self::Write { .. } | Self::Read(..)) {
            throttle.release();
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
    Lent(Remote, Box<RingSpace>),
}

#[derive(Debug)]
pub(crate) struct RdmaLane {
    pub(crate) permit: LanePermit,
    pub(crate) route: String,
    channel: Channel,
    queue: QueueId,
    credits: Credits,
    /// None, with a shared receive queue.
    receives: Vec<Block>,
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

    /// Each announced part, and its copy if it needed one.
    announced: VecDeque<(Until, Option<Block>)>,
    ring: Ring,
    /// The last transmit left bytes waiting for room in that ring.
    ring_is_full: bool,
    fetches: VecDeque<Fetch>,
    /// How many have ended.
    fetched: u64,
    own_ring: Option<Block>,
    arrivals: Arrivals,
    /// How many of our stripes the peer has taken.
    taken: u64,
    /// Acknowledgements must go on it even if nothing else does, and even if they have gone on another.
    pub(crate) acks_due: bool,
    /// Something on its rail has failed, and it has not completed any work since.
    pub(crate) doubted: bool,
}

impl RdmaLane {
    /// Takes a connected queue pair, and posts its receives. `proofs` are ours and the peer's.
    pub(crate) fn new(
        channel: Channel,
        (permit, need): (LanePermit, Need),
        rail: &mut Rail<'_>,
        prepared: Prepared,
        proofs: [[u8; 16]; 2],
    ) -> Result<Self> {
        let (route, depths, reserve) =
            (prepared.route().to_owned(), rail.depths(), rail.packet_buffer(need)?);
        let receives =
            (0..depths.receive).map(|_| rail.packet_buffer(need)).collect::<Result<Vec<_>, _>>()?;
        let mut credits = Credits::default();
        rail.reserve_receives(Credits::LEAST as usize)?;
        let queue = rail
            .add_lane(prepared, channel)
            .inspect_err(|_| rail.release_receives(Credits::LEAST as usize))?;
        for (buffer, token) in receives.iter().zip(0..) {
            let local = rail.name(buffer, 0, PACKET_BYTES).0;
            rail.domain()
                .post_receive(queue, local, token)
                .inspect_err(|_| rail.close(queue, Credits::LEAST as usize, Ending::default()))?;
        }
        credits.back((depths.receive as u32).saturating_sub(Credits::LEAST));
        Ok(Self {
            permit,
            route,
            channel,
            queue,
            credits,
            receives,
            reserve,
            withheld_proof: Some(proofs[0]),
            expected_proof: Some(proofs[1]),
            notes: Vec::new(),
            flights: VecDeque::with_capacity(SEND_DEPTH),
            unposted: Vec::with_capacity(SEND_DEPTH),
            retired: 0,
            data_flights: 0,
            waiting_since: None,
            announced: VecDeque::new(),
            ring: Ring::Absent(0),
            ring_is_full: false,
            fetches: VecDeque::new(),
            fetched: 0,
            own_ring: None,
            arrivals: Arrivals::default(),
            taken: 0,
            acks_due: false,
            doubted: false,
        })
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
    pub(crate) fn may_speak(&self) -> bool {
        self.credits.may_send_control() && self.flights.len() < SEND_DEPTH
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
        self.own_ring.is_some()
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

    /// Whether a READ or WRITE may start. If so, it is counted.
    fn admit(&self, throttle: &mut Throttle) -> bool {
        self.has_bulk_slot() && throttle.admit(self.channel)
    }

    fn has_bulk_slot(&self) -> bool {
        self.flights.len() < SEND_DEPTH - PACKET_SLOTS
    }

    fn post(&mut self, rail: &mut Rail<'_>) -> Result<()> {
        let Some(last) = self.unposted.last_mut() else { return Ok(()) };
        last.signaled = true;
        let posted = rail.domain().post(self.queue, &self.unposted)?;
        self.unposted.drain(..posted);
        Ok(())
    }

    /// Handles the completion of the request with `token`, and so of all before it. There is an `inbox`
    /// unless the peer sends stripes.
    pub(crate) fn complete(
        &mut self,
        token: u64,
        mut inbox: Option<&mut Inbox>,
        throttle: &mut Throttle,
    ) {
        while self.retired <= token
            && let Some(flight) = self.flights.pop_front()
        {
            self.retired += 1;
            flight.end(throttle);
            if let Flight::Read(len, copy) = flight {
                self.finish_read(len, copy, inbox.as_deref_mut());
            }
        }
    }

    /// Has the peer's adapter answer a zero-length WRITE, unless other work will show that it is there.
    pub(crate) fn probe(&mut self) {
        if self.is_proven() && self.flights.is_empty() {
            self.launch(Op::Write(Remote::default()), None, Flight::Probe);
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
        match self.ring {
            Ring::Wanted => return,
            Ring::Lent(..) => self.notes.push(Item::RingDone),
            _ => {}
        }
        self.ring = Ring::Absent(0);
        self.announced.shrink_to(0);
        self.fetches.shrink_to(0);
        self.arrivals.shrink();
    }

    /// Ends the queue pair, and only then frees its memory.
    pub(crate) fn close(self, rail: &mut Rail<'_>, throttle: &mut Throttle, ending: Ending) {
        rail.close(self.queue, self.credits.backing() as usize, ending);
        self.flights.iter().for_each(|flight| flight.end(throttle));
    }

    /// How many receives the peer should have credits for.
    fn credit_target(&self, rail: &Rail<'_>) -> u32 {
        if rail.has_shared_receives() && self.own_ring.is_none() {
            Credits::LEAST
        } else {
            RECEIVE_DEPTH as u32
        }
    }
}

/// How much of `len` bytes the next READ or WRITE moves.
fn transfer_bytes(len: usize, adapter: &Capabilities) -> usize {
    let bytes = if len <= WHOLE_BYTES { len } else { FRAGMENT_BYTES };
    bytes.min(adapter.max_message_bytes)
}

fn to_wire(Remote { address, key }: Remote) -> packet::Remote {
    packet::Remote { address, key }
}

fn from_wire(packet::Remote { address, key }: packet::Remote) -> Remote {
    Remote { address, key }
}
