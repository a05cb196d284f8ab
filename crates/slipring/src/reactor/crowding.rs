//! Whether other threads want this CPU, as yielding to them shows.

use std::time::{Duration, Instant};

/// A yield that takes this long has let another thread run.
const CONTENDED: Duration = Duration::from_micros(5);
/// One that takes this long has given a whole time slice away. A thread that sleeps instead runs as soon as it is woken.
const LOST: Duration = Duration::from_micros(500);
/// Such yields may take one part in this many of all time.
const SHARE: u32 = 32;
/// Beyond that share they may take this much, since any host stalls now and then.
const GRACE: Duration = Duration::from_millis(4);
/// A longer yield counts as this, since the whole process may have been paused.
const MOST_LOST: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(super) struct Crowding {
    core_is_contended: bool,
    /// When the time that yields have lost will be within its share again.
    repaid_at: Option<Instant>,
}

impl Crowding {
    /// Lets another thread have this CPU, if one wants it.
    pub(super) fn yield_thread(&mut self) {
        let before = Instant::now();
        std::thread::yield_now();
        self.note_yield(before, before.elapsed());
    }

    fn note_yield(&mut self, at: Instant, took: Duration) {
        self.core_is_contended = took >= CONTENDED;
        if took >= LOST {
            let from = self.repaid_at.map_or(at, |time| time.max(at));
            self.repaid_at = Some(from + took.min(MOST_LOST) * SHARE);
        }
    }

    /// Whether another thread took the last yield. That may well be the peer.
    pub(super) fn core_is_contended(&self) -> bool {
        self.core_is_contended
    }

    /// Whether waiting should sleep, and neither spin nor yield.
    pub(super) fn is_crowded(&self, now: Instant) -> bool {
        self.repaid_at.is_some_and(|time| time > now + GRACE * SHARE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stall_is_no_crowd_and_a_crowd_costs_only_its_share() {
        let (mut crowding, start, slice) =
            (Crowding::default(), Instant::now(), Duration::from_millis(3));
        crowding.note_yield(start, slice);
        assert!(!crowding.is_crowded(start + slice));

        let yields = (1..1000).map(|turn| start + slice * turn).filter(|&now| {
            (!crowding.is_crowded(now)).then(|| crowding.note_yield(now, slice)).is_some()
        });
        assert!((1000 / SHARE..1000 / SHARE + 3).contains(&(yields.count() as u32)));
        assert!(!crowding.is_crowded(start + slice * 1000 + slice * SHARE));
    }
}
