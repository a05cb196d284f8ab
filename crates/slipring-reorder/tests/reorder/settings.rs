//! Settings are checked, and extreme ones work.

use std::time::Duration;

use slipring_reorder::{Config, Reorderer, Scoreboard};

#[test]
fn error_names_setting_value_and_range() {
    let good = || Config::new(4, 100);
    let cases = [
        (Config::new(0, 100), "flows is 0, but must be from 1 to 16777216"),
        (Config::reserved(4, 0), "window is 0, but must be from 1 to 16777216"),
        (Config::reserved(4, u32::MAX), "window is 4294967295, but must be from 1 to 16777216"),
        (good().block_bits(24), "block_bits is 24, but must be a power of two from 8 to 64"),
        (good().pool_blocks(1 << 29), "pool_blocks is 536870912, but must be from 0 to 268435456"),
        (good().caches(65), "caches is 65, but must be from 0 to 64"),
        (good().cache_bits(32), "cache_bits is 32, but must be a power of two from 64 to 16777216"),
        (good().gather_queues(65), "gather_queues is 65, but must be from 0 to 64"),
        (good().gather_count(0), "gather_count is 0, but must be from 1 to 1024"),
        (good().longest_bitmap(101), "longest_bitmap is 101, but must be from 1 to 100"),
    ];
    for (config, message) in cases {
        assert_eq!(Reorderer::new(&config).unwrap_err().to_string(), message);
    }
}

#[test]
fn largest_settings_work() {
    let config = Config::reserved(1, 1 << 24).caches(64).cache_bits(64).gather_queues(64);
    for max_walk in [Duration::ZERO, Duration::MAX] {
        let config = config.clone().gather_timeout(Duration::MAX).max_walk(max_walk);
        let mut reorderer = Reorderer::new(&config).unwrap();
        let flow = reorderer.open(1).unwrap();
        reorderer.receive(flow, 1 << 24, Duration::MAX, drop);
        reorderer.flush(drop);
        assert_eq!(reorderer.stats().blocks_in_use, (1 << 18) + 1);
    }
}

#[test]
fn both_halves_can_move_between_threads() {
    fn check<T: Send + Sync>() {}
    check::<Reorderer>();
    check::<Scoreboard>();
}
