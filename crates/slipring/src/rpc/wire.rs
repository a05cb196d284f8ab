//! The frames of RPC, with no I/O. `docs/wire-format.md` describes them.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use super::{Error, ErrorKind};

pub(super) const HEADER_BYTES: usize = 8;
/// A longer message is cut into frames of this size.
pub(super) const FRAME_BYTES: usize = 32 << 10;
/// The most that comes before a request's body.
pub(super) const CALL_PREFIX_BYTES: usize = 9 + u8::MAX as usize;
const MAX_TEXT_BYTES: usize = 4 << 10;

/// A stream's replies may start within this many bytes of what its reader has taken.
pub(super) const STREAM_WINDOW: i64 = 256 << 10;

/// The credit with which a stream of requests starts. The server widens that to [`STREAM_WINDOW`] when it has the memory.
pub(super) const FIRST_UPLOAD_WINDOW: usize = SHORT_BYTES;

/// A longer reply must be offered. So must a request, unless the [`window_cost`] of all calls under way that were not
/// offered stays within this.
pub(super) const UNOFFERED_BYTES: usize = 256 << 10;
/// Messages up to this length are bounded by the number of calls alone.
pub(super) const SHORT_BYTES: usize = 1 << 10;

/// What a request that was not offered counts against [`UNOFFERED_BYTES`]. `len` includes its prefix.
#[inline]
pub(super) fn window_cost(len: usize) -> usize {
    if len > SHORT_BYTES { len } else { 0 }
}

const MAGIC: &[u8; 4] = b"SRPC";
const VERSION: u16 = 2;

/// What a reply counts against [`STREAM_WINDOW`]. Even an empty one takes memory.
pub(super) fn cost(reply: &[u8]) -> i64 {
    reply.len() as i64 + 64
}

/// The error is a sentence for people.
#[inline]
pub(super) fn check_len(what: &str, len: usize, limit: usize) -> Result<(), String> {
    if len <= limit {
        return Ok(());
    }
    Err(format!(
        "a {what} of {len} bytes is over the limit of {limit}; raise max_message_bytes at both ends"
    ))
}

pub(super) fn broken(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer broke the RPC protocol: {what}"))
}

pub(super) fn foreign() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer does not speak Slipring's RPC")
}

/// A server ends each call with exactly one `Reply`, `End` or `Failure`. Only then is its number free.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Hello = 1,
    Call,
    Reply,
    Begin,
    Item,
    End,
    Failure,
    Cancel,
    Credit,
    GoAway,
    Ask,
    Times,
    Offer,
    Accept,
    /// A call with attachments, or with pages for its reply.
    BulkCall,
    /// A call whose requests follow as `Data`, up to an `End`.
    UploadCall,
    Data,
}

impl Kind {
    /// Whether it starts a call.
    #[inline]
    pub(super) fn is_call(self) -> bool {
        matches!(self, Self::Call | Self::BulkCall | Self::UploadCall)
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Header {
    pub(super) len: usize,
    pub(super) id: u16,
    pub(super) kind: Kind,
    /// The message goes on in a later frame.
    pub(super) more: bool,
}

impl Header {
    #[inline]
    pub(super) fn encode(self) -> [u8; HEADER_BYTES] {
        let Self { len, id, kind, more } = self;
        (len as u64 | u64::from(id) << 32 | (kind as u64) << 48 | u64::from(more) << 56)
            .to_le_bytes()
    }

    #[inline]
    pub(super) fn decode([a, b, c, d, e, f, kind, more]: [u8; HEADER_BYTES]) -> Option<Self> {
        use Kind::*;
        const KINDS: &[Kind] = &[
            Hello, Call, Reply, Begin, Item, End, Failure, Cancel, Credit, GoAway, Ask, Times,
            Offer, Accept, BulkCall, UploadCall, Data,
        ];
        let (len, id) = (u32::from_le_bytes([a, b, c, d]) as usize, u16::from_le_bytes([e, f]));
        let kind = *KINDS.get(usize::from(kind).checked_sub(1)?)?;
        (len <= FRAME_BYTES && more <= 1).then_some(Self { len, id, kind, more: more == 1 })
    }
}

/// What each end says first.
#[derive(Debug, Clone, Copy)]
pub(super) struct Hello {
    /// Zero from a client.
    pub(super) max_calls: u16,
    pub(super) max_message_bytes: usize,
}

impl Hello {
    /// The whole frame.
    pub(super) fn frame(self) -> Vec<u8> {
        let mut body = MAGIC.to_vec();
        [VERSION, VERSION, self.max_calls].into_iter().for_each(|word| body.put_u16_le(word));
        body.put_u32_le(self.max_message_bytes as u32);
        [&Header { len: body.len(), id: 0, kind: Kind::Hello, more: false }.encode()[..], &body]
            .concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> io::Result<Self> {
        let mut bytes =
            bytes.strip_prefix(MAGIC).filter(|rest| rest.len() >= 10).ok_or_else(foreign)?;
        let versions = bytes.get_u16_le()..=bytes.get_u16_le();
        if !versions.contains(&VERSION) {
            let why = format!(
                "we speak RPC version {VERSION} and the peer {versions:?}; upgrade the older end"
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        }
        Ok(Self { max_calls: bytes.get_u16_le(), max_message_bytes: bytes.get_u32_le() as usize })
    }
}

/// What precedes a call's name, which has `name_len` bytes.
#[inline]
pub(super) fn encode_call(timeout: Option<Duration>, name_len: u8) -> [u8; 9] {
    let micros =
        timeout.and_then(|timeout| timeout.as_micros().try_into().ok()).unwrap_or(u64::MAX);
    let mut prefix = [name_len; 9];
    prefix[..8].copy_from_slice(&micros.to_le_bytes());
    prefix
}

/// A call's timeout, name and body.
#[inline]
pub(super) fn decode_call(mut bytes: Bytes) -> Option<(Option<Duration>, Bytes, Bytes)> {
    let (micros, name_len) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u8().ok()?.into());
    let name = bytes.get(..name_len)?;
    if !name.is_ascii() {
        std::str::from_utf8(name).ok()?;
    }
    Some((
        (micros != u64::MAX).then(|| Duration::from_micros(micros)),
        bytes.split_to(name_len),
        bytes,
    ))
}

/// Word of a message that its sender keeps until the receiver accepts it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) len: usize,
    /// The server answers no other call of the connection until this message has left.
    pub(super) is_blocking: bool,
}

impl Offer {
    pub(super) fn encode(self) -> [u8; 5] {
        let [a, b, c, d] = (self.len as u32).to_le_bytes();
        [a, b, c, d, self.is_blocking.into()]
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let &[a, b, c, d, blocking @ (0 | 1)] = bytes else { return None };
        Some(Self { len: u32::from_le_bytes([a, b, c, d]) as usize, is_blocking: blocking == 1 })
    }
}

/// What a server says of a sampled call, in nanoseconds.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Times {
    /// From the `Ask`, and so by the client's clock. The others are by the server's.
    pub(super) sent: u64,
    pub(super) arrived: u64,
    pub(super) started: u64,
    pub(super) finished: u64,
    pub(super) departed: u64,
}

impl Times {
    /// All but `departed`, which the outbox adds.
    pub(super) fn encode(self) -> [[u8; 8]; 4] {
        [self.sent, self.arrived, self.started, self.finished].map(u64::to_le_bytes)
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[a, b, c, d, e], []) = bytes.as_chunks() else { return None };
        let [sent, arrived, started, finished, departed] = [a, b, c, d, e].map(u64::from_le_bytes);
        Some(Self { sent, arrived, started, finished, departed })
    }
}

/// In the order of their numbers.
const ERROR_KINDS: [ErrorKind; 6] = {
    use ErrorKind::*;
    [Failed, Panicked, UnknownMethod, Encoding, TooLong, TimedOut]
};
const NOT_RUN: u8 = 1;
const HAS_CODE: u8 = 2;

pub(super) fn encode_failure(error: &Error) -> Bytes {
    let kind = ERROR_KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or(0);
    let flags =
        (NOT_RUN * u8::from(!error.may_have_run())) | (HAS_CODE * u8::from(error.code().is_some()));
    let (mut bytes, text) = (vec![kind as u8, flags], &error.0.message);
    bytes.put_u32_le(error.code().unwrap_or(0));
    bytes.extend(text[..text.floor_char_boundary(MAX_TEXT_BYTES)].bytes());
    bytes.into()
}

pub(super) fn decode_failure(bytes: &[u8]) -> Option<Error> {
    let (&[kind, flags, code @ ..], text) = bytes.split_first_chunk::<6>()?;
    let kind = ERROR_KINDS.get(usize::from(kind)).copied().unwrap_or(ErrorKind::Failed);
    let mut error = Error::after(kind, String::from_utf8_lossy(text));
    error.0.code = (flags & HAS_CODE != 0).then_some(u32::from_le_bytes(code));
    error.0.may_have_run = flags & NOT_RUN == 0;
    Some(error)
}
