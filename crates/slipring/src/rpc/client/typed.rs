//! A client's requests and replies as values.

use std::fmt::Display;

use bytes::Bytes;
use futures_util::stream::try_unfold;
use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::rpc::codec::{decode, encode};
use crate::rpc::{Error, ErrorKind, Replies, Response, Result};

pub(super) fn encode_request(method: &str, request: &impl Serialize) -> Result<Bytes> {
    encode(request).map_err(|why| Error::before(ErrorKind::Encoding, why).in_method(method).given())
}

pub(super) fn mismatch(method: &str, why: impl Display) -> Error {
    Error::after(ErrorKind::Encoding, why).in_method(method).given()
}

pub(super) fn decode_reply<R: DeserializeOwned>(method: &str, reply: &[u8]) -> Result<R> {
    decode(reply).map_err(|why| mismatch(method, why))
}

impl Response {
    #[inline]
    pub(super) fn into_one(self, method: &str) -> Result<Bytes> {
        let Self::One(reply) = self else { return Err(mismatch(method, "it streams its replies")) };
        Ok(reply)
    }

    pub(super) fn into_many<R: DeserializeOwned + 'static>(
        self,
        method: &'static str,
    ) -> Result<Replies<R>> {
        let Self::Many(replies) = self else {
            return Err(mismatch(method, "it has a single reply"));
        };
        let decode_next = move |mut replies: Replies<Bytes>| async move {
            let Some(reply) = replies.try_next().await? else { return Ok(None) };
            Ok(Some((decode_reply(method, &reply)?, replies)))
        };
        Ok(try_unfold(replies, decode_next).boxed())
    }
}
