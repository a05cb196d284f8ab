//! How much may be in flight.

use std::fmt;

use crate::remote::wire::MAX_PIECES;

/// Decides how much may be in flight, in place of `Posting::window_bytes`. What waits goes on merging.
///
/// It runs within the context, so it must be quick, and must not use the context or a stream.
pub trait Admission: Send {
    /// Whether `bytes` more, at most 256 KiB, may start. A refusal holds until something lands, so with
    /// nothing in flight it is not asked.
    fn admits(&mut self, in_flight: usize, bytes: usize) -> bool;

    /// Learns that `bytes` are no longer in flight.
    fn landed(&mut self, _bytes: usize) {}
}

impl<F: FnMut(usize, usize) -> bool + Send> Admission for F {
    fn admits(&mut self, in_flight: usize, bytes: usize) -> bool {
        self(in_flight, bytes)
    }
}

/// Counts the pieces in flight.
#[derive(Default)]
pub struct Window {
    admission: Option<Box<dyn Admission>>,
    pieces: usize,
    bytes: usize,
}

impl Window {
    /// Changes who decides how much may be in flight. Returns who did.
    pub fn replace_admission(
        &mut self,
        admission: Option<Box<dyn Admission>>,
    ) -> Option<Box<dyn Admission>> {
        std::mem::replace(&mut self.admission, admission)
    }

    /// Whether `len` more bytes may join those in flight. Unless an [`Admission`] decides, they come to at most `limit_bytes`.
    #[inline]
    pub fn has_room(&mut self, len: usize, limit_bytes: usize) -> bool {
        match &mut self.admission {
            _ if self.pieces == 0 => true,
            _ if self.pieces >= MAX_PIECES => false,
            Some(admission) => admission.admits(self.bytes, len),
            None => self.bytes + len <= limit_bytes,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, len: usize) {
        self.pieces += 1;
        self.bytes += len;
    }

    #[inline]
    pub(super) fn remove(&mut self, len: usize) {
        self.pieces -= 1;
        self.bytes -= len;
        if let Some(admission) = &mut self.admission {
            admission.landed(len);
        }
    }

    pub(super) fn clear(&mut self) {
        (self.pieces, self.bytes) = (0, 0);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces == 0
    }

    /// The bytes of the pieces in flight.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}
