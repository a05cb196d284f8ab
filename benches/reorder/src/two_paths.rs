//! Five connections share a link's rate, and each alternates between a fast and a slow path.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use slipring_reorder::{Config, Event};

use crate::adapter::{Adapter, Cost, PACKET_NANOS, ideal_cost, paper_cost};
use crate::table;
use slipring_plot::{Mark, Panel, Series};

const CONNECTIONS: usize = 5;
/// The paper's bandwidth-delay product.
const BDP_PACKETS: u32 = 512;
const RATIOS: [u64; 6] = [1, 2, 4, 8, 16, 32];
/// The time in which packets are counted. The first millisecond fills the paths.
const MEASURED: Range<u64> = 1_000_000..11_000_000;
/// Each design, with the share that the paper reports at a ratio of 32.
const DESIGNS: [(&str, Option<f64>); 5] = [
    ("LEFT", Some(94.0)),
    ("Without gathering", Some(50.5)),
    ("Pool alone (MELO+)", Some(33.0)),
    ("Ideal", None),
    ("Go-back-N", None),
];

/// The paper leaves the fast path's RTT open. These are two readings, in nanoseconds.
const READINGS: [(&str, u64); 2] = [
    // At a ratio of 32, the slow path's RTT is one bandwidth-delay product.
    ("A: one BDP shared by the five", BDP_PACKETS as u64 * PACKET_NANOS / 32),
    // At a ratio of 32, a connection's newest number lands on the last bit of a cache. The one-way
    // delays then differ by 31 halves of the base RTT.
    (
        "B: half a BDP for each",
        (BDP_PACKETS as u64 / 2 - 1) * CONNECTIONS as u64 * PACKET_NANOS * 2 / 31,
    ),
];

/// When a packet leaves, whose it is, and how long its path takes one way.
#[derive(Clone, Copy)]
struct Slot {
    sent: u64,
    connection: usize,
    delay: u64,
}

/// The link's slots at line rate. In each round every connection sends once, in a random order.
fn slots(base_rtt: u64, ratio: u64, seed: u64) -> Vec<Slot> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut order: [usize; CONNECTIONS] = std::array::from_fn(|connection| connection);
    let mut slots = Vec::new();
    for round in 0..MEASURED.end as usize / PACKET_NANOS as usize / CONNECTIONS {
        random.shuffle(&mut order);
        for connection in order {
            let rtt = if (round + connection) % 2 == 0 { base_rtt } else { base_rtt * ratio };
            slots.push(Slot {
                sent: slots.len() as u64 * PACKET_NANOS,
                connection,
                delay: rtt / 2,
            });
        }
    }
    slots
}

fn percent_of_line_rate(packets: u64) -> f64 {
    100.0 * (packets * PACKET_NANOS) as f64 / (MEASURED.end - MEASURED.start) as f64
}

struct Outcome {
    percent: f64,
    nanos_per_packet: f64,
}

/// Offers the slots to an adapter, and checks that every packet becomes ready once and in order.
fn reorder(slots: &[Slot], config: &Config, cost: Cost) -> Outcome {
    let mut adapter = Adapter::new(config, cost);
    let flows = [(); CONNECTIONS].map(|()| adapter.reorderer.open(0).expect("a flow is free"));
    // A connection sends once a round, so a packet's round is its number.
    let mut arrivals = Vec::from_iter(slots.iter().enumerate());
    arrivals.sort_by_key(|(_, slot)| slot.sent + slot.delay);
    for (index, slot) in arrivals {
        let number = (index / CONNECTIONS) as u32;
        adapter.receive(flows[slot.connection], number, slot.sent + slot.delay);
    }
    adapter.handle_time(u64::MAX);

    let (mut expected, mut measured) = ([0; CONNECTIONS], 0);
    for &(done, event) in &adapter.events {
        match event {
            Event::Ready { flow, first, count } => {
                assert_eq!(first, expected[flow.index()]);
                expected[flow.index()] += count;
                measured += if MEASURED.contains(&done) { count.into() } else { 0 };
            }
            Event::Held { .. } => {}
            _ => panic!("{event:?}, but this experiment sends nothing again"),
        }
    }
    assert_eq!(expected, [(slots.len() / CONNECTIONS) as u32; CONNECTIONS]);
    Outcome {
        percent: percent_of_line_rate(measured),
        nanos_per_packet: adapter.worked as f64 / slots.len() as f64,
    }
}

/// The receiver drops what is early, and sends one NACK for each gap back along the same path.
fn go_back_n(slots: &[Slot]) -> f64 {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum Packet {
        Data { number: u32, delay: u64 },
        Nack { expected: u32 },
    }
    #[derive(Clone, Copy, Default)]
    struct Connection {
        next: u32,
        expected: u32,
        nacked: bool,
    }

    let mut connections = [Connection::default(); CONNECTIONS];
    let (mut wire, mut measured) = (BinaryHeap::new(), 0);
    for &Slot { sent, connection, delay } in slots {
        while wire.peek().is_some_and(|Reverse((arrival, _, _))| *arrival <= sent) {
            let Some(Reverse((arrival, index, packet))) = wire.pop() else { break };
            let state: &mut Connection = &mut connections[index];
            match packet {
                Packet::Nack { expected } => state.next = expected,
                Packet::Data { number, .. } if number == state.expected => {
                    (state.expected, state.nacked) = (number + 1, false);
                    measured += u64::from(MEASURED.contains(&arrival));
                }
                Packet::Data { number, delay } if number > state.expected && !state.nacked => {
                    state.nacked = true;
                    let nack = Packet::Nack { expected: state.expected };
                    wire.push(Reverse((arrival + delay, index, nack)));
                }
                Packet::Data { .. } => {}
            }
        }
        let number = connections[connection].next;
        connections[connection].next += 1;
        wire.push(Reverse((sent + delay, connection, Packet::Data { number, delay })));
    }
    percent_of_line_rate(measured)
}

/// The first four of `DESIGNS`.
fn reorderers() -> [(Config, Cost); 4] {
    let left = Config::new(CONNECTIONS, BDP_PACKETS);
    let ungathered = left.clone().gather_queues(0);
    // The pool alone gets the caches' bits as further blocks.
    let pool_alone = ungathered.clone().caches(0).pool_blocks(128 + 3 * 256 / 8);
    let ideal = Config::reserved(CONNECTIONS, BDP_PACKETS).gather_queues(0);
    [(left, paper_cost), (ungathered, paper_cost), (pool_alone, paper_cost), (ideal, ideal_cost)]
}

pub(crate) fn report(seed: u64) -> Vec<Panel> {
    let panel = |(reading, base_rtt)| {
        let columns =
            Vec::from_iter(["RTT ratio"].into_iter().chain(DESIGNS.map(|(name, _)| name)));
        table::start(&format!("Reading {reading} (base RTT {base_rtt} ns), simulated"), &columns);
        let mut series = DESIGNS.map(|(name, _)| Series::new(name));
        for ratio in RATIOS {
            let slots = slots(base_rtt, ratio, seed);
            let outcomes = reorderers().map(|(config, cost)| reorder(&slots, &config, cost));
            let go_back_n = go_back_n(&slots);
            let cells = outcomes.iter().map(|Outcome { percent, nanos_per_packet }| {
                format!("{percent:.1}% ({nanos_per_packet:.0} ns)")
            });
            let cells = cells.chain([format!("{go_back_n:.1}%")]);
            table::row([ratio.to_string()].into_iter().chain(cells));
            let percents = outcomes.iter().map(|outcome| outcome.percent).chain([go_back_n]);
            for (series, percent) in series.iter_mut().zip(percents) {
                series.points.push((ratio.ilog2().into(), percent));
            }
        }
        let published =
            DESIGNS.map(|(_, share)| share.map_or(String::new(), |it| format!("{it}%")));
        table::row(["published, 32".to_owned()].into_iter().chain(published));

        for (series, (_, share)) in series.iter_mut().zip(DESIGNS) {
            series.published =
                share.map(|share| Mark { at: (5.0, share), text: format!("{share}%") });
        }
        Panel {
            title: format!("Reading {reading} (simulated)"),
            x: ("Slow path's RTT over the fast path's", -0.2..5.9),
            x_label: |exponent| format!("{}", exponent.exp2()),
            y: ("Share of line rate (%)", 0.0..105.0),
            y_label: |percent| format!("{percent}"),
            series: series.into(),
        }
    };
    READINGS.map(panel).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ideal_reorderer_reaches_line_rate_and_none_passes_it() {
        let slots = slots(READINGS[1].1, 32, 1);
        let percents = reorderers().map(|(config, cost)| reorder(&slots, &config, cost).percent);
        assert!(percents[3] > 99.9 && percents.iter().all(|&percent| percent < 100.1));
    }

    #[test]
    fn go_back_n_reaches_line_rate_only_on_equal_paths() {
        assert!(go_back_n(&slots(640, 1, 1)) > 99.9);
        assert!((1.0..50.0).contains(&go_back_n(&slots(640, 8, 1))));
    }
}
