//! Messages on their way to the peer.
//!
//! Short ones are framed at once. Long ones leave a few frames at a time, and never wait for all the short ones. The oldest and
//! the shortest of them take turns, so they finish one after another, and none waits behind many longer ones.
//! One that the peer has to find memory for is offered first, and holds up nothing while it waits.
//! The connection's task sends them. But whoever adds one sends it when it is alone or completes a batch.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes, BytesMut};
use slipring_channel::runtime::DeferDrops;
use tokio::io::AsyncWrite;

use super::memory::Reservation;
use super::trace::clock;
use super::wire::{FRAME_BYTES, HEADER_BYTES, Header, Kind, Offer};
use crate::OwnedWriteHalf;

/// Frames that leave together. Fewer cost more each, and more leave the peer idle while we fill them.
const BATCH_FRAMES: usize = 32;
/// Beyond this, those who can wait add nothing.
const FULL_BYTES: usize = 256 << 10;
/// Frames of a long message that one write is offered.
const FRAMES_PER_TURN: usize = 8;
const STAMP_BYTES: usize = size_of::<u64>();

/// What has yet to be framed of a message.
#[derive(Debug)]
pub(super) struct Parcel {
    pub(super) id: u16,
    pub(super) kind: Kind,
    /// It comes first, and is shorter than a frame.
    pub(super) prefix: Vec<u8>,
    /// It may have a destructor of the user's, so it must be dropped outside the connection's lock.
    pub(super) rest: Bytes,
    pub(super) reservation: Option<Box<Reservation>>,
}

#[derive(Debug)]
pub(super) struct Outbox {
    /// Absent once the connection has ended.
    writer: Option<OwnedWriteHalf>,
    framed: BytesMut,
    /// Frames added since the last write.
    frames: usize,
    parcels: VecDeque<Parcel>,
    /// Bytes written since one of them last had a turn.
    since_turn: usize,
    /// The next turn is the shortest one's.
    favours_shortest: bool,
    written_bytes: u64,
    /// Messages that the peer has not yet accepted.
    offered: VecDeque<Parcel>,
    /// Where in `framed` the time of leaving belongs.
    stamps: Vec<usize>,
    /// Of the connection's task.
    waker: Waker,
    /// That task will flush without being woken.
    attended: bool,
}

impl Outbox {
    pub(super) fn new(writer: OwnedWriteHalf) -> Self {
        Self {
            writer: Some(writer),
            framed: BytesMut::new(),
            frames: 0,
            parcels: VecDeque::new(),
            since_turn: 0,
            favours_shortest: false,
            written_bytes: 0,
            offered: VecDeque::new(),
            stamps: Vec::new(),
            waker: Waker::noop().clone(),
            attended: true,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.framed.len() >= FULL_BYTES
    }

    /// Whether a long message of this call has yet to be framed.
    #[inline]
    pub(super) fn holds(&self, id: u16) -> bool {
        self.parcels.iter().chain(&self.offered).any(|parcel| parcel.id == id)
    }

    #[inline]
    pub(super) fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    /// The calls whose replies are overdrafts, except for the first `kept_bytes` of those.
    pub(super) fn overdrafts_beyond(&self, kept_bytes: usize) -> Vec<u16> {
        let (mut ids, mut total_bytes) = (Vec::new(), 0);
        for parcel in self.parcels.iter().chain(&self.offered) {
            if let Some(reservation) = &parcel.reservation
                && reservation.is_overdraft()
            {
                total_bytes += reservation.bytes();
                if total_bytes > kept_bytes {
                    ids.push(parcel.id);
                }
            }
        }
        ids
    }

    /// Drops the rest of this call's long message.
    pub(super) fn abandon(&mut self, id: u16) {
        if self.holds(id) {
            for queue in [&mut self.parcels, &mut self.offered] {
                while let Some(index) = queue.iter().position(|parcel| parcel.id == id) {
                    DeferDrops::drop_outside(queue.remove(index).map(|parcel| parcel.rest));
                }
            }
            // Others may have been waiting for it to leave.
            self.call_task();
        }
    }

    /// Adds a message: a short `prefix`, and then `body`. It must be followed by [`send`](Self::send).
    #[inline]
    pub(super) fn push(&mut self, id: u16, kind: Kind, prefix: &[&[u8]], body: &Bytes) {
        if let Some(rest) = self.frame(id, kind, prefix, body) {
            self.queue(Parcel { id, kind, prefix: Vec::new(), rest, reservation: None });
        }
    }

    /// Adds a message that is framed in its turn. It must be followed by [`send`](Self::send).
    pub(super) fn queue(&mut self, parcel: Parcel) {
        self.parcels.push_back(parcel);
    }

    /// Offers a message, and keeps it until it is accepted. It must be followed by [`send`](Self::send).
    pub(super) fn offer(&mut self, parcel: Parcel) {
        let len = parcel.prefix.len() + parcel.rest.len();
        let is_blocking =
            parcel.reservation.as_ref().is_some_and(|reservation| reservation.is_overdraft());
        self.push(parcel.id, Kind::Offer, &[&Offer { len, is_blocking }.encode()], &Bytes::new());
        self.offered.push_back(parcel);
    }

    /// For the connection's task: the peer has room for this call's message, which may have been abandoned since.
    pub(super) fn note_accepted(&mut self, id: u16) {
        if let Some(index) = self.offered.iter().position(|parcel| parcel.id == id) {
            self.parcels.extend(self.offered.remove(index));
        }
    }

    /// Adds one frame, and returns what is left of `body`.
    #[inline]
    fn frame(&mut self, id: u16, kind: Kind, prefix: &[&[u8]], body: &Bytes) -> Option<Bytes> {
        let prefix_len: usize = prefix.iter().map(|part| part.len()).sum();
        let taken = body.len().min(FRAME_BYTES - prefix_len);
        let more = taken < body.len();
        self.framed.extend_from_slice(&Header { len: prefix_len + taken, id, kind, more }.encode());
        prefix.iter().for_each(|part| self.framed.extend_from_slice(part));
        self.framed.extend_from_slice(&body[..taken]);
        self.frames += 1;
        more.then(|| body.slice(taken..))
    }

    /// Adds a frame of `prefix` and a timestamp, which is taken just before the frame leaves.
    #[cold]
    pub(super) fn push_stamped(&mut self, id: u16, kind: Kind, prefix: &[u8]) {
        self.push(id, kind, &[prefix, &[0; STAMP_BYTES]], &Bytes::new());
        self.stamps.push(self.framed.len() - STAMP_BYTES);
    }

    #[cold]
    fn stamp(&mut self) {
        let now = clock::now().to_le_bytes();
        self.stamps.iter().for_each(|&at| self.framed[at..][..STAMP_BYTES].copy_from_slice(&now));
    }

    /// Sees to it that what has been added leaves. `alone` says that nothing is likely to join it.
    #[inline]
    pub(super) fn send(&mut self, alone: bool) {
        // Others may be waiting for room, and only the task tells them.
        let was_full = self.is_full();
        if alone || self.frames >= BATCH_FRAMES {
            // The connection's task meets an error again.
            let _ = self.write();
        }
        if was_full || !self.framed.is_empty() || !self.parcels.is_empty() {
            self.call_task();
        }
    }

    /// Has the connection's task run.
    pub(super) fn call_task(&mut self) {
        if !std::mem::replace(&mut self.attended, true) {
            self.waker.wake_by_ref();
        }
    }

    /// For the connection's task: it is running, and will [`flush`](Self::flush).
    #[inline]
    pub(super) fn attend(&mut self, waker: &Waker) {
        self.waker.clone_from(waker);
        self.attended = true;
    }

    /// For the connection's task. Returns whether to call again at once; otherwise the task is woken.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        self.attended = false;
        let has_turn = self.framed.len() < FRAME_BYTES || self.since_turn >= 2 * FRAME_BYTES;
        let Some((index, mut parcel)) = has_turn.then(|| self.next_parcel()).flatten() else {
            self.write()?;
            return Ok(self.framed.is_empty() && !self.parcels.is_empty());
        };
        self.since_turn = 0;
        let is_only_body = parcel.prefix.is_empty() && !parcel.rest.is_empty();
        let has_room = if is_only_body && self.framed.len() < FRAME_BYTES && self.stamps.is_empty()
        {
            self.write_in_place(&mut parcel)
        } else {
            let prefix = std::mem::take(&mut parcel.prefix);
            let left = self
                .frame(parcel.id, parcel.kind, &[&prefix], &parcel.rest)
                .map_or(0, |rest| rest.len());
            parcel.rest.advance(parcel.rest.len() - left);
            self.write().map(|()| self.framed.is_empty())
        };
        if parcel.rest.is_empty() {
            DeferDrops::drop_outside(parcel.rest);
        } else {
            self.parcels.insert(index, parcel);
        }
        Ok(has_room? && !(self.framed.is_empty() && self.parcels.is_empty()))
    }

    /// Takes the long message whose turn it is, and gives its place in the queue.
    fn next_parcel(&mut self) -> Option<(usize, Parcel)> {
        let shortest =
            (0..self.parcels.len()).min_by_key(|&index| self.parcels[index].rest.len())?;
        self.favours_shortest = !self.favours_shortest;
        let index = if self.favours_shortest { shortest } else { 0 };
        Some((index, self.parcels.remove(index)?))
    }

    /// Writes what is framed, and behind it frames of `parcel` from where they lie. Returns whether the stream took any.
    fn write_in_place(&mut self, Parcel { id, kind, rest, .. }: &mut Parcel) -> io::Result<bool> {
        let headers: [[u8; HEADER_BYTES]; FRAMES_PER_TURN] = std::array::from_fn(|index| {
            let left = rest.len().saturating_sub(index * FRAME_BYTES);
            Header { len: left.min(FRAME_BYTES), id: *id, kind: *kind, more: left > FRAME_BYTES }
                .encode()
        });
        let frames =
            headers.iter().zip(rest.chunks(FRAME_BYTES)).flat_map(|(header, body)| [header, body]);
        let mut parts = std::iter::once(&self.framed[..]).chain(frames);
        let slices: [_; 1 + 2 * FRAMES_PER_TURN] =
            std::array::from_fn(move |_| IoSlice::new(parts.next().unwrap_or_default()));
        let writer = self.writer.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let Poll::Ready(len) =
            Pin::new(writer).poll_write_vectored(&mut Context::from_waker(&self.waker), &slices)?
        else {
            return Ok(false);
        };
        (self.written_bytes, self.frames) = (self.written_bytes + len as u64, 0);
        let mut written = len.saturating_sub(self.framed.len());
        self.framed.advance(len - written);
        for header in &headers {
            if written == 0 {
                break;
            }
            // A frame that has begun to leave must be finished first.
            let body_len = rest.len().min(FRAME_BYTES);
            for part in [&header[..], &rest[..body_len]] {
                self.framed.extend_from_slice(part.get(written..).unwrap_or_default());
                written = written.saturating_sub(part.len());
            }
            rest.advance(body_len);
        }
        Ok(true)
    }

    /// Writes what is framed. If that has to wait, it is the connection's task that is woken.
    fn write(&mut self) -> io::Result<()> {
        self.frames = 0;
        while !self.framed.is_empty() {
            if !self.stamps.is_empty() {
                self.stamp();
            }
            let writer = self.writer.as_mut().ok_or(io::ErrorKind::NotConnected)?;
            let Poll::Ready(len) =
                Pin::new(writer).poll_write(&mut Context::from_waker(&self.waker), &self.framed)?
            else {
                break;
            };
            // One that has begun to leave must not change.
            self.stamps.retain_mut(|at| at.checked_sub(len).map(|rest| *at = rest).is_some());
            self.written_bytes += len as u64;
            self.since_turn = self.since_turn.saturating_add(len);
            if len == self.framed.len() { self.framed.clear() } else { self.framed.advance(len) }
        }
        Ok(())
    }

    /// Ends our direction, and drops what has not left.
    pub(super) fn close(&mut self) {
        let parcels = [&mut self.parcels, &mut self.offered].map(std::mem::take);
        DeferDrops::drop_outside((self.writer.take(), parcels));
        (self.framed, self.stamps) = Default::default();
        self.waker = Waker::noop().clone();
    }
}
