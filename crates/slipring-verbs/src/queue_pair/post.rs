//! Posting work requests.

use std::ffi::c_int;
use std::fmt;
use std::ops::Range;
use std::ptr::null_mut;

use super::QueuePair;
use crate::{Access, Error, Failure, MemoryRegion, Op, Refused, Result, Slice, sys};

/// One work request.
///
/// Leave its local bytes alone until it, or a later request on its queue pair, completes.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Request<'a> {
    /// What to do.
    pub op: Op,
    /// The source or destination. `None` moves no bytes.
    pub local: Option<Slice<'a>>,
    /// Further ranges of that slice's region, which follow its bytes.
    pub(crate) more: &'a [Range<usize>],
    /// Comes back in the completion.
    pub token: u64,
    /// Whether success is reported. Failure always is.
    pub signaled: bool,
    /// Whether to wait for earlier READs and atomics, which it could otherwise overtake.
    pub fenced: bool,
}

impl<'a> Request<'a> {
    /// A request whose success is not reported.
    pub fn new(op: Op, local: impl Into<Option<Slice<'a>>>) -> Self {
        Self { op, local: local.into(), more: &[], token: 0, signaled: false, fenced: false }
    }

    /// Asks for a completion with this token.
    #[must_use]
    pub fn signaled(self, token: u64) -> Self {
        Self { token, signaled: true, ..self }
    }

    /// Has it wait for earlier READs and atomics.
    #[must_use]
    pub fn fenced(self) -> Self {
        Self { fenced: true, ..self }
    }
}

/// Room to build a list of requests without allocating. It is empty between posts.
pub(super) struct Chain {
    links: Vec<(sys::ibv_send_wr, sys::ibv_sge)>,
    /// In order, all the entries of those links that have several.
    entries: Vec<sys::ibv_sge>,
    /// Requests posted since the last signaled one.
    unsignaled: usize,
    /// The last request posted was a READ.
    after_read: bool,
}

// SAFETY: the pointers in the links are set and used within one call that has `&mut` to them.
unsafe impl Send for Chain {}
// SAFETY: nothing reads the links through `&`.
unsafe impl Sync for Chain {}

impl Chain {
    pub(super) fn new(depth: usize) -> Self {
        Self {
            links: Vec::with_capacity(depth),
            entries: Vec::new(),
            unsignaled: 0,
            after_read: false,
        }
    }
}

impl fmt::Debug for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain").finish_non_exhaustive()
    }
}

impl QueuePair {
    /// Posts `requests` in order, behind one doorbell. It stops at the first that is malformed or
    /// finds no room.
    ///
    /// A slot is freed only by polling the completion of its request or of a later one. So that the
    /// queue cannot clog for good, a request that would fill it with unsignaled work is refused.
    pub fn post<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a>>,
    ) -> Result<(), Refused> {
        // An iterator that panicked may have left links behind.
        self.cancel_from(0);
        let (mut unsignaled, mut after_read) = (self.chain.unsignaled, self.chain.after_read);
        let iwarp = self.domain.device().limits().iwarp;
        let linked = requests.into_iter().try_for_each(|mut request| {
            if iwarp {
                request.fenced = iwarp_fence(&request, after_read)?;
                after_read = request.op.fetches();
            }
            unsignaled = if request.signaled { 0 } else { unsignaled + 1 };
            if unsignaled >= self.sends.depth() {
                return Err(Error::Invalid("the send queue would hold no signaled request"));
            }
            let mut link = self.translate(&request)?;
            if !request.more.is_empty() {
                self.gather(&mut link, &request)?;
            }
            self.link(link, request.local.map(|slice| slice.region), request.token)
        });
        let accepted = self.chain.links.len();
        // SAFETY: `translate` and `gather` checked every range, and the links hold no other pointer.
        unsafe { self.ring_doorbell() }?;
        linked.map_err(|error| Refused { accepted, error })
    }

    /// Posts one signaled request that moves no bytes, and holds `region` until it completes.
    ///
    /// # Safety
    /// The pointers in `request` must be live objects of this queue pair's domain.
    pub(crate) unsafe fn post_local(
        &mut self,
        mut request: sys::ibv_send_wr,
        region: Option<&MemoryRegion>,
        token: u64,
    ) -> Result<()> {
        self.cancel_from(0);
        request.send_flags = sys::IBV_SEND_SIGNALED;
        self.link((request, sys::ibv_sge::default()), region, token)?;
        // SAFETY: the caller vouches for the only link.
        unsafe { self.ring_doorbell() }.map_err(|refused| refused.error)
    }

    fn translate(&self, request: &Request<'_>) -> Result<(sys::ibv_send_wr, sys::ibv_sge)> {
        let op = request.op;
        let need = if op.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        let sge = request.local.map(|slice| slice.to_sge(&self.domain, need)).transpose()?;
        let (sge, len) = (sge.unwrap_or_default(), sge.map_or(0, |sge| sge.length as usize));
        Error::check_range("a request's length", len, 0..=self.max_message_bytes)?;
        if op.is_atomic() && len != 8 {
            return Err(Error::Invalid("an atomic needs 8 local bytes"));
        }

        let flag = |on: bool, flag: u32| if on { flag } else { 0 };
        let in_reach = |slice: Slice<'_>| slice.region.memory().as_dma_buf().is_none();
        let inline = !op.fetches()
            && (1..=self.inline_bytes).contains(&len)
            && request.local.is_some_and(in_reach);
        let mut raw = sys::ibv_send_wr {
            // Some adapters read a length of zero as 2 GiB. But siw's READ always uses one entry, and without ours it would be
            // that of an earlier request.
            num_sge: (len > 0 || op.fetches() && self.domain.device().limits().iwarp).into(),
            send_flags: flag(request.signaled, sys::IBV_SEND_SIGNALED)
                | flag(request.fenced, sys::IBV_SEND_FENCE)
                | flag(inline, sys::IBV_SEND_INLINE),
            ..Default::default()
        };
        let (opcode, compare_add, swap) = match op {
            Op::Write(_) => (sys::IBV_WR_RDMA_WRITE, 0, 0),
            Op::WriteImmediate(..) => (sys::IBV_WR_RDMA_WRITE_WITH_IMM, 0, 0),
            Op::Read(_) => (sys::IBV_WR_RDMA_READ, 0, 0),
            Op::Send => (sys::IBV_WR_SEND, 0, 0),
            Op::SendImmediate(_) => (sys::IBV_WR_SEND_WITH_IMM, 0, 0),
            Op::FetchAdd(_, add) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, add, 0),
            Op::CompareSwap { expect, swap, .. } => (sys::IBV_WR_ATOMIC_CMP_AND_SWP, expect, swap),
        };
        raw.opcode = opcode;
        raw.__bindgen_anon_1.imm_data = op.immediate().unwrap_or(0).to_be();
        let crate::Remote { key: rkey, address: remote_addr } = op.remote().unwrap_or_default();
        if op.is_atomic() {
            raw.wr.atomic = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
                remote_addr,
                compare_add,
                swap,
                rkey,
            };
        } else {
            raw.wr.rdma = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey };
        }
        Ok((raw, sge))
    }

    /// Adds a request's further ranges to its link. After an error no later request may be linked.
    fn gather(
        &mut self,
        (raw, first): &mut (sys::ibv_send_wr, sys::ibv_sge),
        request: &Request<'_>,
    ) -> Result<()> {
        let (Some(slice), (most_written, most_read)) = (request.local, self.max_ranges()) else {
            return Err(Error::Invalid("further ranges need a first"));
        };
        let (most, need) = match request.op {
            Op::Write(_) => (most_written, Access::empty()),
            Op::Read(_) => (most_read, Access::LOCAL_WRITE),
            _ => (1, Access::empty()),
        };
        Error::check_range("a request's ranges", 1 + request.more.len(), 1..=most)?;
        // Some adapters read a length of zero as 2 GiB.
        if slice.len == 0 || request.more.iter().any(Range::is_empty) {
            return Err(Error::Invalid("a gathered range is empty"));
        }
        let mut len = slice.len;
        self.chain.entries.push(*first);
        for range in request.more {
            self.chain
                .entries
                .push(slice.region.slice(range.start, range.len()).to_sge(&self.domain, need)?);
            len += range.len();
        }
        raw.num_sge = 1 + request.more.len() as c_int;
        raw.send_flags &= !sys::IBV_SEND_INLINE;
        Error::check_range("a request's length", len, 0..=self.max_message_bytes)
    }

    fn link(
        &mut self,
        mut link: (sys::ibv_send_wr, sys::ibv_sge),
        region: Option<&MemoryRegion>,
        token: u64,
    ) -> Result<()> {
        link.0.wr_id = self.sends.begin(token, region).ok_or(Error::Full)?;
        self.chain.links.push(link);
        Ok(())
    }

    /// Gives back the slots of the links from `index` on, and empties the chain.
    fn cancel_from(&mut self, index: usize) {
        for _ in index..self.chain.links.len() {
            self.sends.cancel_last();
        }
        self.chain.links.clear();
        self.chain.entries.clear();
    }

    /// Hands the chain to the device, and keeps the slots of what it accepts.
    ///
    /// # Safety
    /// Each link's range must lie in the region that its slot holds, and its pointers be live.
    unsafe fn ring_doorbell(&mut self) -> Result<(), Refused> {
        let (links, count) = (self.chain.links.as_mut_ptr(), self.chain.links.len());
        slipring_fabric::before_posting();
        let post = self.domain.device().ops().post_send.ok_or(Failure::Device.into());
        let outcome = match post.and_then(|post| Ok((post, self.handle.get()?))) {
            Err(error) => Err(Refused { accepted: 0, error }),
            Ok(_) if count == 0 => Ok(()),
            // SAFETY: each pointer is to one of the `count` links, or to the `num_sge` entries that `gather` pushed for it, in
            // the same order. All stay put during the call.
            // `self.sends` holds their regions (rule 2), and the caller vouches for the rest.
            Ok((post, queue)) => unsafe {
                let request = |index: usize| &raw mut (*links.add(index)).0;
                let mut entries = self.chain.entries.as_mut_ptr();
                for index in 0..count {
                    if let gathered @ 2.. = (*request(index)).num_sge as usize {
                        (*request(index)).sg_list = entries;
                        entries = entries.add(gathered);
                    } else {
                        (*request(index)).sg_list = &raw mut (*links.add(index)).1;
                    }
                    (*request(index)).next =
                        if index + 1 < count { request(index + 1) } else { null_mut() };
                }
                let mut bad = null_mut();
                let status = post(queue, request(0), &mut bad);
                interpret(status, count, || (0..count).find(|&index| request(index) == bad))
            },
        };
        let accepted = outcome.as_ref().map_or_else(|refused| refused.accepted, |()| count);
        for (request, _) in &self.chain.links[..accepted] {
            let signaled = request.send_flags & sys::IBV_SEND_SIGNALED != 0;
            self.chain.unsignaled = if signaled { 0 } else { self.chain.unsignaled + 1 };
            self.chain.after_read = request.opcode == sys::IBV_WR_RDMA_READ;
        }
        self.cancel_from(accepted);
        if outcome.is_err() && accepted == count && count > 0 {
            // Nobody knows what the device has. Failing flushes it all; if that fails too, the
            // buffers stay held until drop.
            let _ = self.fail();
        }
        outcome
    }
}

/// Whether `request` gets a fence on iWARP.
///
/// Soft-iWARP would complete a WRITE or SEND ahead of an earlier READ, and one completion could then
/// no longer stand for all before it. It also fails a READ that has a fence.
fn iwarp_fence(request: &Request<'_>, after_read: bool) -> Result<bool> {
    match request.op.fetches() {
        true if request.fenced => Err(Error::Invalid("a READ cannot be fenced on iWARP")),
        fetches => Ok(!fetches && (request.fenced || after_read)),
    }
}

/// Makes sense of what posting `count` requests returned.
fn interpret(
    status: c_int,
    count: usize,
    first_bad: impl FnOnce() -> Option<usize>,
) -> Result<(), Refused> {
    if status == 0 {
        return Ok(());
    }
    let cause = sys::error_of(status);
    Err(match (first_bad(), cause.raw_os_error()) {
        (Some(accepted), Some(libc::ENOMEM | libc::EAGAIN | libc::ENOSPC)) => {
            Refused { accepted, error: Error::Full }
        }
        (Some(accepted), _) => Refused { accepted, error: Error::os("post a request", cause) },
        // The requests were queued, and then the doorbell failed.
        (None, _) => Refused { accepted: count, error: Error::os("ring the doorbell", cause) },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_full_queue_is_back_pressure() {
        for status in [libc::ENOMEM, -libc::ENOMEM, -1] {
            // SAFETY: the pointer is to this thread's `errno`.
            unsafe { *libc::__errno_location() = libc::ENOMEM };
            let refused = interpret(status, 5, || Some(2)).unwrap_err();
            assert!(matches!(refused, Refused { accepted: 2, error: Error::Full }), "{refused:?}");
        }
    }

    #[test]
    fn iwarp_fences_what_follows_a_read_and_never_a_read() {
        let [send, read] =
            [Op::Send, Op::Read(Default::default())].map(|op| Request::new(op, None));
        let fences =
            [(send, false), (send, true), (read, true)].map(|(r, after)| iwarp_fence(&r, after));
        assert_eq!(fences.map(Result::unwrap), [false, true, false]);
        assert!(iwarp_fence(&Request { fenced: true, ..read }, false).is_err());
    }

    #[test]
    fn failed_doorbell_leaves_every_request_in_flight() {
        let refused = interpret(libc::ENOMEM, 5, || None).unwrap_err();
        assert!(matches!(refused, Refused { accepted: 5, error: Error::Os { .. } }), "{refused:?}");
    }
}
