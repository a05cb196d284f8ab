//! Messages as the user sees them.
//!
//! # Who may touch outgoing bytes
//!
//! 1. They lie in one of the context's caches that is never registered for writing, or in a shared ring
//!    that is sealed against the peer. So only this process writes them.
//! 2. The cache gives a block to one owner, and again only when its last clone is gone. A lane keeps
//!    a clone while its adapter reads the block.
//! 3. A draft's room lies beyond all that has been committed, and beyond all that a lane reads. While a draft is lent, its
//!    connection opens no other and writes nothing to its ring.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use bytes::BufMut;
use rustix::io::Errno;
use slipring_fabric::View;

use crate::draft::Draft;
use crate::error::Error;
use crate::lane::SocketInput;
use crate::memory::Block;
use slipring_proto::wire::RECORD_HEADER;

/// A received message, read where it lies. It is released by the context's next call.
///
/// ```compile_fail,E0499
/// # fn f(context: &mut slipring_channel::Context, channel: slipring_channel::Channel) {
/// let first = context.recv(channel).unwrap().unwrap();
/// let second = context.recv(channel);
/// first.to_vec();
/// # }
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Msg<'a>(pub(crate) View<'a>);

impl<'a> Msg<'a> {
    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.0.len()
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Its bytes, in place. They are not a slice, because a faulty peer could change them.
    #[inline]
    pub fn view(self) -> View<'a> {
        self.0
    }

    /// A copy of its bytes.
    pub fn to_vec(self) -> Vec<u8> {
        self.0.to_vec()
    }
}

/// Room for one message in a channel, to fill in place. It holds zeros, or bytes that this channel has sent before.
#[derive(Debug)]
#[must_use = "a slot sends nothing until it is committed"]
pub struct Slot<'a> {
    /// It has room for `len`.
    draft: &'a mut Draft,
    len: usize,
}

impl<'a> Slot<'a> {
    #[inline]
    pub(crate) fn new(draft: &'a mut Draft, len: usize) -> Self {
        assert!(draft.fits(len));
        Self { draft, len }
    }

    /// Shortens the message to at most `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Adds the message to the channel. It never waits.
    #[inline(always)]
    pub fn commit(self) {
        self.draft.commit(self.len);
    }

    #[inline(always)]
    pub(crate) fn commit_copy(mut self, message: &[u8]) {
        self.copy_from_slice(message);
        self.commit();
    }
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is checked, and by rules 1 to 3 only this slot can write it.
        unsafe { std::slice::from_raw_parts(self.draft.payload(self.len), self.len) }
    }
}

impl DerefMut for Slot<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is checked, writable and initialized. By rules 1 to 3 nothing else in this
        // process touches it, and the slot borrows the draft.
        unsafe { std::slice::from_raw_parts_mut(self.draft.payload(self.len), self.len) }
    }
}

/// A message in a context's cache, which can be filled at leisure and on any thread.
///
/// It starts as zeros, and returns to the cache when it is dropped or acknowledged. It could go to any peer, so none
/// may read it where it lies: on verbs it is copied as it leaves.
#[derive(Debug)]
pub struct Buffer {
    /// From a context's own cache, with no clone.
    block: Block,
    len: usize,
}

impl Buffer {
    pub(crate) fn new(block: Block, len: usize) -> Self {
        assert!(block.is_unique());
        let mut buffer = Self { block, len };
        buffer.fill(0);
        buffer
    }

    pub(crate) fn into_block(self) -> Block {
        self.block
    }

    /// Shortens the message to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is checked, and by rules 1 and 2 only this buffer can write it.
        unsafe { self.block.view(RECORD_HEADER, self.len).as_slice() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = self.block.pointer_to(RECORD_HEADER, self.len);
        // SAFETY: the range is checked, writable and initialized. By rules 1 and 2 nothing else in this
        // process touches it.
        unsafe { std::slice::from_raw_parts_mut(start, self.len) }
    }
}

/// A buffer that was not sent.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct SendError {
    /// The buffer, unchanged.
    pub buffer: Buffer,
    /// Why it was not sent.
    pub error: Error,
}

impl From<SendError> for Error {
    fn from(refused: SendError) -> Self {
        refused.error
    }
}

/// Like a [`Slot`], for a shared channel. It holds no lock, and has the channel's draft until it is returned.
#[derive(Debug)]
#[must_use = "a channel takes no other message until its slot is returned"]
pub struct LentSlot {
    /// It has room for `len`.
    draft: Draft,
    len: usize,
    /// The serial number of its channel.
    lender: u64,
}

impl LentSlot {
    pub(crate) fn new(draft: Draft, len: usize, lender: u64) -> Self {
        assert!(draft.fits(len));
        Self { draft, len, lender }
    }

    /// Has `fill` write the message.
    #[inline]
    pub fn fill(&mut self, fill: impl FnOnce(&mut [u8])) {
        fill(&mut Slot::new(&mut self.draft, self.len));
    }

    pub(crate) fn into_draft(self, lender: u64) -> (Draft, usize) {
        assert_eq!(self.lender, lender, "a slot goes back to the channel that lent it");
        (self.draft, self.len)
    }
}

/// Like a [`Msg`], for a shared channel. It holds no lock, and keeps its memory mapped.
#[derive(Debug)]
#[must_use = "a message stays in its channel until it is returned"]
pub struct LentMessage {
    block: Block,
    offset: usize,
    len: usize,
}

impl LentMessage {
    pub(crate) fn new(block: Block, offset: usize, len: usize) -> Self {
        Self { block, offset, len }
    }

    /// Its bytes, in place.
    #[inline]
    pub fn view(&self) -> View<'_> {
        self.block.view(self.offset, self.len)
    }
}

/// Copies `view` to the end of `buffer`, which has room for it and need not be initialized.
#[inline]
pub(crate) fn put_view(mut view: View<'_>, buffer: &mut impl BufMut) {
    while !view.is_empty() {
        let room = buffer.chunk_mut();
        let len = room.len().min(view.len());
        assert!(len > 0, "the buffer has no room for the view");
        let (now, later) = view
            .get(0, len)
            .zip(view.get(len, view.len() - len))
            .expect("both lie within the view");
        // SAFETY: nothing uninitialized is written through the slice, and the copy initializes its first `len` bytes, which are
        // the next of the buffer.
        unsafe {
            now.copy_to_uninit(&mut room.as_uninit_slice_mut()[..len]);
            buffer.advance_mut(len);
        }
        view = later;
    }
}

/// Has a socket's reader read up to `len` bytes straight into `buffer`, whose next chunk is that long. Returns how many came.
pub(crate) fn put_received(
    input: &mut SocketInput,
    len: usize,
    buffer: &mut impl BufMut,
) -> Result<usize, Errno> {
    // SAFETY: only `recv` writes through the slice, and nothing uninitialized. The bytes that it returns are the first of the
    // slice, and so the next of the buffer.
    unsafe {
        let received =
            input.read_as_reader(&mut buffer.chunk_mut().as_uninit_slice_mut()[..len])?.len();
        buffer.advance_mut(received);
        Ok(received)
    }
}
