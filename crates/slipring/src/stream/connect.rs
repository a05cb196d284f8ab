//! Reaching a server, as Slipring or else as plain TCP.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use slipring_channel::{ConnectError, Error};
use tokio::net::{TcpStream, ToSocketAddrs, lookup_host};

use crate::reactor::Pool;
use crate::{Builder, Stream, Transport};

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
        let error = loop {
            let endpoint = pool.open(|context| {
                let channel = context.connect(address)?;
                context.limit_connecting(channel, limit).map(|()| channel)
            })?;
            let error = match endpoint.established().await {
                Ok(status) => return Self::on_channel(endpoint.into(), &status, None),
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
        let socket = tokio::time::timeout(limit, TcpStream::connect(address)).await??;
        Self::on_socket(socket, address, format!("the server is plain TCP: {error}"), None)
    }
}
