//! One client's extents, and the connection on which they are lent.
//!
//! Its methods must not be cancelled, or a revocation could still be under way when the next grant is made.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;

use futures_util::FutureExt;
use futures_util::future::join_all;
use slipring::remote::{Grant, Lease, Peer, Pool, Rights, Shared};
use slipring::rpc::{Call, Error, Result};
use tokio::task::JoinSet;

use super::ClientStatus;
use super::capacity::{Capacity, Permit};
use crate::PAGE;
use crate::protocol::{ExtentId, INVALID, MAX_EXTENT_BYTES};

#[derive(Debug)]
struct Extent {
    lease: Option<Lease<Shared>>,
    memory: Shared,
    _share: Permit,
}

impl Extent {
    fn lend(&mut self, peer: &Peer) -> io::Result<Grant> {
        let lease = peer.lend_shared(&self.memory, Rights::READ | Rights::WRITE)?;
        Ok(self.lease.insert(lease).grant())
    }

    async fn revoke(&mut self) -> io::Result<()> {
        match self.lease.take() {
            Some(lease) => lease.revoke().await.map(drop),
            None => Ok(()),
        }
    }
}

#[derive(Debug)]
pub(super) struct Account {
    number: u64,
    /// How often the client has resumed. Only a ticket with this count is valid.
    epoch: u64,
    peer: Peer,
    address: SocketAddr,
    extents: BTreeMap<ExtentId, Extent>,
    next_extent: ExtentId,
    /// The task that holds the sentinel. It is aborted when this is dropped.
    watcher: JoinSet<()>,
    _share: Permit,
}

pub(super) fn caller(call: &Call) -> Result<SocketAddr> {
    call.peer_addr().ok_or_else(|| Error::new(INVALID, "the call came on no connection"))
}

fn outdated() -> Error {
    Error::new(INVALID, "the client has resumed since it made this call")
}

fn no_extent() -> Error {
    Error::new(INVALID, "there is no such extent")
}

impl Account {
    pub(super) fn new(number: u64, call: &Call, capacity: &Capacity) -> Result<Self> {
        Ok(Self {
            number,
            epoch: 0,
            peer: call.remote()?,
            address: caller(call)?,
            extents: BTreeMap::new(),
            next_extent: 0,
            watcher: JoinSet::new(),
            _share: capacity.take(0)?,
        })
    }

    pub(super) fn peer(&self) -> &Peer {
        &self.peer
    }

    pub(super) fn status(&self) -> ClientStatus {
        ClientStatus {
            number: self.number,
            address: self.address,
            bytes: self.extents.values().map(|extent| extent.memory.len() as u64).sum(),
            connected: tokio::task::unconstrained(self.peer.closed()).now_or_never().is_none(),
        }
    }

    /// Runs `watcher` in place of the last one.
    pub(super) fn watch(&mut self, watcher: impl Future<Output = ()> + Send + 'static) {
        self.watcher = JoinSet::new();
        self.watcher.spawn(watcher);
    }

    pub(super) async fn resume(
        &mut self,
        epoch: u64,
        wanted: &[ExtentId],
        call: &Call,
    ) -> Result<Vec<Grant>> {
        if epoch <= self.epoch {
            return Err(outdated());
        } else if wanted.len() > self.extents.len()
            || !wanted.iter().all(|id| self.extents.contains_key(id))
        {
            return Err(no_extent());
        }
        (self.epoch, self.peer, self.address) = (epoch, call.remote()?, caller(call)?);
        self.revoke_all().await?;
        let kept = BTreeSet::from_iter(wanted);
        self.extents.retain(|id, _| kept.contains(id));
        let mut grants = Vec::new();
        for id in wanted {
            grants.push(self.extents.get_mut(id).ok_or_else(no_extent)?.lend(&self.peer)?);
        }
        Ok(grants)
    }

    pub(super) async fn allocate(
        &mut self,
        epoch: u64,
        len: u64,
        capacity: &Capacity,
    ) -> Result<(ExtentId, Grant)> {
        if epoch != self.epoch {
            return Err(outdated());
        } else if !(1..=MAX_EXTENT_BYTES).contains(&len) || !len.is_multiple_of(PAGE as u64) {
            let why = format!("an extent is whole pages, up to {MAX_EXTENT_BYTES} bytes");
            return Err(Error::new(INVALID, why));
        }
        // Our own pages may be larger than the protocol's, and an extent takes whole ones.
        let share = capacity.take(len.next_multiple_of(rustix::param::page_size() as u64))?;
        // A mappable pool would keep second copies, beyond the capacity.
        let reserved = tokio::task::spawn_blocking(move || Pool::new(len as usize));
        let pool = reserved.await.map_err(io::Error::from)?.map_err(io::Error::from)?;
        let memory = pool.take(len as usize).expect("a new pool is free").share();
        let mut extent = Extent { lease: None, memory, _share: share };
        let (id, grant) = (self.next_extent, extent.lend(&self.peer)?);
        self.next_extent += 1;
        self.extents.insert(id, extent);
        Ok((id, grant))
    }

    pub(super) async fn free(&mut self, epoch: u64, id: ExtentId) -> Result<()> {
        if epoch != self.epoch {
            return Err(outdated());
        }
        Ok(self.extents.remove(&id).ok_or_else(no_extent)?.revoke().await?)
    }

    pub(super) async fn revoke_all(&mut self) -> io::Result<()> {
        join_all(self.extents.values_mut().map(Extent::revoke)).await.into_iter().collect()
    }
}
