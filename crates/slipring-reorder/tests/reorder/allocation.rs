//! Nothing is allocated after construction, and the reported size is the true one.

use std::time::Duration;

use allocation_counter::measure;
use slipring_reorder::{Config, Reorderer, Scoreboard};

#[test]
fn reorderer_allocates_nothing_after_construction() {
    let mut reorderer = Reorderer::new(&Config::new(32, 512)).unwrap();
    let mut flows = Vec::with_capacity(32);
    let mut random = fastrand::Rng::with_seed(1);
    let used = measure(|| {
        flows.extend(std::iter::from_fn(|| reorderer.open(0)));
        for step in 0..50_000 {
            let flow = &mut flows[random.usize(..32)];
            let number = reorderer.expected(*flow) + random.u32(..600) * random.u32(..2);
            reorderer.receive(*flow, number, Duration::from_nanos(40 * step), drop);
            match random.u32(..100) {
                0 => reorderer.flush(drop),
                1 => assert!(reorderer.missing(*flow).count() < 512),
                2 => {
                    reorderer.close(*flow);
                    *flow = reorderer.open(0).unwrap();
                }
                _ => {}
            }
        }
        flows.iter().for_each(|&flow| reorderer.close(flow));
    });
    assert_eq!(used.count_total, 0);
    let stats = reorderer.stats();
    assert!(stats.swaps > 0 && stats.gathered > 0 && stats.refused > 0, "{stats:?}");
}

#[test]
fn scoreboard_allocates_nothing_after_construction() {
    let mut board = Scoreboard::new(0, 1024);
    let used = measure(|| {
        while board.issue().is_some() {}
        board.confirm(7);
        board.lose_all();
        while board.next_lost().is_some() {}
        board.confirm_below(1024);
    });
    assert_eq!((used.count_total, board.span()), (0, 0));
}

#[test]
fn reported_memory_is_what_was_allocated() {
    let bare = Config::new(1, 1).caches(0).gather_queues(0).pool_blocks(0);
    for config in [Config::new(5000, 512), Config::reserved(1024, 1024), bare] {
        let mut made = None;
        let used = measure(|| made = Some(Box::new(Reorderer::new(&config).unwrap())));
        assert_eq!(made.unwrap().stats().memory_bytes as i64, used.bytes_current);
    }
}
