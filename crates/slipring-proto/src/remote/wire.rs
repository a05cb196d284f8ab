//! The messages about remote memory. `docs/wire-format.md` gives their layout.

use super::grant::Grant;
use super::refusal::Refusal;
use super::request::{Action, Piece};
use crate::wire::frame::MAX_PATHS;
use crate::{Error, Result};

/// A message starts with a kind and five words.
pub const HEADER_BYTES: usize = 48;
/// The most that one message or work request moves.
pub const PIECE_BYTES: usize = 256 << 10;
/// The longest message.
pub const MAX_MESSAGE_BYTES: usize = HEADER_BYTES + PIECE_BYTES;
/// The most queue pairs for one end's requests.
pub const MAX_QUEUE_PAIRS: usize = 8;
/// The longest mirror.
pub const MAX_MIRROR_BYTES: usize = 1 << 20;
/// The length of a *flush*: a READ behind WRITEs, which completes only when those are in the owner's memory.
pub const FLUSH_BYTES: usize = 8;
/// The most grants that one end may have open.
pub(super) const MAX_GRANTS: usize = 1 << 16;
/// The most pieces that one end may have under way.
pub(super) const MAX_PIECES: usize = 4096;
/// The longest offer or reason.
pub(super) const MAX_TEXT_BYTES: usize = 1024;

/// The error for a message that no correct peer sends.
pub const MALFORMED: Error = Error::Protocol("it sent a malformed message about remote memory");

/// The statuses of an answer, from one.
const REFUSALS: [Refusal; 6] = [
    Refusal::Revoked,
    Refusal::OutOfRange,
    Refusal::Forbidden,
    Refusal::Misaligned,
    Refusal::Unreachable,
    Refusal::TooMany,
];

/// Names one of the queue pairs that carry a borrower's requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QueuePairId {
    /// Below [`MAX_QUEUE_PAIRS`].
    pub index: usize,
    /// It rises each time that the queue pair at this index is replaced.
    pub generation: u64,
}

/// What an adapter needs to reach some of the owner's memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Key {
    /// The first byte, as the owner's adapter counts it.
    pub address: u64,
    /// The key of a registration or a memory window.
    pub rkey: u32,
    /// It allows atomics.
    pub atomics: bool,
}

/// Describes a *mirror*: a copy of some bytes of a grant, for a borrower on the same host to map.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MirrorOffer {
    /// The id of the grant.
    pub grant: u64,
    /// Where the bytes start in the grant.
    pub offset: u64,
    /// At most [`MAX_MIRROR_BYTES`].
    pub len: usize,
    /// What the mirror's last word holds while it is current.
    pub serial: u64,
}

/// A piece of a request, for the owner's processor to carry out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Operation {
    /// What is to be done.
    pub action: Action,
    /// The id of the grant.
    pub grant: u64,
    /// Where the bytes start in the grant.
    pub offset: u64,
    /// At most [`PIECE_BYTES`].
    pub len: usize,
}

impl From<&Piece> for Operation {
    #[inline]
    fn from(piece: &Piece) -> Self {
        Self { action: piece.action, grant: piece.grant, offset: piece.remote, len: piece.len }
    }
}

/// The header of a message. Each `u64` that names a grant is its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Message {
    /// Each end's first message.
    Hello {
        /// A random number, which all of its grants bear.
        incarnation: u64,
    },
    /// The owner has made a grant. Its incarnation is that of the hello.
    Open(Grant),
    /// The owner is revoking a grant.
    Close(u64),
    /// The borrower has nothing under way, and never will, on the grants that were closed first.
    Closed {
        /// How many grants that is.
        count: u64,
    },
    /// The borrower asks for an answer behind every [`Open`](Self::Open) so far. Only one is unanswered at a time.
    Sync,
    /// The owner's answer to that.
    Synced,
    /// The borrower asks the owner to do this. A write's bytes follow.
    Operation(Operation),
    /// The owner answers the oldest operation, for an atomic with what the word held. A read's bytes follow.
    Done(Result<u64, Refusal>),
    /// The owner has passed a mirror's file. Only one is unanswered at a time.
    Map(MirrorOffer),
    /// The borrower's answer to that.
    MapAnswer {
        /// Whether it could map the file.
        mapped: bool,
    },
    /// The borrower wants a queue pair between the ports of the channel's path with this index. Its offer follows.
    Offer(QueuePairId, usize),
    /// The owner's answer, with the key for a [flush](FLUSH_BYTES) if it has one. Its own offer follows.
    Answer(QueuePairId, Option<Key>),
    /// The borrower's end of a queue pair is destroyed.
    Down(QueuePairId),
    /// The owner's end is destroyed, so nothing more can land. The reason follows, unless it was on purpose.
    Gone(QueuePairId),
    /// The owner's end of a queue pair is connected, and this key reaches a grant through it.
    Key(u64, QueuePairId, Key),
    /// The owner can give no key for a grant. The reason follows, unless it is that the grant's pages lie apart.
    NoKey(u64),
}

impl Message {
    /// Its bytes on the wire.
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let about = |kind, pair: QueuePairId, [c, d, e]: [u64; 3]| {
            [kind, pair.index as u64, pair.generation, c, d, e]
        };
        let words = match self {
            Self::Hello { incarnation } => [1, incarnation, 0, 0, 0, 0],
            Self::Open(grant) => [2, grant.id, grant.len, grant.rights.into(), 0, 0],
            Self::Close(grant) => [3, grant, 0, 0, 0, 0],
            Self::Closed { count } => [4, count, 0, 0, 0, 0],
            Self::Sync => [5, 0, 0, 0, 0, 0],
            Self::Synced => [6, 0, 0, 0, 0, 0],
            Self::Operation(Operation { action, grant, offset, len }) => match action {
                Action::Read => [7, grant, offset, len as u64, 0, 0],
                Action::Write => [8, grant, offset, len as u64, 0, 0],
                Action::FetchAdd(add) => [9, grant, offset, add, 0, 0],
                Action::CompareSwap(expect, swap) => [10, grant, offset, expect, swap, 0],
                Action::Notify(value) => [11, grant, value, 0, 0, 0],
            },
            Self::Done(Ok(value)) => [12, 0, value, 0, 0, 0],
            Self::Done(Err(refusal)) => {
                let index = REFUSALS.iter().position(|known| *known == refusal).unwrap_or(0);
                [12, index as u64 + 1, 0, 0, 0, 0]
            }
            Self::Map(MirrorOffer { grant, offset, len, serial }) => {
                [13, grant, offset, len as u64, serial, 0]
            }
            Self::MapAnswer { mapped } => [14, mapped.into(), 0, 0, 0, 0],
            Self::Offer(pair, path) => about(16, pair, [path as u64, 0, 0]),
            Self::Answer(pair, None) => about(17, pair, [0; 3]),
            Self::Answer(pair, Some(key)) => about(17, pair, [1, key.address, key.rkey.into()]),
            Self::Down(pair) => about(18, pair, [0; 3]),
            Self::Gone(pair) => about(19, pair, [0; 3]),
            Self::Key(grant, pair, Key { address, rkey, atomics }) => {
                about(20, pair, [grant, address, u64::from(rkey) | u64::from(atomics) << 32])
            }
            Self::NoKey(grant) => [21, grant, 0, 0, 0, 0],
        };
        zerocopy::transmute!(words.map(u64::to_le))
    }

    /// Reads a header, which `payload_len` more bytes follow.
    pub fn decode(header: [u8; HEADER_BYTES], payload_len: usize) -> Result<Self> {
        let words: [u64; 6] = zerocopy::transmute!(header);
        let [kind, a, b, c, d, e] = words.map(u64::from_le);
        let operation = |action, offset, len: u64| {
            Self::Operation(Operation { action, grant: a, offset, len: len as usize })
        };
        let pair = QueuePairId { index: a as usize, generation: b };
        let key = Key { address: d, rkey: e as u32, atomics: false };
        let message = match kind {
            7 | 8 if c > PIECE_BYTES as u64 => return Err(MALFORMED),
            16..=20 if a >= MAX_QUEUE_PAIRS as u64 => return Err(MALFORMED),
            1 => Self::Hello { incarnation: a },
            2 => Self::Open(Grant { incarnation: 0, id: a, len: b, rights: c as u8 }),
            3 => Self::Close(a),
            4 => Self::Closed { count: a },
            5 => Self::Sync,
            6 => Self::Synced,
            7 => operation(Action::Read, b, c),
            8 => operation(Action::Write, b, c),
            9 => operation(Action::FetchAdd(c), b, 8),
            10 => operation(Action::CompareSwap(c, d), b, 8),
            11 => operation(Action::Notify(b), 0, 0),
            12 if a == 0 => Self::Done(Ok(b)),
            12 if a <= REFUSALS.len() as u64 => Self::Done(Err(REFUSALS[a as usize - 1])),
            13 if c <= MAX_MIRROR_BYTES as u64 => {
                Self::Map(MirrorOffer { grant: a, offset: b, len: c as usize, serial: d })
            }
            14 => Self::MapAnswer { mapped: a != 0 },
            16 if c < MAX_PATHS as u64 => Self::Offer(pair, c as usize),
            17 => Self::Answer(pair, (c != 0).then_some(key)),
            18 => Self::Down(pair),
            19 => Self::Gone(pair),
            20 => Self::Key(c, pair, Key { atomics: e >> 32 & 1 == 1, ..key }),
            21 => Self::NoKey(a),
            _ => return Err(MALFORMED),
        };
        let carries_data = matches!(message, Self::Operation(_) | Self::Done(_));
        if !carries_data && payload_len > MAX_TEXT_BYTES {
            return Err(MALFORMED);
        }
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn fuzz_header_is_refused_or_survives_a_round_trip(
            kind in 0..24_u64,
            [a, b, c, d, e] in prop::array::uniform5(prop_oneof![0..10_u64, any::<u64>()]),
            payload_len in 0..2 * MAX_TEXT_BYTES,
        ) {
            let header = zerocopy::transmute!([kind, a, b, c, d, e].map(u64::to_le));
            if let Ok(message) = Message::decode(header, payload_len) {
                prop_assert_eq!(Message::decode(message.encode(), payload_len).unwrap(), message);
            }
        }
    }
}
