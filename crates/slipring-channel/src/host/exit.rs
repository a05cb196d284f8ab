//! Delivering what has been written before the process exits.
//!
//! A kernel does that for a socket. Here the exiting thread waits while the housekeeper does it.
#![allow(unsafe_code)]

use std::sync::Once;

use super::Os;

/// Runs at `exit`, and so also after a return from `main`.
extern "C" fn deliver() {
    // Thread-locals are already destroyed, so the housekeeper does the work. A forked child finds none of its parent's.
    if let Some(os) = Os::existing() {
        os.housekeeper().finish();
    }
}

pub(super) fn deliver_at_exit() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        // SAFETY: the handler takes no argument, and the C library forgets it if this code is unloaded.
        let status = unsafe { libc::atexit(deliver) };
        assert_eq!(status, 0, "no memory for an exit handler");
    });
}
