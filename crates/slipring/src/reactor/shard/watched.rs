//! What the process's housekeeper does for a shard: it polls while the runtime is blocked or gone, and delivers what
//! has been written when the process exits.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use slipring_channel::runtime::{ExitProgress, StandIn, Watched};

use super::{EXITING, Locked, Shard, State, UNACCEPTED};

/// A lock that is held for this long while the process exits is held by the exiting thread.
const LOCKED_FOR_GOOD: Duration = Duration::from_secs(5);

impl Shard {
    /// Locks it, unless the exiting thread holds that lock or one of its channels'.
    fn lock_at_exit(&self) -> Option<Locked<'_>> {
        let deadline = Instant::now() + LOCKED_FOR_GOOD;
        let has_time = || {
            std::thread::yield_now();
            Instant::now() < deadline
        };
        self.contenders.fetch_add(1, Relaxed);
        let mut shard = self.try_lock();
        while shard.is_none() && has_time() {
            shard = self.try_lock();
        }
        self.contenders.fetch_sub(1, Relaxed);
        for member in shard.iter().flat_map(|shard| shard.state.members.values()) {
            while member.channel.is_locked() {
                has_time().then_some(())?;
            }
        }
        shard
    }
}

impl Watched for Shard {
    fn has_run(&self) -> bool {
        let is_vacant =
            || self.try_lock().is_none_or(|shard| shard.state.context.channel_count() == 0);
        self.has_run.swap(false, Relaxed) || is_vacant()
    }

    fn stand_in(&self) -> StandIn {
        let Some(mut shard) = self.try_lock().filter(|_| !self.has_run.load(Relaxed)) else {
            return StandIn::NotNeeded;
        };
        if self.check_running().is_ok() {
            shard.state.context.note_stalled(true);
            // A driver that was only asleep then takes over, and arms the context again for itself.
            shard.wake_driver();
        }
        match shard.poll().and_then(|_| Ok(shard.state.context.arm()?)) {
            Ok(true) => StandIn::WaitForFd,
            Ok(false) => StandIn::PollAgain,
            Err(_) => StandIn::NotNeeded,
        }
    }

    fn wind_down(&self) -> ExitProgress {
        const GIVEN_UP: ExitProgress =
            ExitProgress { may_sleep: true, may_exit: true, is_done: true };
        let Some(mut shard) = self.lock_at_exit() else { return GIVEN_UP };
        let State { members, context, .. } = &mut *shard.state;
        if self.phase.swap(EXITING, Relaxed) != EXITING {
            for (channel, _) in members.iter().filter(|(_, member)| !member.is_accepted) {
                let _ = context.abort(channel, UNACCEPTED);
            }
        }
        context.wind_down().unwrap_or(GIVEN_UP)
    }
}
