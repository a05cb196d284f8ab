//! Bytes from the peer, cut into messages.
//!
//! Whatever comes has memory set aside for it, so a lack of memory never stops us from reading.

use std::collections::btree_map::{BTreeMap, Entry};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};

use super::memory::{Account, Lease};
use super::offers::Offers;
use super::outbox::Outbox;
use super::wire::{self, HEADER_BYTES, Header, Hello, Kind, Offer};
use crate::OwnedReadHalf;

/// The least room for one read.
const READ_BYTES: usize = 4 << 10;

#[derive(Debug)]
pub(super) struct Message {
    pub(super) id: u16,
    pub(super) kind: Kind,
    pub(super) body: Bytes,
    pub(super) lease: Option<Box<Lease>>,
}

/// A message that has been accepted, or of which some frames have come.
#[derive(Debug, Default)]
struct Partial {
    /// Known from its first frame.
    kind: Option<Kind>,
    body: BytesMut,
    offered_len: Option<usize>,
    lease: Option<Box<Lease>>,
}

#[derive(Debug)]
pub(super) struct Inbox {
    reader: OwnedReadHalf,
    bytes: BytesMut,
    /// What the frame at the front still lacks, if that is known.
    missing: usize,
    partial: BTreeMap<u16, Partial>,
    offers: Offers,
    account: Arc<Account>,
    max_message_bytes: usize,
    /// No call has this number or a higher one.
    pub(super) max_calls: u16,
}

impl Inbox {
    pub(super) fn new(
        reader: OwnedReadHalf,
        account: Arc<Account>,
        max_message_bytes: usize,
    ) -> Self {
        Self {
            reader,
            bytes: BytesMut::new(),
            missing: 0,
            partial: BTreeMap::new(),
            offers: Offers::default(),
            account,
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

    /// Drops a message that has been offered, or has come in part. Returns whether there was one.
    pub(super) fn forget(&mut self, id: u16) -> bool {
        self.offers.remove(id).is_some() | self.partial.remove(&id).is_some()
    }

    /// The calls that have an offer or part of a message here.
    pub(super) fn begun(&self) -> impl Iterator<Item = u16> {
        self.partial.keys().copied().chain(self.offers.ids())
    }

    /// Keeps an offer until it can be accepted.
    pub(super) fn note_offer(&mut self, id: u16, body: &[u8]) -> io::Result<Offer> {
        let offer = Offer::decode(body).ok_or_else(|| wire::broken("an offer is malformed"))?;
        if offer.len > self.max_message_bytes + wire::CALL_PREFIX_BYTES {
            return Err(wire::broken("a message is over the limit"));
        } else if self.begun().any(|begun| begun == id) {
            return Err(wire::broken("it offered two messages of one call"));
        }
        self.offers.push(id, offer);
        Ok(offer)
    }

    #[inline]
    pub(super) fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }

    /// Accepts the offers that there is memory for. The task is woken when there is some for one that is `needed`.
    pub(super) fn accept_offers(
        &mut self,
        cx: &mut Context<'_>,
        outbox: &mut Outbox,
        needed: impl Fn(u16, Offer) -> bool,
    ) {
        while let Some((id, offer, lease)) = self.offers.poll_take(cx, &self.account, &needed) {
            let (body, offered_len) = (BytesMut::with_capacity(offer.len), Some(offer.len));
            self.partial.insert(id, Partial { kind: None, body, offered_len, lease: Some(lease) });
            outbox.push(id, Kind::Accept, &[], &Bytes::new());
        }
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
                let mut lease = None;
                if kind == Kind::Call && wire::window_cost(len) > 0 {
                    self.account.add_from_window(&mut lease, len)?;
                }
                let body = self.bytes.split_to(len).freeze();
                return Ok(Some(Message { id, kind, body, lease }));
            }
            self.gather(id, kind, len)?;
            if !more && let Some(Partial { body, lease, .. }) = self.partial.remove(&id) {
                return Ok(Some(Message { id, kind, body: body.freeze(), lease }));
            }
        }
        Ok(None)
    }

    /// Adds the next `len` bytes to a long message.
    fn gather(&mut self, id: u16, kind: Kind, len: usize) -> io::Result<()> {
        let partial = match self.partial.entry(id) {
            Entry::Occupied(partial) => partial.into_mut(),
            Entry::Vacant(_) if self.offers.ids().any(|offered| offered == id) => {
                return Err(wire::broken("it sent a message that was not accepted"));
            }
            Entry::Vacant(place) => place.insert(Partial::default()),
        };
        let unoffered_limit =
            wire::UNOFFERED_BYTES.min(self.max_message_bytes + wire::CALL_PREFIX_BYTES);
        if *partial.kind.get_or_insert(kind) != kind
            || partial.body.len() + len > partial.offered_len.unwrap_or(unoffered_limit)
        {
            return Err(wire::broken("a message is over the limit, or changes its kind"));
        } else if kind == Kind::Call && partial.offered_len.is_none() {
            self.account.add_from_window(&mut partial.lease, len)?;
        }
        partial.body.extend_from_slice(&self.bytes[..len]);
        self.bytes.advance(len);
        Ok(())
    }
}
