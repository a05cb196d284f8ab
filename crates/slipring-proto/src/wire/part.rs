//! What every lane carries: records, parts of segments, acknowledgements and the labels of stripes.

use std::ops::Range;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bytes before each message, which hold its length.
pub const RECORD_HEADER: usize = 8;
/// The length in the record that ends a stream.
pub const END: u32 = u32::MAX;
/// What one READ or WRITE moves of something that takes several.
pub const FRAGMENT_BYTES: usize = 64 << 10;

/// How far beyond the receiver's limit a message may end. One that starts just before it can still fill a chunk.
pub const OVERSHOOT_BYTES: u64 = record_bytes(crate::memory::CHUNK_BYTES) as u64;
/// A stripe's number is less than this far beyond the oldest that has not been taken.
pub const STRIPE_WINDOW: u32 = 1024;

/// The room that a message of `len` bytes takes in the stream.
#[inline]
pub const fn record_bytes(len: usize) -> usize {
    (RECORD_HEADER + len + 7) & !7
}

/// What a receiver tells the sender. No field ever goes down, so they can travel on any lane.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Acks {
    /// The receiver holds all before this.
    pub landed: U64,
    /// It no longer reads anything before this where the sender wrote it.
    pub released: U64,
    /// A message may start before this, and end within [`OVERSHOOT_BYTES`] of it.
    pub limit: U64,
    /// This one is about the other direction, and asks for help while it lies beyond what has landed. The receiver then
    /// empties the sender's ring, and raises its limit to reach here if it can.
    pub wanted: U64,
}

impl Acks {
    /// How far ahead of its reading the receiver lets the sender run.
    #[inline]
    pub fn window(self) -> u64 {
        self.limit.get().saturating_sub(self.released.get())
    }
}

/// Bytes of one segment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Part {
    /// Where it starts in the stream.
    pub position: u64,
    /// From there to the end of the segment.
    pub rest: usize,
    /// The number of its bytes.
    pub len: usize,
}

impl Part {
    /// The length of its header.
    pub const HEADER: usize = 16;
    /// The longest that a header can describe.
    pub const MAX_BYTES: usize = (1 << 24) - 8;

    /// Its header, with a `kind` whose meaning is the lane's.
    #[inline]
    pub fn encode(self, kind: u8) -> [u64; 2] {
        [self.position, self.rest as u64 | (self.len as u64) << 32 | u64::from(kind) << 56]
    }

    /// The kind and the part that a header describes.
    #[inline]
    pub fn decode([position, word]: [u64; 2]) -> (u8, Self) {
        let (rest, len) = (word as u32 as usize, (word >> 32) as usize & 0xff_ffff);
        ((word >> 56) as u8, Self { position, rest, len })
    }

    /// Like [`encode`](Self::encode), as the bytes that travel.
    pub fn to_bytes(self, kind: u8) -> [u8; Self::HEADER] {
        zerocopy::transmute!(self.encode(kind).map(u64::to_le))
    }

    /// Like [`decode`](Self::decode), from the bytes that travel.
    #[inline]
    pub fn from_bytes(bytes: [u8; Self::HEADER]) -> (u8, Self) {
        let words: [u64; 2] = zerocopy::transmute!(bytes);
        Self::decode(words.map(u64::from_le))
    }

    /// What is left after its first `len` bytes. Both must lie within `rest`.
    pub fn after(self, len: usize) -> Self {
        Self { position: self.position + len as u64, rest: self.rest - len, len: self.len - len }
    }

    /// The position behind it.
    #[inline]
    pub fn end(self) -> u64 {
        self.position + self.len as u64
    }
}

/// Says what a stripe is. Its bytes follow on the same lane, in one or more parts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Label {
    /// It wraps.
    pub number: u32,
    /// Where its segment starts: not after the part.
    pub start: u64,
    /// The bytes that it carries.
    pub part: Part,
}

impl Label {
    /// The positions of its whole segment.
    pub(crate) fn segment(self) -> Range<u64> {
        self.start..self.part.position + self.part.rest as u64
    }
}
