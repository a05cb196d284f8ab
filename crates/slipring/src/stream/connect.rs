//! Reaching a server, as Slipring or else as plain TCP.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use slipring_channel::runtime::check_plain_tcp;
use slipring_channel::{ConnectError, Error};
use tokio::net::{TcpStream, ToSocketAddrs, lookup_host};

use super::Stream;
use super::plain_servers;
use crate::reactor::{ShardSet, within};
use crate::{Builder, Transport};

/// A server of ours greets from a thread that does little else. One that is silent for this long waits for more from us.
const GREETING_TIMEOUT: Duration = Duration::from_millis(500);

/// How a handshake failed.
fn cause(error: &io::Error) -> Option<&ConnectError> {
    if let Error::Connect(cause) = error.get_ref()?.downcast_ref()? { Some(cause) } else { None }
}

impl Builder {
    /// Like [`Stream::connect`], with these settings.
    ///
    /// # Cancel safety
    /// If it is dropped, the server may accept a stream that ends at once.
    pub async fn connect(&self, address: impl ToSocketAddrs) -> io::Result<Stream> {
        Stream::connect_with(address, self).await
    }
}

impl Stream {
    pub(super) async fn connect_with(
        address: impl ToSocketAddrs,
        builder: &Builder,
    ) -> io::Result<Self> {
        let shard_set = ShardSet::current(builder)?;
        if builder.plain_tcp {
            check_plain_tcp(&shard_set.settings.options)?;
        }
        let required = shard_set.settings.options.required_transport();
        let may_be_plain = builder.plain_tcp && matches!(required, None | Some(Transport::Tcp));
        let mut failure = io::Error::new(io::ErrorKind::InvalidInput, "the name has no address");
        for address in Vec::from_iter(lookup_host(address).await?) {
            // Boxed, since the future of a whole connection would otherwise be as large as its handshake.
            match Box::pin(Self::dial(address, &shard_set, may_be_plain)).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
            tracing::debug!(target: "slipring", %address, error = %failure, "cannot connect");
        }
        Err(failure)
    }

    async fn dial(
        address: SocketAddr,
        shard_set: &Arc<ShardSet>,
        may_be_plain: bool,
    ) -> io::Result<Self> {
        let (limit, mut hung_up_before) = (shard_set.settings.options.time_limit(), false);
        if may_be_plain && let Some(reason) = plain_servers::recall(address) {
            return Self::dial_plain(address, reason, shard_set).await;
        }
        let error = loop {
            let endpoint = shard_set.open(|context| {
                let channel = context
                    .connect_if_greeted(address, may_be_plain.then_some(GREETING_TIMEOUT))?;
                context.limit_connecting(channel, limit).map(|()| channel)
            })?;
            let error = match endpoint.established().await {
                Ok(status) => {
                    if may_be_plain {
                        plain_servers::forget(address);
                    }
                    endpoint.note_accepted();
                    return Self::on_channel(endpoint.into(), &status, None);
                }
                // One that has finished a handshake is not plain.
                Err(error) if !may_be_plain || endpoint.status()?.peer_addr.is_some() => {
                    return Err(error);
                }
                Err(error) => error,
            };
            match cause(&error) {
                // A restarting Slipring server also hangs up, so try once more.
                Some(ConnectError::HungUp) if !std::mem::replace(&mut hung_up_before, true) => {}
                Some(ConnectError::HungUp | ConnectError::Foreign | ConnectError::TimedOut(_)) => {
                    break error;
                }
                _ => return Err(error),
            }
        };
        let reason = format!("the server is plain TCP: {error}");
        plain_servers::remember(address, reason.clone());
        Self::dial_plain(address, reason, shard_set).await
    }

    async fn dial_plain(
        address: SocketAddr,
        reason: String,
        shard_set: &ShardSet,
    ) -> io::Result<Self> {
        shard_set.settings.check_plain_peer(address.ip())?;
        let limit = shard_set.settings.options.time_limit();
        let connected = within(limit, TcpStream::connect(address)).await?;
        // What listens there next may be another program.
        let socket = connected
            .unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
            .inspect_err(|_| plain_servers::forget(address))?;
        Self::on_socket(socket, address, reason, None)
    }
}
