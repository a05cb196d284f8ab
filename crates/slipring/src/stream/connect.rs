//! Reaching a server, as Slipring or else as plain TCP.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use slipring_channel::{ConnectError, Error};
use tokio::net::{TcpStream, ToSocketAddrs, lookup_host};

use super::plain_servers;
use crate::reactor::{Pool, within};
use crate::{Builder, Stream, Transport};

/// A server of ours greets from a thread that does little else. One that is silent for this long waits for more from us.
const GREETING_TIMEOUT: Duration = Duration::from_millis(500);

/// How a handshake failed.
fn cause(error: &io::Error) -> Option<&ConnectError> {
    if let Error::Connect(cause) = error.get_ref()?.downcast_ref()? { Some(cause) } else { None }
}

impl Stream {
    pub(crate) async fn connect_with(
        address: impl ToSocketAddrs,
        builder: &Builder,
    ) -> io::Result<Self> {
        let pool = Pool::current(builder)?;
        if builder.plain_tcp && pool.settings.options.has_key() {
            return Err(Error::plain_tcp_with_key().into());
        }
        let required = pool.settings.options.required_transport();
        let may_be_plain = builder.plain_tcp && matches!(required, None | Some(Transport::Tcp));
        let mut failure = io::Error::new(io::ErrorKind::InvalidInput, "the name has no address");
        for address in Vec::from_iter(lookup_host(address).await?) {
            match Self::dial(address, &pool, may_be_plain).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
            tracing::debug!(target: "slipring", %address, error = %failure, "cannot connect");
        }
        Err(failure)
    }

    async fn dial(address: SocketAddr, pool: &Arc<Pool>, may_be_plain: bool) -> io::Result<Self> {
        let (limit, mut hung_up_before) = (pool.settings.options.time_limit(), false);
        if may_be_plain && let Some(reason) = plain_servers::recall(address) {
            return Self::dial_plain(address, reason, pool).await;
        }
        let error = loop {
            let endpoint = pool.open(|context| {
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
                // So does a server of ours that is restarting.
                Some(ConnectError::HungUp) if !std::mem::replace(&mut hung_up_before, true) => {}
                Some(ConnectError::HungUp | ConnectError::Foreign | ConnectError::TimedOut(_)) => {
                    break error;
                }
                _ => return Err(error),
            }
        };
        let reason = format!("the server is plain TCP: {error}");
        plain_servers::remember(address, reason.clone());
        Self::dial_plain(address, reason, pool).await
    }

    async fn dial_plain(address: SocketAddr, reason: String, pool: &Pool) -> io::Result<Self> {
        pool.settings.check_plain_peer(address.ip())?;
        let limit = pool.settings.options.time_limit();
        let connected = within(limit, TcpStream::connect(address)).await?;
        // What listens there next may be another program.
        let socket = connected
            .unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
            .inspect_err(|_| plain_servers::forget(address))?;
        Self::on_socket(socket, address, reason, None)
    }
}
