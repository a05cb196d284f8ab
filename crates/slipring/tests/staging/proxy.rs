//! A TCP proxy on loopback that can hold up the way to the server.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// Its address, and the delay, which starts at zero.
pub(crate) async fn start(server: SocketAddr) -> (SocketAddr, watch::Sender<Duration>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (setting, delay)) =
        (listener.local_addr().unwrap(), watch::channel(Duration::ZERO));
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, server, delay.clone()));
        }
    });
    (address, setting)
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    delay: watch::Receiver<Duration>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let there = async {
        let mut bytes = Vec::with_capacity(64 << 10);
        while from_client.read_buf(&mut bytes).await? > 0 {
            let delay = *delay.borrow();
            tokio::time::sleep(delay).await;
            to_server.write_all(&bytes).await?;
            bytes.clear();
        }
        to_server.shutdown().await
    };
    tokio::try_join!(there, tokio::io::copy(&mut from_server, &mut to_client)).map(drop)
}
