//! Which transport and paths a run has used.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use slipring::PathStatus;
use slipring_channel::{Channel, Context};

/// How the messages travelled at the end.
#[derive(Debug, Serialize)]
pub(super) struct TransportReport {
    pub(super) transport: String,
    /// Why each better transport was not used.
    pub(super) reason: String,
    pub(super) route: String,
    /// How often a channel changed transport.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) moves: Option<u64>,
    /// Its paths through adapters, if it has several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) paths: Vec<Path>,
}

impl TransportReport {
    pub(super) fn of_stream(stream: &slipring::Stream) -> Self {
        let (transport, reason) = (stream.transport().to_string(), stream.reason());
        let paths = Path::list(stream.paths());
        Self { transport, reason, route: "a Slipring stream".into(), moves: None, paths }
    }

    pub(super) fn of_channel(context: &Context, channel: Channel) -> Result<Self> {
        let status = context.status(channel)?;
        let transport = status.transport.map_or("none".into(), |transport| transport.to_string());
        let (moves, paths) = (Some(status.moves), Path::list(status.paths));
        Ok(Self { transport, reason: status.reason, route: status.route, moves, paths })
    }
}

impl fmt::Display for TransportReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.transport, self.route)
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Path {
    pub(super) port: String,
    pub(super) sent_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) trouble: Option<String>,
}

impl Path {
    fn list(paths: Vec<PathStatus>) -> Vec<Self> {
        let several = paths.len() > 1;
        let paths = paths.into_iter().filter(|_| several);
        paths
            .map(|PathStatus { port, sent_bytes, trouble, .. }| Self { port, sent_bytes, trouble })
            .collect()
    }
}
