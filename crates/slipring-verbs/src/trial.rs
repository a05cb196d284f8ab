//! Finding out by trying what a device can do. Its attributes cannot be trusted for that: bnxt_re claims windows that its library
//! lacks, older irdma libraries have no shared receives whatever the kernel says, and EFA's port looks like any other.
//!
//! Only a plain refusal counts. A trial that fails for want of memory shows nothing, and the real call reports that later.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::raw_window::RawWindow;
use crate::{
    CompletionQueue, Depths, Error, Port, ProtectionDomain, QueuePair, Result, SharedReceiveQueue,
};

fn is_refused<T>(attempt: Result<T>) -> bool {
    attempt.is_err_and(|error| error.is_unsupported())
}

/// A device's name and maker, and the address of the functions that it is driven by. Another adapter can take a removed one's name.
type DeviceKey = (String, u32, usize);

/// Whether each device that has been tried has reliable connections. Nobody waits for this lock, since a forked child can find it held.
static HAS_RELIABLE_CONNECTIONS: Mutex<BTreeMap<DeviceKey, bool>> = Mutex::new(BTreeMap::new());

/// Fails if the port's device has no reliable connected queue pairs. Each device is tried once, since that takes hardware milliseconds.
pub(crate) fn check_reliable_connections(port: &Port) -> Result<()> {
    let device = port.device();
    let functions = std::ptr::from_ref(device.verbs()).addr();
    let key = (device.name().to_owned(), device.limits().vendor_id, functions);
    let known = HAS_RELIABLE_CONNECTIONS.try_lock().ok().and_then(|known| known.get(&key).copied());
    let verdict = known.or_else(|| try_reliable_connection(port));
    if let (Some(verdict), Ok(mut known)) = (verdict, HAS_RELIABLE_CONNECTIONS.try_lock()) {
        known.insert(key, verdict);
    }
    if verdict == Some(false) { Err(Error::NoReliableConnections) } else { Ok(()) }
}

/// Whether the device makes a queue pair, unless the trial shows nothing.
fn try_reliable_connection(port: &Port) -> Option<bool> {
    let attempt = ProtectionDomain::new(port.device()).and_then(|domain| {
        let completions = CompletionQueue::new(port.device(), 2)?;
        QueuePair::create(&domain, port, completions.raw(), Depths { send: 1, receive: 1 }, None)
    });
    match attempt {
        Ok(_) => Some(true),
        Err(error) => error.is_unsupported().then_some(false),
    }
}

pub(crate) fn has_memory_windows(domain: &ProtectionDomain) -> bool {
    !is_refused(RawWindow::new(domain))
}

pub(crate) fn has_shared_receives(domain: &ProtectionDomain) -> bool {
    domain.device().limits().shared_receive_depth > 0
        && !is_refused(SharedReceiveQueue::new(domain, 1))
}
