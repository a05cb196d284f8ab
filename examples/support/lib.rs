//! What the asynchronous examples share.

pub mod grpc;

use anyhow::{Result, bail};
use slipring::{Builder, Listener};

/// Runs an example's server, its client, or with no arguments both.
pub async fn run(
    builder: Builder,
    server: impl AsyncFnOnce(Listener) -> Result<()>,
    client: impl AsyncFnOnce(&str) -> Result<()>,
) -> Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [flag, address] if flag == "--listen" => {
            let listener = builder.bind(address).await?;
            println!("listening on {}", listener.local_addr()?);
            server(listener).await
        }
        [address] if !address.starts_with('-') => client(address).await,
        [] => {
            let listener = builder.bind("127.0.0.1:0").await?;
            let address = listener.local_addr()?.to_string();
            tokio::select! {
                result = server(listener) => result,
                result = client(&address) => result,
            }
        }
        _ => bail!(
            "give no argument for both ends, --listen HOST:PORT to serve, or HOST:PORT to connect"
        ),
    }
}
