//! One short story for each mechanism.

use std::time::Duration;

use slipring_reorder::Event::{Duplicate, Held, Nack, Ready, Refused};
use slipring_reorder::{Config, Event, Flow, Reorderer};

/// A reorderer on a clock that stands at zero.
struct Rig(Reorderer);

impl Rig {
    /// Opens `N` flows that expect 0.
    fn new<const N: usize>(config: Config) -> (Self, [Flow; N]) {
        let mut reorderer = Reorderer::new(&config).unwrap();
        let flows = std::array::from_fn(|_| reorderer.open(0).unwrap());
        (Self(reorderer), flows)
    }

    fn give(&mut self, flow: Flow, numbers: &[u32]) -> Vec<Event> {
        let mut events = Vec::new();
        for &number in numbers {
            self.0.receive(flow, number, Duration::ZERO, |event| events.push(event));
        }
        events
    }

    fn tick(&mut self, nanos: u64) -> Vec<Event> {
        let mut events = Vec::new();
        self.0.handle_time(Duration::from_nanos(nanos), |event| events.push(event));
        events
    }
}

/// Blocks of 8 bits, so 64 and more is far.
fn paper() -> Config {
    Config::new(4, 512)
}

fn one_cache() -> Config {
    paper().caches(1).gather_queues(0)
}

fn pool_alone() -> Config {
    one_cache().caches(0)
}

#[test]
fn numbers_in_order_touch_no_bitmap() {
    let (mut rig, [flow]) = Rig::new(paper());
    assert_eq!(rig.give(flow, &[0, 1]), [0, 1].map(|first| Ready { flow, first, count: 1 }));
    assert_eq!(rig.0.stats().direct, 2);
}

#[test]
fn closing_a_gap_readies_the_run_and_frees_its_blocks() {
    let (mut rig, [flow]) = Rig::new(pool_alone());
    rig.give(flow, &Vec::from_iter(1..20));
    assert_eq!(rig.0.stats().blocks_in_use, 3);
    assert_eq!(rig.give(flow, &[0]), [Ready { flow, first: 0, count: 20 }]);
    assert_eq!(rig.0.stats().blocks_in_use, 0);
}

#[test]
fn old_and_repeated_numbers_are_duplicates() {
    let (mut rig, [flow]) = Rig::new(paper());
    rig.give(flow, &[0, 5]);
    let again = [0, 5, u32::MAX];
    assert_eq!(rig.give(flow, &again), again.map(|number| Duplicate { flow, number }));
}

#[test]
fn walk_counts_every_block_up_to_the_number() {
    let (mut rig, [flow]) = Rig::new(pool_alone());
    rig.give(flow, &[7, 80, 8]);
    assert_eq!(rig.0.stats().pool_blocks_walked, 1 + 11 + 2);
}

#[test]
fn cache_is_taken_while_free_and_freed_when_empty() {
    let (mut rig, [first, second]) = Rig::new(one_cache());
    rig.give(first, &[1, 0]);
    rig.give(second, &[1]);
    let stats = rig.0.stats();
    assert_eq!((stats.cache_accesses, stats.swaps, stats.blocks_in_use), (3, 0, 0));
}

#[test]
fn near_number_walks_and_far_number_swaps() {
    let (mut rig, [cached, other]) = Rig::new(one_cache());
    rig.give(cached, &[16]);
    rig.give(other, &[63]);
    assert_eq!((rig.0.stats().swaps, rig.0.stats().blocks_in_use), (0, 8));
    rig.give(other, &[64]);
    let stats = rig.0.stats();
    assert_eq!((stats.swaps, stats.swap_blocks, stats.blocks_in_use), (1, 8, 3));
}

#[test]
fn swap_evicts_the_cache_that_holds_least() {
    let (mut rig, [long, short, other]) = Rig::new(one_cache().caches(2));
    rig.give(long, &[200]);
    rig.give(short, &[10]);
    rig.give(other, &[100]);
    assert_eq!(rig.0.stats().blocks_in_use, 2);
}

#[test]
fn no_swap_if_the_pool_cannot_take_what_would_leave() {
    let (mut rig, [long, flow]) = Rig::new(one_cache().pool_blocks(10));
    rig.give(long, &[200]);
    assert_eq!(rig.give(flow, &[64]), [Held { flow, number: 64 }]);
    assert_eq!(rig.0.stats().swaps, 0);
}

#[test]
fn bitmap_that_outgrows_its_cache_returns_to_the_pool() {
    let (mut rig, [flow]) = Rig::new(one_cache());
    rig.give(flow, &[255]);
    assert_eq!(rig.0.stats().blocks_in_use, 0);
    rig.give(flow, &[256]);
    assert_eq!(rig.0.stats().blocks_in_use, 33);
    assert!(rig.0.missing(flow).eq(0..255));
}

#[test]
fn full_gather_queue_is_released_in_arrival_order() {
    let (mut rig, [flow]) = Rig::new(paper().gather_count(3));
    assert_eq!(rig.give(flow, &[90, 70]), []);
    assert_eq!(rig.give(flow, &[80]), [90, 70, 80].map(|number| Held { flow, number }));
}

#[test]
fn near_numbers_skip_gathering() {
    let (mut rig, [flow]) = Rig::new(paper());
    let fast = [Held { flow, number: 63 }, Ready { flow, first: 0, count: 1 }];
    assert_eq!(rig.give(flow, &[64, 63, 0]), fast);
}

#[test]
fn tail_can_count_as_near() {
    let (mut rig, [flow]) = Rig::new(paper().tail_is_near(true));
    let at_tail = [100, 207, 200];
    assert_eq!(rig.give(flow, &at_tail), at_tail.map(|number| Held { flow, number }));
    assert_eq!(rig.give(flow, &[199]), []);
}

#[test]
fn gather_queue_is_released_at_its_deadline() {
    let (mut rig, [flow]) = Rig::new(paper());
    rig.give(flow, &[100]);
    assert_eq!(rig.0.deadline(), Some(Duration::from_micros(2)));
    assert_eq!(rig.tick(1999), []);
    assert_eq!(rig.tick(2000), [Held { flow, number: 100 }]);
    assert_eq!(rig.0.deadline(), None);
}

#[test]
fn conflict_releases_the_fullest_queue() {
    let (mut rig, [a, flow, b, newcomer]) = Rig::new(paper().gather_queues(3));
    rig.give(a, &[100]);
    rig.give(flow, &[100, 101]);
    rig.give(b, &[100]);
    assert_eq!(rig.give(newcomer, &[100]), [100, 101].map(|number| Held { flow, number }));
}

#[test]
fn exhausted_flow_gets_no_new_block_until_its_gap_closes() {
    let (mut rig, [hog, flow]) = Rig::new(pool_alone().pool_blocks(3));
    rig.give(hog, &[15]);
    rig.give(flow, &[2]);
    assert_eq!(rig.give(flow, &[8]), [Refused { flow, number: 8 }, Nack { flow, expected: 0 }]);
    rig.0.close(hog);
    assert_eq!(rig.give(flow, &[8, 3]), [Refused { flow, number: 8 }, Held { flow, number: 3 }]);
    rig.give(flow, &[0]);
    assert_eq!(rig.give(flow, &[8]), [Held { flow, number: 8 }]);
}

#[test]
fn long_bitmap_raises_one_nack_for_each_gap() {
    let (mut rig, [flow]) = Rig::new(pool_alone().longest_bitmap(10));
    let held = |number| Held { flow, number };
    assert_eq!(
        rig.give(flow, &[9, 10, 11]),
        [held(9), held(10), Nack { flow, expected: 0 }, held(11)]
    );
    rig.give(flow, &[0]);
    assert_eq!(rig.give(flow, &[12]), [held(12), Nack { flow, expected: 1 }]);
}

#[test]
fn number_beyond_the_window_is_refused() {
    let (mut rig, [flow]) = Rig::new(Config::reserved(1, 100));
    assert_eq!(rig.give(flow, &[100]), [Refused { flow, number: 100 }, Nack { flow, expected: 0 }]);
    assert_eq!(rig.give(flow, &[99]), [Held { flow, number: 99 }]);
}

#[test]
fn closed_flow_does_not_reach_its_successor() {
    let (mut rig, [stale]) = Rig::new(Config::new(1, 512));
    rig.give(stale, &[1, 100]);
    assert_eq!(rig.0.open(0), None);
    rig.0.close(stale);
    let flow = rig.0.open(0).unwrap();
    rig.0.close(stale);
    assert_eq!(rig.give(stale, &[0]), []);
    assert_eq!(rig.tick(u64::MAX), []);
    assert_eq!(rig.give(flow, &[0]), [Ready { flow, first: 0, count: 1 }]);
}
