#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use zerocopy::FromBytes;

use super::{Memory, raw};

/// Bytes that are read where they lie, although a peer could change them.
///
/// Every method gives values, never references, so a hostile peer can make the contents wrong but
/// cannot make the program unsound. Read a length or an offset once, and check your copy.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// Readable for `len` bytes throughout `'a`.
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a Memory>,
}

// SAFETY: a view is a shared borrow of a `Memory`, which is `Sync`.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    #[inline]
    pub(super) fn of(memory: &'a Memory, offset: usize, len: usize) -> Self {
        Self { start: memory.pointer_to(offset, len), len, memory: PhantomData }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes at `offset`, or `None` if they do not fit.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset <= self.len && len <= self.len - offset).then(|| Self {
            start: self.start.wrapping_add(offset),
            len,
            ..self
        })
    }

    /// The plain value at `offset`, or `None` if it does not fit. It need not be aligned.
    #[inline]
    pub fn read<T: FromBytes>(self, offset: usize) -> Option<T> {
        // SAFETY: `get` returns only bytes within this view.
        self.get(offset, size_of::<T>()).map(|part| unsafe { raw::read(part.start) })
    }

    /// Each whole `T` in turn. Arrays such as `[u64; 8]` are read with vector loads.
    #[inline]
    pub fn chunks<T: FromBytes>(self) -> impl ExactSizeIterator<Item = T> {
        const { assert!(size_of::<T>() > 0) };
        (0..self.len / size_of::<T>()).map(move |index| {
            // SAFETY: the chunk ends at or before `len`.
            unsafe { raw::read(self.start.add(index * size_of::<T>())) }
        })
    }

    /// Copies the bytes out.
    ///
    /// # Panics
    /// If `buffer` has another length.
    #[inline]
    pub fn copy_to(self, buffer: &mut [u8]) {
        assert_eq!(buffer.len(), self.len, "the buffer and the view differ in length");
        // SAFETY: both are valid for `len` bytes.
        unsafe { raw::copy(self.start, buffer.as_mut_ptr(), self.len) };
    }

    /// Like [`copy_to`](Self::copy_to), and initializes all of `buffer`.
    #[inline]
    pub fn copy_to_uninit(self, buffer: &mut [MaybeUninit<u8>]) {
        assert_eq!(buffer.len(), self.len, "the buffer and the view differ in length");
        // SAFETY: both are valid for `len` bytes.
        unsafe { raw::copy(self.start, buffer.as_mut_ptr().cast(), self.len) };
    }

    /// Copies the bytes to the end of `buffer`.
    pub fn append_to(self, buffer: &mut Vec<u8>) {
        buffer.reserve(self.len);
        // SAFETY: the spare capacity holds `len` bytes, and the copy initializes them all.
        unsafe {
            raw::copy(self.start, buffer.spare_capacity_mut().as_mut_ptr().cast(), self.len);
            buffer.set_len(buffer.len() + self.len);
        }
    }

    /// Copies the bytes into a new vector.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }

    /// The bytes as a slice.
    ///
    /// # Safety
    /// Nobody may write them while the slice lives. For a received message, that means trusting
    /// the peer to follow the protocol.
    #[inline]
    pub unsafe fn as_slice(self) -> &'a [u8] {
        // SAFETY: the bytes are mapped and initialized for `'a`; the caller rules out writes.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    pub(super) fn as_ptr(self) -> *const u8 {
        self.start
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("len", &self.len).finish_non_exhaustive()
    }
}
