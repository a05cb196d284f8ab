//! The C interface, and the one place that knows whether it is loaded or linked.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::LazyLock;

use slipring_fabric::{Error, OwningProcess, Result};

/// Turns bindgen's declarations into a table of function pointers.
macro_rules! function_table {
    ($table:ident: $(pub fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $ret:ty)?;)*) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($type),*) $(-> $ret)?,)*
        }

        impl $table {
            #[cfg(not(feature = "rdma-sys"))]
            pub fn resolve(file: &str) -> Result<Self, libloading::Error> {
                // SAFETY: rdma-core's initializers are harmless, the signatures come from its
                // headers, and the library is never unloaded.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new(file)?);
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* })
                }
            }

            #[cfg(feature = "rdma-sys")]
            pub fn resolve(_file: &str) -> Result<Self, libloading::Error> {
                // SAFETY: both signatures describe one C function. The layout test holds our
                // structures to rdma-sys's.
                unsafe {
                    Ok(Self { $($name: std::mem::transmute(super::linked::$name as *const ()),)* })
                }
            }
        }
    };
}

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub(crate) mod generated {
    use libc::{pthread_cond_t, pthread_mutex_t};
    use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
    include!("generated.rs");
}
#[cfg(all(test, feature = "rdma-sys"))]
mod layout;

pub(crate) use generated::*;

#[cfg(feature = "rdma-sys")]
mod linked {
    pub(super) use rdma_sys::*;

    unsafe extern "C" {
        /// rdma-sys leaves out names that begin with an underscore. Only the address is used.
        pub(super) fn _ibv_query_gid_table();
    }
}

fn missing(file: &str, package: &str, cause: &libloading::Error) -> Error {
    let detail = std::error::Error::source(cause).map_or(cause.to_string(), ToString::to_string);
    Error::Unavailable(format!(
        "cannot load {file} ({detail}); install {package} from rdma-core 35 or later"
    ))
}

/// libibverbs, made safe for `fork`.
pub(crate) fn verbs() -> Result<&'static Verbs> {
    static TABLE: LazyLock<Result<Verbs>> = LazyLock::new(|| {
        if std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1") {
            return Err(Error::setting("MLX5_SINGLE_THREADED", 1, "unset, since it removes locks"));
        }
        let file = "libibverbs.so.1";
        let verbs = Verbs::resolve(file).map_err(|e| missing(file, "ibverbs-providers", &e))?;
        // SAFETY: neither call has a precondition.
        protect_from_fork(unsafe { (verbs.ibv_is_fork_initialized)() }, || unsafe {
            (verbs.ibv_fork_init)()
        });
        Ok(verbs)
    });
    TABLE.as_ref().map_err(Error::clone)
}

static CM: LazyLock<Result<Cm>> = LazyLock::new(|| {
    let file = "librdmacm.so.1";
    Cm::resolve(file).map_err(|e| missing(file, "librdmacm1", &e))
});

/// librdmacm.
pub(crate) fn cm() -> Result<&'static Cm> {
    CM.as_ref().map_err(Error::clone)
}

/// librdmacm, if it has been used.
pub(crate) fn cm_if_loaded() -> Option<&'static Cm> {
    LazyLock::get(&CM)?.as_ref().ok()
}

/// Turns on fork protection only where the kernel needs it, since it splits mappings.
fn protect_from_fork(status: ibv_fork_status, init: impl FnOnce() -> c_int) {
    if status == IBV_FORK_DISABLED && init() != 0 {
        tracing::warn!("memory was registered before fork protection began; do not fork");
    }
}

/// The error behind a status. Providers return `errno`, its negation, or -1 with `errno` set.
pub(crate) fn error_of(status: c_int) -> io::Error {
    match status {
        -1 => io::Error::last_os_error(),
        code => io::Error::from_raw_os_error(code.saturating_abs()),
    }
}

pub(crate) fn check(status: c_int, operation: &'static str) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::os(operation, error_of(status))) }
}

/// Like [`check`] for a non-blocking read: `false` means that nothing was there.
pub(crate) fn check_ready(status: c_int, operation: &'static str) -> Result<bool> {
    match (status != 0).then(|| error_of(status)) {
        None => Ok(true),
        Some(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        Some(error) => Err(Error::os(operation, error)),
    }
}

pub(crate) fn set_nonblocking(fd: impl std::os::fd::AsFd) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true).map_err(|e| Error::os("make a descriptor non-blocking", e))
}

/// A C object that its holder must destroy, and the process that made it.
pub(crate) struct Handle<T> {
    pointer: NonNull<T>,
    owner: OwningProcess,
}

// SAFETY: rdma-core's objects may be used from any thread; it locks inside them. `verbs` refuses to
// load it when those locks are switched off.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.pointer.fmt(f)
    }
}

impl<T> Handle<T> {
    /// Wraps what a creating call has just returned: null means that `errno` says why.
    pub(crate) fn new(pointer: *mut T, operation: &'static str) -> Result<Self> {
        match NonNull::new(pointer) {
            Some(pointer) => Ok(Self { pointer, owner: OwningProcess::current() }),
            None => Err(Error::os(operation, io::Error::last_os_error())),
        }
    }

    /// The object, for a call into C (rule 4).
    #[inline]
    pub(crate) fn get(&self) -> Result<*mut T> {
        self.owner.check().map(|()| self.pointer.as_ptr())
    }

    /// The object, for reading fields that never change. A forked child has its own copy.
    #[inline]
    pub(crate) fn fields(&self) -> *const T {
        self.pointer.as_ptr()
    }

    /// Destroys the object. If that fails, or in a forked child, it leaks a clone of `held`, which
    /// keeps alive all that the object may still use (rules 3 and 4).
    ///
    /// # Safety
    /// `destructor` must be this type's, and the handle must not be used after it succeeds.
    pub(crate) unsafe fn destroy(
        &self,
        destructor: unsafe extern "C" fn(*mut T) -> c_int,
        held: &impl Clone,
    ) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.try_destroy(destructor) }.inspect_err(|error| self.leak(error, held)).is_ok()
    }

    /// Like [`destroy`](Self::destroy), but after a failure the caller must keep alive what the object may still use.
    ///
    /// # Safety
    /// The same.
    pub(crate) unsafe fn try_destroy(
        &self,
        destructor: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<()> {
        // SAFETY: the object is live, and the caller promises the rest.
        check(unsafe { destructor(self.get()?) }, "destroy a verbs object")
    }

    /// Keeps a clone of `held` for ever, since the object has outlived its destruction.
    pub(crate) fn leak(&self, error: &Error, held: &impl Clone) {
        if !matches!(error, Error::Forked) {
            tracing::error!(kind = std::any::type_name::<T>(), %error, "leaking a verbs object");
        }
        std::mem::forget(held.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fork_protection_starts_only_where_the_kernel_needs_it() {
        for (status, expected) in
            [(IBV_FORK_DISABLED, true), (IBV_FORK_ENABLED, false), (IBV_FORK_UNNEEDED, false)]
        {
            let mut started = false;
            protect_from_fork(status, || {
                started = true;
                0
            });
            assert_eq!(started, expected);
        }
    }
}
