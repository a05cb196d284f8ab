//! Splitting a call's time into its parts.

use super::offset::{Estimator, Offset, RoundTrip};
use crate::rpc::wire::Times;

/// Nanoseconds, which add up to the call's total.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Parts {
    /// Waiting for a connection, a place or the outbox.
    pub(super) client_queue: u64,
    /// The rest, if the server explained it.
    pub(super) away: Option<Away>,
    pub(super) total: u64,
}

/// The time from leaving the client's outbox to the answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Away {
    /// One way, within the offset's error. The sum of the two does not depend on the offset.
    pub(super) request: u64,
    pub(super) reply: u64,
    /// Waiting for the service, and in the server's outbox.
    pub(super) server_queue: u64,
    pub(super) handling: u64,
    pub(super) offset: Offset,
}

impl Away {
    pub(super) fn network(self) -> u64 {
        self.request + self.reply
    }
}

impl Parts {
    /// For a call of which we know only our own times.
    pub(super) fn unexplained(began: u64, queued: u64, ended: u64) -> Self {
        let total = ended.saturating_sub(began);
        Self { client_queue: queued.saturating_sub(began).min(total), away: None, total }
    }

    /// `None` means that the server's times are impossible.
    pub(super) fn explained(
        began: u64,
        times: Times,
        received: u64,
        estimator: &mut Estimator,
    ) -> Option<Self> {
        let Times { sent, arrived, started, finished, departed } = times;
        if sent < began || ![arrived, started, finished, departed].is_sorted() {
            return None;
        }
        let offset = estimator.update(RoundTrip { sent, arrived, departed, received })?;
        // A server whose clock is fast can claim a little more than the whole round trip.
        let held = (departed - arrived).min(received - sent);
        let (network, handling) = (received - sent - held, (finished - started).min(held));
        let request = i128::from(arrived) - i128::from(sent) - offset.nanos;
        let request = request.clamp(0, network.into()) as u64;
        let (reply, server_queue) = (network - request, held - handling);
        let away = Some(Away { request, reply, server_queue, handling, offset });
        Some(Self { client_queue: sent - began, away, total: received - began })
    }

    /// Each part that applies, with its name.
    pub(super) fn named(self) -> impl Iterator<Item = (&'static str, u64)> {
        let rest = self.total - self.client_queue;
        [
            ("client_queue", Some(self.client_queue)),
            ("network", self.away.map(Away::network)),
            ("server_queue", self.away.map(|away| away.server_queue)),
            ("handling", self.away.map(|away| away.handling)),
            ("unknown", (self.away.is_none() && rest > 0).then_some(rest)),
        ]
        .into_iter()
        .filter_map(|(name, nanos)| Some((name, nanos?)))
    }

    /// The name of the longest.
    pub(super) fn dominant(self) -> &'static str {
        self.named().max_by_key(|part| part.1).map_or("unknown", |part| part.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TIMES: Times =
        Times { sent: 110, arrived: 9130, started: 9160, finished: 9560, departed: 9565 };

    #[test]
    fn a_call_is_split_by_its_timestamps() {
        let parts = Parts::explained(100, TIMES, 585, &mut Estimator::default()).unwrap();
        assert_eq!(
            Vec::from_iter(parts.named()),
            [("client_queue", 10), ("network", 40), ("server_queue", 35), ("handling", 400)]
        );
        assert_eq!((parts.total, parts.dominant()), (485, "handling"));
        let away = parts.away.unwrap();
        assert_eq!((away.request, away.reply, away.offset.nanos), (20, 20, 9000));
    }

    #[test]
    fn an_earlier_call_shows_which_way_was_slow() {
        let mut estimator = Estimator::default();
        Parts::explained(100, TIMES, 585, &mut estimator);
        let at = 9000 + 1000 + 50_000;
        let times = Times { sent: 1000, arrived: at, started: at, finished: at, departed: at };
        let parts = Parts::explained(1000, times, 51_100, &mut estimator).unwrap();
        let away = parts.away.unwrap();
        assert_eq!((away.request, away.reply, parts.dominant()), (50_000, 100, "network"));
    }

    #[test]
    fn times_out_of_order_explain_nothing() {
        for lie in [Times { sent: 99, ..TIMES }, Times { started: 9561, ..TIMES }] {
            assert_eq!(Parts::explained(100, lie, 585, &mut Estimator::default()), None);
        }
        assert_eq!(Parts::unexplained(100, 110, 585).dominant(), "unknown");
        assert_eq!(Vec::from_iter(Parts::unexplained(1, 9, 9).named()), [("client_queue", 8)]);
    }

    fn absurd() -> impl Strategy<Value = u64> {
        prop_oneof![0..4u64, u64::MAX - 3..=u64::MAX, any::<u64>()]
    }

    proptest! {
        #[test]
        fn parts_add_up_whatever_the_server_says(
            calls in proptest::collection::vec(
                (proptest::array::uniform3(absurd()), proptest::array::uniform4(absurd()), 0..4),
                1..20,
            ),
        ) {
            let mut estimator = Estimator::default();
            for (mut ours, mut theirs, disorder) in calls {
                if disorder > 0 {
                    ours.sort_unstable();
                    theirs.sort_unstable();
                }
                let ([began, sent, ended], [arrived, started, finished, departed]) = (ours, theirs);
                let times = Times { sent, arrived, started, finished, departed };
                let parts = Parts::explained(began, times, ended, &mut estimator)
                    .unwrap_or_else(|| Parts::unexplained(began, sent, ended));
                let sum: u64 = parts.named().map(|part| part.1).sum();
                prop_assert_eq!(sum, ended.saturating_sub(began));
            }
        }
    }
}
