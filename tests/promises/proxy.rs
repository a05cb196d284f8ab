//! A TCP proxy that is slow, keeps a copy of what it carries, and can be cut.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

/// Dropping it closes its port and breaks its connections.
pub(crate) struct Proxy {
    pub(crate) address: SocketAddr,
    carried: Arc<Mutex<Vec<u8>>>,
    _task: JoinSet<()>,
}

impl Proxy {
    /// It waits for `pause` after each 6 kB.
    pub(crate) fn start(server: SocketAddr, pause: Duration) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        // What it has not carried should wait at the sender, as behind a slow link.
        socket.set_recv_buffer_size(64 << 10).unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let (listener, carried) = (socket.listen(64).unwrap(), Arc::<Mutex<Vec<u8>>>::default());
        let (address, mut task) = (listener.local_addr().unwrap(), JoinSet::new());
        task.spawn(serve(listener, server, pause, carried.clone()));
        Self { address, carried, _task: task }
    }

    /// All that has crossed it, in either direction.
    pub(crate) fn carried(&self) -> Vec<u8> {
        self.carried.lock().unwrap().clone()
    }
}

async fn serve(
    listener: TcpListener,
    server: SocketAddr,
    pause: Duration,
    carried: Arc<Mutex<Vec<u8>>>,
) {
    let mut connections = JoinSet::new();
    loop {
        let (mut near, carried) = (listener.accept().await.unwrap().0, carried.clone());
        let mut far = tokio::net::TcpStream::connect(server).await.unwrap();
        connections.spawn(async move {
            near.set_nodelay(true).and_then(|()| far.set_nodelay(true))?;
            let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
            // Like most proxies, it gives both directions up when one fails.
            tokio::try_join!(
                carry(from_near, to_far, pause, &carried),
                carry(from_far, to_near, pause, &carried)
            )
        });
    }
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    pause: Duration,
    carried: &Mutex<Vec<u8>>,
) -> std::io::Result<()> {
    let mut buffer = [0; 6000];
    loop {
        let len = from.read(&mut buffer).await?;
        if len == 0 {
            return to.shutdown().await;
        }
        carried.lock().unwrap().extend(&buffer[..len]);
        to.write_all(&buffer[..len]).await?;
        if len == buffer.len() && !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }
}
