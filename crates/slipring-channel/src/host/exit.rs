//! Delivering what has been written before the process exits.
//!
//! A kernel does that for a socket. Here the exiting thread waits while the housekeeper does it.
#![allow(unsafe_code)]

use std::sync::Once;

/// Has `deliver` run at `exit`, and so also after a return from `main`.
pub(super) fn run_at_exit(deliver: extern "C" fn()) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        // SAFETY: the handler takes no argument, and the C library forgets it if this code is unloaded.
        let status = unsafe { libc::atexit(deliver) };
        assert_eq!(status, 0, "no memory for an exit handler");
    });
}
