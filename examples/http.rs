//! An HTTP server that returns 1 KB, and a client that loads it for a second. curl works too.
//!
//! Run it with no argument, or on two hosts as `--listen HOST:PORT` and `HOST:PORT`.

use std::time::Instant;

use anyhow::{Result, ensure};
use axum::http::Uri;
use futures_util::future::try_join_all;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use slipring::{Builder, Connector, Listener};

static PAGE: [u8; 1000] = [b'.'; 1000];
const CONNECTIONS: usize = 8;

async fn serve(listener: Listener) -> Result<()> {
    let app = axum::Router::new().route("/", axum::routing::get(async || &PAGE));
    Ok(axum::serve(listener, app).await?)
}

async fn load(address: &str) -> Result<()> {
    let client = Client::builder(TokioExecutor::new()).build::<_, String>(Connector::new());
    let (uri, started) = (format!("http://{address}/").parse::<Uri>()?, Instant::now());
    let fetchers = (0..CONNECTIONS).map(|_| async {
        let mut pages = 0;
        while started.elapsed().as_secs() < 1 {
            let page = client.get(uri.clone()).await?.collect().await?.to_bytes();
            ensure!(page == PAGE[..], "the page is wrong");
            pages += 1;
        }
        Ok(pages)
    });
    let pages: u64 = try_join_all(fetchers).await?.iter().sum();
    println!("{pages} pages in {:.1?}, {CONNECTIONS} at a time", started.elapsed());
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    slipring_examples::run(Builder::new().plain_tcp(true), serve, load).await
}
