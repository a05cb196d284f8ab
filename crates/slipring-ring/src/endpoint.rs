//! The protocol's wire, made of a link and its memory.

use std::collections::VecDeque;

use slipring_fabric::{self as fabric, CACHE_LINE, Local, Memory, Region, Remote, Work};
use slipring_link::Link;

use crate::layout::{Layout, PAD};
use crate::protocol::{Event, Op, Wire, seal};
use crate::{Error, Result};

// Each end has a control block. Every word in it has one writer, and a cache line to itself.
/// Our pointer, for the peer to load or READ.
const EXPOSED: usize = 0;
/// Our request to be woken, for the peer to load.
const REQUEST: usize = CACHE_LINE;
/// Where the peer WRITEs its pointer, and its request.
const PEER_POINTER: usize = 2 * CACHE_LINE;
const PEER_REQUEST: usize = 3 * CACHE_LINE;
/// Where a fetch lands, and a READ whose result does not matter.
const FETCHED: usize = 4 * CACHE_LINE;
const DISCARDED: usize = FETCHED + 8;
/// A word for each posted receive.
const INBOX: usize = 8 * CACHE_LINE;
/// The sources of our small requests, used in turn. A live variable would not do, since an adapter
/// may read its source late and so publish a pointer ahead of its slots.
const STAGING: usize = INBOX + 8 * Link::RECEIVE_DEPTH;
pub(crate) const CONTROL_BYTES: usize = 8192;
// A link has at most 512 requests in flight, and a few more wait in the outbox.
const _: () = assert!((CONTROL_BYTES - STAGING) / 8 > 512 + 16);

/// The token of a fetch. Every other token is a position.
const FETCH: u64 = u64::MAX;

/// How the two ends reach each other's memory.
#[derive(Debug)]
pub(crate) enum Reach {
    /// Each has mapped the other's control block, and the receiver the sender's slots.
    Direct { control: Memory },
    /// By key. Only a receiver has slots that can be reached.
    Remote { control: Remote, slots: Remote, own_slots: Region },
}

#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(crate) link: Link,
    pub(crate) slots: Memory,
    pub(crate) layout: Layout,
    /// Where the newest message ends. The rest of its last slot is not worth transmitting.
    pub(crate) filled_to: usize,
    control: Region,
    /// The block that has the peer's pointer and request, and their places in it.
    watched: (Memory, usize, usize),
    reach: Reach,
    immediate: bool,
    outbox: VecDeque<Work>,
    /// The newest work in the outbox is a WRITE of slots.
    ends_with_slots: bool,
    /// Bytes in shared memory that the policy has yet to let through.
    unadmitted_bytes: usize,
    next_staging: usize,
}

/// Gives a new control block the words that it starts with. The peer must not know of it yet.
pub(crate) fn initialize(control: &Memory, start: u64) {
    for (offset, counter) in
        [(EXPOSED, start), (PEER_POINTER, start), (REQUEST, 0), (PEER_REQUEST, 0)]
    {
        control.publish(offset, seal(counter).to_le());
    }
}

/// Posts the receive that uses word `index` of the inbox.
pub(crate) fn post_receive(link: &mut Link, control: &Region, index: u64) -> fabric::Result<()> {
    let (queue, buffer) = (link.queue(), control.local(INBOX + 8 * index as usize, 8));
    link.domain_mut().post_receive(queue, buffer, index)
}

impl Endpoint {
    /// `immediate` says whether both ends have immediate data.
    pub(crate) fn new(
        link: Link,
        (slots, layout): (Memory, Layout),
        control: Region,
        reach: Reach,
        immediate: bool,
    ) -> Self {
        let watched = match &reach {
            Reach::Direct { control } => (control.clone(), EXPOSED, REQUEST),
            Reach::Remote { .. } => (control.memory().clone(), PEER_POINTER, PEER_REQUEST),
        };
        let pieces = layout.total_bytes / link.domain().capabilities().max_message_bytes;
        Self {
            link,
            slots,
            layout,
            filled_to: 0,
            control,
            watched,
            reach,
            immediate,
            outbox: VecDeque::with_capacity(pieces + 16),
            ends_with_slots: false,
            unadmitted_bytes: 0,
            next_staging: STAGING,
        }
    }

    /// Arms the link around `may_sleep`: events first, so that none is missed, and the policy's timer
    /// last, since `may_sleep` can post.
    pub(crate) fn arm(
        &mut self,
        may_sleep: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Result<bool> {
        self.link.arm()?;
        let may_sleep = may_sleep(self)?;
        self.link.arm_timer()?;
        Ok(may_sleep)
    }

    /// Writes the header of a marker that has no payload.
    pub(crate) fn mark(&mut self, index: u64, marker: u32) {
        self.slots.write(self.layout.header_at(index), &marker.to_le_bytes());
        self.filled_to = self.layout.payload_at(index);
    }

    fn stage(&mut self, bytes: &[u8]) -> Local {
        let offset = self.next_staging;
        self.next_staging = if offset + 8 == CONTROL_BYTES { STAGING } else { offset + 8 };
        self.control.memory().write(offset, bytes);
        self.control.local(offset, bytes.len())
    }

    fn push(&mut self, work: Work, token: Option<u64>) {
        self.outbox.push_back(token.map_or(work, |token| work.signaled(token)));
        self.ends_with_slots = false;
    }

    fn peer_control(&self, offset: usize) -> Remote {
        match self.reach {
            Reach::Remote { control, .. } => control.at(offset),
            Reach::Direct { .. } => unreachable!("shared memory is not addressed by key"),
        }
    }

    #[inline(always)]
    fn queue_slots(&mut self, index: u64, count: u64) {
        match self.reach {
            Reach::Direct { .. } => {
                self.unadmitted_bytes += count as usize * self.layout.slot_bytes
            }
            Reach::Remote { .. } => self.queue_writes(index, count),
        }
    }

    fn queue_writes(&mut self, index: u64, count: u64) {
        let slot_bytes = self.layout.slot_bytes;
        let (start, mut end) = (index as usize * slot_bytes, (index + count) as usize * slot_bytes);
        let Reach::Remote { slots: target, own_slots, .. } = &self.reach else { return };
        if (end - slot_bytes + 1..end).contains(&self.filled_to) {
            end = self.filled_to;
        }
        let limit = self.link.domain().capabilities().max_message_bytes;
        self.outbox.extend((start..end).step_by(limit).map(|offset| {
            let source = own_slots.local(offset, limit.min(end - offset));
            Work::new(fabric::Op::Write(target.at(offset)), source)
        }));
        self.ends_with_slots = true;
    }

    fn queue_word(&mut self, offset: usize, word: u64, token: Option<u64>) {
        let source = self.stage(&word.to_le_bytes());
        self.push(Work::new(fabric::Op::Write(self.peer_control(offset)), source), token);
    }

    fn queue_notice(&mut self, value: u32, token: Option<u64>) {
        let carrier = self.outbox.pop_back_if(|_| self.immediate && self.ends_with_slots);
        let work = match carrier.and_then(|work| Some((work.op.remote()?, work.local))) {
            Some((target, source)) => Work::new(fabric::Op::WriteImmediate(target, value), source),
            None if self.immediate => Work::new(fabric::Op::SendImmediate(value), None),
            None => Work::new(fabric::Op::Send, self.stage(&value.to_le_bytes())),
        };
        self.push(work, token);
    }

    fn queue_read(&mut self, into: usize, token: u64) {
        let read = fabric::Op::Read(self.peer_control(EXPOSED));
        self.push(Work::new(read, self.control.local(into, 8)), Some(token));
    }

    fn post_outbox(&mut self) -> Result<bool> {
        let queue = self.link.queue();
        while !self.outbox.is_empty() {
            let posted = self.link.domain_mut().post(queue, self.outbox.make_contiguous())?;
            if posted == 0 {
                return Ok(false);
            }
            self.outbox.drain(..posted);
        }
        Ok(true)
    }

    fn take_notice(&mut self, index: u64, len: usize, immediate: Option<u32>) -> Result<u32> {
        let sent = self.control.memory().view(INBOX + 8 * index as usize, 4).read(0);
        let value = immediate.or(sent.filter(|_| len == 4).map(u32::from_le_bytes));
        // If the queue pair has failed, an event behind this one says so.
        match post_receive(&mut self.link, &self.control, index) {
            Ok(()) | Err(fabric::Error::Broken(_)) => {}
            Err(error) => return Err(error.into()),
        }
        value.ok_or(Error::Corrupt("it sent a message that is not a notice"))
    }
}

#[cfg(test)]
impl Endpoint {
    /// Does what the peer's WRITE of a pointer would.
    pub(crate) fn forge_peer_word(&self, word: u64) {
        self.control.memory().publish(PEER_POINTER, word.to_le());
    }
}

impl Wire for Endpoint {
    #[inline(always)]
    fn queue(&mut self, op: Op) {
        match op {
            Op::Pad { index } => self.mark(index, PAD),
            Op::Slots { index, count } => self.queue_slots(index, count),
            Op::Pointer { word, settles } => self.queue_word(PEER_POINTER, word, settles),
            Op::Notice { value, settles } => self.queue_notice(value, settles),
            Op::Farewell { value, settles } if self.link.domain().capabilities().acknowledged => {
                self.queue_notice(value, Some(settles));
            }
            Op::Farewell { value, settles } => {
                self.queue_notice(value, None);
                self.queue_read(DISCARDED, settles);
            }
            Op::Request { word } if matches!(self.reach, Reach::Direct { .. }) => {
                // The look that follows makes the load that matters; this is for the fence.
                let (peer, pointer, _) = &self.watched;
                self.control.memory().publish_then_observe(REQUEST, word.to_le(), peer, *pointer);
            }
            Op::Request { word } => self.queue_word(PEER_REQUEST, word, None),
            Op::Fetch => self.queue_read(FETCHED, FETCH),
        }
    }

    #[inline]
    fn submit(&mut self) -> Result<bool> {
        if self.unadmitted_bytes > 0 {
            if !self.link.domain_mut().may_publish(self.unadmitted_bytes)? {
                return Ok(false);
            }
            self.unadmitted_bytes = 0;
        }
        if self.outbox.is_empty() { Ok(true) } else { self.post_outbox() }
    }

    #[inline]
    fn is_backlogged(&self) -> bool {
        !self.outbox.is_empty() || self.unadmitted_bytes > 0
    }

    #[inline]
    fn has_unsent(&self) -> bool {
        self.link.domain().has_unsent(self.link.queue())
    }

    fn next_event(&mut self) -> Result<Option<Event>> {
        let Some(event) = self.link.domain_mut().poll()? else { return Ok(None) };
        Ok(Some(match event {
            fabric::Event::Completed { token: FETCH, .. } => {
                Event::Fetched(u64::from_le(self.control.memory().observe(FETCHED)))
            }
            fabric::Event::Completed { token, .. } => Event::Settled(token),
            fabric::Event::Received { token, len, immediate, .. } => {
                Event::Notice(self.take_notice(token, len, immediate)?)
            }
            fabric::Event::Failed { cause, .. } | fabric::Event::Broken { cause, .. } => {
                return Err(fabric::Error::Broken(cause).into());
            }
        }))
    }

    #[inline]
    fn peer_word(&self) -> u64 {
        u64::from_le(self.watched.0.observe(self.watched.1))
    }

    #[inline]
    fn expose(&mut self, word: u64) -> u64 {
        let (peer, _, request) = &self.watched;
        u64::from_le(self.control.memory().publish_then_observe(
            EXPOSED,
            word.to_le(),
            peer,
            *request,
        ))
    }
}
