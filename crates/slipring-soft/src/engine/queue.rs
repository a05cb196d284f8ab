//! One queue pair's state, and its outgoing half. There is no I/O here.

use std::collections::VecDeque;

use slipring_fabric::{Depths, Error, Event, Failure, Local, QueueId, Result, Work};

use super::frame::{Frame, HEADER_BYTES};
use crate::keys::{Keys, take_front};

/// Outgoing bytes are gathered up to this much, so that small requests share a system call.
pub(super) const STAGING_BYTES: usize = 64 << 10;

/// What a queue pair needs from its provider.
pub(super) struct Host<'a> {
    pub(super) keys: &'a Keys,
    pub(super) events: &'a mut VecDeque<Event>,
}

/// An answer that waits for its turn on the stream.
#[derive(Debug, Clone, Copy)]
pub(super) struct Answer {
    pub(super) number: u64,
    /// For a READ, the bytes to send.
    pub(super) data: Option<Local>,
    pub(super) old: u64,
    /// It only says "done", so a later answer can stand in for it.
    pub(super) bare: bool,
}

/// How far the incoming stream has been read.
#[derive(Debug)]
pub(super) struct Incoming {
    pub(super) header: [u8; HEADER_BYTES],
    pub(super) header_len: usize,
    /// The frame whose payload is arriving, and where the rest of that goes.
    pub(super) body: Option<(Frame, Local)>,
    /// The number of the peer's current request.
    pub(super) number: u64,
}

impl Default for Incoming {
    fn default() -> Self {
        Self { header: [0; HEADER_BYTES], header_len: 0, body: None, number: 0 }
    }
}

#[derive(Debug)]
pub(super) struct Queue {
    pub(super) id: QueueId,
    depths: Depths,
    /// Our requests that are not yet answered. The first `started` have gone to `staged`.
    pub(super) requests: VecDeque<Work>,
    pub(super) started: usize,
    /// The number of the first of `requests`.
    pub(super) oldest: u64,
    pub(super) receives: VecDeque<(Local, u64)>,
    pub(super) answers: VecDeque<Answer>,
    /// What remains of the payload of the frame that is being staged.
    pub(super) payload: Option<Local>,
    /// That frame is one of our requests, not an answer.
    pub(super) payload_is_ours: bool,
    /// Bytes for the stream.
    pub(super) staged: Vec<u8>,
    pub(super) incoming: Incoming,
    pub(super) failed: bool,
}

impl Queue {
    pub(super) fn new(id: QueueId, depths: Depths) -> Self {
        Self {
            id,
            depths,
            requests: VecDeque::with_capacity(depths.send),
            started: 0,
            oldest: 0,
            receives: VecDeque::with_capacity(depths.receive),
            answers: VecDeque::new(),
            payload: None,
            payload_is_ours: false,
            staged: Vec::new(),
            incoming: Incoming::default(),
            failed: false,
        }
    }

    pub(super) fn post(&mut self, work: &Work, host: &mut Host<'_>) -> Result<()> {
        host.keys.check(work.local, work.op.fetches())?;
        if work.op.is_atomic() && work.byte_count() != 8 {
            return Err(Error::Invalid("an atomic needs 8 local bytes"));
        }
        Error::check_range("a request's length", work.byte_count(), 0..=u32::MAX as usize)?;
        if self.requests.len() == self.depths.send {
            return Err(Error::Full);
        }
        self.requests.push_back(*work);
        self.flush_if_failed(host);
        Ok(())
    }

    pub(super) fn post_receive(
        &mut self,
        at: Local,
        token: u64,
        host: &mut Host<'_>,
    ) -> Result<()> {
        host.keys.check(Some(at), true)?;
        if self.receives.len() == self.depths.receive {
            return Err(Error::Full);
        }
        self.receives.push_back((at, token));
        self.flush_if_failed(host);
        Ok(())
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.staged.is_empty() || self.payload.is_some() || self.started < self.requests.len()
    }

    /// Moves frames into `staged` until it is full or nothing is ready.
    pub(super) fn stage(&mut self, host: &mut Host<'_>) {
        while self.staged.len() < STAGING_BYTES && !self.failed {
            if let Some(rest) = &mut self.payload {
                let piece = take_front(rest, STAGING_BYTES - self.staged.len());
                // The region can be revoked between two pieces.
                let Some(bytes) = host.keys.view(piece) else {
                    return self.fail(Failure::RemoteAccess, host);
                };
                bytes.append_to(&mut self.staged);
                self.payload.take_if(|rest| rest.len == 0);
            } else if let Some(Answer { number, data, old, .. }) = self.answers.pop_front() {
                let len = data.map_or(0, |data| data.len);
                self.staged.extend(Frame::Answer { number, len, old }.encode());
                (self.payload, self.payload_is_ours) = (data, false);
            } else if let Some(work) = self.next_request() {
                self.staged.extend(Frame::request(&work).encode());
                self.payload = work.local.filter(|local| local.len > 0 && !work.op.fetches());
                self.payload_is_ours = true;
                self.started += 1;
            } else {
                break;
            }
        }
    }

    fn next_request(&self) -> Option<Work> {
        let work = *self.requests.get(self.started)?;
        let held = work.fenced && self.requests.range(..self.started).any(|w| w.op.fetches());
        (!held).then_some(work)
    }

    /// Ends the oldest request with success.
    pub(super) fn complete_oldest(&mut self, host: &mut Host<'_>) {
        if let Some(Work { token, signaled: true, .. }) = self.requests.pop_front() {
            host.events.push_back(Event::Completed { queue: self.id, token });
        }
        self.started -= 1;
        self.oldest += 1;
    }

    /// Ends the queue pair. The oldest request gets `cause`, and all other work is flushed.
    pub(super) fn fail(&mut self, cause: Failure, host: &mut Host<'_>) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        let queue = self.id;
        host.events.push_back(match self.requests.pop_front() {
            Some(Work { token, .. }) => Event::Failed { queue, token, cause },
            None => Event::Broken { queue, cause },
        });
        (self.started, self.payload) = (0, None);
        self.answers.clear();
        self.flush_if_failed(host);
    }

    fn flush_if_failed(&mut self, host: &mut Host<'_>) {
        if self.failed {
            let requests = self.requests.drain(..).map(|work| work.token);
            let tokens = requests.chain(self.receives.drain(..).map(|(_, token)| token));
            let (queue, cause) = (self.id, Failure::Flushed);
            host.events.extend(tokens.map(|token| Event::Failed { queue, token, cause }));
        }
    }
}
