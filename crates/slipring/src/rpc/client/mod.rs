//! The calling end.

mod connection;
mod dialer;
mod open;
mod pending;
mod task;

use std::fmt::Display;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use connection::Outgoing;
use dialer::Dialer;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use pending::Pending;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::codec::{decode, encode};
use super::text::printable;
use super::trace::{self, Sample};
use super::{Error, ErrorKind, Method, Replies, Request, Response, Result, Streaming};
use crate::Builder;
use crate::remote::Peer;

/// Makes calls to one address. Clones are cheap, and share the connection.
///
/// When the connection is lost, the calls under way fail, and the next call connects again. When the server
/// drains, they finish while new ones go to a new connection. A call waits while the connection has
/// [as many as the server allows](super::Server::max_calls).
#[derive(Debug, Clone)]
pub struct Client {
    dialer: Arc<Dialer>,
    timeout: Option<Duration>,
    deadline: Option<Instant>,
}

fn encode_request(method: &str, request: &impl Serialize) -> Result<Bytes> {
    encode(request).map_err(|why| Error::before(ErrorKind::Encoding, why).in_method(method).given())
}

fn mismatch(method: &str, why: impl Display) -> Error {
    Error::after(ErrorKind::Encoding, why).in_method(method).given()
}

fn decode_reply<R: DeserializeOwned>(method: &str, reply: &[u8]) -> Result<R> {
    decode(reply).map_err(|why| mismatch(method, why))
}

impl Response {
    #[inline]
    fn into_one(self, method: &str) -> Result<Bytes> {
        let Self::One(reply) = self else { return Err(mismatch(method, "it streams its replies")) };
        Ok(reply)
    }
}

impl Client {
    /// Connects to `HOST:PORT`, with the default settings.
    ///
    /// # Cancel safety
    /// If it is dropped, the server may see a connection with no calls.
    pub async fn connect(address: impl Display) -> Result<Self> {
        let client = Self::lazy(address, Builder::new());
        client.dialer.connection().await.map_err(Error::given)?;
        Ok(client)
    }

    /// One that connects to `HOST:PORT` at its first call. The name is resolved for each new connection.
    pub fn lazy(address: impl Display, builder: Builder) -> Self {
        Self {
            dialer: Arc::new(Dialer::new(address.to_string(), builder)),
            timeout: None,
            deadline: None,
        }
    }

    /// A clone that gives each call this long, for connecting, waiting and all its replies.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// A clone whose calls all end by `deadline`. A handler can pass on [its own](super::Call::deadline).
    #[must_use]
    pub fn with_deadline(&self, deadline: impl Into<Option<Instant>>) -> Self {
        Self { deadline: deadline.into(), ..self.clone() }
    }

    /// The server, for [remote memory](crate::remote), on the connection that calls now use. It connects if
    /// there is none. A grant is of one connection, so after a new one, ask again.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn remote(&self) -> Result<Peer> {
        let peer = self.dialer.connection().await.map_err(Error::given)?.peer.upgrade();
        peer.map_err(|error| Error::before(ErrorKind::Unavailable, error).given())
    }

    /// Calls a method, and waits for its reply.
    ///
    /// # Cancel safety
    /// Dropping it cancels the handler, which may already have run.
    pub async fn call<Q: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<Q, R>,
        request: &Q,
    ) -> Result<R> {
        let name = method.name();
        let response = self.exchange(name, &encode_request(name, request)?, None).await?;
        decode_reply(name, &response.into_one(name)?)
    }

    /// Calls a streaming method, and waits until its handler has given the stream.
    ///
    /// # Cancel safety
    /// Dropping it cancels the handler, which may already have run.
    pub async fn stream<Q, R>(&self, method: Streaming<Q, R>, request: &Q) -> Result<Replies<R>>
    where
        Q: Serialize,
        R: DeserializeOwned + 'static,
    {
        let name = method.name();
        match self.exchange(name, &encode_request(name, request)?, None).await? {
            Response::One(_) => Err(mismatch(name, "it has a single reply")),
            Response::Many(replies) => {
                let decode_next = move |mut replies: Replies<Bytes>| async move {
                    let Some(reply) = replies.next().await else { return Ok(None) };
                    Ok(Some((decode_reply(name, &reply?)?, replies)))
                };
                Ok(futures_util::stream::try_unfold(replies, decode_next).boxed())
            }
        }
    }

    /// Calls a method with bytes, and waits for its single reply. A short reply shares a buffer with its
    /// neighbours, so copy one that you keep.
    ///
    /// # Cancel safety
    /// Dropping it cancels the handler, which may already have run.
    pub async fn call_raw(&self, method: &str, body: impl Into<Bytes>) -> Result<Bytes> {
        self.exchange(method, &body.into(), None).await?.into_one(method)
    }

    /// Sends any request, and waits for its reply or the start of its replies.
    ///
    /// # Cancel safety
    /// Dropping it cancels the handler, which may already have run.
    pub async fn send(&self, request: Request) -> Result<Response> {
        self.exchange(request.method(), &request.body, request.call.deadline).await
    }

    #[inline]
    async fn exchange(
        &self,
        method: &str,
        body: &Bytes,
        deadline: Option<Instant>,
    ) -> Result<Response> {
        let span =
            tracing::debug_span!(target: "slipring::rpc", "call", method = printable(method));
        let failed = |error: Error| {
            tracing::debug!(target: "slipring::rpc", parent: &span, %error, "failed");
            error.given()
        };
        let sample = trace::pick().then(|| Sample::begin(method, self.dialer.address()));
        let mut call = Outgoing { method, body, deadline: self.deadline_with(deadline), sample };
        let mut pending = match self
            .dialer
            .current()
            .and_then(|connection| Pending::try_start(connection, &mut call))
        {
            Some(pending) => pending,
            None => Box::pin(self.start_when_possible(&mut call)).await,
        }
        .map_err(failed)?;
        let reply = poll_fn(|cx| pending.poll_response(cx)).await.map_err(failed)?;
        tracing::trace!(target: "slipring::rpc", parent: &span, "answered");
        Ok(reply.map_or_else(|| Response::Many(pending.boxed()), Response::One))
    }

    /// The earliest of our limits and the call's own.
    #[inline]
    fn deadline_with(&self, own: Option<Instant>) -> Option<Instant> {
        let earlier =
            |a: Option<Instant>, b: Option<Instant>| a.zip(b).map(|(a, b)| a.min(b)).or(a).or(b);
        let by_timeout = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        earlier(earlier(own, self.deadline), by_timeout)
    }

    async fn start_when_possible(&self, call: &mut Outgoing<'_>) -> Result<pending::Pending> {
        let deadline = call.deadline;
        let start = async {
            // A server that drains every connection at once must not keep us going round.
            for _ in 0..8 {
                if let Some(pending) = Pending::start(self.dialer.connection().await?, call).await {
                    return pending;
                }
            }
            Err(Error::before(
                ErrorKind::Unavailable,
                "each new connection closed before it took the call",
            ))
        };
        let Some(deadline) = deadline else { return start.await };
        timeout_at(deadline, start).await.unwrap_or_else(|_| Err(connection::too_late()))
    }
}

impl tower_service::Service<Request> for Client {
    type Response = Response;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response>>;

    /// It is always ready. A call that has to wait does so in its future.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let client = self.clone();
        Box::pin(async move { client.send(request).await })
    }
}
