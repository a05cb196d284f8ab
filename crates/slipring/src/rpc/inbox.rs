//! Bytes from the peer, cut into messages.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};

use super::wire::{self, HEADER_BYTES, Header, Hello, Kind};
use crate::OwnedReadHalf;

/// The least room for one read.
const READ_BYTES: usize = 4 << 10;

#[derive(Debug)]
pub(super) struct Message {
    pub(super) id: u16,
    pub(super) kind: Kind,
    pub(super) body: Bytes,
}

#[derive(Debug)]
pub(super) struct Inbox {
    reader: OwnedReadHalf,
    bytes: BytesMut,
    /// What the frame at the front still lacks, if that is known.
    missing: usize,
    /// Messages of which only some frames have come.
    partial: BTreeMap<u16, (Kind, BytesMut)>,
    max_message_bytes: usize,
    /// No call has this number or a higher one.
    pub(super) max_calls: u16,
}

impl Inbox {
    pub(super) fn new(reader: OwnedReadHalf, max_message_bytes: usize) -> Self {
        Self {
            reader,
            bytes: BytesMut::new(),
            missing: 0,
            partial: BTreeMap::new(),
            max_message_bytes,
            max_calls: 0,
        }
    }

    /// Reads the peer's first message.
    pub(super) async fn hello(&mut self) -> io::Result<Hello> {
        loop {
            match self.next() {
                Ok(Some(Message { kind: Kind::Hello, body, .. })) => return Hello::decode(&body),
                Ok(Some(_)) | Err(_) => return Err(wire::foreign()),
                Ok(None) if poll_fn(|cx| self.poll_fill(cx)).await? => {}
                Ok(None) => {
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "the peer hung up before it greeted",
                    ));
                }
            }
        }
    }

    /// Reads more. `false` means that the peer has finished.
    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        self.bytes.reserve(self.missing + READ_BYTES);
        tokio_util::io::poll_read_buf(Pin::new(&mut self.reader), cx, &mut self.bytes)
            .map_ok(|len| len > 0)
    }

    /// Notes that other tasks are about to run, so the next read should not keep them waiting.
    pub(super) fn make_way(&mut self) {
        self.reader.luck.skip_next();
    }

    /// Drops the part of a message that has come. Returns whether there was one.
    pub(super) fn forget(&mut self, id: u16) -> bool {
        self.partial.remove(&id).is_some()
    }

    /// The calls that have part of a message here.
    pub(super) fn begun(&self) -> impl Iterator<Item = u16> {
        self.partial.keys().copied()
    }

    /// The next whole message among the bytes that have been read.
    #[inline]
    pub(super) fn next(&mut self) -> io::Result<Option<Message>> {
        while let Some(&header) = self.bytes.first_chunk() {
            let Header { len, id, kind, more } =
                Header::decode(header).ok_or_else(|| wire::broken("a frame is malformed"))?;
            self.missing = (HEADER_BYTES + len).saturating_sub(self.bytes.len());
            if self.missing > 0 {
                break;
            }
            self.bytes.advance(HEADER_BYTES);
            let has_body = matches!(kind, Kind::Call | Kind::Reply | Kind::Item);
            if id >= self.max_calls && (has_body || id > 0) || more && !has_body {
                return Err(wire::broken("a frame is not for any call"));
            } else if !(more || has_body && self.partial.contains_key(&id)) {
                return Ok(Some(Message { id, kind, body: self.bytes.split_to(len).freeze() }));
            } else if let Some(body) = self.gather(id, kind, len, more)? {
                return Ok(Some(Message { id, kind, body }));
            }
        }
        Ok(None)
    }

    /// Adds the next `len` bytes to a long message.
    fn gather(&mut self, id: u16, kind: Kind, len: usize, more: bool) -> io::Result<Option<Bytes>> {
        let (first_kind, body) = self.partial.entry(id).or_insert((kind, BytesMut::new()));
        if *first_kind != kind
            || body.len() + len > self.max_message_bytes + wire::CALL_PREFIX_BYTES
        {
            return Err(wire::broken("a message is over the limit, or changes its kind"));
        }
        body.extend_from_slice(&self.bytes[..len]);
        self.bytes.advance(len);
        Ok(if more { None } else { self.partial.remove(&id).map(|(_, body)| body.freeze()) })
    }
}
