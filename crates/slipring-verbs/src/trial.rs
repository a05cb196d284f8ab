//! Finding out by trying what a device can do. Its attributes cannot be trusted for that: bnxt_re claims windows that its library
//! lacks, older irdma libraries have no shared receives whatever the kernel says, and EFA's port looks like any other.
//!
//! Only a plain refusal counts. A trial that fails for want of memory shows nothing, and the real call reports that later.

use crate::raw_window::RawWindow;
use crate::{
    CompletionQueue, Depths, Error, Port, ProtectionDomain, QueuePair, Result, SharedReceiveQueue,
};

fn is_refused<T>(attempt: Result<T>) -> bool {
    attempt.is_err_and(|error| error.is_unsupported())
}

/// Fails if the port's device has no reliable connected queue pairs.
pub(crate) fn check_reliable_connections(port: &Port) -> Result<()> {
    let attempt = ProtectionDomain::new(port.device()).and_then(|domain| {
        let completions = CompletionQueue::new(port.device(), 2)?;
        QueuePair::create(&domain, port, completions.raw(), Depths { send: 1, receive: 1 }, None)
    });
    if is_refused(attempt) { Err(Error::no_reliable_connections()) } else { Ok(()) }
}

pub(crate) fn has_memory_windows(domain: &ProtectionDomain) -> bool {
    let device = domain.device();
    device.limits().memory_windows
        && device.ops().alloc_mw.is_some()
        && !is_refused(RawWindow::new(domain))
}

pub(crate) fn has_shared_receives(domain: &ProtectionDomain) -> bool {
    domain.device().limits().shared_receive_depth > 0
        && !is_refused(SharedReceiveQueue::new(domain, 1))
}
