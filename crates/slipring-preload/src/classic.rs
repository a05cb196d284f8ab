//! `ibv_post_send` and `ibv_poll_cq`.

use std::ffi::c_int;

use slipring_verbs::ffi::{
    IBV_SEND_SIGNALED, ibv_context_ops, ibv_cq, ibv_qp, ibv_send_wr, ibv_sge, ibv_wc,
};

use crate::hook::hook;
use crate::sender::{self, Post};

/// # Safety
/// Unless `count` is zero, `list` must point to that many.
pub(crate) unsafe fn bytes_in(list: *const ibv_sge, count: usize) -> usize {
    // SAFETY: the caller's promise.
    (0..count).map(|index| unsafe { (*list.add(index)).length } as usize).sum()
}

hook!(post_send(original; queue: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
    let (mut post, mut next) = (Post::default(), first);
    // SAFETY: the caller's promise covers the queue pair, the list of requests, and each one's list of buffers.
    // Only fields that every request must set are read.
    unsafe {
        while !next.is_null() {
            let bytes = bytes_in((*next).sg_list, (*next).num_sge.try_into().unwrap_or(0));
            post.add(bytes, ((*next).send_flags & IBV_SEND_SIGNALED != 0).then(|| (*next).wr_id));
            next = (*next).next;
        }
        sender::admit((*queue).qp_num, post);
        original(queue, first, bad)
    }
});

hook!(poll_cq(original; queue: *mut ibv_cq, most: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's promise. The provider has filled these two fields of as many as it returns.
    unsafe {
        let count = original(queue, most, completions);
        for completion in (0..count).map(|index| completions.add(index as usize)) {
            sender::complete((*completion).qp_num, (*completion).wr_id);
        }
        count
    }
});

pub(crate) fn install(table: &mut ibv_context_ops) {
    // SAFETY: the table is borrowed uniquely.
    unsafe {
        post_send::install(&raw mut table.post_send);
        poll_cq::install(&raw mut table.poll_cq);
    }
}
