//! What one SEND carries: a header, and then items that each start like a [`Part`].

use super::part::{Acks, Label, Part, record_bytes};
use crate::memory::{Block, CHUNK_BYTES};
use crate::{Error, Result};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The size of a posted receive.
pub const PACKET_BYTES: usize = 4 << 10;
/// The longest segment that is sent whole inside a packet.
pub const EAGER_BYTES: usize = PACKET_BYTES - size_of::<Header>() - Part::HEADER;
/// The longest segment that one READ or WRITE moves whole: a chunk of a stream, with its header.
pub const WHOLE_BYTES: usize = record_bytes(CHUNK_BYTES);
/// The length of every item but inline data.
pub const ITEM_BYTES: usize = Part::HEADER + 16;

const INLINE: u8 = 1;
const MALFORMED: Error = Error::Protocol("it sent a malformed packet");

/// A place in the memory of the end that names it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Remote {
    /// Its address.
    pub address: u64,
    /// The key of its region.
    pub key: u32,
}

/// The start of every packet.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// See [`Credits`](crate::credits::Credits).
    pub number: U32,
    /// The highest number that the other end may use.
    pub grant: U32,
    /// What has arrived of the other direction.
    pub acks: Acks,
}

/// One of the things that a packet says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Item<'a> {
    /// These are its bytes.
    Inline(Part, &'a [u8]),
    /// It has been written at this offset of the receiver's ring.
    InRing(Part, usize),
    /// The receiver is to READ it from there.
    Fetch(Part, Remote),
    /// The first item of all: the token that came on the channel's socket.
    Proof([u8; 16]),
    /// Asks the receiver to lend a ring of this length. If it has lent one already, this one is to follow that.
    WantRing(usize),
    /// It may be shorter than was asked for. A length of zero refuses.
    Ring(usize, Remote),
    /// Nothing more will be written to the older of the rings that are lent.
    RingDone,
    /// The parts that follow are this stripe.
    Stripe(Label),
    /// So many stripes have landed from this lane.
    Taken(u64),
}

/// Reads a packet's header, and returns the rest.
pub fn open(packet: &[u8]) -> Result<(Header, &[u8])> {
    Header::read_from_prefix(packet).map_err(|_| MALFORMED)
}

impl<'a> Item<'a> {
    /// Takes the next item off `bytes`.
    pub fn next(bytes: &mut &'a [u8]) -> Result<Self> {
        let (header, rest) = bytes.split_first_chunk().ok_or(MALFORMED)?;
        let (kind, part) = Part::from_bytes(*header);
        if kind == INLINE {
            let data;
            (data, *bytes) = rest.split_at_checked(part.len).ok_or(MALFORMED)?;
            return Ok(Self::Inline(part, data));
        }
        let body;
        (body, *bytes) = rest.split_first_chunk::<16>().ok_or(MALFORMED)?;
        let words = u128::from_le_bytes(*body);
        let remote = Remote { address: words as u64, key: (words >> 64) as u32 };
        match kind {
            2 => Ok(Self::InRing(part, remote.address.try_into().map_err(|_| MALFORMED)?)),
            3 => Ok(Self::Fetch(part, remote)),
            4 => Ok(Self::Proof(*body)),
            5 => Ok(Self::WantRing(part.len)),
            6 => Ok(Self::Ring(part.len, remote)),
            7 => Ok(Self::RingDone),
            8 => {
                let start = part.position.checked_sub(remote.key.into()).ok_or(MALFORMED)?;
                Ok(Self::Stripe(Label { number: words as u32, start, part }))
            }
            9 => Ok(Self::Taken(words as u64)),
            _ => Err(MALFORMED),
        }
    }
}

/// A packet that is being written.
#[derive(Debug)]
pub struct Packet<B> {
    /// The memory that holds it.
    pub block: B,
    /// How much of that is filled.
    pub len: usize,
}

impl<B: Block> Packet<B> {
    /// An empty packet in `block`, which has room for [`PACKET_BYTES`].
    pub fn new(block: B) -> Self {
        Self { block, len: size_of::<Header>() }
    }

    /// The bytes that it still has room for.
    pub fn room(&self) -> usize {
        PACKET_BYTES - self.len
    }

    fn append(&mut self, bytes: &[u8]) {
        self.block.write(self.len, bytes);
        self.len += bytes.len();
    }

    /// Adds an item, for which there must be room.
    pub fn push(&mut self, item: Item<'_>) {
        let place = |at: Remote| u128::from(at.address) | u128::from(at.key) << 64;
        let none = Part::default();
        let (kind, part, body) = match item {
            Item::Inline(part, bytes) => {
                self.append(&part.to_bytes(INLINE));
                return self.append(bytes);
            }
            Item::InRing(part, offset) => (2, part, offset as u128),
            Item::Fetch(part, at) => (3, part, place(at)),
            Item::Proof(token) => (4, none, u128::from_le_bytes(token)),
            Item::WantRing(len) => (5, Part { len, ..none }, 0),
            Item::Ring(len, at) => (6, Part { len, ..none }, place(at)),
            Item::RingDone => (7, none, 0),
            Item::Stripe(Label { number, start, part }) => {
                (8, part, u128::from(number) | u128::from(part.position - start) << 64)
            }
            Item::Taken(count) => (9, none, count.into()),
        };
        self.append([part.to_bytes(kind), body.to_le_bytes()].as_flattened());
    }

    /// Adds an inline part whose bytes are at `offset` of `source`.
    pub fn push_inline(&mut self, part: Part, source: &B, offset: usize) {
        self.push(Item::Inline(part, &[]));
        self.block.copy_from(self.len, source, offset, part.len);
        self.len += part.len;
    }

    /// Writes the header, with what [`Credits::send`](crate::Credits::send) gave.
    pub fn finish(&self, (number, grant): (u32, u32), acks: Acks) {
        self.block.write(0, Header { number: number.into(), grant: grant.into(), acks }.as_bytes());
    }
}
