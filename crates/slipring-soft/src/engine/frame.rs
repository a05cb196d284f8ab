//! The header that precedes everything on an engine's stream.

use slipring_fabric::{Failure, Op, Remote, Work};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const HEADER_BYTES: usize = size_of::<Header>();

const SIGNALED: u8 = 1;
const ANSWER: u8 = 8;
const REFUSAL: u8 = 9;
const REFUSALS: [Failure; 3] =
    [Failure::RemoteAccess, Failure::InvalidRequest, Failure::ReceiverNotReady];

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: u8,
    flags: u8,
    reserved: [u8; 6],
    len: U32,
    key: U32,
    address: U64,
    operands: [U64; 2],
}

/// A decoded header. Requests are numbered from zero in each direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Frame {
    /// For a WRITE or a SEND, `len` bytes follow.
    Request { op: Op, len: usize, signaled: bool },
    /// Every request up to `number` succeeded. If that one is a READ, `len` bytes follow; if it is
    /// an atomic, `old` is what the word held.
    Answer { number: u64, len: usize, old: u64 },
    /// Request `number` failed, and the queue pair with it.
    Refusal { number: u64, cause: Failure },
}

impl Frame {
    pub(super) fn request(work: &Work) -> Self {
        Self::Request { op: work.op, len: work.byte_count(), signaled: work.signaled }
    }

    pub(super) fn encode(self) -> [u8; HEADER_BYTES] {
        let mut header = Header::default();
        let (kind, len, operands) = match self {
            Self::Request { op, len, signaled } => {
                let at = op.remote().unwrap_or_default();
                (header.key, header.address) = (at.key.into(), at.address.into());
                header.flags = if signaled { SIGNALED } else { 0 };
                match op {
                    Op::Write(_) => (1, len, [0, 0]),
                    Op::WriteImmediate(_, value) => (2, len, [value.into(), 0]),
                    Op::Read(_) => (3, len, [0, 0]),
                    Op::Send => (4, len, [0, 0]),
                    Op::SendImmediate(value) => (5, len, [value.into(), 0]),
                    Op::FetchAdd(_, add) => (6, len, [add, 0]),
                    Op::CompareSwap { expect, swap, .. } => (7, len, [expect, swap]),
                }
            }
            Self::Answer { number, len, old } => (ANSWER, len, [number, old]),
            Self::Refusal { number, cause } => {
                let code = REFUSALS.iter().position(|&known| known == cause);
                (REFUSAL, 0, [number, code.unwrap_or(REFUSALS.len()) as u64])
            }
        };
        header.kind = kind;
        header.len = (len as u32).into();
        header.operands = operands.map(U64::new);
        zerocopy::transmute!(header)
    }

    pub(super) fn decode(bytes: [u8; HEADER_BYTES]) -> Result<Self, Failure> {
        let header: Header = zerocopy::transmute!(bytes);
        let at = Remote { key: header.key.get(), address: header.address.get() };
        let (len, [first, second]) = (header.len.get() as usize, header.operands.map(U64::get));
        let op = match header.kind {
            1 => Op::Write(at),
            2 => Op::WriteImmediate(at, first as u32),
            3 => Op::Read(at),
            4 => Op::Send,
            5 => Op::SendImmediate(first as u32),
            6 => Op::FetchAdd(at, first),
            7 => Op::CompareSwap { at, expect: first, swap: second },
            ANSWER => return Ok(Self::Answer { number: first, len, old: second }),
            REFUSAL => {
                let cause = usize::try_from(second).ok().and_then(|code| REFUSALS.get(code));
                return Ok(Self::Refusal {
                    number: first,
                    cause: *cause.unwrap_or(&Failure::Protocol),
                });
            }
            _ => return Err(Failure::Protocol),
        };
        Ok(Self::Request { op, len, signaled: header.flags & SIGNALED != 0 })
    }
}
