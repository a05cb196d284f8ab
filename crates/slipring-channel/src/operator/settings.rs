//! The live settings by name, as text.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use slipring_fabric::Error;

use super::live;
use crate::{Polling, Result, Tuning};

const FIXED: [&str; 20] = [
    "cached_queue_pairs",
    "connect_timeout",
    "device",
    "gid",
    "key",
    "max_message_bytes",
    "max_mtu_bytes",
    "memory_budget",
    "ordered_placement",
    "pkey_index",
    "plain_tcp",
    "queue_pairs",
    "rails",
    "rdma_cm",
    "retry_timeout",
    "service_level",
    "shared_receives",
    "spin",
    "traffic_class",
    "transport",
];
const TIME: &str = "a time such as 200us, 50ms or 2s";

/// A setting with its new value.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Change {
    Count(fn(Tuning, usize) -> Tuning, usize),
    Time(fn(Tuning, Duration) -> Tuning, Duration),
    Limit(fn(Tuning, Option<Duration>) -> Tuning, Option<Duration>),
    Polling(Polling),
    TraceEvery(u32),
    Threshold(&'static AtomicU64, u64),
}

/// Reads a time such as `1s 500ms`.
pub fn parse_time(text: &str) -> Option<Duration> {
    // The parser panics on some sums near the largest duration, which so little text cannot reach.
    let is_modest = text.len() <= 48
        && text
            .split(|c: char| !c.is_ascii_digit() && !c.is_whitespace())
            .all(|number| number.len() <= 10);
    is_modest.then(|| humantime::parse_duration(text).ok())?
}

fn show(time: Duration) -> String {
    humantime::format_duration(time).to_string()
}

/// Every live setting, as [`Change::parse`] would read it.
pub(crate) fn describe(tuning: &Tuning) -> BTreeMap<String, String> {
    let polling = match tuning.polling {
        Polling::Event => "event".into(),
        Polling::Adaptive(spin) => show(spin),
        Polling::Busy => "busy".into(),
    };
    let settings = [
        ("window_bytes", tuning.window_bytes.to_string()),
        ("max_outstanding", tuning.max_outstanding.to_string()),
        ("polling", polling),
        ("timeout", tuning.timeout.map_or("none".into(), show)),
        ("keepalive", show(tuning.keepalive)),
        ("peer_timeout", tuning.peer_timeout.map_or("none".into(), show)),
        ("resume_timeout", show(tuning.resume_timeout)),
        ("idle_after", show(tuning.idle_after)),
        ("linger", tuning.linger.map_or("none".into(), show)),
        ("trace_every", live::trace_every().to_string()),
        ("slow_threshold", show(live::slow_threshold())),
        ("poll_gap", show(live::poll_gap())),
    ];
    settings.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

impl Change {
    pub(crate) fn parse(name: &str, text: &str) -> Result<Self> {
        let refuse = |allowed: &str| {
            Error::Unavailable(format!("{name} is {text:?}, but must be {allowed}"))
        };
        let count = || text.parse().map_err(|_| refuse("a whole number"));
        let time = |allowed: &str| parse_time(text).ok_or_else(|| refuse(allowed));
        let limit = || (text != "none").then(|| time("none, or a time such as 5s")).transpose();
        let threshold = |place| {
            let nanoseconds =
                time(TIME)?.as_nanos().try_into().ok().filter(|&nanoseconds| nanoseconds >= 1000);
            nanoseconds
                .map(|value| Self::Threshold(place, value))
                .ok_or_else(|| refuse("1us or more"))
        };
        let change = match (name, text) {
            ("window_bytes", _) => Self::Count(Tuning::window_bytes, count()?),
            ("max_outstanding", _) => Self::Count(Tuning::max_outstanding, count()?),
            ("polling", "event") => Self::Polling(Polling::Event),
            ("polling", "busy") => Self::Polling(Polling::Busy),
            ("polling", _) => Self::Polling(Polling::Adaptive(time(
                "event, busy, or a time to spin such as 200us",
            )?)),
            ("timeout", _) => Self::Limit(Tuning::timeout, limit()?),
            ("keepalive", _) => Self::Time(Tuning::keepalive, time(TIME)?),
            ("peer_timeout", _) => Self::Limit(Tuning::peer_timeout, limit()?),
            ("resume_timeout", _) => Self::Time(Tuning::resume_timeout, time(TIME)?),
            ("idle_after", _) => Self::Time(Tuning::idle_after, time(TIME)?),
            ("linger", _) => Self::Limit(Tuning::linger, limit()?),
            ("trace_every", _) => {
                Self::TraceEvery(text.parse().map_err(|_| refuse("a whole number, or 0 for off"))?)
            }
            ("slow_threshold", _) => threshold(&live::SLOW_THRESHOLD)?,
            ("poll_gap", _) => threshold(&live::POLL_GAP)?,
            _ if FIXED.contains(&name) => {
                return Err(Error::Unavailable(format!(
                    "{name} is fixed at the start; restart with the new value"
                ))
                .into());
            }
            _ => {
                let names = Vec::from_iter(describe(&Tuning::default()).into_keys()).join(", ");
                return Err(Error::Unavailable(format!(
                    "there is no setting {name:?}; the live ones are {names}"
                ))
                .into());
            }
        };
        change.applied_to(Tuning::default()).check().map(|()| change)
    }

    pub(crate) fn applied_to(self, tuning: Tuning) -> Tuning {
        match self {
            Self::Count(set, count) => set(tuning, count),
            Self::Time(set, time) => set(tuning, time),
            Self::Limit(set, limit) => set(tuning, limit),
            Self::Polling(polling) => tuning.polling(polling),
            Self::TraceEvery(_) | Self::Threshold(..) => tuning,
        }
    }

    /// Makes it, if it is one for the whole process.
    pub(crate) fn apply_to_process(self) {
        match self {
            Self::TraceEvery(count) => live::TRACE_EVERY.store(count, Relaxed),
            Self::Threshold(place, nanoseconds) => place.store(nanoseconds, Relaxed),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_setting_can_be_given_the_value_that_it_shows() {
        let odd = Tuning::default()
            .polling(Polling::Busy)
            .timeout(Duration::from_millis(1500))
            .window_bytes(5000);
        let changes =
            describe(&odd).into_iter().map(|(name, text)| Change::parse(&name, &text).unwrap());
        assert_eq!(
            changes.fold(Tuning::default(), |tuning, change| change.applied_to(tuning)),
            odd
        );
    }

    #[test]
    fn refusal_names_the_setting() {
        for (name, text, complaint) in [
            ("shared_receives", "true", "shared_receives is fixed at the start"),
            ("keepalive", "soon", "keepalive is \"soon\", but must be a time"),
            ("keepalive", "18446744073709551615s 1000000000ns", "but must be a time"),
            ("keepalive", "1ms", "keepalive is 1ms, but must be from 1s"),
            ("poll_gap", "0s", "poll_gap is \"0s\", but must be 1us or more"),
            ("keep_alive", "1s", "the live ones are idle_after, keepalive"),
        ] {
            let error = Change::parse(name, text).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    proptest::proptest! {
        #[test]
        fn fuzz_value_is_refused_by_name_or_keeps_the_settings_valid(
            name in proptest::sample::select(Vec::from_iter(describe(&Tuning::default()).into_keys())),
            text in r"([0-9]{1,11}(\.[0-9]{1,10})? ?(ns|us|ms|s|h|days|years|\PC)? ?){0,4}",
        ) {
            match Change::parse(&name, &text) {
                Ok(change) => change.applied_to(Tuning::default()).check().unwrap(),
                Err(error) => assert!(error.to_string().contains(&name), "{error}"),
            }
        }
    }
}
