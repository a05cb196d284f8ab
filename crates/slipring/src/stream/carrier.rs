//! What carries one direction of a stream.

use std::io;
use std::sync::Arc;

use slipring_channel::Error;
use slipring_channel::runtime::Waiter;
use tokio::io::{Interest, Ready};
use tokio::net::TcpStream;

use crate::reactor::Endpoint;

/// A channel, or half of a plain socket.
#[derive(Debug)]
pub(super) enum Carrier<H> {
    Channel(Arc<Endpoint>),
    Plain(H),
}

impl<H: AsRef<TcpStream>> Carrier<H> {
    /// Waits until a read or a write would not block, whichever `interest` names.
    pub(super) async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        let endpoint = match self {
            Self::Channel(endpoint) => endpoint,
            Self::Plain(half) => return half.as_ref().ready(interest).await,
        };
        let waiters = match (interest.is_readable(), interest.is_writable()) {
            (true, true) => &[Waiter::ReadReadiness, Waiter::WriteReadiness][..],
            (false, true) => &[Waiter::WriteReadiness],
            (_, false) => &[Waiter::ReadReadiness],
        };
        let ready = endpoint.when_ready(waiters, |channel| {
            let mut ready = Ready::EMPTY;
            if interest.is_readable()
                && let Ok(has_bytes) = channel.check_readable()
            {
                ready |=
                    if has_bytes { Ready::READABLE } else { Ready::READABLE | Ready::READ_CLOSED };
            }
            if interest.is_writable() && channel.check_writable().is_ok() {
                ready |= if channel.check_alive().is_ok() {
                    Ready::WRITABLE
                } else {
                    Ready::WRITABLE | Ready::WRITE_CLOSED
                };
            }
            if interest.is_error()
                && !matches!(channel.check_alive(), Ok(()) | Err(Error::PeerClosed))
            {
                ready |= Ready::ERROR;
            }
            if ready.is_empty() { Err(Error::WouldBlock) } else { Ok(ready) }
        });
        ready.await
    }
}
