//! What a running process can be told.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use slipring_fabric::Error;

use crate::Result;

const DAY: Duration = Duration::from_secs(86_400);

/// A time in JSON is a number of seconds, as in a report.
mod seconds {
    use std::time::Duration;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_f64(time.as_secs_f64())
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(from)?).map_err(Error::custom)
    }
}

/// A change to a running process.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Command {
    /// Gives live settings these values, in all contexts and those that are made later. If one is refused, none changes.
    Set(Vec<(String, String)>),
    /// Moves these channels to TCP, or with `false` lets them go back.
    HoldOnTcp(Selector, bool),
    /// Adds a rule to the filter.
    Filter(FilterRule),
    /// Removes all its rules.
    ClearFilter,
}

/// What a command has done.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Outcome {
    /// The channels that it has moved, or that the filter now applies to.
    pub channels: usize,
    /// Why each of the other channels that it selected could not be moved.
    pub refusals: Vec<String>,
    /// Contexts that are not being polled. They carry it out when they are.
    pub stalled_contexts: usize,
}

/// Some of a process's channels. By default it is all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Selector {
    /// Only those whose peer has this address.
    pub ip: Option<IpAddr>,
    /// Only those whose peer has this port.
    pub port: Option<u16>,
    /// Only the one with this [`id`](super::ChannelReport::id).
    pub channel: Option<u64>,
}

impl Selector {
    pub(crate) fn selects(&self, channel: u64, peer: Option<SocketAddr>) -> bool {
        self.channel.is_none_or(|wanted| wanted == channel)
            && self.ip.is_none_or(|ip| {
                peer.is_some_and(|peer| peer.ip().to_canonical() == ip.to_canonical())
            })
            && self.port.is_none_or(|port| peer.is_some_and(|peer| peer.port() == port))
    }
}

/// What the filter does to a batch of outgoing messages. Each still arrives once and in order, unless the channel fails.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// It is lost, and sent again after 200 ms like a lost packet. Then it meets the filter again.
    Drop,
    /// It leaves this much later, and so does what follows it meanwhile.
    #[serde(rename = "delay_seconds", with = "seconds")]
    Delay(Duration),
    /// One of the channel's queue pairs is destroyed under it, or if it uses none then its socket.
    Break,
}

/// One of the filter's rules.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FilterRule {
    /// What it does.
    pub action: Action,
    /// To which channels, those that connect later included.
    pub selector: Selector,
    /// To which share of their batches: above 0, and up to 1.
    pub probability: f64,
    /// For how much longer, up to a day. No fault is left on by mistake.
    #[serde(rename = "seconds", with = "seconds")]
    pub lasts: Duration,
}

impl FilterRule {
    /// A rule for every batch of every channel, for a minute.
    pub fn new(action: Action) -> Self {
        Self {
            action,
            selector: Selector::default(),
            probability: 1.0,
            lasts: Duration::from_secs(60),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let delay = if let Action::Delay(delay) = self.action { delay } else { DAY };
        if !(self.probability > 0.0 && self.probability <= 1.0) {
            return Err(Error::setting(
                "the probability",
                self.probability,
                "above 0, and up to 1",
            )
            .into());
        }
        for (name, time) in [("the delay", delay), ("the rule's duration", self.lasts)] {
            if time.is_zero() || time > DAY {
                return Err(Error::setting(
                    name,
                    format_args!("{time:?}"),
                    "above 0, and up to a day",
                )
                .into());
            }
        }
        Ok(())
    }
}

impl fmt::Display for FilterRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.action {
            Action::Drop => f.write_str("drop")?,
            Action::Delay(delay) => write!(f, "delay by {delay:?}")?,
            Action::Break => f.write_str("break the lane under")?,
        }
        write!(f, " {}% of batches", (self.probability * 1e6).round() / 1e4)?;
        let Selector { ip, port, channel } = self.selector;
        channel.map_or(Ok(()), |channel| write!(f, " of channel {channel}"))?;
        ip.map_or(Ok(()), |ip| write!(f, " to {ip}"))?;
        port.map_or(Ok(()), |port| write!(f, " port {port}"))?;
        write!(f, " for {:.0} s", self.lasts.as_secs_f64())
    }
}
