//! Moves a prompt's key-value cache from a prefill server to a decode client in one call, a layer at a time. One request
//! is dropped while its pages are on their way. The next gets the same pages, and finds them unharmed.
//!
//! Run it with no argument, or on two hosts as `--listen HOST:PORT` for prefill and `HOST:PORT` for decode.

use std::time::Duration;

use anyhow::{Result, ensure};
use slipring::remote::Pool;
use slipring::rpc::{self, Call, Client, Method, Router, Server};
use slipring::{Builder, Listener};
use tokio::sync::Notify;

const LAYERS: usize = 32;
const PAGES_IN_LAYER: usize = 16;
const PAGE_BYTES: usize = 16 << 10;

/// Takes a prompt and its number of pages in each layer, and attaches one layer after another.
const PREFILL: Method<(u8, usize), ()> = Method::new("prefill");

/// Stands for the model.
fn compute(prompt: u8, layer: usize) -> u8 {
    prompt.wrapping_mul(LAYERS as u8).wrapping_add(layer as u8)
}

async fn push_layers(pool: Pool, (prompt, pages): (u8, usize), call: Call) -> rpc::Result<()> {
    for layer in 0..LAYERS {
        let mut output = pool.acquire(pages.saturating_mul(PAGE_BYTES)).await?;
        tokio::time::sleep(Duration::from_millis(1)).await;
        output.fill(compute(prompt, layer));
        call.attach(output).await?;
    }
    Ok(())
}

async fn prefill(listener: Listener) -> Result<()> {
    let pool = Pool::new(PAGES_IN_LAYER * PAGE_BYTES)?;
    let router = Router::new()
        .method(PREFILL, move |request, call| push_layers(pool.clone(), request, call));
    Server::new(router).serve(listener).await;
    Ok(())
}

async fn decode(address: &str) -> Result<()> {
    let client = Client::connect(address).await?;
    let cache_bytes = LAYERS * PAGES_IN_LAYER * PAGE_BYTES;
    let cache = Pool::new(cache_bytes)?.acquire(cache_bytes).await?.share();
    // The engine's allocator has found these free, in every layer.
    let free = [11, 2, 7];
    let layer_bytes = free.len() * PAGE_BYTES;

    for (prompt, gives_up_at) in [(1, None), (2, Some(LAYERS / 2)), (3, None)] {
        let (pages, has_enough) = (cache.layered_pages(LAYERS, PAGE_BYTES, free)?, Notify::new());
        let mut layers = 0;
        let call =
            client.bulk(PREFILL, &(prompt, free.len())).reply_into(&pages).on_landed(|bytes| {
                // An engine could begin on each layer here.
                layers = bytes / layer_bytes;
                if Some(layers) == gives_up_at {
                    has_enough.notify_one();
                }
            });
        tokio::select! {
            reply = call => drop(reply?),
            () = has_enough.notified() => println!("prompt {prompt}: dropped"),
        }
        // This returns only when no late write can reach the pages.
        let pages = pages.reclaim().await;
        for (layer, bytes) in pages.to_vec().chunks(layer_bytes).enumerate().take(layers) {
            ensure!(
                bytes.iter().all(|&byte| byte == compute(prompt, layer)),
                "layer {layer} is wrong"
            );
        }
        println!("prompt {prompt}: {layers} layers checked, on {}", client.transport().await?);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    slipring_examples::run(Builder::new(), prefill, decode).await
}
