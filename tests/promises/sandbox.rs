//! Denying this process what a sandbox may deny. Any user can do so with seccomp.
#![allow(unsafe_code)]

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

/// Offsets in the kernel's `seccomp_data`.
const CALL: u32 = 0;
const FIRST_ARGUMENT: u32 = if cfg!(target_endian = "little") { 16 } else { 20 };

/// No path can be opened or looked at, be it in /proc, /sys or /run.
pub(crate) fn deny_files() {
    for call in [libc::SYS_openat, libc::SYS_statx, libc::SYS_newfstatat, libc::SYS_mkdirat] {
        deny(call, None, libc::EACCES);
    }
}

pub(crate) fn deny_unix_sockets() {
    for call in [libc::SYS_socket, libc::SYS_socketpair] {
        deny(call, Some(libc::AF_UNIX as u32), libc::EAFNOSUPPORT);
    }
}

pub(crate) fn deny_threads() {
    for call in [libc::SYS_clone, libc::SYS_clone3] {
        deny(call, None, libc::EAGAIN);
    }
}

/// Has `call` fail with `errno` in every thread, or only when it has this first argument.
pub(crate) fn deny(call: c_long, first_argument: Option<u32>, errno: i32) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let (offset, value) =
        first_argument.map_or((CALL, call as u32), |value| (FIRST_ARGUMENT, value));
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, CALL, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, offset, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, value, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the program points at that many steps, which the kernel copies during the call.
    let status = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
}
