//! Calls and replies: many at once on one connection, answered in any order.
//!
//! ```
//! use std::time::Duration;
//!
//! use futures_util::{TryStreamExt, stream};
//! use slipring::rpc::{Client, Error, Method, Router, Server, Streaming};
//!
//! // Both ends share these. Any serde types will do.
//! const DIVIDE: Method<(u32, u32), u32> = Method::new("divide");
//! const COUNT: Streaming<u32, u32> = Streaming::new("count");
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let router = Router::new()
//!     .method(DIVIDE, |(a, b), _call| async move { a.checked_div(b).ok_or_else(|| Error::new(1, "by zero")) })
//!     .streaming(COUNT, |n, _call| async move { Ok(stream::iter((0..n).map(Ok))) });
//! let listener = slipring::Listener::bind("127.0.0.1:0").await?;
//! let address = listener.local_addr()?;
//! let server = Server::new(router).spawn(listener);
//!
//! let client = Client::connect(address).await?.with_timeout(Duration::from_secs(30));
//! assert_eq!(client.call(DIVIDE, &(6, 3)).await?, 2);
//! assert_eq!(client.call(DIVIDE, &(6, 0)).await.unwrap_err().code(), Some(1));
//! assert_eq!(client.stream(COUNT, &3).await?.try_collect::<Vec<_>>().await?, [0, 1, 2]);
//!
//! server.drain(tokio::time::Instant::now() + Duration::from_secs(30)).await?;
//! # Ok(())
//! # }
//! ```
//!
//! - **Dropping a call** or its stream of replies drops the handler's future, as does its deadline.
//! - **Nothing is retried.** [`Error::may_have_run`] says whether a retry is safe.
//! - **A long message** travels in pieces, and short ones pass between them.
//! - **Types** are encoded by [postcard], which has no field names. To change a type, add a method. Decoding
//!   recurses as deep as the value is, so do not take a recursive type from a peer that you do not trust.
//! - **A few calls are sampled,** and their time split into queueing, network and handling. The events go to
//!   `tracing`, with the target `slipring::trace`.
//! - **tower:** [`Client`] and [`Router`] are services from [`Request`] to [`Response`], and [`Server`] runs any
//!   such service.

mod client;
mod error;
#[cfg(test)]
mod golden;
mod inbox;
mod message;
mod method;
mod outbox;
mod router;
mod server;
mod trace;
mod wire;

pub use client::Client;
pub use error::{Error, ErrorKind, Result};
pub use message::{Call, Replies, Request, Response};
pub use method::{Method, Streaming};
pub use router::Router;
pub use server::{Running, Server};
