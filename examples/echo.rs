//! An echo server and its client, as they would be written for tokio's TCP types.
//!
//! Run it with no argument, or on two hosts as `--listen HOST:PORT` and `HOST:PORT`.

use anyhow::{Result, ensure};
use slipring::{Builder, Listener, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

async fn serve(listener: Listener) -> Result<()> {
    loop {
        let (mut stream, _peer) = listener.accept().await?;
        tokio::spawn(async move {
            let (mut reader, mut writer) = stream.split();
            tokio::io::copy(&mut reader, &mut writer).await
        });
    }
}

async fn call(address: &str) -> Result<()> {
    let mut stream = Stream::connect(address).await?;
    stream.write_all(b"hello").await?;
    stream.shutdown().await?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await?;
    ensure!(reply == "hello", "the reply was {reply:?}");
    println!("{reply:?} came back by {}", stream.transport());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    slipring_examples::run(Builder::new(), serve, call).await
}
