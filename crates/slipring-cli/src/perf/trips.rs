//! The distribution of round trips, and the percentiles that are asked of it.

use std::fmt;

use hdrhistogram::Histogram;
use serde::{Serialize, Serializer};

use super::units::time;

/// As many as a table has room for, and a plot has colours.
pub(super) const MAX_PERCENTILES: usize = 8;

/// Ascending, and each above 0 and at most 100.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Percentiles(Vec<f64>);

impl Default for Percentiles {
    fn default() -> Self {
        Self(vec![50.0, 99.0, 99.9])
    }
}

impl Percentiles {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let one = |text: &str| text.trim().parse().ok().filter(|&p: &f64| p > 0.0 && p <= 100.0);
        let list = text.split(',').map(one).collect::<Option<Vec<_>>>();
        let mut list = list.filter(|list| list.len() <= MAX_PERCENTILES).ok_or(format!(
            "expected up to {MAX_PERCENTILES} numbers above 0 and at most 100, such as 50,99,99.99"
        ))?;
        list.sort_by(f64::total_cmp);
        list.dedup();
        Ok(Self(list))
    }
}

/// In nanoseconds, to three digits.
#[derive(Debug, Serialize)]
pub(super) struct Trips {
    mean: f64,
    p50: u64,
    p99: u64,
    p999: u64,
    max: u64,
    #[serde(serialize_with = "as_object")]
    percentiles: Vec<(f64, u64)>,
    #[serde(skip)]
    pub(super) histogram: Histogram<u64>,
}

fn as_object<S: Serializer>(percentiles: &[(f64, u64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(percentiles.iter().map(|(percent, trip)| (percent.to_string(), trip)))
}

impl Trips {
    /// Unless nothing was timed.
    pub(super) fn new(histogram: Histogram<u64>, wanted: &Percentiles) -> Option<Self> {
        let at = |quantile| histogram.value_at_quantile(quantile);
        let percentiles = wanted.0.iter().map(|&percent| (percent, at(percent / 100.0))).collect();
        let [p50, p99, p999] = [0.5, 0.99, 0.999].map(at);
        let (mean, max) = (histogram.mean(), histogram.max());
        (!histogram.is_empty()).then_some(Self {
            mean,
            p50,
            p99,
            p999,
            max,
            percentiles,
            histogram,
        })
    }

    /// The mean, the percentiles and the maximum, each with its name.
    pub(super) fn figures(&self) -> Vec<(String, f64)> {
        let percentiles =
            self.percentiles.iter().map(|&(percent, trip)| (format!("p{percent}"), trip as f64));
        let (mean, max) = (("mean".into(), self.mean), ("max".into(), self.max as f64));
        [mean].into_iter().chain(percentiles).chain([max]).collect()
    }
}

impl fmt::Display for Trips {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = self.figures().into_iter().map(|(name, ns)| format!("{name} {}", time(ns)));
        f.write_str(&Vec::from_iter(figures).join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::rounds::Round;

    #[test]
    fn percentiles_are_those_of_the_samples() {
        let mut histogram = Round::histogram().unwrap();
        (1..=1000).for_each(|trip| histogram.saturating_record(trip));
        let trips =
            Trips::new(histogram, &Percentiles::parse("100, 25,25,99.99").unwrap()).unwrap();
        assert_eq!(trips.percentiles, [(25.0, 250), (99.99, 1000), (100.0, 1000)]);
        assert_eq!((trips.p50, trips.p99, trips.max), (500, 990, 1000));
    }

    #[test]
    fn impossible_percentiles_are_refused() {
        for text in ["", "0", "-1", "100.1", "nan", "50,", "p99", "1,2,3,4,5,6,7,8,9"] {
            assert!(Percentiles::parse(text).is_err(), "{text}");
        }
    }
}
