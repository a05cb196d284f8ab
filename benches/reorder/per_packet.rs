//! The reorderer's cost for each packet, with 5,000 flows interleaved at random.
//!
//! One iteration is one packet. Each flow takes its paths in turn, and the fastest runs a given
//! distance ahead of the slowest. A case is named `settings/paths x distance`.

use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use slipring_reorder::{Config, Event, Flow, Reorderer};

const FLOWS: u16 = 5000;
const WINDOW: u32 = 1024;
/// Each flow's packets in one lap of the trace. The lap is too long for a branch predictor to learn.
const LAP_PACKETS: u16 = 64;
/// The packets that one poll returns. The clock is read before them and the queues flushed after.
const BATCH: usize = 32;

/// Endless traffic in its steady state: one trace, with higher numbers on each lap.
struct Traffic {
    reorderer: Reorderer,
    /// Each flow with its first number.
    flows: Vec<(Flow, u32)>,
    /// A flow's index, and a number relative to the lap.
    trace: Vec<(u16, u16)>,
    /// How far each path is ahead of the slowest, rising. All are multiples of the count of paths.
    leads: Vec<u16>,
    position: usize,
    lap_start: u32,
    now: Duration,
    sent: u64,
    ready: u64,
}

impl Traffic {
    fn new(config: &Config, paths: u16, distance: u16) -> Self {
        let lead = |path: u16| (distance * path / (paths - 1).max(1)).next_multiple_of(paths);
        let leads = Vec::from_iter((0..paths).map(lead));
        let mut random = fastrand::Rng::with_seed(1);
        let mut reorderer = Reorderer::new(config).unwrap();
        let firsts = (0..FLOWS).map(|_| random.u32(..));
        let flows = firsts.map(|first| (reorderer.open(first).unwrap(), first)).collect();

        let mut turns = Vec::from_iter((0..LAP_PACKETS).flat_map(|_| 0..FLOWS));
        random.shuffle(&mut turns);
        let mut counts = vec![0; FLOWS.into()];
        let trace = turns.into_iter().map(|index| {
            let count = counts[usize::from(index)];
            counts[usize::from(index)] += 1;
            (index, count + leads[usize::from(count % paths)])
        });

        let mut traffic = Self {
            reorderer,
            flows,
            trace: trace.collect(),
            leads,
            position: 0,
            lap_start: 0,
            now: Duration::ZERO,
            sent: 0,
            ready: 0,
        };
        traffic.send_edge(|offset, lead| offset < lead);
        traffic
    }

    /// Sends some of the numbers below the longest lead, chosen by number and their path's lead.
    fn send_edge(&mut self, wanted: impl Fn(u16, u16) -> bool) {
        let offsets = (0..self.leads[self.leads.len() - 1]).zip(self.leads.iter().cycle());
        let offsets = offsets.filter_map(|(offset, &lead)| wanted(offset, lead).then_some(offset));
        let packets = offsets.flat_map(|offset| (0..FLOWS).map(move |index| (index, offset)));
        let trace = std::mem::replace(&mut self.trace, packets.collect());
        self.send_batch(self.trace.len());
        (self.trace, self.position) = (trace, 0);
    }

    fn send_batch(&mut self, count: usize) {
        let mut ready = 0;
        let mut sink = |event| {
            if let Event::Ready { count, .. } = event {
                ready += u64::from(count);
            }
        };
        self.now += Duration::from_nanos(40 * count as u64);
        for &(index, offset) in &self.trace[self.position..][..count] {
            let (flow, first) = self.flows[usize::from(index)];
            let number = first.wrapping_add(self.lap_start).wrapping_add(offset.into());
            self.reorderer.receive(flow, number, self.now, &mut sink);
        }
        self.reorderer.flush(&mut sink);
        self.position += count;
        self.sent += count as u64;
        self.ready += ready;
    }

    fn send(&mut self, mut packets: usize) {
        while packets > 0 {
            let count = packets.min(BATCH).min(self.trace.len() - self.position);
            self.send_batch(count);
            packets -= count;
            if self.position == self.trace.len() {
                self.position = 0;
                self.lap_start = self.lap_start.wrapping_add(LAP_PACKETS.into());
            }
        }
    }

    /// Lets the slow paths catch up, and checks that everything became ready.
    fn finish(mut self) {
        self.send(self.trace.len() - self.position);
        self.send_edge(|offset, lead| offset >= lead);
        assert_eq!(self.reorderer.stats().refused, 0);
        assert_eq!(self.ready, self.sent);
    }
}

fn per_packet(criterion: &mut Criterion) {
    let reserved = Config::reserved(FLOWS.into(), WINDOW);
    let paper = Config::new(FLOWS.into(), WINDOW).pool_blocks(usize::from(FLOWS) * 129);
    let near_tail = paper.clone().tail_is_near(true);
    let shapes = [(1, 0), (2, 16), (2, 48), (2, 240), (2, 512), (2, 1000), (4, 240), (4, 1000)];
    for (name, config) in [("reserved", reserved), ("paper", paper), ("paper_near_tail", near_tail)]
    {
        let mut group = criterion.benchmark_group(name);
        group.warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
        for (paths, distance) in shapes {
            let mut traffic = None;
            group.bench_function(format!("{paths}x{distance}"), |bencher| {
                let traffic = traffic.get_or_insert_with(|| Traffic::new(&config, paths, distance));
                bencher.iter_custom(|packets| {
                    let start = Instant::now();
                    traffic.send(packets as usize);
                    start.elapsed()
                });
            });
            if let Some(traffic) = traffic {
                traffic.finish();
            }
        }
    }
}

criterion_group!(benches, per_packet);
criterion_main!(benches);
