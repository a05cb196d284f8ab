//! A service that finds handlers by name.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::{decode, encode};
use super::{Call, Error, ErrorKind, Method, Request, Response, Result, Streaming};

type Answer = BoxFuture<'static, Result<Response>>;
type Handler = Arc<dyn Fn(Request) -> Answer + Send + Sync>;

/// Handlers by name. Give it to a [`Server`](super::Server), as it is or within tower's layers.
///
/// # Panics
/// Adding a name twice panics.
#[derive(Clone, Default)]
#[must_use]
pub struct Router(Arc<BTreeMap<&'static [u8], Handler>>);

fn encode_reply<R: Serialize>(method: &str, reply: Result<R>) -> Result<bytes::Bytes> {
    encode(&reply.map_err(Error::given)?)
        .map_err(|why| Error::after(ErrorKind::Encoding, why).in_method(method))
}

impl Router {
    /// One with no methods.
    pub fn new() -> Self {
        Self::default()
    }

    fn add(
        mut self,
        name: &'static str,
        handler: impl Fn(Request) -> Answer + Send + Sync + 'static,
    ) -> Self {
        let old = Arc::make_mut(&mut self.0).insert(name.as_bytes(), Arc::new(handler));
        assert!(old.is_none(), "the method {name:?} was added twice");
        self
    }

    fn add_typed<Q: DeserializeOwned>(
        self,
        name: &'static str,
        handler: impl Fn(Q, Call) -> Answer + Send + Sync + 'static,
    ) -> Self {
        self.add(name, move |request| match decode(&request.body) {
            Ok(value) => handler(value, request.call),
            Err(why) => ready(Err(Error::before(ErrorKind::Encoding, why).in_method(name))).boxed(),
        })
    }

    /// Adds a method with one reply.
    pub fn method<Q, R, F>(
        self,
        method: Method<Q, R>,
        handler: impl Fn(Q, Call) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Q: DeserializeOwned,
        R: Serialize,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let name = method.name();
        self.add_typed(name, move |value, call| {
            let reply = handler(value, call);
            Box::pin(async move { encode_reply(name, reply.await).map(Response::One) })
        })
    }

    /// Adds a method with any number of replies. Its stream is polled only as the caller reads.
    pub fn streaming<Q, R, F, S>(
        self,
        method: Streaming<Q, R>,
        handler: impl Fn(Q, Call) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Q: DeserializeOwned,
        R: Serialize + 'static,
        F: Future<Output = Result<S>> + Send + 'static,
        S: Stream<Item = Result<R>> + Send + 'static,
    {
        let name = method.name();
        self.add_typed(name, move |value, call| {
            let replies = handler(value, call);
            Box::pin(async move {
                let replies = replies.await.map_err(Error::given)?;
                Ok(Response::Many(replies.map(move |reply| encode_reply(name, reply)).boxed()))
            })
        })
    }

    /// Adds a method that works on bytes.
    pub fn raw<F>(
        self,
        name: &'static str,
        handler: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Response>> + Send + 'static,
    {
        self.add(name, move |request| {
            let response = handler(request);
            Box::pin(async { response.await.map_err(Error::given) })
        })
    }
}

impl tower_service::Service<Request> for Router {
    type Response = Response;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Answer {
        if let Some(handler) = self.0.get(&request.method[..]) {
            return handler(request);
        }
        let why = format!("the server has no method {:?}", request.method());
        ready(Err(Error::before(ErrorKind::UnknownMethod, why))).boxed()
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys().map(|name| String::from_utf8_lossy(name))).finish()
    }
}
