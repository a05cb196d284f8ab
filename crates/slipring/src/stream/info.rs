//! What a stream's halves have in common.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use slipring_channel::Status;
use tokio::sync::watch;
use tracing::Span;

use crate::Transport;

/// Keeps a listener's drain waiting.
pub(crate) type DrainGuard = watch::Receiver<()>;

#[derive(Debug)]
pub(crate) struct StreamInfo {
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
    /// As it was at first, like the reason.
    pub(super) transport: Transport,
    pub(super) reason: String,
    pub(crate) span: Span,
    pub(super) linger: Mutex<Option<Duration>>,
    _drain_guard: Option<DrainGuard>,
}

impl StreamInfo {
    pub(super) fn channel(
        status: &Status,
        drain_guard: Option<DrainGuard>,
    ) -> io::Result<Arc<Self>> {
        let (Some(local), Some(peer), Some(transport)) =
            (status.local_addr, status.peer_addr, status.transport)
        else {
            return Err(io::ErrorKind::NotConnected.into());
        };
        Ok(Self::new([local, peer], transport, status.reason.clone(), drain_guard))
    }

    pub(super) fn plain(
        addresses: [SocketAddr; 2],
        reason: String,
        drain_guard: Option<DrainGuard>,
    ) -> Arc<Self> {
        Self::new(addresses, Transport::Tcp, reason, drain_guard)
    }

    fn new(
        [local_addr, peer_addr]: [SocketAddr; 2],
        transport: Transport,
        reason: String,
        drain_guard: Option<DrainGuard>,
    ) -> Arc<Self> {
        let span = tracing::debug_span!(target: "slipring", "connection", local = %local_addr, peer = %peer_addr);
        tracing::debug!(target: "slipring", parent: &span, %transport, reason, "opened");
        Arc::new(Self {
            local_addr,
            peer_addr,
            transport,
            reason,
            span,
            linger: Mutex::default(),
            _drain_guard: drain_guard,
        })
    }

    /// The `Debug` form of a type that is called `name`.
    pub(super) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("local", &self.local_addr)
            .field("peer", &self.peer_addr)
            .finish()
    }
}

impl Drop for StreamInfo {
    fn drop(&mut self) {
        tracing::debug!(target: "slipring", parent: &self.span, "dropped");
    }
}
