//! Requests and responses as bytes.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use tokio::time::Instant;

use super::Result;
use super::call::Call;

/// A call's replies, one by one. It ends after an error. Dropping it cancels the call.
///
/// Taking the next is cancel safe. The server runs at most 256 KiB and one reply ahead.
pub type Replies<T> = BoxStream<'static, Result<T>>;

/// A call as bytes.
#[derive(Debug, Clone)]
pub struct Request {
    /// UTF-8.
    pub(super) method: Bytes,
    pub(super) body: Bytes,
    pub(super) call: Call,
}

impl Request {
    /// A call of `method`, whose name may have up to 255 bytes.
    pub fn new(method: impl Into<Cow<'static, str>>, body: impl Into<Bytes>) -> Self {
        let method = match method.into() {
            Cow::Borrowed(name) => name.into(),
            Cow::Owned(name) => name.into(),
        };
        Self { method, body: body.into(), call: Call::default() }
    }

    /// Gives up at `deadline`, or at the client's own if that is earlier.
    #[must_use]
    pub fn with_deadline(mut self, deadline: impl Into<Instant>) -> Self {
        self.call.deadline = Some(deadline.into());
        self
    }

    /// The method's name. A server refuses one with control characters before its service sees it.
    pub fn method(&self) -> &str {
        std::str::from_utf8(&self.method).unwrap_or_default()
    }

    /// Its deadline and its caller.
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// Its bytes.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Takes its bytes. Short ones share a buffer with their neighbours, so copy those that you keep.
    pub fn into_body(self) -> Bytes {
        self.body
    }
}

/// The answer to a [`Request`].
#[non_exhaustive]
pub enum Response {
    /// A single reply.
    One(Bytes),
    /// Any number of replies.
    Many(Replies<Bytes>),
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(reply) => f.debug_tuple("One").field(reply).finish(),
            Self::Many(_) => f.debug_tuple("Many").finish_non_exhaustive(),
        }
    }
}
