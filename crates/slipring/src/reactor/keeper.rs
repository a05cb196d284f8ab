//! The task that looks in on a shard by the clock, while its driver is not asleep.
//!
//! It polls when the driver does not: because that stands by, or because a task has blocked the worker whose
//! queue it is in. No task depends on it otherwise. It also retires a shard that nobody uses.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::shard::{KEEPER_INTERVAL, Shard, ShardTaskGuard};

/// A context with no channels is kept this long, with its caches, for the next connection.
const RETIRE_AFTER: Duration = Duration::from_secs(2);

/// It ends when `retire` succeeds, or the shard stops.
pub(super) async fn run(
    service: ShardTaskGuard,
    retire: impl Fn(&Arc<Shard>) -> bool,
) -> io::Result<()> {
    let shard = &service.0;
    loop {
        shard.keeper_timer().expired().await?;
        let Some(mut locked) = shard.try_lock() else {
            shard.keeper_timer().set(KEEPER_INTERVAL);
            continue;
        };
        let Some(vacant_for) = locked.back_up_driver()? else { continue };
        let is_due = vacant_for >= RETIRE_AFTER;
        // Under the lock, so that it cannot replace a sooner time.
        shard.keeper_timer().set(if is_due { RETIRE_AFTER } else { RETIRE_AFTER - vacant_for });
        drop(locked);
        if is_due && retire(shard) {
            return Ok(());
        }
    }
}
