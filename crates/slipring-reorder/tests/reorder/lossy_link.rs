//! Both halves, over a link that loses, repeats and reorders in both directions.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use slipring_reorder::{Config, Event, Reorderer, Scoreboard};

use crate::first_number;

const FLOWS: usize = 4;
const NUMBERS: u32 = 300;
const WINDOW: u32 = 100;
const MAX_DELAY_TICKS: u64 = 30;
const TIMEOUT_TICKS: u64 = 3 * MAX_DELAY_TICKS;

#[derive(Clone, Copy)]
enum Packet {
    Data(u32),
    Has(u32),
    HasAllBelow(u32),
    Lacks(u32),
}

struct Link {
    random: fastrand::Rng,
    loss_percent: u32,
    arrivals: BTreeMap<u64, Vec<(usize, Packet)>>,
}

impl Link {
    fn send(&mut self, tick: u64, flow_index: usize, packet: Packet) {
        for _ in 0..1 + u32::from(self.random.u32(..20) == 0) {
            if self.random.u32(..100) >= self.loss_percent {
                let arrival = tick + self.random.u64(1..=MAX_DELAY_TICKS);
                self.arrivals.entry(arrival).or_default().push((flow_index, packet));
            }
        }
    }
}

/// Sends `NUMBERS` on each flow, and returns the numbers as they became ready.
fn transfer(config: &Config, first: u32, mut link: Link) -> [Vec<u32>; FLOWS] {
    let mut reorderer = Reorderer::new(config).unwrap();
    let flows: [_; FLOWS] = std::array::from_fn(|_| reorderer.open(first).unwrap());
    let mut boards = flows.map(|_| Scoreboard::new(first, WINDOW));
    let mut ready = flows.map(|_| Vec::new());
    let end = first.wrapping_add(NUMBERS);

    for tick in 0..1_000_000 {
        let (now, mut events) = (Duration::from_nanos(100 * tick), Vec::new());
        reorderer.handle_time(now, |event| events.push(event));
        for (index, packet) in link.arrivals.remove(&tick).unwrap_or_default() {
            match packet {
                Packet::Data(number) => {
                    reorderer.receive(flows[index], number, now, |event| events.push(event));
                }
                Packet::Has(number) => boards[index].confirm(number),
                Packet::HasAllBelow(number) => boards[index].confirm_below(number),
                Packet::Lacks(number) => boards[index].lose(number),
            }
        }
        for event in events {
            match event {
                Event::Ready { flow, first, count } => {
                    ready[flow.index()].extend((0..count).map(|run| first.wrapping_add(run)));
                    link.send(tick, flow.index(), Packet::HasAllBelow(first.wrapping_add(count)));
                }
                Event::Held { flow, number } | Event::Duplicate { flow, number } => {
                    link.send(tick, flow.index(), Packet::Has(number));
                }
                Event::Nack { flow, expected } => {
                    for number in reorderer.missing(flow).skip(1).chain([expected]) {
                        link.send(tick, flow.index(), Packet::Lacks(number));
                    }
                }
                _ => {}
            }
        }
        for (index, board) in boards.iter_mut().enumerate() {
            if tick % TIMEOUT_TICKS == 0 {
                board.lose_all();
            }
            let more = board.oldest().wrapping_add(board.span()) != end;
            if let Some(number) = board.next_lost().or_else(|| more.then(|| board.issue())?) {
                link.send(tick, index, Packet::Data(number));
            }
        }
        if boards.iter().all(|board| board.oldest() == end) {
            assert_eq!(reorderer.stats().blocks_in_use, 0);
            return ready;
        }
    }
    panic!("the transfer stalled");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn every_number_is_ready_once_and_in_order_despite_a_tiny_pool(
        seed: u64,
        first in first_number(),
        loss_percent in 0..30u32,
        (pool_blocks, caches, queues) in (0..6usize, 0..2usize, 0..3usize),
    ) {
        let config = Config::new(FLOWS, WINDOW)
            .pool_blocks(pool_blocks)
            .caches(caches)
            .cache_bits(64)
            .gather_queues(queues)
            .max_walk(Duration::from_nanos(10))
            .longest_bitmap(48);
        let random = fastrand::Rng::with_seed(seed);
        let link = Link { random, loss_percent, arrivals: BTreeMap::new() };
        for ready in transfer(&config, first, link) {
            prop_assert!(ready.into_iter().eq((0..NUMBERS).map(|run| first.wrapping_add(run))));
        }
    }
}
