//! Puts an unmodified libibverbs program under the host's policy. `slipring run` preloads it.
//!
//! The posting calls are inline functions that jump through tables in the context and the queue pair. So this library
//! takes the place of the exported functions that hand those out, and changes the tables. A thread that is held back
//! sleeps in its posting call.
//!
//! Every function here has the contract of the libibverbs function that it stands for. The safety comments call that
//! the caller's promise.
#![allow(unsafe_code)]

mod classic;
mod extended;
mod hook;
mod sender;

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int, c_void};
use std::net::Ipv6Addr;
use std::sync::{Mutex, OnceLock};

use slipring_fabric::lock;
use slipring_verbs::ffi::{IBV_QP_AV, ibv_context, ibv_device, ibv_qp, ibv_qp_attr, ibv_qp_ex};

/// The addresses of the live queue pairs that the program has extended. We never call `ibv_qp_to_qp_ex` on any other: it would
/// read a flag past the end of the structure that siw, irdma and others allocate.
static EXTENDED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Finds a function of libibverbs by its handle, since a plugin may have loaded it outside the global scope.
fn find(name: &CStr, version: &CStr) -> usize {
    // SAFETY: the strings are terminated, and the library is never closed.
    let function: *mut c_void = unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY);
        if library.is_null() {
            library
        } else {
            libc::dlvsym(library, name.as_ptr(), version.as_ptr())
        }
    };
    assert!(!function.is_null(), "libibverbs.so.1 has no {name:?}");
    function.expose_provenance()
}

/// Calls the function of libibverbs that has this name, version and signature.
macro_rules! real {
    ($name:literal, $version:literal, $type:ty, $($argument:expr),*) => {{
        static ADDRESS: OnceLock<usize> = OnceLock::new();
        let address = std::ptr::with_exposed_provenance::<()>(*ADDRESS.get_or_init(|| find($name, $version)));
        std::mem::transmute::<*const (), $type>(address)($($argument),*)
    }};
}

/// Whether a check has failed. If so, it tells the user why, and sets `errno` to `EPERM`.
fn is_refused(check: Result<(), String>) -> bool {
    let Err(why) = check else { return false };
    eprintln!("slipring: {why}");
    // SAFETY: each thread has an `errno` of its own.
    unsafe { *libc::__errno_location() = libc::EPERM };
    true
}

fn check_path(attributes: &ibv_qp_attr) -> Result<(), String> {
    let path = &attributes.ah_attr;
    if path.is_global == 0 {
        return sender::check_peer(None);
    }
    // SAFETY: the flag says that the GID is set, and any bytes make one.
    let gid = unsafe { path.grh.dgid.raw };
    sender::check_peer(Some(Ipv6Addr::from(gid).to_canonical()))
}

/// Opens a device whose queue pairs post through the policy. It fails with `EPERM` while the rules cannot be used.
///
/// # Safety
/// As in libibverbs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    type Open = unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context;
    if is_refused(sender::check_rules()) {
        return std::ptr::null_mut();
    }
    // SAFETY: the caller's promise. No other thread has the new context yet.
    unsafe {
        let context = real!(c"ibv_open_device", c"IBVERBS_1.1", Open, device);
        if let Some(context) = context.as_mut() {
            classic::install(&mut context.ops);
        }
        context
    }
}

/// Gives a queue pair's `ibv_wr_*` calls, which then post through the policy.
///
/// # Safety
/// As in libibverbs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_qp_to_qp_ex(queue: *mut ibv_qp) -> *mut ibv_qp_ex {
    type Extend = unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex;
    // SAFETY: the caller's promise. The table changes only when it is new, or the provider has just changed it.
    unsafe {
        let extended = real!(c"ibv_qp_to_qp_ex", c"IBVERBS_1.6", Extend, queue);
        if !extended.is_null() {
            extended::install(extended);
            lock(&EXTENDED).insert(queue.addr());
        }
        extended
    }
}

/// Makes the address of a datagram's peer, but fails with `EPERM` if the policy denies that peer.
///
/// # Safety
/// As in libibverbs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_ah(domain: *mut c_void, path: *mut c_void) -> *mut c_void {
    type Create = unsafe extern "C" fn(*mut c_void, *mut c_void) -> *mut c_void;
    // SAFETY: the caller's promise. The path has the type of a queue pair's.
    unsafe {
        if is_refused(check_path(&ibv_qp_attr { ah_attr: *path.cast(), ..Default::default() })) {
            return std::ptr::null_mut();
        }
        real!(c"ibv_create_ah", c"IBVERBS_1.1", Create, domain, path)
    }
}

/// Changes a queue pair, but fails with `EPERM` rather than connect it to a peer that the policy denies.
///
/// # Safety
/// As in libibverbs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(
    queue: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    type Modify = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    // SAFETY: the caller's promise. The mask says that the path is set.
    unsafe {
        if mask as u32 & IBV_QP_AV != 0 && is_refused(check_path(&*attributes)) {
            return libc::EPERM;
        }
        let status = real!(c"ibv_modify_qp", c"IBVERBS_1.1", Modify, queue, attributes, mask);
        // mlx5 writes its own `wr_complete` back as the state changes. Where it has, nobody may be posting.
        if lock(&EXTENDED).contains(&queue.addr()) {
            // An extended queue pair begins with the plain one, so both have one address.
            extended::install(queue.cast());
        }
        status
    }
}

/// Destroys a queue pair.
///
/// # Safety
/// As in libibverbs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(queue: *mut ibv_qp) -> c_int {
    type Destroy = unsafe extern "C" fn(*mut ibv_qp) -> c_int;
    // First, since another thread's new queue pair can have the address as soon as this one is gone.
    let was_extended = lock(&EXTENDED).remove(&queue.addr());
    // SAFETY: the caller's promise.
    let status = unsafe { real!(c"ibv_destroy_qp", c"IBVERBS_1.1", Destroy, queue) };
    if status != 0 && was_extended {
        lock(&EXTENDED).insert(queue.addr());
    }
    status
}
