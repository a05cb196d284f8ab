//! One connection to a memory server.

use std::io;

use slipring::remote::{Grant, Peer, Pool, Region};
use slipring::rpc;

use crate::server::{ALLOCATE, AVAILABLE, FREE, FULL};

/// Room for the usual requests, which fits the usual memlock limit.
const BUFFER_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub(crate) struct Client {
    pub(crate) address: String,
    /// It stays that of the first connection, so a server that has restarted is never taken for the old one.
    pub(crate) peer: Peer,
    rpc: rpc::Client,
}

fn explain(address: &str, error: &rpc::Error) -> io::Error {
    let kind =
        if error.code() == Some(FULL) { io::ErrorKind::StorageFull } else { io::ErrorKind::Other };
    io::Error::new(kind, format!("the memory server at {address}: {error}"))
}

impl Client {
    pub(crate) async fn connect(address: &str) -> io::Result<Self> {
        let rpc = rpc::Client::connect(address).await.map_err(io::Error::other)?;
        let peer = rpc.remote().await.map_err(|error| explain(address, &error))?;
        let client = Self { address: address.into(), peer, rpc };
        // It may be another kind of server.
        client.available().await.map(|_| client)
    }

    pub(crate) async fn allocate(&self, len: u64) -> io::Result<Grant> {
        let grant =
            self.rpc.call(ALLOCATE, &len).await.map_err(|error| explain(&self.address, &error))?;
        let wrong = || {
            io::Error::other(format!(
                "the memory server at {} gave {} bytes, not {len}",
                self.address,
                grant.len()
            ))
        };
        (grant.len() == len).then_some(grant).ok_or_else(wrong)
    }

    /// If this fails, the extent has gone with the connection.
    pub(crate) async fn free(&self, extent: Grant) {
        let _ = self.rpc.call(FREE, &extent).await;
    }

    pub(crate) async fn available(&self) -> io::Result<u64> {
        self.rpc.call(AVAILABLE, &()).await.map_err(|error| explain(&self.address, &error))
    }
}

/// Our side of transfers. A server on this host can read it, and it holds only what that server is given anyway.
#[derive(Debug)]
pub(crate) struct Buffers(Pool);

impl Buffers {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Pool::mappable(BUFFER_BYTES)?))
    }

    /// `len` bytes, which may be old ones.
    pub(crate) fn take(&self, len: usize) -> Region {
        self.0.take(len).unwrap_or_else(|| vec![0; len].into())
    }
}
