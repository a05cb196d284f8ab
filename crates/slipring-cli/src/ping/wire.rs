//! What the two ends of a ping say.
//!
//! A channel's first message is `ping ` and a [`Request`] in JSON. The answer is JSON too, or plain text
//! that says why the request is refused.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use slipring_link::Options;

const PREFIX: &[u8] = b"ping ";

/// The longest message that either end reads.
pub(super) const MAX_MESSAGE_BYTES: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    /// Answer with your [`End`](super::verdict::End), and then send each message back.
    Echo,
    /// Ping `peer`, and answer with the [`Report`](super::report::Report).
    Probe { peer: String, plan: Plan },
}

/// Whether a channel's first message is meant for [`answer`](super::answer).
pub(crate) fn is_request(message: &[u8]) -> bool {
    message.starts_with(PREFIX)
}

impl Request {
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        Ok([PREFIX, &serde_json::to_vec(self)?].concat())
    }

    pub(super) fn decode(message: &[u8]) -> Result<Self> {
        let request =
            message.strip_prefix(PREFIX).and_then(|json| serde_json::from_slice(json).ok());
        request.context("the server does not know this request")
    }
}

pub(super) fn decode_answer<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    serde_json::from_slice(message).map_err(|_| {
        anyhow!(
            "the peer declined: {}",
            String::from_utf8_lossy(&message[..message.len().min(300)])
        )
    })
}

/// How to ping.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// `auto` or a transport, in place of the pinging host's setting.
    pub(super) transport: Option<String>,
    pub(super) count: u32,
    /// The time for connecting, and again for the messages.
    pub(super) seconds: u64,
}

impl Default for Plan {
    fn default() -> Self {
        Self { transport: None, count: 10, seconds: 10 }
    }
}

impl Plan {
    pub(super) const MAX_COUNT: u32 = 10_000;
    pub(super) const MAX_SECONDS: u64 = 60;

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }

    /// Changes `options` to suit. It checks the plan, which may be a client's.
    pub(super) fn apply(&self, options: &Options) -> Result<Options> {
        let (count, seconds) = (1..=Self::MAX_COUNT, 1..=Self::MAX_SECONDS);
        ensure!(count.contains(&self.count), "the count must be in {count:?}");
        ensure!(seconds.contains(&self.seconds), "the timeout must be in {seconds:?}");
        let transport = match self.transport.as_deref() {
            None => options.required_transport(),
            Some("auto") => None,
            Some(name) => Some(name.parse()?),
        };
        Ok(options.clone().transport(transport).connect_timeout(self.timeout()))
    }
}
