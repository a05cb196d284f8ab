//! `slipring far clients` and `slipring far free`.
//!
//! They do not use the server's port, since no client may see or free another. They use an abstract Unix socket that is
//! named after that port, on which the kernel says who asks. A request and its answer are one JSON value each.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use slipring_far::{ClientStatus, MemoryServer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

const MAX_REQUEST_BYTES: u64 = 256;
const MAX_ANSWER_BYTES: u64 = 64 << 20;

#[derive(Debug, Serialize, Deserialize)]
enum Request {
    Clients,
    Free(u64),
}

/// The clients that there are afterwards.
type Answer = Result<Vec<ClientStatus>, String>;

fn socket_name(server: SocketAddr) -> String {
    format!("\0slipring-far/{server}")
}

/// Answers in the background, for the server that listens on `address`.
pub(super) fn listen(address: SocketAddr, server: MemoryServer) -> io::Result<()> {
    let listener = UnixListener::bind(socket_name(address))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(answer(stream, server.clone()))),
                Err(_) => tokio::time::sleep(super::ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(())
}

async fn answer(mut stream: UnixStream, server: MemoryServer) -> io::Result<()> {
    let user = stream.peer_cred()?.uid();
    let answer: Answer = if user == 0 || user == rustix::process::geteuid().as_raw() {
        let mut request = Vec::new();
        (&mut stream).take(MAX_REQUEST_BYTES).read_to_end(&mut request).await?;
        let done = match serde_json::from_slice(&request)? {
            Request::Clients => Ok(()),
            Request::Free(number) => server.free(number).await,
        };
        match done {
            Ok(()) => Ok(server.clients().await),
            Err(error) => Err(error.to_string()),
        }
    } else {
        Err("only the server's user and root may list or free its clients".into())
    };
    stream.write_all(&serde_json::to_vec(&answer)?).await
}

async fn connect(server: &str) -> Result<UnixStream> {
    let addresses = tokio::net::lookup_host(server).await;
    for address in addresses.with_context(|| format!("--server {server}"))? {
        // A server that listens on all of this host's addresses must not answer for another host.
        let is_local = std::net::UdpSocket::bind((address.ip(), 0)).is_ok();
        for ip in [address.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()] {
            let name = socket_name(SocketAddr::new(ip, address.port()));
            if is_local && let Ok(stream) = UnixStream::connect(name).await {
                return Ok(stream);
            }
        }
    }
    bail!("no memory server on this host listens on {server}; run this on the server's host")
}

async fn ask(server: &str, request: &Request) -> Result<Vec<ClientStatus>> {
    let (mut stream, mut answer) = (connect(server).await?, Vec::new());
    // A refusal comes without the request being read, so these can fail although there is an answer.
    let _ = stream.write_all(&serde_json::to_vec(request)?).await;
    let _ = stream.shutdown().await;
    let _ = stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).await;
    let answer: Answer = serde_json::from_slice(&answer).context("the server gave no answer")?;
    answer.map_err(|why| anyhow!(why))
}

pub(super) async fn clients(server: &str, json: bool) -> Result<()> {
    let clients = ask(server, &Request::Clients).await?;
    if json {
        println!("{}", serde_json::json!({ "clients": clients }));
        return Ok(());
    }
    println!("{:>6}  {:>15}  {:<9}  ADDRESS", "CLIENT", "BYTES", "CONNECTED");
    for ClientStatus { number, bytes, connected, address, .. } in clients {
        let connected = if connected { "yes" } else { "no" };
        println!("{number:>6}  {bytes:>15}  {connected:<9}  {address}");
    }
    Ok(())
}

pub(super) async fn free(server: &str, number: u64, json: bool) -> Result<()> {
    ask(server, &Request::Free(number)).await?;
    if json {
        println!("{}", serde_json::json!({ "freed": number }));
    } else {
        println!("freed client {number}");
    }
    Ok(())
}
