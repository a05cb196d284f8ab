//! What the process's housekeeper does for a shard: it polls while the runtime is blocked or gone, and delivers what
//! has been written when the process exits.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use slipring_channel::{ExitProgress, StandIn, Watched};

use super::{Life, Shard, State};
use crate::backlog::UNACCEPTED;

/// A lock that is held for this long while the process exits is held by the exiting thread.
const LOCKED_FOR_GOOD: Duration = Duration::from_secs(5);

impl Watched for Shard {
    fn has_run(&self) -> bool {
        let is_vacant =
            || self.try_lock().is_none_or(|shard| shard.state.context.usage().channels == 0);
        self.has_run.swap(false, Relaxed) || is_vacant()
    }

    fn stand_in(&self) -> StandIn {
        let Some(mut shard) = self.try_lock().filter(|_| !self.has_run.load(Relaxed)) else {
            return StandIn::NotNeeded;
        };
        if shard.state.life == Life::Running {
            shard.state.context.note_stalled(true);
            // A driver that was only asleep then takes over, and arms the context again for itself.
            shard.rouse();
        }
        match shard.take_events().and_then(|()| Ok(shard.state.context.arm()?)) {
            Ok(true) => StandIn::WaitForFd,
            Ok(false) => StandIn::PollAgain,
            Err(_) => StandIn::NotNeeded,
        }
    }

    fn wind_down(&self) -> ExitProgress {
        const GIVEN_UP: ExitProgress =
            ExitProgress { may_sleep: true, may_exit: true, is_done: true };
        let deadline = Instant::now() + LOCKED_FOR_GOOD;
        self.contenders.fetch_add(1, Relaxed);
        let mut shard = self.try_lock();
        while shard.is_none() && Instant::now() < deadline {
            std::thread::yield_now();
            shard = self.try_lock();
        }
        self.contenders.fetch_sub(1, Relaxed);
        let Some(mut shard) = shard else { return GIVEN_UP };
        let State { life, waiters, context, .. } = &mut *shard.state;
        if std::mem::replace(life, Life::Exiting) != Life::Exiting {
            for (channel, _) in waiters.iter().filter(|(_, waiters)| !waiters.accepted) {
                let _ = context.abort(channel, UNACCEPTED);
            }
        }
        shard.state.context.wind_down().unwrap_or(GIVEN_UP)
    }
}
