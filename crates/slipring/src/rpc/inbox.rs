//! Bytes from the peer, cut into messages.
//!
//! Whatever comes has memory set aside for it, so a lack of memory never stops us from reading.

use std::collections::btree_map::{BTreeMap, Entry};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::io::poll_read_buf;

use super::memory::{ConnectionUsage, Reservation};
use super::offers::Offers;
use super::outbox::Outbox;
use super::wire::{self, HEADER_BYTES, Header, Hello, Kind, Offer};
use crate::OwnedReadHalf;

/// The least room for one read.
const READ_BYTES: usize = 4 << 10;

/// Which end sends what an inbox receives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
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
    origin: Origin,
    bytes: BytesMut,
    /// What the frame at the front still lacks, if that is known.
    missing: usize,
    /// A frame of a long message whose header has been taken. Its length is what has yet to be taken.
    long_frame: Option<Header>,
    /// The last frame said that its message goes on.
    expects_long_frame: bool,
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
        origin: Origin,
        usage: Arc<ConnectionUsage>,
        max_message_bytes: usize,
    ) -> Self {
        Self {
            reader,
            origin,
            accepted_bytes: 0,
            bytes: BytesMut::new(),
            missing: 0,
            long_frame: None,
            expects_long_frame: false,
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
        let reader = Pin::new(&mut self.reader);
        // A long message is read straight into its own memory.
        if let Some(frame) =
            self.long_frame.as_mut().filter(|frame| frame.len > 0 && self.bytes.is_empty())
            && let Some(Partial { body, is_discarded: false, .. }) = self.partial.get_mut(&frame.id)
        {
            let len = ready!(poll_read_buf(reader, cx, &mut body.limit(frame.len)))?;
            frame.len -= len;
            return Poll::Ready(Ok(len > 0));
        }
        self.bytes.reserve(self.missing + READ_BYTES);
        let most = if self.expects_long_frame && self.long_frame.is_none() {
            HEADER_BYTES
        } else {
            usize::MAX
        };
        poll_read_buf(reader, cx, &mut (&mut self.bytes).limit(most)).map_ok(|len| len > 0)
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
        loop {
            if self.long_frame.is_some() {
                match self.gather() {
                    None if self.long_frame.is_none() => {}
                    message => return Ok(message),
                }
            }
            let Some(&header) = self.bytes.first_chunk() else { return Ok(None) };
            let header =
                Header::decode(header).ok_or_else(|| wire::broken("a frame is malformed"))?;
            let Header { len, id, kind, more } = header;
            let has_body = kind.is_call() || matches!(kind, Kind::Reply | Kind::Item);
            self.expects_long_frame = more;
            if id >= self.max_calls && (has_body || id > 0) || more && !has_body {
                return Err(wire::broken("a frame is not for any call"));
            } else if has_body && kind.is_call() != (self.origin == Origin::Client) {
                return Err(wire::broken("it sent a frame out of turn"));
            } else if more || has_body && self.partial.contains_key(&id) {
                self.begin_long_frame(header)?;
                continue;
            }
            self.missing = (HEADER_BYTES + len).saturating_sub(self.bytes.len());
            if self.missing > 0 {
                return Ok(None);
            }
            let mut reservation = None;
            if kind.is_call() && wire::window_cost(len) > 0 {
                self.usage.add_from_window(&mut reservation, len)?;
            }
            self.bytes.advance(HEADER_BYTES);
            return Ok(Some(Message {
                id,
                kind,
                body: self.bytes.split_to(len).freeze(),
                reservation,
            }));
        }
    }

    /// Takes the header of a frame that is part of a long message, and makes room for its bytes.
    fn begin_long_frame(&mut self, header: Header) -> io::Result<()> {
        let Header { len, id, kind, .. } = header;
        self.bytes.advance(HEADER_BYTES);
        (self.long_frame, self.missing) = (Some(header), 0);
        let partial = match self.partial.entry(id) {
            Entry::Occupied(partial) => partial.into_mut(),
            Entry::Vacant(_) if self.offers.ids().any(|offered| offered == id) => {
                return Err(wire::broken("it sent a message that was not accepted"));
            }
            Entry::Vacant(place) => place.insert(Partial::default()),
        };
        if partial.is_discarded {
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
        } else if kind.is_call() && partial.offered_len.is_none() {
            self.usage.add_from_window(&mut partial.reservation, len)?;
        }
        partial.body.reserve(len);
        Ok(())
    }

    /// Adds what has been read of the long frame to its message. Returns that, if it is now whole.
    fn gather(&mut self) -> Option<Message> {
        let frame = self.long_frame.as_mut()?;
        let len = frame.len.min(self.bytes.len());
        if let Some(Partial { body, is_discarded: false, .. }) = self.partial.get_mut(&frame.id) {
            body.extend_from_slice(&self.bytes[..len]);
        }
        self.bytes.advance(len);
        frame.len -= len;
        let Header { id, kind, .. } =
            self.long_frame.take_if(|frame| frame.len == 0).filter(|frame| !frame.more)?;
        let Partial { body, reservation, .. } =
            self.partial.remove(&id).filter(|partial| !partial.is_discarded)?;
        Some(Message { id, kind, body: body.freeze(), reservation })
    }
}
