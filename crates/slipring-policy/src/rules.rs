//! What an operator can ask for.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use slipring_fabric::{Error, Result};

use crate::{Cgroup, Peers, Rate};

/// The rule of each cgroup that has one.
pub type Rules = BTreeMap<Cgroup, Rule>;

/// How long each batch waits before it leaves. In JSON it is `"auto"` or `{"nanoseconds": 4000}`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Delay {
    /// Always this long.
    #[serde(rename = "nanoseconds")]
    Fixed(u32),
    /// As long as keeps queues short, by the time that its sender's requests take. At most 200 µs.
    #[serde(rename = "auto")]
    Adaptive,
}

impl Delay {
    /// A fixed delay, of at most a second.
    pub fn fixed(time: Duration) -> Result<Self> {
        let refused = Error::setting("the delay", format_args!("{time:?}"), "at most 1s");
        (time <= Duration::from_secs(1))
            .then_some(Self::Fixed(time.as_nanos() as u32))
            .ok_or(refused)
    }
}

impl fmt::Display for Delay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Fixed(nanoseconds) => write!(f, "{:?}", Duration::from_nanos(nanoseconds.into())),
            Self::Adaptive => f.write_str("auto"),
        }
    }
}

/// What holds for the processes of one cgroup, and of all below it. The default asks for nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// The limit for all of them together. Those that want more get equal shares.
    pub rate: Option<Rate>,
    /// The limit for each.
    pub rate_per_process: Option<Rate>,
    /// Their send delay, unless a group further down sets one.
    pub delay: Option<Delay>,
    /// If there are any, the only peers that they may have.
    pub allow: Vec<Peers>,
    /// Peers that they may not have, unless a longer prefix allows them.
    pub deny: Vec<Peers>,
}

impl Rule {
    pub(crate) fn permits(&self, peer: IpAddr) -> bool {
        let best = |list: &[Peers]| list.iter().filter_map(|peers| peers.fit(peer)).max();
        match best(&self.deny) {
            None => self.allow.is_empty() || best(&self.allow).is_some(),
            denied => best(&self.allow) > denied,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prefix_decides_and_a_tie_denies() {
        let list = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        let permitted = |rule: &Rule| {
            ["10.0.0.1", "10.1.0.1", "10.1.0.7", "10.2.0.1", "fd00::1"]
                .map(|ip| rule.permits(ip.parse().unwrap()))
        };
        let mut rule = Rule { deny: list(&["10.1.0.0/16", "10.2.0.1"]), ..Rule::default() };
        assert_eq!(permitted(&rule), [true, false, false, false, true]);
        rule.allow = list(&["10.0.0.0/8", "10.1.0.7", "10.2.0.1"]);
        assert_eq!(permitted(&rule), [true, false, true, false, false]);
    }
}
