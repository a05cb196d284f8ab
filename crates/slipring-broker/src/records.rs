//! Requests and events, as they lie in the logs.

use slipring_fabric::{Event, Failure, Op, QueueId, Remote, Work};
use slotmap::{Key, KeyData};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const WRITE: u8 = 1;
const WRITE_IMMEDIATE: u8 = 2;
const READ: u8 = 3;
const SEND: u8 = 4;
const SEND_IMMEDIATE: u8 = 5;
const FETCH_ADD: u8 = 6;
const COMPARE_SWAP: u8 = 7;
pub(crate) const RECEIVE: u8 = 8;
pub(crate) const SHARED_RECEIVE: u8 = 9;

const SIGNALED: u8 = 1;
const FENCED: u8 = 2;
const HAS_BYTES: u8 = 4;

pub(crate) fn queue_id(name: u64) -> QueueId {
    KeyData::from_ffi(name).into()
}

/// A range of a region: the broker's number for the region, an offset and a length.
pub(crate) type Bytes = (u16, u64, u32);

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Request {
    pub(crate) kind: u8,
    flags: u8,
    region: u16,
    len: u32,
    pub(crate) queue: u64,
    pub(crate) token: u64,
    offset: u64,
    address: u64,
    key: u32,
    immediate: u32,
    operands: [u64; 2],
}

impl Request {
    #[inline]
    pub(crate) fn new(kind: u8, queue: QueueId, token: u64, bytes: Option<Bytes>) -> Self {
        let ((region, offset, len), queue) = (bytes.unwrap_or_default(), queue.data().as_ffi());
        let flags = if bytes.is_some() { HAS_BYTES } else { 0 };
        Self { kind, flags, region, len, queue, token, offset, ..Self::new_zeroed() }
    }

    #[inline]
    pub(crate) fn for_work(queue: QueueId, work: &Work, bytes: Option<Bytes>) -> Self {
        let (kind, operands) = match work.op {
            Op::Write(_) => (WRITE, [0; 2]),
            Op::WriteImmediate(..) => (WRITE_IMMEDIATE, [0; 2]),
            Op::Read(_) => (READ, [0; 2]),
            Op::Send => (SEND, [0; 2]),
            Op::SendImmediate(_) => (SEND_IMMEDIATE, [0; 2]),
            Op::FetchAdd(_, add) => (FETCH_ADD, [add, 0]),
            Op::CompareSwap { expect, swap, .. } => (COMPARE_SWAP, [expect, swap]),
        };
        let (bare, Remote { key, address }) =
            (Self::new(kind, queue, work.token, bytes), work.op.remote().unwrap_or_default());
        let flags =
            bare.flags | (SIGNALED * u8::from(work.signaled)) | (FENCED * u8::from(work.fenced));
        Self { flags, key, address, immediate: work.op.immediate().unwrap_or(0), operands, ..bare }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Option<Bytes> {
        (self.flags & HAS_BYTES != 0).then_some((self.region, self.offset, self.len))
    }

    /// Its work, without the local bytes, unless it is a receive or nonsense.
    #[inline]
    pub(crate) fn work(&self) -> Option<Work> {
        let (at, [first, second]) =
            (Remote { key: self.key, address: self.address }, self.operands);
        let op = match self.kind {
            WRITE => Op::Write(at),
            WRITE_IMMEDIATE => Op::WriteImmediate(at, self.immediate),
            READ => Op::Read(at),
            SEND => Op::Send,
            SEND_IMMEDIATE => Op::SendImmediate(self.immediate),
            FETCH_ADD => Op::FetchAdd(at, first),
            COMPARE_SWAP => Op::CompareSwap { at, expect: first, swap: second },
            _ => return None,
        };
        let (signaled, fenced) = (self.flags & SIGNALED != 0, self.flags & FENCED != 0);
        Some(Work { op, local: None, more_ranges: 0, token: self.token, signaled, fenced })
    }
}

const COMPLETED: u32 = 1;
const RECEIVED: u32 = 2;
const RECEIVED_IMMEDIATE: u32 = 3;
const FAILED: u32 = 4;
const BROKEN: u32 = 5;

/// A record gives a cause as its index in this list. Any other index means that it carries the adapter's own status.
const CAUSES: [Failure; 9] = [
    Failure::Device,
    Failure::RemoteAccess,
    Failure::InvalidRequest,
    Failure::ReceiverNotReady,
    Failure::Unreachable,
    Failure::Disconnected,
    Failure::Protocol,
    Failure::Flushed,
    Failure::Denied,
];

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct EventRecord {
    kind: u32,
    /// Immediate data, or a status.
    value: u32,
    /// A length, or a cause.
    number: u64,
    queue: u64,
    token: u64,
}

impl From<Event> for EventRecord {
    #[inline]
    fn from(event: Event) -> Self {
        let failure = |kind, token, cause| match cause {
            Failure::Other(status) => (kind, token, u64::MAX, status),
            cause => (
                kind,
                token,
                CAUSES.iter().position(|known| *known == cause).unwrap_or(0) as u64,
                0,
            ),
        };
        let (kind, token, number, value) = match event {
            Event::Completed { token, .. } => (COMPLETED, token, 0, 0),
            Event::Received { token, len, immediate: None, .. } => (RECEIVED, token, len as u64, 0),
            Event::Received { token, len, immediate: Some(value), .. } => {
                (RECEIVED_IMMEDIATE, token, len as u64, value)
            }
            Event::Failed { token, cause, .. } => failure(FAILED, token, cause),
            Event::Broken { cause, .. } => failure(BROKEN, 0, cause),
        };
        Self { kind, value, number, queue: event.queue().data().as_ffi(), token }
    }
}

impl From<EventRecord> for Event {
    #[inline]
    fn from(EventRecord { kind, value, number, queue, token }: EventRecord) -> Self {
        let (queue, len) = (queue_id(queue), number as usize);
        let cause = || CAUSES.get(len).copied().unwrap_or(Failure::Other(value));
        match kind {
            COMPLETED => Self::Completed { queue, token },
            RECEIVED => Self::Received { queue, token, len, immediate: None },
            RECEIVED_IMMEDIATE => Self::Received { queue, token, len, immediate: Some(value) },
            FAILED => Self::Failed { queue, token, cause: cause() },
            _ => Self::Broken { queue, cause: cause() },
        }
    }
}
