//! What a stream's halves have in common.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use slipring_channel::Status;
use tokio::sync::watch;
use tracing::Span;

use crate::Transport;

/// Keeps a listener's drain waiting.
pub(crate) type Ticket = watch::Receiver<()>;

#[derive(Debug)]
pub(crate) struct About {
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
    /// As it was at first, like the reason.
    pub(super) transport: Transport,
    pub(super) reason: String,
    pub(crate) span: Span,
    _ticket: Option<Ticket>,
}

impl About {
    pub(super) fn channel(status: &Status, ticket: Option<Ticket>) -> io::Result<Arc<Self>> {
        let (Some(local), Some(peer), Some(transport)) =
            (status.local_addr, status.peer_addr, status.transport)
        else {
            return Err(io::ErrorKind::NotConnected.into());
        };
        Ok(Self::new([local, peer], transport, status.reason.clone(), ticket))
    }

    pub(super) fn plain(
        addresses: [SocketAddr; 2],
        reason: String,
        ticket: Option<Ticket>,
    ) -> Arc<Self> {
        Self::new(addresses, Transport::Tcp, reason, ticket)
    }

    fn new(
        [local_addr, peer_addr]: [SocketAddr; 2],
        transport: Transport,
        reason: String,
        ticket: Option<Ticket>,
    ) -> Arc<Self> {
        let span = tracing::debug_span!(target: "slipring", "connection", local = %local_addr, peer = %peer_addr);
        tracing::debug!(target: "slipring", parent: &span, %transport, reason, "opened");
        Arc::new(Self { local_addr, peer_addr, transport, reason, span, _ticket: ticket })
    }

    /// The `Debug` form of a type that is called `name`.
    pub(super) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("local", &self.local_addr)
            .field("peer", &self.peer_addr)
            .finish()
    }
}

impl Drop for About {
    fn drop(&mut self) {
        tracing::debug!(target: "slipring", parent: &self.span, "dropped");
    }
}
