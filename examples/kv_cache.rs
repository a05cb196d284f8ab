//! Moves the pages of a model's key-value cache from a prefill process to a decode process, and aborts one
//! request while its pages are on their way. The next request gets the same pages, and finds them unharmed.
//!
//! Run it with no argument, or on two hosts as `--listen HOST:PORT` for prefill and `HOST:PORT` for decode.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use slipring::remote::{Failed, Grant, Peer, Pool, Rights};
use slipring::rpc::{Client, Method, Router, Server};
use slipring::{Builder, Listener};

const PAGE_BYTES: usize = 64 << 10;
const LAYERS: usize = 32;

/// Has a prompt's pages written to a grant, a layer at a time. Each is followed by a notice.
const PREFILL: Method<(u8, Grant), ()> = Method::new("prefill");

/// Stands for the model.
fn compute(prompt: u8, layer: usize) -> u8 {
    prompt.wrapping_mul(LAYERS as u8).wrapping_add(layer as u8)
}

async fn push_layers(decoder: Peer, cache: Pool, prompt: u8, pages: Grant) -> Result<(), Failed> {
    for layer in 0..LAYERS {
        let mut page = cache.take(PAGE_BYTES).unwrap_or_else(|| vec![0; PAGE_BYTES].into());
        page.fill(compute(prompt, layer));
        let written = decoder.write(pages, (layer * PAGE_BYTES) as u64, page);
        tokio::try_join!(written, decoder.notify(pages, layer as u64))?;
    }
    Ok(())
}

async fn prefill(listener: Listener) -> Result<()> {
    let cache = Pool::new(4 * PAGE_BYTES)?;
    let router = Router::new().method(PREFILL, move |(prompt, pages), call| {
        // As on a GPU, the work goes on although its request has been aborted.
        let pushed =
            call.remote().map(|decoder| push_layers(decoder, cache.clone(), prompt, pages));
        let report = move |failed| eprintln!("prefill of prompt {prompt} stops: {failed}");
        let started =
            pushed.map(|pushed| drop(tokio::spawn(async move { pushed.await.map_err(report) })));
        async { Ok(started?) }
    });
    Server::new(router).serve(listener).await;
    Ok(())
}

async fn decode(address: &str) -> Result<()> {
    // There is room for one request, so each gets the pages of the last.
    let (client, cache) = (Client::connect(address).await?, Pool::new(LAYERS * PAGE_BYTES)?);
    let prefiller = client.remote().await?;
    for (prompt, layers) in [(1, LAYERS), (2, LAYERS / 2), (3, LAYERS)] {
        let pages = cache.take(LAYERS * PAGE_BYTES).context("the cache is full")?;
        let mut lease = prefiller.lend(pages, Rights::WRITE)?;
        client.call(PREFILL, &(prompt, lease.grant())).await?;
        for _ in 0..layers {
            lease.notified().await?;
        }
        // Only this gives the pages back, and only when no late write can reach them.
        let pages = lease.revoke().await?;
        for (layer, page) in pages.chunks(PAGE_BYTES).enumerate().take(layers) {
            ensure!(
                page == [compute(prompt, layer); PAGE_BYTES],
                "layer {layer} of prompt {prompt} is wrong"
            );
        }
        let end = if layers < LAYERS { "aborted" } else { "whole" };
        println!("prompt {prompt}: {end}, with {layers} layers checked");
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if std::env::args().len() > 1 {
        return slipring_examples::run(Builder::new(), prefill, decode).await;
    }
    let mut child = Command::new(std::env::current_exe()?)
        .args(["--listen", "127.0.0.1:0"])
        .stdout(Stdio::piped())
        .spawn()?;
    let line = BufReader::new(child.stdout.take().context("no output")?)
        .lines()
        .next()
        .context("prefill did not start")?;
    let result = decode(line?.trim_start_matches("listening on ")).await;
    child.kill().and_then(|()| child.wait())?;
    result
}
