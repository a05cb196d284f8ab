//! What the two ends say about remote memory, on a channel's companion.

use slipring_fabric::Remote;

use super::request::Action;
use super::{Grant, Refusal};
use crate::region::BLOCK_BYTES;
use crate::{Error, Result, View};
use slipring_proto::wire::frame::MAX_PATHS;

/// A kind, and five words.
pub(super) const HEADER: usize = 48;
/// The most that one message or work request moves.
pub(super) const PIECE_BYTES: usize = 256 << 10;
pub(crate) const MAX_MESSAGE_BYTES: usize = HEADER + PIECE_BYTES;
/// Pieces that one end may have under way.
pub(super) const MAX_PIECES: usize = 4096;
pub(super) const WITNESS_BYTES: usize = 8;
/// The longest offer or reason.
pub(super) const MAX_TEXT_BYTES: usize = 1024;

pub(super) const MALFORMED: Error =
    Error::Protocol("it sent a malformed message about remote memory");

/// The statuses of an answer, from one.
const REFUSALS: [Refusal; 6] = [
    Refusal::Revoked,
    Refusal::OutOfRange,
    Refusal::Forbidden,
    Refusal::Misaligned,
    Refusal::Unreachable,
    Refusal::TooMany,
];

/// One of a borrower's queue pairs, and which attempt at it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LaneId {
    pub(super) index: usize,
    pub(super) generation: u64,
}

/// The bytes of a grant that a mirror holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) id: u64,
    pub(super) offset: u64,
    pub(super) len: usize,
    /// What the mirror's word holds while it is current.
    pub(super) serial: u64,
}

/// A piece of a request, for the owner to carry out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Order {
    pub(super) action: Action,
    pub(super) id: u64,
    pub(super) offset: u64,
    pub(super) len: usize,
}

/// Each is sent by the owner of a grant, by its borrower, or where neither is named by either.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Message {
    /// The first.
    Hello {
        incarnation: u64,
    },
    /// Owner. The grant's incarnation is that of its hello.
    Open(Grant),
    /// Owner.
    Close {
        id: u64,
    },
    /// Borrower: nothing is under way, or ever will be, on the first this many grants that were closed.
    Closed {
        count: u64,
    },
    /// Borrower: answer behind every grant that has been opened. Only one is unanswered at a time.
    Sync,
    Synced,
    /// Borrower. A write's bytes follow. At most [`MAX_PIECES`] are unanswered.
    Order(Order),
    /// Owner, in the order of the orders. A read's bytes follow.
    Done(Result<u64, Refusal>),
    /// Owner: it has passed a mirror's file. Only one is unanswered at a time.
    Map(Part),
    /// Borrower.
    MapAnswer {
        mapped: bool,
    },
    /// Borrower: it is to use the ports of this path of the companion. An offer follows.
    Offer(LaneId, usize),
    /// Owner: a READ of these [`WITNESS_BYTES`] puts earlier WRITEs into its memory. An offer follows.
    Answer(LaneId, Option<Remote>),
    /// Borrower: its end of the queue pair is destroyed.
    Down(LaneId),
    /// Owner: its end is destroyed, so nothing more can land. The reason follows, unless it was on purpose.
    Gone(LaneId),
    /// Owner: its end is connected, and this reaches a grant there. The flag allows atomics.
    Key {
        id: u64,
        lane: LaneId,
        key: u32,
        address: u64,
        atomics: bool,
    },
    /// Owner: no adapter will reach the grant. The reason follows.
    NoKey {
        id: u64,
    },
}

impl Message {
    pub(super) fn encode(self) -> [u8; HEADER] {
        let of_lane = |kind, lane: LaneId| [kind, lane.index as u64, lane.generation, 0, 0, 0];
        let words = match self {
            Self::Hello { incarnation } => [1, incarnation, 0, 0, 0, 0],
            Self::Open(grant) => [2, grant.id, grant.len, grant.rights.into(), 0, 0],
            Self::Close { id } => [3, id, 0, 0, 0, 0],
            Self::Closed { count } => [4, count, 0, 0, 0, 0],
            Self::Sync => [5, 0, 0, 0, 0, 0],
            Self::Synced => [6, 0, 0, 0, 0, 0],
            Self::Order(Order { action, id, offset, len }) => match action {
                Action::Read => [7, id, offset, len as u64, 0, 0],
                Action::Write => [8, id, offset, len as u64, 0, 0],
                Action::FetchAdd(add) => [9, id, offset, add, 0, 0],
                Action::CompareSwap(expect, swap) => [10, id, offset, expect, swap, 0],
                Action::Notify(value) => [11, id, value, 0, 0, 0],
            },
            Self::Done(Ok(value)) => [12, 0, value, 0, 0, 0],
            Self::Done(Err(refusal)) => {
                let index = REFUSALS.iter().position(|known| *known == refusal).unwrap_or(0);
                [12, index as u64 + 1, 0, 0, 0, 0]
            }
            Self::Map(Part { id, offset, len, serial }) => [13, id, offset, len as u64, serial, 0],
            Self::MapAnswer { mapped } => [14, mapped.into(), 0, 0, 0, 0],
            Self::Offer(lane, path) => [16, lane.index as u64, lane.generation, path as u64, 0, 0],
            Self::Answer(lane, witness) => {
                let Remote { address, key } = witness.unwrap_or_default();
                [
                    17,
                    lane.index as u64,
                    lane.generation,
                    witness.is_some().into(),
                    address,
                    key.into(),
                ]
            }
            Self::Down(lane) => of_lane(18, lane),
            Self::Gone(lane) => of_lane(19, lane),
            Self::Key { id, lane, key, address, atomics } => [
                20,
                lane.index as u64,
                lane.generation,
                id,
                address,
                u64::from(key) | u64::from(atomics) << 32,
            ],
            Self::NoKey { id } => [21, id, 0, 0, 0, 0],
        };
        zerocopy::transmute!(words.map(u64::to_le))
    }

    /// Returns it with the bytes that follow. Its header is read once.
    pub(super) fn decode(bytes: View<'_>) -> Result<(Self, View<'_>)> {
        let [kind, a, b, c, d, e] = bytes.read::<[u64; 6]>(0).ok_or(MALFORMED)?.map(u64::from_le);
        let rest = bytes.get(HEADER, bytes.len() - HEADER).ok_or(MALFORMED)?;
        let lane = || {
            let valid = a < super::posting::MAX_LANES as u64;
            valid.then_some(LaneId { index: a as usize, generation: b }).ok_or(MALFORMED)
        };
        let order = |action, offset, len: u64| {
            let order = Order { action, id: a, offset, len: len as usize };
            (len <= PIECE_BYTES as u64).then_some(Self::Order(order)).ok_or(MALFORMED)
        };
        let message = match kind {
            1 => Self::Hello { incarnation: a },
            2 => Self::Open(Grant { incarnation: 0, id: a, len: b, rights: c as u8 }),
            3 => Self::Close { id: a },
            4 => Self::Closed { count: a },
            5 => Self::Sync,
            6 => Self::Synced,
            7 => order(Action::Read, b, c)?,
            8 => order(Action::Write, b, c)?,
            9 => order(Action::FetchAdd(c), b, 8)?,
            10 => order(Action::CompareSwap(c, d), b, 8)?,
            11 => order(Action::Notify(b), 0, 0)?,
            12 if a == 0 => Self::Done(Ok(b)),
            12 if a <= REFUSALS.len() as u64 => Self::Done(Err(REFUSALS[a as usize - 1])),
            13 if c <= BLOCK_BYTES as u64 => {
                Self::Map(Part { id: a, offset: b, len: c as usize, serial: d })
            }
            14 => Self::MapAnswer { mapped: a != 0 },
            16 if c < MAX_PATHS as u64 => Self::Offer(lane()?, c as usize),
            17 => Self::Answer(lane()?, (c != 0).then_some(Remote { address: d, key: e as u32 })),
            18 => Self::Down(lane()?),
            19 => Self::Gone(lane()?),
            20 => Self::Key {
                id: c,
                lane: lane()?,
                key: e as u32,
                address: d,
                atomics: e >> 32 & 1 == 1,
            },
            21 => Self::NoKey { id: a },
            _ => return Err(MALFORMED),
        };
        let carries_data = matches!(message, Self::Order(_) | Self::Done(_));
        (carries_data || rest.len() <= MAX_TEXT_BYTES).then_some((message, rest)).ok_or(MALFORMED)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use slipring_fabric::Memory;

    use super::*;

    proptest! {
        #[test]
        fn fuzz_header_is_refused_or_survives_a_round_trip(
            kind in 0..24_u64,
            words in prop::array::uniform5(prop_oneof![0..10_u64, any::<u64>()]),
            len in 0..100_usize,
        ) {
            let memory = Memory::new(100).unwrap();
            [kind].iter().chain(&words).enumerate().for_each(|(index, word)| memory.publish(8 * index, word.to_le()));
            if let Ok((message, _)) = Message::decode(memory.view(0, len)) {
                memory.write(0, &message.encode());
                prop_assert_eq!(Message::decode(memory.view(0, len)).unwrap().0, message);
            }
        }
    }
}
