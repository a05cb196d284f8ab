//! Finding and opening adapters.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsString, c_char, c_int};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::removal::Removal;
use crate::sys::{self, Handle};
use crate::{Error, Result};

#[cfg(test)]
thread_local! {
    /// The functions that a device gets when this thread opens it, in place of the library's.
    pub(crate) static IMITATED: std::cell::Cell<Option<&'static sys::Verbs>> = const { std::cell::Cell::new(None) };
}

/// What a device can hold and do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Its ports, which are numbered from 1.
    pub port_count: u8,
    /// The deepest send or receive queue.
    pub queue_depth: usize,
    /// The deepest completion queue.
    pub completion_depth: usize,
    /// The deepest shared receive queue: zero if it has none.
    pub shared_receive_depth: usize,
    /// The largest region, in bytes.
    pub region_bytes: usize,
    /// READs and atomics outstanding on one queue pair.
    pub read_depth: u8,
    /// The ranges that one WRITE or SEND can gather.
    pub gather_ranges: usize,
    /// The ranges that one READ can scatter to.
    pub scatter_ranges: usize,
    /// Whether atomics work.
    pub atomics: bool,
    /// Whether it claims type 2 memory windows. Its library may still refuse them.
    pub memory_windows: bool,
    /// Whether it speaks iWARP, and so connects only through [`cm`](crate::cm).
    pub iwarp: bool,
    /// The maker's IEEE identifier.
    pub vendor_id: u32,
}

struct Context {
    handle: Handle<sys::ibv_context>,
    verbs: &'static sys::Verbs,
    removal: Removal,
}

impl Context {
    fn new(handle: Handle<sys::ibv_context>, verbs: &'static sys::Verbs) -> Self {
        // SAFETY: an open context keeps its device alive, and these paths never change.
        let paths = unsafe {
            let device = (*handle.fields()).device;
            [(*device).dev_path, (*device).ibdev_path]
        };
        let to_path = |text: [c_char; 256]| {
            let bytes = text.into_iter().map(|byte| byte.to_ne_bytes()[0]);
            PathBuf::from(OsString::from_vec(bytes.take_while(|&byte| byte != 0).collect()))
        };
        Self { handle, verbs, removal: Removal::watch(paths.map(to_path)) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the matching destructor, on the last use.
        let is_closed = unsafe { self.handle.destroy(self.verbs.ibv_close_device, &()) };
        if let Some(cm) = sys::cm_if_loaded().filter(|_| is_closed && self.removal.has_begun()) {
            // librdmacm has the device open too, and lets go only when it lists the devices anew.
            // SAFETY: the count is optional, and the list is freed once, unless there is none.
            unsafe {
                let list = (cm.rdma_get_devices)(std::ptr::null_mut());
                if !list.is_null() {
                    (cm.rdma_free_devices)(list);
                }
            }
        }
    }
}

/// An open adapter. Clones share it.
///
/// Its descriptor becomes readable when [`next_event`](Self::next_event) has something.
#[derive(Clone)]
pub struct Device {
    context: Arc<Context>,
    name: Arc<str>,
    limits: Limits,
}

/// Calls `visit` with each device and its name. The pointers are valid during the call.
fn with_devices<T>(visit: impl FnOnce(Vec<(*mut sys::ibv_device, String)>) -> T) -> Result<T> {
    let verbs = sys::verbs()?;
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = unsafe { (verbs.ibv_get_device_list)(&mut count) };
    let failed = |error| Error::os("list RDMA devices", error);
    // A kernel without RDMA answers ENOSYS.
    let error = std::io::Error::last_os_error();
    if list.is_null() && error.raw_os_error() != Some(libc::ENOSYS) {
        return Err(failed(error));
    } else if list.is_null() || count == 0 {
        if !list.is_null() {
            // SAFETY: the list is live, and is not used again.
            unsafe { (verbs.ibv_free_device_list)(list) };
        }
        // libibverbs also finds nothing when it is short of the two descriptors that it needs.
        let spare = std::os::unix::net::UnixDatagram::pair();
        return match spare
            .err()
            .filter(|e| matches!(e.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)))
        {
            Some(error) => Err(failed(error)),
            None => Ok(visit(Vec::new())),
        };
    }
    // SAFETY: the list holds `count` live devices until it is freed, after `visit`.
    unsafe {
        let devices = std::slice::from_raw_parts(list, count as usize);
        let result =
            visit(devices.iter().map(|&device| (device, name_of(verbs, device))).collect());
        (verbs.ibv_free_device_list)(list);
        Ok(result)
    }
}

/// # Safety
/// `device` must be live.
pub(crate) unsafe fn name_of(verbs: &sys::Verbs, device: *mut sys::ibv_device) -> String {
    // SAFETY: a live device has a terminated name.
    unsafe { CStr::from_ptr((verbs.ibv_get_device_name)(device)) }.to_string_lossy().into_owned()
}

impl Device {
    /// The names of this host's adapters, sorted.
    pub fn names() -> Result<Vec<String>> {
        let mut names: Vec<String> =
            with_devices(|devices| devices.into_iter().map(|(_, name)| name).collect())?;
        names.sort();
        Ok(names)
    }

    /// Opens the adapter called `name`. If there is none, the error lists those that exist.
    pub fn open(name: &str) -> Result<Self> {
        let verbs = sys::verbs()?;
        #[cfg(test)]
        let verbs = IMITATED.get().unwrap_or(verbs);
        let opened = with_devices(|devices| {
            let (device, _) = devices.into_iter().find(|(_, known)| known == name)?;
            // SAFETY: the device is live during this call, and the context then keeps it so.
            let context = unsafe { (verbs.ibv_open_device)(device) };
            Some(Handle::new(context, "open the RDMA device; check access to /dev/infiniband"))
        })?;
        let Some(handle) = opened else {
            let known = Self::names()?;
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(Error::Unavailable(format!(
                "no RDMA device is called {name:?}; this host has {known}"
            )));
        };
        let context = Context::new(handle?, verbs);
        let device = Self { limits: query(&context)?, context: context.into(), name: name.into() };
        sys::set_nonblocking(&device)?;
        Ok(device)
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it can hold and do.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The NUMA node that it is attached to, if the system says.
    pub fn numa_node(&self) -> Option<u32> {
        let path = format!("/sys/class/infiniband/{}/device/numa_node", self.name);
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    }

    #[inline]
    pub(crate) fn verbs(&self) -> &'static sys::Verbs {
        self.context.verbs
    }

    pub(crate) fn raw(&self) -> Result<*mut sys::ibv_context> {
        self.context.handle.get()
    }

    /// The provider's data-path functions, which libibverbs does not export as symbols.
    #[inline]
    pub(crate) fn ops(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open while `self` lives, and its table is fixed at opening.
        unsafe { &(*self.context.handle.fields()).ops }
    }

    /// The interrupt vector for a new completion queue. They are taken in turn, from a start that differs among processes, so
    /// that one core does not wake every sleeper.
    pub(crate) fn next_completion_vector(&self) -> i32 {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        // SAFETY: the context is open while `self` lives, and the count is fixed at opening.
        let count = unsafe { (*self.context.handle.fields()).num_comp_vectors }.max(1) as u32;
        (TAKEN.fetch_add(1, Relaxed).wrapping_add(std::process::id()) % count) as i32
    }

    pub(crate) fn removal(&self) -> &Removal {
        &self.context.removal
    }

    /// Has its removal follow other folders than sysfs's.
    #[cfg(test)]
    pub(crate) fn imitate_sysfs(&mut self, paths: [PathBuf; 2]) {
        Arc::get_mut(&mut self.context).unwrap().removal = Removal::watch(paths);
    }

    /// Destroys one of its objects as [`Handle::destroy`] does, but leaks nothing of ours once the device is gone.
    /// Returns whether the object can touch no more memory.
    ///
    /// # Safety
    /// `destructor` must be the object's, and the handle must not be used again.
    pub(crate) unsafe fn destroy<T>(
        &self,
        handle: &Handle<T>,
        destructor: unsafe extern "C" fn(*mut T) -> c_int,
        held: &impl Clone,
    ) -> bool {
        // SAFETY: the caller's promise is passed on.
        match unsafe { handle.try_destroy(destructor) } {
            Ok(()) => true,
            Err(Error::Os { .. }) if self.removal().has_ended() => true,
            Err(error) => {
                handle.leak(&error, held);
                false
            }
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.context) > 1
    }

    /// Refuses to combine objects of two separately opened devices.
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        let same = Arc::ptr_eq(&self.context, &other.context);
        if same { Ok(()) } else { Err(Error::Invalid("the objects belong to different devices")) }
    }
}

fn query(context: &Context) -> Result<Limits> {
    let (raw, mut attr) = (context.handle.get()?, sys::ibv_device_attr::default());
    // SAFETY: the context is open, and `attr` is writable.
    sys::check(unsafe { (context.verbs.ibv_query_device)(raw, &mut attr) }, "query the device")?;
    // SAFETY: an open context keeps its device alive.
    let transport = unsafe { (*(*raw).device).transport_type };
    let windows = sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    let count = |value: i32| usize::try_from(value).unwrap_or(0);
    Ok(Limits {
        port_count: attr.phys_port_cnt,
        queue_depth: count(attr.max_qp_wr),
        completion_depth: count(attr.max_cqe),
        shared_receive_depth: count(attr.max_srq_wr),
        region_bytes: usize::try_from(attr.max_mr_size).unwrap_or(usize::MAX),
        read_depth: attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom).clamp(0, 128) as u8,
        gather_ranges: count(attr.max_sge).max(1),
        scatter_ranges: count(attr.max_sge_rd.min(attr.max_sge)).max(1),
        atomics: attr.atomic_cap != sys::IBV_ATOMIC_NONE,
        memory_windows: attr.device_cap_flags & windows != 0,
        iwarp: transport == sys::IBV_TRANSPORT_IWARP,
        vendor_id: attr.vendor_id,
    })
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps the descriptor open while `self` lives.
        unsafe { BorrowedFd::borrow_raw((*self.context.handle.fields()).async_fd) }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name).finish()
    }
}
