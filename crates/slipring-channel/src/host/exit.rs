//! Delivering what has been written before the process exits.
//!
//! A kernel does that for a socket. Here the exiting thread waits while the housekeeper does it.
#![allow(unsafe_code)]

use std::sync::Once;

use super::Os;

/// Runs at `exit`, and so also after a return from `main`.
extern "C" fn deliver() {
    // This thread's own storage is gone by now, and a forked child must leave its parent's channels alone.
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
