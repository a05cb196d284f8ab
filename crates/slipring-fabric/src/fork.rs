//! Notices `fork` without a system call.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Once, OnceLock};

use crate::{Error, Result};

/// How many forks lie between this process and the first one that made an [`OwningProcess`].
static GENERATION: AtomicU32 = AtomicU32::new(0);

extern "C" fn note_fork() {
    GENERATION.fetch_add(1, Relaxed);
}

/// The process that made a handle.
///
/// A forked child shares its parent's queues, so using or destroying them would harm the parent.
#[derive(Debug, Clone, Copy)]
pub struct OwningProcess(u32);

impl OwningProcess {
    /// The calling process.
    pub fn current() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: the handler only adds to an atomic, which is async-signal-safe.
            let status = unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
            assert_eq!(status, 0, "no memory for a fork handler");
        });
        Self(GENERATION.load(Relaxed))
    }

    /// Whether the caller is that process.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }

    /// Fails with [`Error::Forked`] in any other process.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(Error::Forked) }
    }
}

/// A static of which a forked child gets its own, so that it never meets a lock that a thread of its
/// parent was holding.
#[derive(Debug, Default)]
pub struct PerProcess<T> {
    value: OnceLock<T>,
    child: OnceLock<Box<Self>>,
}

impl<T: Default> PerProcess<T> {
    /// One whose values do not exist yet.
    pub const fn new() -> Self {
        Self { value: OnceLock::new(), child: OnceLock::new() }
    }

    /// The calling process's value.
    pub fn get(&self) -> &T {
        let ours = (0..OwningProcess::current().0)
            .fold(self, |parent, _| parent.child.get_or_init(Box::default));
        ours.value.get_or_init(T::default)
    }
}
