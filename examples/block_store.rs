//! A store of blocks in one file. However many clients write at once, the server holds four blocks in memory: the others stay
//! with their clients until it fetches them.
//!
//! Run it with no argument, or on two hosts as `--listen HOST:PORT` and `HOST:PORT`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use slipring::remote::{Pages, Pool};
use slipring::rpc::{self, Call, Client, Method, Router, Server};
use slipring::{Builder, Listener};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

const BLOCK_BYTES: usize = 1 << 20;

/// Takes a block's number, and its bytes as an attachment.
const WRITE: Method<u8, ()> = Method::new("write");
/// Attaches them to the reply.
const READ: Method<u8, ()> = Method::new("read");

#[derive(Clone)]
struct Store {
    file: Arc<File>,
    /// Its regions start at pages, so the file could have `O_DIRECT`.
    buffers: Pool,
}

fn offset_of(number: u8) -> u64 {
    u64::from(number) * BLOCK_BYTES as u64
}

/// A client that is paused must not keep one of the few buffers.
async fn in_time<T>(transfer: impl Future<Output = rpc::Result<T>>) -> rpc::Result<T> {
    timeout(Duration::from_secs(30), transfer).await.map_err(std::io::Error::from)?
}

impl Store {
    async fn write(self, number: u8, call: Call) -> rpc::Result<()> {
        let buffer = self.buffers.acquire(BLOCK_BYTES).await?;
        let block = in_time(call.attachment()?.fetch_into(buffer)).await?;
        let write = move || self.file.write_all_at(&block, offset_of(number));
        Ok(spawn_blocking(write).await.map_err(std::io::Error::from)??)
    }

    async fn read(self, number: u8, call: Call) -> rpc::Result<()> {
        let mut block = self.buffers.acquire(BLOCK_BYTES).await?;
        let read = move || self.file.read_exact_at(&mut block, offset_of(number)).map(|()| block);
        let block = spawn_blocking(read).await.map_err(std::io::Error::from)??;
        in_time(call.attach(block)).await
    }
}

async fn serve(listener: Listener) -> Result<()> {
    let store = Store { file: tempfile::tempfile()?.into(), buffers: Pool::new(4 * BLOCK_BYTES)? };
    let reader = store.clone();
    let router = Router::new()
        .method(WRITE, move |number, call| store.clone().write(number, call))
        .method(READ, move |number, call| reader.clone().read(number, call));
    Server::new(router).serve(listener).await;
    Ok(())
}

async fn write_and_read(address: &str) -> Result<()> {
    let (client, pool) = (Client::connect(address).await?, Pool::new(8 * BLOCK_BYTES)?);
    let write = async |number: u8| {
        let mut block = pool.acquire(BLOCK_BYTES).await?;
        block.fill(number);
        // The block returns to its pool when the server has done with it.
        anyhow::Ok(client.bulk(WRITE, &number).attach(block).await?)
    };
    try_join_all((0..16).map(write)).await?;

    let pages = Pages::from(pool.acquire(BLOCK_BYTES).await?);
    for number in 0..16 {
        client.bulk(READ, &number).reply_into(&pages).await?;
        ensure!(pages.to_vec() == vec![number; BLOCK_BYTES], "block {number} is wrong");
    }
    println!("16 blocks written and read back, on {}", client.transport().await?);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    slipring_examples::run(Builder::new(), serve, write_and_read).await
}
