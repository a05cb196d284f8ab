//! Echoes by RPC, beside the same echo on a bare stream.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use serde_json::Value;
use slipring::rpc::{Client, Method, Response, Router, Server};
use slipring::{Builder, Listener, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::block_in_place;

use crate::server::{self, Process};

const TYPED: Method<Vec<u8>, Vec<u8>> = Method::new("typed");
const ECHO_BYTES: usize = 1 << 20;

/// Its address is that of the bare stream, and then that of RPC.
pub(crate) async fn serve(builder: Builder) -> Result<()> {
    let (streams, calls) = (builder.bind("127.0.0.1:0").await?, builder.bind("127.0.0.1:0").await?);
    server::announce(&format!("{} {}", streams.local_addr()?, calls.local_addr()?));
    let router = Router::new()
        .raw("raw", |request| async { Ok(Response::One(request.into_body())) })
        .method(TYPED, |bytes, _| async { Ok(bytes) });
    let _running = Server::new(router).spawn(calls);
    echo(streams).await
}

/// Like a handler, it has the whole request before it answers.
async fn echo(listener: Listener) -> Result<()> {
    let (mut stream, mut bytes) = (listener.accept().await?.0, vec![0; ECHO_BYTES]);
    while stream.read_exact(&mut bytes).await.is_ok() {
        stream.write_all(&bytes).await?;
    }
    std::future::pending().await
}

enum Caller {
    Stream(Stream, Vec<u8>),
    Raw(Client, Bytes),
    Typed(Client),
}

impl Caller {
    /// Returns whether the echo has the request's length and last byte.
    async fn call(&mut self, request: &Vec<u8>) -> Result<bool> {
        let is_right = |echo: &[u8]| echo.len() == request.len() && echo.last() == request.last();
        Ok(match self {
            Self::Stream(stream, echo) => {
                stream.write_all(request).await?;
                stream.read_exact(echo).await.map(|_| is_right(echo))?
            }
            Self::Raw(client, request) => is_right(&client.call_raw("raw", request.clone()).await?),
            Self::Typed(client) => is_right(&client.call(TYPED, request).await?),
        })
    }
}

/// Makes one echo of `kind` after another: for half of `time` to warm up, and then for all of it.
pub(crate) async fn measure(
    builder: Builder,
    mut server: Process,
    kind: String,
    time: Duration,
) -> Result<Value> {
    let (request, addresses) = (vec![0x5a; ECHO_BYTES], server.address.clone());
    let Some((streams, calls)) = addresses.split_once(' ') else {
        bail!("the server has no addresses")
    };
    let client = Client::lazy(calls, builder.clone());
    let mut caller = match &*kind {
        "stream" => Caller::Stream(builder.connect(streams).await?, vec![0; ECHO_BYTES]),
        "raw" => Caller::Raw(client, request.clone().into()),
        "typed" => Caller::Typed(client),
        _ => bail!("expected stream, raw or typed"),
    };
    let mut report = Value::Null;
    for time in [time / 2, time] {
        let (before, started, mut count) = (block_in_place(|| server.cost())?, Instant::now(), 0);
        while started.elapsed() < time {
            ensure!(caller.call(&request).await?, "the echo is wrong");
            count += 1;
        }
        let time = started.elapsed();
        report = block_in_place(|| server.cost())?.report(before, count, time);
    }
    Ok(report)
}
