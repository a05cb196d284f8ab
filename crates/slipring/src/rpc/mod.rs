//! Calls and replies: many at once on one connection, answered in any order.
//!
//! ```
//! use std::time::Duration;
//!
//! use futures_util::{TryStreamExt, stream};
//! use slipring::rpc::{Client, Error, Method, Router, Server, Streaming, Upload};
//!
//! // Both ends share these. Any serde types will do.
//! const DIVIDE: Method<(u32, u32), u32> = Method::new("divide");
//! const COUNT: Streaming<u32, u32> = Streaming::new("count");
//! const SUM: Upload<u32, u32> = Upload::new("sum");
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let router = Router::new()
//!     .method(DIVIDE, |(a, b), _call| async move { a.checked_div(b).ok_or_else(|| Error::new(1, "by zero")) })
//!     .streaming(COUNT, |n, _call| async move { Ok(stream::iter((0..n).map(Ok))) })
//!     .upload(SUM, |numbers, _call| numbers.try_fold(0, async |sum, n| Ok(sum + n)));
//! let listener = slipring::Listener::bind("127.0.0.1:0").await?;
//! let address = listener.local_addr()?;
//! let server = Server::new(router).spawn(listener);
//!
//! let client = Client::connect(address).await?.with_timeout(Duration::from_secs(30));
//! assert_eq!(client.call(DIVIDE, &(6, 3)).await?, 2);
//! assert_eq!(client.call(DIVIDE, &(6, 0)).await.unwrap_err().code(), Some(1));
//! assert_eq!(client.stream(COUNT, &3).await?.try_collect::<Vec<_>>().await?, [0, 1, 2]);
//! let mut upload = client.upload(SUM).await?;
//! upload.send(&2).await?;
//! upload.send(&3).await?;
//! assert_eq!(upload.finish().await?, 5);
//!
//! server.drain(tokio::time::Instant::now() + Duration::from_secs(30)).await?;
//! # Ok(())
//! # }
//! ```
//!
//! | A method | takes | gives | Call it with |
//! |---|---|---|---|
//! | [`Method`] | one request | one reply | [`Client::call`], or with attachments [`Client::bulk`] |
//! | [`Streaming`] | one request | a stream | [`Client::stream`] |
//! | [`Upload`] | a stream | one reply | [`Client::upload`] |
//! | [`Duplex`] | a stream | a stream | [`Client::duplex`] |
//!
//! - **Dropping a call** or one of its streams drops the handler's future, as does its deadline.
//! - **Nothing is retried.** [`Error::may_have_run`] says whether a retry is safe.
//! - **A long message** travels in pieces, and short ones pass between them.
//! - **A few calls are sampled,** and their time split into queueing, network and handling. The events go to
//!   `tracing`, with the target `slipring::trace`.
//! - **tower:** [`Client`] and [`Router`] are services from [`Request`] to [`Response`], and [`Server`] runs any
//!   such service.
//!
//! # Types
//!
//! The receiver gets the value that was sent, or an error of kind [`Encoding`](ErrorKind::Encoding) that names the
//! method. So the two ends' types may differ, as they do during a rolling upgrade:
//!
//! | The ends differ in | Result |
//! |---|---|
//! | the order of fields or variants, or the name of a type | It works. |
//! | the type of an integer, or of a float | It works if the value fits exactly. |
//! | a field that only the receiver has | It works if that is an `Option`, or has `#[serde(default)]`. |
//! | a field that only the sender has | It works while that is `None`, and no other field is missing. |
//! | a variant that only the sender has | It works until that variant is sent. |
//! | a newtype around a value, or the kind of a sequence or a map | It works if the receiver's type takes the contents. |
//! | anything else, such as a field's name or a tuple's length | The call fails. |
//!
//! A tuple's items have no names, so they go by position. A value may nest 256 levels deep, where each struct, tuple,
//! sequence, map, variant and `Some` is a level, and within 1 MiB of stack. Its collections and boxes may take 64 MiB,
//! and eight times its encoded length more. Types that need `deserialize_any`, as with serde's `flatten`, `untagged`
//! and `tag`, are refused, because serde converts their contents where no check can see it.
//!
//! # Memory
//!
//! Requests and replies share half of the [memory budget](crate::Builder::memory_budget), and one connection gets about
//! half of that. A request counts until its call ends. A long message waits at its sender until there is room, while
//! short calls, cancels and credits pass it. Two messages at a time may exceed the share, so one of any size gets through.
//!
//! While a connection's unsent replies exceed its part, it starts no handler and asks no stream for another reply.
//! Handlers that are under way go on, so each of those, up to [`Server::max_calls`], can still add one reply.
//!
//! A client that moves less than 32 KiB in three seconds has stalled. These of its calls then fail with
//! [`TimedOut`](ErrorKind::TimedOut):
//!
//! - If it has stopped sending while another connection waits for memory: its long requests, which have not run. A handler that
//!   waits for a long request of a stream, or in [`IncomingAttachment::fetch`], gets that error.
//! - If it has stopped reading: those whose replies exceed its part by more than
//!   [`max_message_bytes`](crate::Builder::max_message_bytes).

mod bulk;
mod call;
mod client;
mod codec;
mod error;
#[cfg(test)]
mod golden;
mod inbox;
mod lock;
mod memory;
mod message;
mod method;
mod offers;
mod outbox;
mod router;
mod server;
mod stall;
mod text;
mod trace;
mod upload;
mod wire;

pub use bulk::{Attachment, IncomingAttachment};
pub use call::Call;
pub use client::{BulkCall, Client, Reply, Sender, Uploader};
pub use error::{Error, ErrorKind, Result};
pub use message::{Replies, Request, Response};
pub use method::{Duplex, Method, Streaming, Upload};
pub use router::Router;
pub use server::{Running, Server};
pub use upload::Requests;
