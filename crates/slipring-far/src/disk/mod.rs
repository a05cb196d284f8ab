//! A block device's bytes, on one memory server or mirrored on several.

mod mirror;
mod nbd;
mod range_lock;
mod replica;

use std::io;
use std::sync::Arc;

use futures_util::future::join_all;
use mirror::Mirror;
use replica::Replica;
use tokio::task::JoinSet;

use crate::PAGE;
use crate::client::Buffers;

/// A disk in far memory, which starts as zeros. Clones share it, and dropping the last gives its memory back.
///
/// With several servers each has a whole copy, and the disk works while one is within reach. One that returns is
/// brought up to date. One that has lost its data is not rebuilt.
#[derive(Debug, Clone)]
pub struct Disk {
    len: u64,
    mirror: Arc<Mirror>,
    /// The task is aborted when this is dropped.
    _repair: Arc<JoinSet<()>>,
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

/// Gives each replica its memory, unless two are on one server.
async fn allocate(replicas: &mut [Replica], len: u64) -> io::Result<()> {
    for (index, one) in replicas.iter().map(Replica::client).enumerate() {
        let mut earlier = replicas[..index].iter().map(Replica::client);
        if let Some(other) = earlier.find(|other| other.identity() == one.identity()) {
            return Err(invalid(format!(
                "{} and {} are the same memory server, but a mirror needs different ones",
                other.name(),
                one.name()
            )));
        }
    }
    join_all(replicas.iter_mut().map(|replica| replica.allocate(len))).await.into_iter().collect()
}

async fn close(replicas: &[Replica]) {
    join_all(replicas.iter().map(|replica| replica.client().close())).await;
}

impl Disk {
    /// Takes `len` bytes, a multiple of 4096, from each of `servers`. It fails as
    /// [`StorageFull`](io::ErrorKind::StorageFull) if one has less.
    pub async fn connect(servers: &[impl AsRef<str>], len: u64) -> io::Result<Self> {
        if len == 0 || !len.is_multiple_of(PAGE as u64) {
            return Err(invalid(format!(
                "the disk's size is {len}, but must be a positive multiple of {PAGE}"
            )));
        } else if servers.is_empty() {
            return Err(invalid("a disk needs one or more servers".into()));
        }
        let (buffers, mut replicas) = (Buffers::new()?, Vec::new());
        let created = async {
            for server in servers {
                replicas.push(Replica::connect(server.as_ref()).await?);
            }
            allocate(&mut replicas, len).await
        };
        if let Err(error) = created.await {
            close(&replicas).await;
            return Err(error);
        }
        let (mirror, mut repair) = (Arc::new(Mirror::new(replicas, buffers)), JoinSet::new());
        let repaired = mirror.clone();
        repair.spawn(async move { repaired.repair().await });
        Ok(Self { len, mirror, _repair: Arc::new(repair) })
    }

    /// Returns when every copy is certainly lost.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn watch(&self) {
        self.mirror.until(|| self.mirror.has_ended().then_some(())).await;
    }

    /// Gives its memory back, and waits a few seconds at most for the servers to have it. Its clones' I/O then fails.
    ///
    /// # Cancel safety
    /// If it is dropped, the memory is given back in the background.
    pub async fn close(self) {
        close(self.mirror.replicas()).await;
    }
}
