//! Lets `axum::serve` take a [`Listener`].

use std::io;
use std::net::SocketAddr;

use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;

use crate::{Connection, Listener, Stream};

/// Serve `router.into_make_service_with_connect_info::<Connection>()`, and handlers can take a `ConnectInfo<Connection>`.
impl Connected<IncomingStream<'_, Listener>> for Connection {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        stream.io().connection()
    }
}

/// For axum's `ConnectInfo<SocketAddr>`, serve `listener.tap_io(|_| {})`, from its `ListenerExt`.
impl axum::serve::Listener for Listener {
    type Io = Stream;
    type Addr = SocketAddr;

    /// After a drain it waits for ever, since axum has no other way to hear of the end.
    async fn accept(&mut self) -> (Stream, SocketAddr) {
        match Listener::accept(self).await {
            Ok(accepted) => accepted,
            Err(_) => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Listener::local_addr(self)
    }
}
