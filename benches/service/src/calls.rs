//! Echoes through a framework: our RPC, tonic or axum, or for comparison a bare stream.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use axum::serve::ListenerExt;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, ResponseFuture};
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use slipring::rpc::{Client, Method, Response, Router, Server};
use slipring::{Builder, Connector, Stream};
use slipring_examples::grpc::{EchoClient, EchoServer, Echoer, Note};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::{JoinSet, block_in_place};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint};

use crate::server::{self, Process};

const TYPED: Method<Vec<u8>, Vec<u8>> = Method::new("typed");
const ANY_PORT: &str = "127.0.0.1:0";

/// What is measured. With no `builder` it runs on tokio's TCP.
#[derive(Debug, Clone)]
pub(crate) struct Echoes {
    pub(crate) builder: Option<Builder>,
    /// `stream`, `raw`, `typed`, `tonic` or `axum`.
    pub(crate) kind: String,
    pub(crate) bytes: usize,
}

impl Echoes {
    pub(crate) async fn serve(self) -> Result<()> {
        let mut grpc = tonic::transport::Server::builder();
        let grpc = grpc.add_service(EchoServer::new(Echoer));
        let http = axum::Router::new().route("/", axum::routing::post(async |body: Bytes| body));
        let Some(builder) = self.builder else {
            let listener = TcpListener::bind(ANY_PORT).await?;
            server::announce(&listener.local_addr()?.to_string());
            if self.kind == "tonic" {
                let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
                return Ok(grpc.serve_with_incoming(incoming).await?);
            }
            return Ok(
                axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), http).await?
            );
        };
        let listener = builder.bind(ANY_PORT).await?;
        server::announce(&listener.local_addr()?.to_string());
        match &*self.kind {
            "tonic" => return Ok(grpc.serve_with_incoming(listener).await?),
            "axum" => return Ok(axum::serve(listener, http).await?),
            "stream" => {
                // Like a handler, it has the whole request before it answers.
                let (mut stream, mut bytes) = (listener.accept().await?.0, vec![0; self.bytes]);
                while stream.read_exact(&mut bytes).await.is_ok() {
                    stream.write_all(&bytes).await?;
                }
            }
            _ => {
                let router = Router::new()
                    .raw("raw", |request| async { Ok(Response::One(request.into_body())) })
                    .method(TYPED, |bytes, _| async { Ok(bytes) });
                let _running = Server::new(router).spawn(listener);
                std::future::pending().await
            }
        }
        std::future::pending().await
    }

    /// So many callers. They share a connection, except that HTTP/1 needs one for each.
    async fn callers(&self, address: &str, count: usize) -> Result<Vec<Caller>> {
        let (uri, ours) =
            (format!("http://{address}"), || self.builder.clone().context("that needs Slipring"));
        let clones = |make: &dyn Fn() -> Caller| (0..count).map(|_| make()).collect();
        Ok(match &*self.kind {
            "stream" if count == 1 => {
                vec![Caller::Stream(ours()?.connect(address).await?, vec![0; self.bytes])]
            }
            "raw" | "typed" => {
                let (client, request) =
                    (Client::lazy(address, ours()?), Bytes::from(self.request()));
                clones(&|| {
                    if self.kind == "raw" {
                        Caller::Raw(client.clone(), request.clone())
                    } else {
                        Caller::Typed(client.clone())
                    }
                })
            }
            "tonic" => {
                let endpoint = Endpoint::from_shared(uri)?;
                let channel = match self.builder.clone() {
                    Some(builder) => {
                        endpoint.connect_with_connector(Connector::from(builder)).await?
                    }
                    None => endpoint.connect().await?,
                };
                clones(&|| Caller::Grpc(EchoClient::new(channel.clone())))
            }
            "axum" => {
                let request =
                    axum::http::Request::post(uri).body(Full::<Bytes>::from(self.request()))?;
                let (pool, mut tcp) =
                    (legacy::Client::builder(TokioExecutor::new()), HttpConnector::new());
                tcp.set_nodelay(true);
                clones(&|| {
                    let request = request.clone();
                    Caller::Http(match self.builder.clone() {
                        Some(builder) => {
                            let client = pool.build(Connector::from(builder));
                            Box::new(move || client.request(request.clone()))
                        }
                        None => {
                            let client = pool.build(tcp.clone());
                            Box::new(move || client.request(request.clone()))
                        }
                    })
                })
            }
            _ => bail!("expected raw, typed, tonic, axum, or one stream"),
        })
    }

    fn request(&self) -> Vec<u8> {
        vec![0x5a; self.bytes]
    }

    /// Has each of `in_flight` tasks make one echo after another: for half of `time` to warm up, and then for all of it.
    pub(crate) async fn measure(
        self,
        mut server: Process,
        in_flight: usize,
        time: Duration,
    ) -> Result<Value> {
        let (mut callers, mut report) =
            (self.callers(&server.address, in_flight).await?, json!(null));
        for time in [time / 2, time] {
            let (before, started) = (block_in_place(|| server.cost())?, Instant::now());
            let tasks =
                callers.into_iter().map(|caller| caller.repeat(self.request(), started + time));
            let counts: Vec<u64>;
            (callers, counts) =
                JoinSet::from_iter(tasks).join_all().await.into_iter().collect::<Result<_>>()?;
            let time = started.elapsed();
            report = block_in_place(|| server.cost())?.report(before, counts.iter().sum(), time);
        }
        Ok(report)
    }
}

enum Caller {
    Stream(Stream, Vec<u8>),
    Raw(Client, Bytes),
    Typed(Client),
    Grpc(EchoClient<Channel>),
    Http(Box<dyn Fn() -> ResponseFuture + Send>),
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
            Self::Grpc(client) => {
                is_right(&client.once(Note { text: request.clone() }).await?.get_ref().text)
            }
            Self::Http(post) => is_right(&post().await?.collect().await?.to_bytes()),
        })
    }

    /// Calls `until` then, and gives itself back with the count.
    async fn repeat(mut self, request: Vec<u8>, until: Instant) -> Result<(Self, u64)> {
        let mut count = 0;
        while Instant::now() < until {
            ensure!(self.call(&request).await?, "the echo is wrong");
            count += 1;
        }
        Ok((self, count))
    }
}
