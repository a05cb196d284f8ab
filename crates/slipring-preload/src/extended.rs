//! The `ibv_wr_*` calls. One thread builds a batch from `wr_start` to `wr_complete`, which rings the doorbell.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use slipring_verbs::ffi::{IBV_SEND_SIGNALED, ibv_data_buf, ibv_qp_ex, ibv_sge};

use crate::classic::bytes_in;
use crate::hook::hook;
use crate::sender::{self, Post};

thread_local! {
    /// What this thread has built and not completed. Batches that it interleaves are paid for together.
    static BUILT: Cell<Post> = const { Cell::new(Post::EMPTY) };
}

/// Each request that moves bytes names them in exactly one call.
///
/// # Safety
/// `queue` must be valid, and the caller must be building a batch on it.
unsafe fn add(queue: *mut ibv_qp_ex, bytes: usize) {
    // SAFETY: the caller's promise.
    let (flags, id) = unsafe { ((*queue).wr_flags, (*queue).wr_id) };
    let mut post = BUILT.get();
    post.add(bytes, (flags & IBV_SEND_SIGNALED != 0).then_some(id));
    BUILT.set(post);
}

hook!(set_sge(original; queue: *mut ibv_qp_ex, key: u32, address: u64, len: u32) {
    // SAFETY: the caller's promise.
    unsafe {
        add(queue, len as usize);
        original(queue, key, address, len)
    }
});

hook!(set_sge_list(original; queue: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
    // SAFETY: the caller's promise.
    unsafe {
        add(queue, bytes_in(list, count));
        original(queue, count, list)
    }
});

hook!(set_inline_data(original; queue: *mut ibv_qp_ex, address: *mut c_void, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        add(queue, len);
        original(queue, address, len)
    }
});

hook!(set_inline_data_list(original; queue: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf) {
    // SAFETY: the caller's promise, by which `list` has `count` buffers.
    unsafe {
        add(queue, (0..count).map(|index| (*list.add(index)).length).sum());
        original(queue, count, list)
    }
});

hook!(complete(original; queue: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        sender::admit((*queue).qp_base.qp_num, BUILT.take());
        original(queue)
    }
});

hook!(abort(original; queue: *mut ibv_qp_ex) {
    BUILT.take();
    // SAFETY: the caller's promise.
    unsafe { original(queue) }
});

/// # Safety
/// `queue` must be valid, and unless this has been called for it before, nobody may be posting on it.
pub(crate) unsafe fn install(queue: *mut ibv_qp_ex) {
    // SAFETY: the caller's promise. Every version of the structure has these fields.
    unsafe {
        set_sge::install(&raw mut (*queue).wr_set_sge);
        set_sge_list::install(&raw mut (*queue).wr_set_sge_list);
        set_inline_data::install(&raw mut (*queue).wr_set_inline_data);
        set_inline_data_list::install(&raw mut (*queue).wr_set_inline_data_list);
        complete::install(&raw mut (*queue).wr_complete);
        abort::install(&raw mut (*queue).wr_abort);
    }
}
