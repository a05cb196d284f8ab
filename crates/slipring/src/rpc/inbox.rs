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

use super::memory::{ConnectionUsage, Reservation};
use super::offers::Offers;
use super::outbox::Outbox;
use super::wire::{self, HEADER_BYTES, Header, Hello, Kind, Offer};
use crate::OwnedReadHalf;

/// The least room for one read.
const READ_BYTES: usize = 4 << 10;

/// Which end sends what an inbox receives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    Client,
    Server,
}

#[derive(Debug)]
pub(super) struct Message {
    pub(super) id: u16,
    pub(super) kind: Kind,
    pub(super) body: Bytes,
    pub(super) reservation: Option<Box<Reservation>>,
}

/// A message that has been accepted, or of which some frames have come.
#[derive(Debug, Default)]
struct Partial {
    /// Known from its first frame.
    kind: Option<Kind>,
    body: BytesMut,
    offered_len: Option<usize>,
    reservation: Option<Box<Reservation>>,
    /// Its call has failed. Its frames are skipped, up to the last one or a `Cancel`.
    is_discarded: bool,
}

#[derive(Debug)]
pub(super) struct Inbox {
    reader: OwnedReadHalf,
    sender: Sender,
    bytes: BytesMut,
    /// What the frame at the front still lacks, if that is known.
    missing: usize,
    partial: BTreeMap<u16, Partial>,
    offers: Offers,
    /// All that has come of messages that were accepted.
    accepted_bytes: u64,
    usage: Arc<ConnectionUsage>,
    max_message_bytes: usize,
    /// No call has this number or a higher one.
    pub(super) max_calls: u16,
}

impl Inbox {
    pub(super) fn new(
        reader: OwnedReadHalf,
        sender: Sender,
        usage: Arc<ConnectionUsage>,
        max_message_bytes: usize,
    ) -> Self {
        Self {
            reader,
            sender,
            accepted_bytes: 0,
            bytes: BytesMut::new(),
            missing: 0,
            partial: BTreeMap::new(),
            offers: Offers::default(),
            usage,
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
        self.reader.spin_policy.skip_next();
    }

    /// Drops a message that has been offered, or has come in part. Returns whether there was one.
    pub(super) fn forget(&mut self, id: u16) -> bool {
        let partial = self.partial.remove(&id);
        self.offers.remove(id).is_some() || partial.is_some_and(|partial| !partial.is_discarded)
    }

    /// Whether the peer has yet to finish a message that we have accepted.
    #[inline]
    pub(super) fn awaits_accepted(&self) -> bool {
        !self.partial.is_empty()
            && self.partial.values().any(|partial| partial.offered_len.is_some())
    }

    #[inline]
    pub(super) fn accepted_bytes(&self) -> u64 {
        self.accepted_bytes
    }

    /// If another connection waits for memory, drops every message that was offered. Returns their calls.
    pub(super) fn yield_memory(&mut self) -> Vec<u16> {
        if !self.offers.do_others_wait() {
            return Vec::new();
        }
        let mut ids = Vec::from_iter(std::mem::take(&mut self.offers).ids());
        for (&id, partial) in &mut self.partial {
            if partial.offered_len.is_some() {
                *partial = Partial { is_discarded: true, ..Partial::default() };
                ids.push(id);
            }
        }
        ids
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
        while let Some((id, offer, reservation)) = self.offers.poll_take(cx, &self.usage, &needed) {
            let (body, offered_len) = (BytesMut::with_capacity(offer.len), Some(offer.len));
            self.partial.insert(
                id,
                Partial { body, offered_len, reservation: Some(reservation), ..Partial::default() },
            );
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
            } else if has_body && (kind == Kind::Call) != (self.sender == Sender::Client) {
                return Err(wire::broken("it sent a frame out of turn"));
            } else if !(more || has_body && self.partial.contains_key(&id)) {
                let mut reservation = None;
                if kind == Kind::Call && wire::window_cost(len) > 0 {
                    self.usage.add_from_window(&mut reservation, len)?;
                }
                let body = self.bytes.split_to(len).freeze();
                return Ok(Some(Message { id, kind, body, reservation }));
            }
            self.gather(id, kind, len)?;
            if !more
                && let Some(Partial { body, reservation, is_discarded: false, .. }) =
                    self.partial.remove(&id)
            {
                return Ok(Some(Message { id, kind, body: body.freeze(), reservation }));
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
        if partial.is_discarded {
            self.bytes.advance(len);
            return Ok(());
        } else if partial.offered_len.is_some() {
            self.accepted_bytes += len as u64;
        }
        let unoffered_limit =
            wire::UNOFFERED_BYTES.min(self.max_message_bytes + wire::CALL_PREFIX_BYTES);
        if *partial.kind.get_or_insert(kind) != kind
            || partial.body.len() + len > partial.offered_len.unwrap_or(unoffered_limit)
        {
            return Err(wire::broken("a message is over the limit, or changes its kind"));
        } else if kind == Kind::Call && partial.offered_len.is_none() {
            self.usage.add_from_window(&mut partial.reservation, len)?;
        }
        partial.body.extend_from_slice(&self.bytes[..len]);
        self.bytes.advance(len);
        Ok(())
    }
}
