//! What travels on a channel's socket.
//!
//! Every frame starts with a [`Part`]'s header. In all but data, only its kind and length count.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::part::{Acks, Part};
use crate::{Error, Result};

/// The kind of a data frame.
pub const DATA: u8 = 1;
/// Added to the kind of a companion's frames.
pub const COMPANION: u8 = 0x80;
/// The most places for queue pairs that a channel has.
pub const MAX_PATHS: usize = 64;
const MAX_BODY_BYTES: usize = 1024;
const MALFORMED: Error = Error::Protocol("it sent a malformed frame");

/// What a client says in the handshake. Later versions may add bytes.
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Introduction {
    /// Names the client's context.
    pub context: U64,
    /// The longest message that the client takes.
    pub max_message_bytes: U64,
    /// How far the server may send at first.
    pub limit: U64,
    /// Zeros when it resumes.
    pub secret: [u8; 16],
    /// To resume: the server's context and channel, and a number above that of any earlier try.
    pub server_context: U64,
    /// See `server_context`.
    pub server_channel: U64,
    /// See `server_context`.
    pub attempt: U64,
    /// What a first [`Frame::AckUntil`] would say.
    pub prompt_until: U64,
}

/// A server's first frame other than heartbeats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Welcome {
    /// Names the server's context.
    pub context: U64,
    /// Names the channel there.
    pub channel: U64,
    /// The longest message that the server takes.
    pub max_message_bytes: U64,
    /// What the server has of the client's stream, and how far that may go.
    pub acks: Acks,
    /// Shows that the server knows the channel's secret.
    pub countersign: [u8; 32],
}

/// What a client says about its end of a queue pair, beside the address.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Hints {
    /// Any port may be tried if none shares its subnet.
    pub insists: bool,
    /// Its port's place among the host's. Off RoCE, subnets often look alike, and hosts are often cabled alike.
    pub ordinal: u8,
}

/// Names a queue pair. With the generation, a late frame cannot touch a newer pair on the same path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PairId {
    /// The path that it is on.
    pub path: usize,
    /// Goes up with each attempt on that path.
    pub generation: u32,
}

impl PairId {
    fn to_bytes(self) -> [u8; 5] {
        let [a, b, c, d] = self.generation.to_le_bytes();
        [a, b, c, d, self.path as u8]
    }

    fn split(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let (generation, rest) = split::<U32>(bytes)?;
        let (path, rest) = split::<u8>(rest)?;
        let id = Self { path: path.into(), generation: generation.get() };
        (id.path < MAX_PATHS).then_some((id, rest)).ok_or(MALFORMED)
    }
}

/// One frame, as it has been decoded or is to be encoded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Bytes of the stream.
    Data(Part, &'a [u8]),
    /// What has arrived of the other direction.
    Acks(Acks),
    /// Shows that the peer's process runs.
    Heartbeat,
    /// The server has taken this socket for the channel.
    Welcome(Welcome),
    /// The client's queue pair, or the server's answer. The peer's first packet must show `token`.
    Offer {
        /// The attempt that it belongs to.
        id: PairId,
        /// What helps the server to choose a port.
        hints: Hints,
        /// What the other end's first packet must show.
        token: [u8; 16],
        /// The queue pair's address.
        offer: &'a [u8],
    },
    /// The server has posted its receives.
    Ready(PairId),
    /// This end has given up a queue pair, or the attempt at one.
    Down {
        /// Which one.
        id: PairId,
        /// Why, for people.
        reason: &'a [u8],
    },
    /// Whether this end wants the channel on TCP.
    Hold(bool),
    /// With no reason, a clean close.
    Goodbye {
        /// The last word on what has arrived.
        acks: Acks,
        /// Why this end gave the channel up, for people.
        reason: &'a [u8],
    },
    /// The client's offer of a companion or the server's acceptance, or with `false` the server's wish for one. From a
    /// client's companion itself: whether it has shared memory.
    Companion(bool),
    /// There is news in shared memory, and the doorbell could not be rung.
    Wake,
    /// Acknowledge promptly until this position has landed, and beyond it at leisure. Until a server's first, always be prompt.
    AckUntil(u64),
}

fn split<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8])> {
    T::read_from_prefix(bytes).map_err(|_| MALFORMED)
}

/// A peer's words, made fit for logs and terminals.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, " ")
}

impl<'a> Frame<'a> {
    /// `tag` is zero or [`COMPANION`].
    pub fn encode(self, tag: u8, out: &mut Vec<u8>) {
        let mut put = |kind: u8, fields: &[&[u8]]| {
            let len = fields.iter().map(|field| field.len()).sum::<usize>().min(MAX_BODY_BYTES);
            out.extend(Part { len, ..Part::default() }.to_bytes(kind | tag));
            let end = out.len() + len;
            fields.iter().for_each(|field| out.extend_from_slice(field));
            out.truncate(end);
        };
        match self {
            Self::Data(part, bytes) => {
                out.extend(part.to_bytes(DATA | tag));
                out.extend(bytes);
            }
            Self::Acks(acks) => put(2, &[acks.as_bytes()]),
            Self::Heartbeat => put(3, &[]),
            Self::Welcome(welcome) => put(4, &[welcome.as_bytes()]),
            Self::Offer { id, hints, token, offer } => {
                put(5, &[&id.to_bytes(), &[hints.insists.into(), hints.ordinal], &token, offer])
            }
            Self::Ready(id) => put(6, &[&id.to_bytes()]),
            Self::Down { id, reason } => put(7, &[&id.to_bytes(), reason]),
            Self::Hold(held) => put(8, &[&[held.into()]]),
            Self::Goodbye { acks, reason } => put(9, &[acks.as_bytes(), reason]),
            Self::Companion(offered) => put(10, &[&[offered.into()]]),
            Self::Wake => put(11, &[]),
            Self::AckUntil(position) => put(12, &[&position.to_le_bytes()]),
        }
    }

    fn decode(kind: u8, body: &'a [u8]) -> Result<Self> {
        match kind {
            2 => Ok(Self::Acks(split(body)?.0)),
            3 => Ok(Self::Heartbeat),
            4 => Ok(Self::Welcome(split(body)?.0)),
            5 => {
                let (id, rest) = PairId::split(body)?;
                let ([insists, ordinal, token @ ..], offer) = split::<[u8; 18]>(rest)?;
                Ok(Self::Offer {
                    id,
                    hints: Hints { insists: insists != 0, ordinal },
                    token,
                    offer,
                })
            }
            6 => Ok(Self::Ready(PairId::split(body)?.0)),
            7 => PairId::split(body).map(|(id, reason)| Self::Down { id, reason }),
            8 => Ok(Self::Hold(split::<u8>(body)?.0 != 0)),
            9 => split(body).map(|(acks, reason)| Self::Goodbye { acks, reason }),
            10 => Ok(Self::Companion(split::<u8>(body)?.0 != 0)),
            11 => Ok(Self::Wake),
            12 => Ok(Self::AckUntil(split::<U64>(body)?.0.get())),
            _ => Err(MALFORMED),
        }
    }
}

/// Cuts a byte stream into frames. Data is passed on as it comes, in smaller parts if need be.
#[derive(Debug, Default)]
pub struct Decoder {
    /// What is still to come of a data frame.
    data: Part,
    /// The latest frame is for the companion.
    pub tagged: bool,
    /// The start of a frame that is not yet whole.
    pub leftover: Vec<u8>,
}

impl Decoder {
    /// What is still to come of a data frame that is not the companion's.
    pub fn pending_data(&self) -> Option<Part> {
        (self.data.len > 0 && !self.tagged).then_some(self.data)
    }

    /// Passes over `len` bytes of [`pending_data`](Self::pending_data) that the caller has read itself. Returns their part.
    pub fn skip_data(&mut self, len: usize) -> Part {
        let part = Part { len, ..self.data };
        self.data = self.data.after(len);
        part
    }

    /// Takes the next frame off `bytes`. What it leaves must come first in the next call.
    pub fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<Frame<'a>>> {
        while self.data.len == 0 {
            let Some((header, rest)) = bytes.split_first_chunk() else { return Ok(None) };
            let (kind, part) = Part::from_bytes(*header);
            self.tagged = kind & COMPANION != 0;
            let kind = kind & !COMPANION;
            if kind == DATA && part.len <= part.rest && part.position < 1 << 63 {
                (self.data, *bytes) = (part, rest);
                continue;
            } else if kind == DATA || part.len > MAX_BODY_BYTES {
                return Err(MALFORMED);
            }
            let Some((body, rest)) = rest.split_at_checked(part.len) else { return Ok(None) };
            *bytes = rest;
            return Frame::decode(kind, body).map(Some);
        }
        let (here, rest) = bytes.split_at(self.data.len.min(bytes.len()));
        let part = Part { len: here.len(), ..self.data };
        (self.data, *bytes) = (self.data.after(here.len()), rest);
        Ok((!here.is_empty()).then_some(Frame::Data(part, here)))
    }
}
