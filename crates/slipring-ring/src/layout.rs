//! A ring's dimensions, and where things lie in its memory.
//!
//! Each message has a 32-bit header: its length, or a marker. On a network the header leads the
//! first slot, so that one WRITE carries both. In shared memory the headers form a table after the
//! slots, so that a 64-byte message touches one cache line and not two.

use slipring_fabric::{CACHE_LINE, Error};

use crate::Result;
use crate::protocol::{MAX_SLOTS, Shape};

pub(crate) const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// The rest of this lap is empty.
pub(crate) const PAD: u32 = u32::MAX;
/// The sender has closed the ring.
pub(crate) const END: u32 = u32::MAX - 1;

/// What a header takes of a slot. Eight bytes keep the payload aligned.
pub(crate) fn header_bytes(direct: bool) -> usize {
    if direct { 0 } else { 8 }
}

/// What the sender decides, and both ends check.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) slots: usize,
    pub(crate) slot_bytes: usize,
    pub(crate) max_message_bytes: usize,
    pub(crate) publish_every: usize,
    pub(crate) transmit_every: usize,
    pub(crate) release_every: usize,
    pub(crate) elastic: bool,
    pub(crate) start: u32,
}

impl Plan {
    pub(crate) fn check(&self, direct: bool, memory_limit: usize) -> Result<()> {
        if !self.slot_bytes.is_multiple_of(8) || !(8..=1 << 31).contains(&self.slot_bytes) {
            let allowed = "a multiple of 8 from 8 to 2147483648";
            return Err(Error::setting("slot_bytes", self.slot_bytes, allowed).into());
        }
        Error::check_range("slots", self.slots, 2..=MAX_SLOTS)?;
        let ring_bytes = self.slots.saturating_mul(self.slot_bytes);
        if ring_bytes > memory_limit.min(isize::MAX as usize) {
            let allowed = format_args!("at most memory_limit, which is {memory_limit}");
            return Err(Error::setting("slots × slot_bytes", ring_bytes, allowed).into());
        }
        let longest = (ring_bytes - header_bytes(direct)).min(MAX_MESSAGE_BYTES);
        Error::check_range("max_message_bytes", self.max_message_bytes, 0..=longest)?;
        Error::check_range("publish_every", self.publish_every, 1..=self.slots)?;
        Error::check_range("transmit_every", self.transmit_every, 1..=self.publish_every)?;
        Ok(Error::check_range("release_every", self.release_every, 1..=self.slots)?)
    }

    pub(crate) fn shape(&self, layout: &Layout) -> Shape {
        Shape {
            slots: self.slots as u64,
            longest: layout.slots_for(self.max_message_bytes),
            publish_every: self.publish_every as u64,
            transmit_every: self.transmit_every as u64,
            release_every: self.release_every as u64,
            elastic: self.elastic,
            start: self.start.into(),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) slot_bytes: usize,
    pub(crate) max_message_bytes: usize,
    pub(crate) total_bytes: usize,
    /// The longest message that takes one slot.
    short_bytes: usize,
    header_bytes: usize,
    first_header: usize,
    header_stride: usize,
}

impl Layout {
    /// `plan` must have passed its check.
    pub(crate) fn new(plan: &Plan, direct: bool) -> Self {
        let &Plan { slots, slot_bytes, max_message_bytes, .. } = plan;
        let (header_bytes, ring_bytes) = (header_bytes(direct), slots * slot_bytes);
        let (first_header, header_stride) =
            if direct { (ring_bytes.next_multiple_of(CACHE_LINE), 4) } else { (0, slot_bytes) };
        Self {
            slot_bytes,
            max_message_bytes,
            total_bytes: first_header + slots * header_stride,
            short_bytes: (slot_bytes - header_bytes).min(max_message_bytes),
            header_bytes,
            first_header,
            header_stride,
        }
    }

    /// The slots that a message takes. One that is too long takes more than any ring has.
    #[inline]
    pub(crate) fn slots_for(&self, len: usize) -> u64 {
        if len <= self.short_bytes {
            1
        } else if len <= self.max_message_bytes {
            (len + self.header_bytes).div_ceil(self.slot_bytes) as u64
        } else {
            u64::MAX
        }
    }

    #[inline]
    pub(crate) fn header_at(&self, index: u64) -> usize {
        self.first_header + index as usize * self.header_stride
    }

    #[inline]
    pub(crate) fn payload_at(&self, index: u64) -> usize {
        index as usize * self.slot_bytes + self.header_bytes
    }
}
