//! The channel's logic, with no I/O.
//!
//! Each direction is one stream of *records*: a length, and then a message. Its bytes are numbered
//! from zero by a 64-bit *position*. The sender groups whole records into *segments*, each contiguous
//! in memory at both ends, and a lane carries a segment in one or more *parts*. The sender keeps bytes
//! until they are acknowledged and the receiver drops those that it has seen, so any lane can take
//! over from any other. The positions keep this order:
//!
//! ```text
//! released ≤ landed ≤ arrived ≤ the furthest byte sent ≤ the end of the outbox
//! ```
//!
//! A channel that has had a second queue pair also cuts its stream into numbered *stripes*, so that the parts can
//! arrive in any order. One that never has keeps no state for that, and sends no byte more.
#![forbid(unsafe_code)]

mod backoff;
mod credits;
mod draft;
pub(crate) mod frame;
mod gauge;
#[cfg(test)]
mod golden;
mod hand;
mod inbox;
mod intake;
mod outbox;
pub(crate) mod packet;
mod ports;
mod reorderers;
mod ring;
mod sorter;
mod spray;
#[cfg(test)]
mod tests;
mod throttle;
mod window;

use std::ops::Range;

pub(crate) use backoff::Backoff;
pub(crate) use credits::Credits;
pub(crate) use draft::{Draft, write_record};
pub(crate) use gauge::{Gauge, Stamp};
pub(crate) use hand::{Hand, NEVER_SENT};
pub(crate) use inbox::{Inbox, Next, Target};
pub(crate) use intake::Intake;
pub(crate) use outbox::{Outbox, Piece};
pub(crate) use ports::{Hints, Ports, Site, Survey, Wish};
pub(crate) use reorderers::{Reorderers, Turn};
pub(crate) use ring::RingSpace;
pub(crate) use sorter::Sorter;
pub(crate) use spray::{Pulse, Spray};
pub(crate) use throttle::{Throttle, Throttles};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const RECORD_HEADER: usize = 8;
/// The length in the record that ends a stream.
pub(crate) const END: u32 = u32::MAX;
/// The most that one READ or WRITE moves.
pub(crate) const FRAGMENT_BYTES: usize = 64 << 10;

/// How far beyond the receiver's limit a message may end. One that starts just before it can still fill a chunk.
pub(crate) const OVERSHOOT_BYTES: u64 = record_bytes(crate::memory::CHUNK_BYTES) as u64;
/// A stripe's number is less than this far beyond the oldest that has not been taken.
pub(crate) const STRIPE_WINDOW: u32 = 1024;

/// The room that a message of `len` bytes takes in the stream.
#[inline]
pub(crate) const fn record_bytes(len: usize) -> usize {
    (RECORD_HEADER + len + 7) & !7
}

/// What a receiver tells the sender. No field ever goes down, so they can travel on any lane.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Acks {
    /// The receiver holds all before this.
    pub(crate) landed: U64,
    /// It no longer reads anything before this where the sender wrote it.
    pub(crate) released: U64,
    /// A message may start before this, and end within [`OVERSHOOT_BYTES`] of it.
    pub(crate) limit: U64,
    /// This one is about the other direction, and asks for help while it lies beyond what has landed. The receiver then
    /// empties the sender's ring, and raises its limit to reach here if it can.
    pub(crate) wanted: U64,
}

impl Acks {
    /// How far ahead of its reading the receiver lets the sender run.
    #[inline]
    pub(crate) fn window(self) -> u64 {
        self.limit.get().saturating_sub(self.released.get())
    }
}

/// Bytes of one segment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Part {
    pub(crate) position: u64,
    /// From there to the end of the segment.
    pub(crate) rest: usize,
    pub(crate) len: usize,
}

impl Part {
    pub(crate) const HEADER: usize = 16;
    /// The longest that a header can describe.
    pub(crate) const MAX_BYTES: usize = (1 << 24) - 8;

    /// Its header, with a `kind` whose meaning is the lane's.
    #[inline]
    pub(crate) fn encode(self, kind: u8) -> [u64; 2] {
        [self.position, self.rest as u64 | (self.len as u64) << 32 | u64::from(kind) << 56]
    }

    #[inline]
    pub(crate) fn decode([position, word]: [u64; 2]) -> (u8, Self) {
        let (rest, len) = (word as u32 as usize, (word >> 32) as usize & 0xff_ffff);
        ((word >> 56) as u8, Self { position, rest, len })
    }

    pub(crate) fn to_bytes(self, kind: u8) -> [u8; Self::HEADER] {
        zerocopy::transmute!(self.encode(kind).map(u64::to_le))
    }

    #[inline]
    pub(crate) fn from_bytes(bytes: [u8; Self::HEADER]) -> (u8, Self) {
        let words: [u64; 2] = zerocopy::transmute!(bytes);
        Self::decode(words.map(u64::from_le))
    }

    /// What is left after its first `len` bytes. Both must lie within `rest`.
    pub(crate) fn after(self, len: usize) -> Self {
        Self { position: self.position + len as u64, rest: self.rest - len, len: self.len - len }
    }

    #[inline]
    pub(crate) fn end(self) -> u64 {
        self.position + self.len as u64
    }
}

/// Says what a stripe is. Its bytes follow on the same lane, in one or more parts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Label {
    /// It wraps.
    pub(crate) number: u32,
    /// Where its segment starts: not after the part.
    pub(crate) start: u64,
    pub(crate) part: Part,
}

impl Label {
    fn segment(self) -> Range<u64> {
        self.start..self.part.position + self.part.rest as u64
    }
}
