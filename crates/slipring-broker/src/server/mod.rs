//! The broker's end: admitting tenants.

mod adapters;
mod opening;
mod owner;
mod pending;
mod policy;
mod quota;
mod region;
mod relay;
mod send_queues;
mod session;
mod setup;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use adapters::Adapters;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use owner::QuotaOwner;
use quota::Quota;
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, SocketFlags};
use session::{Session, Shared};
use slipring_fabric::{Error, Result};
use slipring_policy::{Store, Tenants};
use slipring_verbs::Settings;

use crate::lock;
use crate::socket::Socket;

/// How often the rules and the tenants' cgroups are read.
const REFRESH: Duration = Duration::from_millis(200);

/// What a broker gives. The limits are for each user in each service or container, over all of its tenants.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Limits {
    /// A tenant has one for each port of each context, and each takes two of the broker's threads. Default 256.
    pub connections: usize,
    /// It also limits protection domains, of which a tenant has one for each peer. Default 4,096.
    pub queue_pairs: usize,
    /// Registered memory, and that of queues. Default 1 GiB.
    pub memory_bytes: usize,
    /// Lets peers READ a tenant's memory. That is faster for large messages, but no limit sees it. Default off.
    pub remote_reads: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 256, queue_pairs: 4096, memory_bytes: 1 << 30, remote_reads: false }
    }
}

/// Listens for tenants.
#[derive(Debug)]
pub struct Broker<A = Settings> {
    listener: Socket,
    shared: Arc<Shared<A>>,
    quotas: BTreeMap<QuotaOwner, Weak<Quota>>,
}

impl<A: Adapters> Broker<A> {
    /// Listens at `path`, for every user who can reach it. `adapters` says which ports they get, and `store` their rules.
    pub fn bind(path: &Path, adapters: A, store: Store, limits: Limits) -> Result<Self> {
        adapters.survey()?;
        let tenants = Tenants::new(store)?.into();
        let listener = listen(path).map_err(|error| {
            Error::Unavailable(format!("cannot listen at {}: {error}", path.display()))
        })?;
        let shared = Arc::new(Shared { adapters, limits, tenants });
        let (thread, watched) =
            (std::thread::Builder::new().name("rules".into()), Arc::downgrade(&shared));
        thread.spawn(move || follow_rules(&watched)).map_err(|e| Error::os("start a thread", e))?;
        Ok(Self { listener, shared, quotas: BTreeMap::new() })
    }

    /// Serves for as long as the process lives.
    pub fn run(mut self) -> ! {
        loop {
            match net::accept_with(&self.listener, SocketFlags::CLOEXEC) {
                Ok(socket) => self.admit(Socket(socket)),
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a tenant");
                    std::thread::sleep(REFRESH);
                }
            }
        }
    }

    fn session(&mut self, pid: u32, user: u32) -> Result<Session<A>> {
        self.quotas.retain(|_, quota| quota.strong_count() > 0);
        let known = self.quotas.entry(QuotaOwner::of(pid, user)?).or_default();
        let quota = known.upgrade().unwrap_or_else(|| Quota::new(&self.shared.limits).into());
        *known = Arc::downgrade(&quota);
        let permit = quota.connections.take(1)?;
        let account = lock(&self.shared.tenants).admit(pid, user)?;
        Ok(Session { shared: self.shared.clone(), pid, account, quota, _connection_permit: permit })
    }

    fn admit(&mut self, socket: Socket) {
        // Not through rustix, which cannot hold the process id, zero, of a peer in another namespace.
        let Ok(peer) = getsockopt(&socket, PeerCredentials) else { return };
        let pid = peer.pid() as u32;
        match self.session(pid, peer.uid()) {
            Err(error) => _ = socket.reply(Err::<(), _>(error)),
            Ok(session) => {
                let thread = std::thread::Builder::new().name(format!("relay-{pid}"));
                if let Err(error) = thread.spawn(move || session.run(socket)) {
                    tracing::warn!(%error, pid, "cannot start a tenant's thread");
                }
            }
        }
    }
}

fn follow_rules<A>(shared: &Weak<Shared<A>>) {
    let mut trouble = None;
    while let Some(refreshed) = shared.upgrade().map(|shared| lock(&shared.tenants).refresh()) {
        let error = refreshed.err().map(|error| error.to_string());
        if error.is_some() && error != trouble {
            tracing::warn!(error, "the policy stays as it was");
        }
        trouble = error;
        std::thread::sleep(REFRESH);
    }
}

/// Takes the place of a broker that has died, but of nothing else.
fn listen(path: &Path) -> std::io::Result<Socket> {
    let folders = path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
    for folder in Vec::from_iter(folders.take_while(|folder| !folder.exists())).into_iter().rev() {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket && Socket::connect(path).err() == Some(Errno::CONNREFUSED) {
        fs::remove_file(path)?;
    }
    let listener = Socket::new()?;
    net::bind(&listener, &SocketAddrUnix::new(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    net::listen(&listener, 1024)?;
    Ok(listener)
}
