//! How far the server's clock is ahead of ours.
//!
//! No message arrives before it leaves. So a request gives an upper limit and its reply a lower one, however
//! unequal the two ways are. We keep the tightest of each, and loosen them with age.

/// How much faster one clock may run than the other: two crystals that are each 100 ppm out.
const DRIFT_PPM: u64 = 200;

/// The most that the offset can change in `nanos`. The 2 is for readings that were rounded.
pub(super) fn drift(nanos: u64) -> u64 {
    nanos.div_ceil(1_000_000 / DRIFT_PPM) + 2
}

/// NTP's four timestamps.
#[derive(Debug, Clone, Copy)]
pub(super) struct RoundTrip {
    /// By our clock, like `received`.
    pub(super) sent: u64,
    /// By the server's, like `departed`.
    pub(super) arrived: u64,
    pub(super) departed: u64,
    pub(super) received: u64,
}

/// Throughout a round trip, the true offset was within `error` of `nanos`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Offset {
    pub(super) nanos: i128,
    pub(super) error: u64,
}

/// The offset was within these when our clock showed `at`.
#[derive(Debug, Clone, Copy)]
struct Limits {
    low: i128,
    high: i128,
    at: u64,
}

impl Limits {
    /// What they and `newer` both allow. If that is nothing, a clock has jumped between them.
    fn narrow(self, newer: Self) -> Option<Self> {
        let slack = i128::from(drift(newer.at.checked_sub(self.at)?));
        let (low, high) = (newer.low.max(self.low - slack), newer.high.min(self.high + slack));
        (low <= high).then_some(Self { low, high, at: newer.at })
    }
}

/// One for each connection.
#[derive(Debug, Default)]
pub(in crate::rpc) struct Estimator(Option<Limits>);

impl Estimator {
    /// Learns from a round trip. `None` means that its times are impossible, and have been ignored.
    pub(super) fn update(&mut self, trip: RoundTrip) -> Option<Offset> {
        let RoundTrip { sent, arrived, departed, received } = trip;
        let (ours, theirs) = (received.checked_sub(sent)?, departed.checked_sub(arrived)?);
        let slack = drift(ours);
        if theirs > ours.saturating_add(slack) {
            return None;
        }
        let fresh = Limits {
            low: i128::from(departed) - i128::from(received) - i128::from(slack),
            high: i128::from(arrived) - i128::from(sent) + i128::from(slack),
            at: received,
        };
        let limits = self.0.and_then(|kept| kept.narrow(fresh)).unwrap_or(fresh);
        self.0 = Some(limits);
        let nanos = limits.low + (limits.high - limits.low) / 2;
        let error = limits.high - nanos + i128::from(slack);
        Some(Offset { nanos, error: error.try_into().unwrap_or(u64::MAX) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// To a server that answers at once, and whose clock is `ahead`.
    fn trip(sent: u64, there: u64, back: u64, ahead: u64) -> RoundTrip {
        let arrived = sent + there + ahead;
        RoundTrip { sent, arrived, departed: arrived, received: sent + there + back }
    }

    fn covers(offset: Offset, truth: i128) -> bool {
        offset.nanos.abs_diff(truth) <= offset.error.into()
    }

    #[test]
    fn a_quick_trip_serves_later_ones_until_it_has_aged() {
        let mut estimator = Estimator::default();
        estimator.update(trip(0, 1000, 1000, SECOND));
        let soon = estimator.update(trip(10_000, 5_000_000, 1_000_000, SECOND)).unwrap();
        assert!(covers(soon, SECOND.into()) && soon.error < 4000, "{soon:?}");
        let late = trip(100 * SECOND, 5_000_000, 1_000_000, SECOND);
        assert_eq!(estimator.update(late), Estimator::default().update(late));
    }

    #[test]
    fn a_stepped_clock_starts_the_estimate_again() {
        let mut estimator = Estimator::default();
        for (sent, ahead) in [(0, SECOND), (10_000, 60 * SECOND), (20_000, 0), (0, 5000)] {
            let offset = estimator.update(trip(sent, 500, 1500, ahead)).unwrap();
            assert!(covers(offset, ahead.into()) && offset.error < 1100, "{offset:?}");
        }
    }

    #[test]
    fn impossible_times_are_ignored() {
        let honest = trip(100, 1000, 1000, SECOND);
        let mut estimator = Estimator::default();
        for lie in [
            RoundTrip { departed: honest.arrived - 1, ..honest },
            RoundTrip { departed: honest.arrived + 3000, ..honest },
            RoundTrip { sent: honest.received + 1, ..honest },
        ] {
            assert_eq!(estimator.update(lie), None);
        }
        assert!(estimator.0.is_none());
    }

    /// From nothing to a minute, with all magnitudes alike.
    fn delay() -> impl Strategy<Value = u64> {
        (0..36u32).prop_flat_map(|bits| 0..1u64 << bits)
    }

    proptest! {
        #[test]
        fn the_true_offset_is_within_the_bound(
            skew in -(1i128 << 59)..1 << 59,
            ppm in prop_oneof![Just(-200i128), Just(200), -200i128..=200],
            calls in vec([delay(), delay(), delay(), delay()], 1..40),
        ) {
            const START: u64 = 1 << 60;
            let truth = |at: u64| skew + i128::from(at - START) * ppm / 1_000_000;
            let theirs = |at: u64| (i128::from(at) + truth(at)) as u64;
            let (mut estimator, mut received) = (Estimator::default(), START + (1 << 40));
            // Each ends after the last, but may have begun before it.
            for [gap, there, held, back] in calls {
                received += gap;
                let (left, came) = (received - back, received - back - held);
                let (sent, arrived, departed) = (came - there, theirs(came), theirs(left));
                let offset = estimator.update(RoundTrip { sent, arrived, departed, received });
                let offset = offset.expect("the times are honest");
                for at in [sent, came, left, received] {
                    prop_assert!(covers(offset, truth(at)), "{offset:?} for {}", truth(at));
                }
                prop_assert!(offset.error <= (there + back) / 2 + 3 * drift(received - sent));
            }
        }
    }
}
