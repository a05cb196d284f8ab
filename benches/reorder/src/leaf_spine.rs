//! A leaf-spine fabric, simulated packet by packet.
//!
//! Every link runs at 200 Gb/s. Switches queue at their outputs and drop nothing. A sender serves
//! its flows in turn, each within a fixed window. All times are in nanoseconds.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use slipring_reorder::{Config, Event, Flow, Scoreboard};

use crate::adapter::{Adapter, PACKET_NANOS, paper_cost};

pub(crate) const LEAVES: usize = 4;
pub(crate) const HOSTS_PER_LEAF: usize = 8;
pub(crate) const HOSTS: usize = LEAVES * HOSTS_PER_LEAF;
/// As many as a leaf has hosts, so the fabric is not oversubscribed.
pub(crate) const SPINES: usize = HOSTS_PER_LEAF;
const LINK_NANOS: u64 = 1000;
/// Acknowledgements cross four links, and wait in no queue.
const RETURN_NANOS: u64 = 4 * LINK_NANOS;
/// The power of two above the 204 packets of an idle round trip.
const WINDOW: u32 = 256;
const FLOWS_PER_HOST: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Routing {
    Hashed,
    Sprayed,
}

/// One flow of the workload.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub(crate) start: u64,
    pub(crate) source: usize,
    pub(crate) destination: usize,
    pub(crate) packets: u32,
    /// Where its hash falls.
    pub(crate) spine: usize,
}

struct Transfer {
    demand: Demand,
    board: Scoreboard,
    /// The receiver's handle, once the transfer has started.
    flow: Option<Flow>,
    issued: u32,
    transmitted: usize,
    /// It is among its sender's `turns`.
    queued: bool,
    ready: u32,
    finish: Option<u64>,
}

struct Host {
    turns: VecDeque<usize>,
    sending: bool,
    adapter: Adapter,
    /// The transfer of each of the adapter's flows.
    incoming: Vec<usize>,
    /// The gather deadline for which a `Tick` is scheduled.
    tick: Option<u64>,
}

/// Each belongs to a transfer, but `Send` and `Tick` belong to a host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Start,
    Send,
    Tick,
    /// A packet reaches the end of its link. Hop 0 is the sender's and hop 3 the receiver's.
    Arrive {
        hop: u8,
        spine: u8,
        number: u32,
    },
    Has(u32),
    HasAllBelow(u32),
    Lacks(u32),
}

struct Fabric {
    routing: Routing,
    now: u64,
    /// Time, order of scheduling, the transfer or host, and what happens to it.
    agenda: BinaryHeap<Reverse<(u64, u64, u32, Action)>>,
    scheduled: u64,
    transfers: Vec<Transfer>,
    hosts: Vec<Host>,
    /// When each switch port is next free, by the hop that leads to its switch.
    ports: [[u64; HOSTS]; 3],
}

const _: () = assert!(LEAVES * SPINES <= HOSTS, "a row of `ports` must hold every uplink");

impl Fabric {
    fn new(demands: &[Demand], routing: Routing) -> Self {
        let transfer = |&demand| Transfer {
            demand,
            board: Scoreboard::new(0, WINDOW),
            flow: None,
            issued: 0,
            transmitted: 0,
            queued: false,
            ready: 0,
            finish: None,
        };
        let host = |_| Host {
            turns: VecDeque::new(),
            sending: false,
            adapter: Adapter::new(&Config::new(FLOWS_PER_HOST, WINDOW), paper_cost),
            incoming: vec![0; FLOWS_PER_HOST],
            tick: None,
        };
        Self {
            routing,
            now: 0,
            agenda: BinaryHeap::new(),
            scheduled: 0,
            transfers: demands.iter().map(transfer).collect(),
            hosts: (0..HOSTS).map(host).collect(),
            ports: [[0; HOSTS]; 3],
        }
    }

    fn schedule(&mut self, time: u64, subject: usize, action: Action) {
        self.scheduled += 1;
        self.agenda.push(Reverse((time, self.scheduled, subject as u32, action)));
    }

    fn run(&mut self) {
        self.schedule(self.transfers[0].demand.start, 0, Action::Start);
        while let Some(Reverse((time, _, subject, action))) = self.agenda.pop() {
            self.now = time;
            let subject = subject as usize;
            match action {
                Action::Start => self.start(subject),
                Action::Send => self.send(subject),
                Action::Tick => {
                    self.hosts[subject].adapter.handle_time(time);
                    self.answer(subject);
                }
                Action::Arrive { hop, spine, number } => self.arrive(subject, hop, spine, number),
                Action::Has(number) => self.wake(subject).confirm(number),
                Action::HasAllBelow(number) => self.wake(subject).confirm_below(number),
                Action::Lacks(number) => self.wake(subject).lose(number),
            }
        }
    }

    fn start(&mut self, index: usize) {
        let host = &mut self.hosts[self.transfers[index].demand.destination];
        let flow = host.adapter.reorderer.open(0).expect("a host has room for its flows");
        host.incoming[flow.index()] = index;
        self.transfers[index].flow = Some(flow);
        self.wake(index);
        if let Some(next) = self.transfers.get(index + 1) {
            self.schedule(next.demand.start, index + 1, Action::Start);
        }
    }

    /// Gives a transfer a turn at its sender, and lends its scoreboard for the news that caused it.
    fn wake(&mut self, index: usize) -> &mut Scoreboard {
        let source = self.transfers[index].demand.source;
        if !std::mem::replace(&mut self.transfers[index].queued, true) {
            self.hosts[source].turns.push_back(index);
        }
        if !std::mem::replace(&mut self.hosts[source].sending, true) {
            self.schedule(self.now, source, Action::Send);
        }
        &mut self.transfers[index].board
    }

    /// Sends one packet of the next transfer that has one.
    fn send(&mut self, host: usize) {
        while let Some(index) = self.hosts[host].turns.pop_front() {
            let transfer = &mut self.transfers[index];
            let number = transfer.board.next_lost().or_else(|| {
                let more = transfer.issued < transfer.demand.packets;
                more.then(|| transfer.board.issue())?.inspect(|_| transfer.issued += 1)
            });
            let Some(number) = number else {
                transfer.queued = false;
                continue;
            };
            let turn = if self.routing == Routing::Sprayed { transfer.transmitted } else { 0 };
            let spine = ((transfer.demand.spine + turn) % SPINES) as u8;
            transfer.transmitted += 1;
            self.hosts[host].turns.push_back(index);
            let sent = self.now + PACKET_NANOS;
            self.schedule(sent + LINK_NANOS, index, Action::Arrive { hop: 0, spine, number });
            return self.schedule(sent, host, Action::Send);
        }
        self.hosts[host].sending = false;
    }

    fn arrive(&mut self, index: usize, hop: u8, spine: u8, number: u32) {
        let Transfer { demand: Demand { source, destination, .. }, flow, .. } =
            self.transfers[index];
        let port = match hop {
            0 => source / HOSTS_PER_LEAF * SPINES + usize::from(spine),
            1 => destination / HOSTS_PER_LEAF * SPINES + usize::from(spine),
            2 => destination,
            _ => {
                let flow = flow.expect("the transfer has started");
                self.hosts[destination].adapter.receive(flow, number, self.now);
                return self.answer(destination);
            }
        };
        let free_at = &mut self.ports[usize::from(hop)][port];
        *free_at = self.now.max(*free_at) + PACKET_NANOS;
        let arrival = *free_at + LINK_NANOS;
        self.schedule(arrival, index, Action::Arrive { hop: hop + 1, spine, number });
    }

    /// Tells the senders what a host's adapter has done, and sets its gather timer.
    fn answer(&mut self, host: usize) {
        let mut events = std::mem::take(&mut self.hosts[host].adapter.events);
        for (done, event) in events.drain(..) {
            let (flow, action) = match event {
                Event::Ready { flow, first, count } => {
                    self.deliver(host, flow, first..first + count, done);
                    (flow, Action::HasAllBelow(first + count))
                }
                Event::Held { flow, number } => (flow, Action::Has(number)),
                // Only refusals lose packets here, and each has its own NACK.
                Event::Refused { flow, number } => (flow, Action::Lacks(number)),
                Event::Nack { .. } => continue,
                _ => panic!("{event:?}, but nothing that arrived is sent again"),
            };
            self.schedule(done + RETURN_NANOS, self.hosts[host].incoming[flow.index()], action);
        }
        let Host { adapter, tick, .. } = &mut self.hosts[host];
        adapter.events = events;
        let earlier = std::mem::replace(tick, adapter.deadline());
        if let Some(deadline) = tick.filter(|&deadline| Some(deadline) != earlier) {
            self.schedule(deadline, host, Action::Tick);
        }
    }

    fn deliver(&mut self, host: usize, flow: Flow, numbers: std::ops::Range<u32>, done: u64) {
        let host = &mut self.hosts[host];
        let transfer = &mut self.transfers[host.incoming[flow.index()]];
        assert_eq!(numbers.start, transfer.ready);
        transfer.ready = numbers.end;
        if transfer.ready == transfer.demand.packets {
            transfer.finish = Some(done);
            host.adapter.reorderer.close(flow);
        }
    }
}

/// Runs the demands, which are in order of start. Returns how long each took until its last packet
/// was ready, and how many packets were transmitted in all.
pub(crate) fn run(demands: &[Demand], routing: Routing) -> (Vec<u64>, usize) {
    let mut fabric = Fabric::new(demands, routing);
    fabric.run();
    let time = |transfer: &Transfer| {
        transfer.finish.expect("every transfer completes") - transfer.demand.start
    };
    let transmitted = fabric.transfers.iter().map(|transfer| transfer.transmitted).sum();
    (fabric.transfers.iter().map(time).collect(), transmitted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demand(host: usize) -> Demand {
        Demand {
            start: 0,
            source: host,
            destination: HOSTS_PER_LEAF + host,
            packets: 5000,
            spine: 0,
        }
    }

    #[test]
    fn lone_flow_runs_at_line_rate() {
        let wire = (5000 + 3) * PACKET_NANOS + 4 * LINK_NANOS;
        for routing in [Routing::Hashed, Routing::Sprayed] {
            assert_eq!(run(&[demand(0)], routing), (vec![wire + 10], 5000));
        }
    }

    #[test]
    fn flows_whose_hashes_collide_take_twice_as_long() {
        let time = |routing| run(&[demand(0), demand(1)], routing).0[1] as f64;
        assert!((1.9..2.0).contains(&(time(Routing::Hashed) / time(Routing::Sprayed))));
    }
}
