//! The other process in the tests of the tokio layer. The environment sets its transport.

use std::time::{Duration, Instant};

use slipring::remote::Region;
use slipring::rpc::{Client, Method, Response, Router, Server};
use slipring::{Builder, Listener, Stream};
use tokio::io::AsyncWriteExt;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [part, address] = [1, 2].map(|index| std::env::args().nth(index).unwrap_or_default());
    let input_closed =
        async || tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await;
    match &*part {
        "send-and-exit" => {
            let mut stream = Stream::connect(address).await?;
            stream.write_all(&vec![7; 3 << 20]).await?;
            stream.shutdown().await?;
        }
        "send-and-stay" => {
            let mut stream = Stream::connect(address).await?;
            stream.write_all(b"last words").await?;
            input_closed().await??;
        }
        "attach-twice" => {
            const HAND_OVER: Method<(), ()> = Method::new("hand over");
            let client = Client::lazy(address, Builder::new());
            let pages = Region::new(1 << 20)?.share().pages(1 << 20, [0])?;
            let call = || client.bulk(HAND_OVER, &()).attach(vec![1; 3 << 20]);
            tokio::try_join!(call().reply_into(&pages).into_future(), call().into_future())?;
        }
        // It answers with its process id. When its input closes, it drains.
        "serve" => {
            let listener = Listener::bind(address).await?;
            println!("{}", listener.local_addr()?);
            let router =
                Router::new().raw("never", |_| std::future::pending()).raw("who", async |_| {
                    tokio::time::sleep(Duration::from_millis(2)).await;
                    Ok(Response::One(std::process::id().to_string().into()))
                });
            let server = Server::new(router).spawn(listener);
            input_closed().await??;
            server.drain(Instant::now() + Duration::from_secs(60)).await?;
        }
        _ => return Err("expected one of the parts above, and an address".into()),
    }
    // No destructor runs, so only what has been promised survives.
    std::process::exit(0)
}
