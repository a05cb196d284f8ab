//! Streams for hyper's clients.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::client::legacy::connect::{self, Connected};
use hyper_util::rt::TokioIo;
use slipring_channel::runtime::lock;

use crate::{Builder, Connection, Stream};

/// Connects to the host and port of a URI, in place of hyper's `HttpConnector`.
///
/// Give it to hyper-util's `Client`, or to tonic's `Endpoint::connect_with_connector`. A server needs no
/// adapter: wrap each [`Stream`] in hyper-util's `TokioIo`.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Connector {
    builder: Builder,
    under_tls: bool,
    /// The latest to each host and port. Clones share them.
    connections: Arc<Mutex<HashMap<(String, u16), Connection>>>,
}

impl Connector {
    /// One with the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows `https`, because a layer above adds TLS. Otherwise that is refused, lest it go out in the clear.
    pub fn under_tls(self) -> Self {
        Self { under_tls: true, ..self }
    }

    /// The latest connection that this or a clone has made to the host and port of `uri`, unless that has gone.
    ///
    /// A tonic `Channel` has one connection at a time, so give each its own connector. A grant is of one connection, and is
    /// refused as stale on any other. hyper's client can have several, and puts the one that it used in each response's extensions.
    pub fn connection(&self, uri: &Uri) -> Option<Connection> {
        let latest = lock(&self.connections).get(&self.locate(uri).ok()?).cloned();
        latest.filter(Connection::is_alive)
    }

    fn locate(&self, uri: &Uri) -> Result<(String, u16), &'static str> {
        let usual_port = match uri.scheme_str() {
            Some("https") if self.under_tls => 443,
            Some("https") => return Err("https needs a TLS layer, and then Connector::under_tls"),
            Some("http") => 80,
            _ => return Err("it must begin with http:// or https://"),
        };
        let host = uri.host().ok_or("it has no host")?.trim_matches(['[', ']']);
        Ok((host.into(), uri.port_u16().unwrap_or(usual_port)))
    }
}

impl From<Builder> for Connector {
    fn from(builder: Builder) -> Self {
        Self { builder, ..Self::default() }
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let refuse = |why| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("cannot connect to {uri}: {why}"))
        };
        let (address, this) = (self.locate(&uri).map_err(refuse), self.clone());
        Box::pin(async move {
            let address = address?;
            let stream = this.builder.connect(address.clone()).await?;
            let mut connections = lock(&this.connections);
            if connections.len() == connections.capacity() {
                connections.retain(|_, connection| connection.0.endpoint.strong_count() > 0);
            }
            connections.insert(address, stream.connection());
            Ok(TokioIo::new(stream))
        })
    }
}

impl connect::Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().extra(self.connection())
    }
}
