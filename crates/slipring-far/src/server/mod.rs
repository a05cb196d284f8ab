//! The memory server.
//!
//! It closes an account in three cases only: its client says so, its client's [sentinel](crate::sentinel) is closed
//! and its connection has ended too, or the operator says so.

mod account;
mod capacity;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use account::Account;
use capacity::Capacity;
use serde::Serialize;
use serde::de::DeserializeOwned;
use slipring::rpc::{Call, Error, Method, Result, Router};
use tokio::net::TcpListener;
use tokio::sync::{Mutex as AsyncMutex, OwnedMappedMutexGuard, OwnedMutexGuard};

use crate::lock;
use crate::protocol::{
    ALLOCATE, AVAILABLE, CLOSE, FREE, IDENTIFY, Identity, NO_ACCOUNT, OPEN, RESUME, Secret, WATCH,
};
use crate::sentinel::Sentinel;

/// The methods of a memory server that hands out at most `capacity` bytes, for a [`slipring::rpc::Server`].
///
/// To also list its clients, and free those whose hosts never return, use a [`MemoryServer`].
pub fn router(capacity: u64) -> Router {
    MemoryServer::new(capacity).router()
}

/// Memory to hand out. Clones share it.
///
/// Each extent is fresh memory that only one client ever sees. It is kept until that client is certainly gone, which
/// a pause or a lost connection does not show.
#[derive(Debug, Clone)]
pub struct MemoryServer(Arc<Inner>);

/// What a [`MemoryServer`] keeps for one client.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ClientStatus {
    /// Its name for [`MemoryServer::free`].
    pub number: u64,
    /// Where it last connected from.
    pub address: SocketAddr,
    /// The memory that it has.
    pub bytes: u64,
    /// Whether it has a connection now, as a paused client does.
    pub connected: bool,
}

/// An account, until it is closed.
type Slot = Arc<AsyncMutex<Option<Account>>>;

struct Inner {
    identity: Identity,
    capacity: Capacity,
    accounts: Mutex<HashMap<Secret, Slot>>,
    next_number: AtomicU64,
}

impl std::fmt::Debug for Inner {
    /// It leaves out the secrets.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Inner").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}

fn random() -> io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

impl MemoryServer {
    /// One that hands out at most `capacity` bytes.
    ///
    /// # Panics
    /// If the system gives no random numbers.
    pub fn new(capacity: u64) -> Self {
        Self(Arc::new(Inner {
            identity: random().expect("the system gives random numbers"),
            capacity: Capacity::new(capacity),
            accounts: Mutex::default(),
            next_number: AtomicU64::new(1),
        }))
    }

    /// Its methods, for a [`slipring::rpc::Server`].
    pub fn router(&self) -> Router {
        let mut router = Router::new();
        router = self.add(router, IDENTIFY, async |server, (), _| Ok(server.identity));
        router = self.add(router, AVAILABLE, async |server, (), _| Ok(server.capacity.available()));
        router = self.add(router, OPEN, async |server, (), call| server.open(&call));
        router = self.add(router, RESUME, async |server, ((secret, epoch), wanted), call| {
            server.account(secret).await?.resume(epoch, &wanted, &call).await
        });
        router = self.add(router, ALLOCATE, async |server, ((secret, epoch), len), _| {
            server.account(secret).await?.allocate(epoch, len, &server.capacity).await
        });
        router = self.add(router, FREE, async |server, ((secret, epoch), id), _| {
            server.account(secret).await?.free(epoch, id).await
        });
        router = self.add(router, WATCH, async |server, (secret, ip, port), call| {
            server.watch(secret, ip, SocketAddr::new(account::caller(&call)?.ip(), port)).await
        });
        self.add(router, CLOSE, async |server, secret, _| Ok(server.close(secret).await?))
    }

    /// Adds a method that runs in a task of its own, so that it finishes even if its call is cancelled.
    fn add<Q, R, F>(
        &self,
        router: Router,
        method: Method<Q, R>,
        handler: impl Fn(Arc<Inner>, Q, Call) -> F + Send + Sync + 'static,
    ) -> Router
    where
        Q: DeserializeOwned,
        R: Serialize + Send + 'static,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let server = self.0.clone();
        router.method(method, move |request, call| {
            let task = tokio::spawn(handler(server.clone(), request, call));
            async { task.await.map_err(io::Error::from)? }
        })
    }

    /// Its clients, the oldest first.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn clients(&self) -> Vec<ClientStatus> {
        Vec::from_iter(self.0.statuses().await.into_iter().map(|(_, status)| status))
    }

    /// Erases the data of a client that is not connected, and frees its memory. If it returns, its I/O fails.
    ///
    /// # Cancel safety
    /// If it is dropped, the memory may still be freed.
    pub async fn free(&self, number: u64) -> io::Result<()> {
        match self.0.statuses().await.into_iter().find(|(_, status)| status.number == number) {
            None => {
                Err(io::Error::new(io::ErrorKind::NotFound, format!("there is no client {number}")))
            }
            Some((_, ClientStatus { connected: true, address, .. })) => Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!("client {number} is connected from {address}; stop it there"),
            )),
            Some((secret, _)) => self.0.clone().close(secret).await,
        }
    }
}

impl Inner {
    fn open(&self, call: &Call) -> Result<Secret> {
        let account = Account::new(self.next_number.fetch_add(1, Relaxed), call, &self.capacity)?;
        let secret = random()?;
        lock(&self.accounts).insert(secret, Arc::new(AsyncMutex::new(Some(account))));
        Ok(secret)
    }

    async fn account(
        &self,
        secret: Secret,
    ) -> Result<OwnedMappedMutexGuard<Option<Account>, Account>> {
        let freed = || Error::new(NO_ACCOUNT, "it has freed this client's memory");
        let slot = lock(&self.accounts).get(&secret).cloned().ok_or_else(freed)?;
        OwnedMutexGuard::try_map(slot.lock_owned().await, Option::as_mut).map_err(|_| freed())
    }

    async fn statuses(&self) -> Vec<(Secret, ClientStatus)> {
        let secrets = Vec::from_iter(lock(&self.accounts).keys().copied());
        let mut statuses = Vec::new();
        for secret in secrets {
            if let Ok(account) = self.account(secret).await {
                statuses.push((secret, account.status()));
            }
        }
        statuses.sort_by_key(|(_, status)| status.number);
        statuses
    }

    /// Awaits a sentinel from `client` at `ip`, and gives the port.
    async fn watch(self: Arc<Self>, secret: Secret, ip: IpAddr, client: SocketAddr) -> Result<u16> {
        let mut account = self.account(secret).await?;
        let listener = TcpListener::bind((ip, 0)).await?;
        let (port, server) = (listener.local_addr()?.port(), Arc::downgrade(&self));
        account.watch(async move {
            if let Ok(sentinel) = Sentinel::accept(listener, client).await
                && sentinel.closed().await.is_ok()
            {
                Self::close_once_disconnected(server, secret).await;
            }
        });
        Ok(port)
    }

    /// If the client lives after all, it makes a new sentinel meanwhile, which cancels this.
    async fn close_once_disconnected(server: Weak<Self>, secret: Secret) {
        let Some(server) = server.upgrade() else { return };
        while let Ok(account) = server.account(secret).await {
            let (peer, connected) = (account.peer().clone(), account.status().connected);
            drop(account);
            if !connected {
                tokio::spawn(server.close(secret));
                return;
            }
            peer.closed().await;
        }
    }

    async fn close(self: Arc<Self>, secret: Secret) -> io::Result<()> {
        let Some(slot) = lock(&self.accounts).remove(&secret) else { return Ok(()) };
        let Some(mut account) = slot.lock().await.take() else { return Ok(()) };
        account.revoke_all().await
    }
}
