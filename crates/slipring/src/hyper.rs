//! Streams for hyper's clients.

use std::io;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;

use crate::{Builder, Stream};

/// Connects to the host and port of a URI, in place of hyper's `HttpConnector`.
///
/// Give it to hyper-util's `Client`, or to tonic's `Endpoint::connect_with_connector`. A server needs no
/// adapter: wrap each [`Stream`] in hyper-util's `TokioIo`.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Connector {
    builder: Builder,
    under_tls: bool,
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
        Self { builder, under_tls: false }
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
        let (address, builder) = (self.locate(&uri).map_err(refuse), self.builder.clone());
        Box::pin(async move { builder.connect(address?).await.map(TokioIo::new) })
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}
