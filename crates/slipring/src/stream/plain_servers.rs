//! The addresses at which a plain TCP server has been found, so that it is spared our handshake and we the wait.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use slipring_channel::runtime::lock;

/// After this long one connection looks again, since the server may have been upgraded.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(60);
const MAX_SERVERS: usize = 4096;

/// When each was last looked at, and how it showed itself.
static SERVERS: Mutex<BTreeMap<SocketAddr, (Instant, String)>> = Mutex::new(BTreeMap::new());

/// Why the server at `address` is taken for plain. `None` means that the caller should try a handshake.
pub(super) fn recall(address: SocketAddr) -> Option<String> {
    let mut servers = lock(&SERVERS);
    let (looked_at, reason) = servers.get_mut(&address)?;
    if looked_at.elapsed() < LOOK_AGAIN_AFTER {
        return Some(reason.clone());
    }
    // Others go on as before meanwhile.
    *looked_at = Instant::now();
    None
}

pub(super) fn remember(address: SocketAddr, reason: String) {
    let mut servers = lock(&SERVERS);
    if servers.len() >= MAX_SERVERS {
        servers.retain(|_, (looked_at, _)| looked_at.elapsed() < LOOK_AGAIN_AFTER);
    }
    if servers.len() < MAX_SERVERS {
        servers.insert(address, (Instant::now(), reason));
    }
}

pub(super) fn forget(address: SocketAddr) {
    lock(&SERVERS).remove(&address);
}
