//! Rates as people write them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use slipring_fabric::{Error, Result};

const RANGE: RangeInclusive<u64> = 100_000..=100_000_000_000_000;

/// From 100 kbit/s to 100 Tbit/s. In JSON it is a number of bits a second.
///
/// It reads `4Gbit`, `4 Gb/s`, `4Gbps`, `500MB/s` and `1.5GiB/s`, and refuses what could mean bits or bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Rate(u64);

impl Rate {
    /// Bits a second.
    pub fn bits_per_second(self) -> u64 {
        self.0
    }
}

impl TryFrom<u64> for Rate {
    type Error = Error;

    fn try_from(bits_per_second: u64) -> Result<Self> {
        let value = format_args!("{bits_per_second} bit/s");
        let refused = Error::setting("the rate", value, "from 100kbit to 100Tbit");
        RANGE.contains(&bits_per_second).then_some(Self(bits_per_second)).ok_or(refused)
    }
}

/// The bits in a unit.
fn bits_in(unit: &str) -> Option<f64> {
    let power = "kmgt".find(unit.chars().next()?.to_ascii_lowercase());
    let (prefix, rest) = unit.split_at(usize::from(power.is_some()));
    let binary = rest.strip_prefix('i').filter(|_| power.is_some());
    let (base, rest) = binary.map_or((1000.0_f64, rest), |rest| (1024.0, rest));
    let word = rest.to_ascii_lowercase();
    let bits = match (word.strip_suffix("/s").unwrap_or(&word), rest) {
        ("bit" | "bits", _) => 1.0,
        ("byte" | "bytes", _) => 8.0,
        (_, "B/s" | "Bps") => 8.0,
        // Written all in small letters, these are bytes to `tc` and bits to most people.
        (_, "b/s" | "bps") if prefix.starts_with(char::is_uppercase) => 1.0,
        _ => return None,
    };
    Some(bits * base.powi(power.map_or(0, |power| power as i32 + 1)))
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (number, unit) = text.split_at(digits);
        let Some((number, bits)) = number.parse::<f64>().ok().zip(bits_in(unit.trim_start()))
        else {
            let allowed = "a number and a unit that says bits or bytes, such as 4Gbit or 500MB/s";
            return Err(Error::setting("the rate", format_args!("{text:?}"), allowed));
        };
        Self::try_from((number * bits).round() as u64)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1e12, "T"), (1e9, "G"), (1e6, "M")];
        let (scale, prefix) =
            units.into_iter().find(|unit| self.0 as f64 >= unit.0).unwrap_or((1e3, "k"));
        write!(f, "{}{prefix}bit", self.0 as f64 / scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bits(text: &str) -> Option<u64> {
        text.parse().ok().map(Rate::bits_per_second)
    }

    #[test]
    fn clear_units_are_read() {
        for text in
            ["4Gbit", "4gbit", " 4 Gbit/s ", "4Gb/s", "4Gbps", "500MB/s", "500MBps", ".5Gbytes/s"]
        {
            assert_eq!(bits(text), Some(4_000_000_000), "{text}");
        }
        assert_eq!(bits("1.5GiB/s"), Some(12 << 30));
        assert_eq!(bits("125000B/s"), Some(1_000_000));
        assert_eq!(bits("100kbit"), Some(100_000));
    }

    #[test]
    fn unclear_and_absurd_rates_are_refused() {
        for text in [
            "",
            "4",
            "4G",
            "4Gb",
            "4GB",
            "4gbps",
            "500mb/s",
            "4GBPS",
            "1,5Gbit",
            "-1Gbit",
            "0Gbit",
            "1e9bit",
            "1.2.3Gbit",
            "Gbit",
            "4Ébit",
            "99kbit",
            "101Tbit",
            "4Gbit/m",
            "1000000ibit",
        ] {
            assert_eq!(bits(text), None, "{text}");
        }
    }

    #[test]
    fn what_is_shown_reads_back() {
        for rate in [100_000, 1_234_567, 12 << 30, 99_999_999_999_999].map(Rate) {
            assert_eq!(bits(&rate.to_string()), Some(rate.0));
        }
    }
}
