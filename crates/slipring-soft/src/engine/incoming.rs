//! A queue pair's incoming half: the peer's requests, and its answers to ours.
//!
//! Nothing here is trusted. A frame is checked whole before any of its payload lands.

use slipring_fabric::{Access, Event, Failure, Local, Op};

use super::MAX_DEPTH;
use super::frame::{Frame, HEADER_BYTES};
use super::queue::{Answer, Host, Queue};
use crate::keys::take_front;

impl Queue {
    /// Acts on `bytes` from the stream, which may end anywhere in a frame.
    pub(super) fn handle_bytes(&mut self, mut bytes: &[u8], host: &mut Host<'_>) {
        while !bytes.is_empty() && !self.failed {
            match self.consume(bytes, host) {
                Ok(len) => bytes = &bytes[len..],
                Err(cause) => {
                    // In the middle of a payload there is no way to say why; the stream just ends.
                    if self.payload.is_none() {
                        let number = self.incoming.number;
                        self.staged.extend(Frame::Refusal { number, cause }.encode());
                    }
                    self.fail(cause, host);
                }
            }
        }
    }

    /// Takes a header or a payload, or as much of one as there is. Returns the bytes used.
    fn consume(&mut self, bytes: &[u8], host: &mut Host<'_>) -> Result<usize, Failure> {
        let incoming = &mut self.incoming;
        if let Some((_, rest)) = &mut incoming.body {
            let piece = take_front(rest, bytes.len());
            // The region can be revoked between two pieces.
            let memory =
                host.keys.memory(piece, Access::LOCAL_WRITE).ok_or(Failure::RemoteAccess)?;
            memory.write(piece.offset, &bytes[..piece.len]);
            if let Some((frame, _)) = incoming.body.take_if(|(_, rest)| rest.len == 0) {
                self.finish(frame, host)?;
            }
            return Ok(piece.len);
        }

        let len = bytes.len().min(HEADER_BYTES - incoming.header_len);
        incoming.header[incoming.header_len..][..len].copy_from_slice(&bytes[..len]);
        incoming.header_len = (incoming.header_len + len) % HEADER_BYTES;
        if incoming.header_len == 0 {
            let frame = Frame::decode(incoming.header)?;
            match self.admit(frame, host)?.filter(|destination| destination.len > 0) {
                Some(destination) => self.incoming.body = Some((frame, destination)),
                None => self.finish(frame, host)?,
            }
        }
        Ok(len)
    }

    /// Checks a header, and returns where its payload goes.
    fn admit(&mut self, frame: Frame, host: &mut Host<'_>) -> Result<Option<Local>, Failure> {
        match frame {
            Frame::Request { op, len, .. } => {
                let receive = self.receives.front().ok_or(Failure::ReceiverNotReady);
                if op.immediate().is_some() {
                    receive?;
                }
                match op {
                    Op::Write(at) | Op::WriteImmediate(at, _) if len > 0 => {
                        let target = host.keys.resolve(at, len, Access::REMOTE_WRITE);
                        target.map(Some).ok_or(Failure::RemoteAccess)
                    }
                    Op::Send | Op::SendImmediate(_) => match receive?.0 {
                        buffer if len > buffer.len => Err(Failure::InvalidRequest),
                        buffer => Ok(Some(Local { len, ..buffer })),
                    },
                    _ => Ok(None),
                }
            }
            Frame::Answer { number, len, .. } => {
                self.complete_before(number, host);
                // A request whose payload is still being staged cannot have arrived.
                let unfinished = self.started == 1 && self.is_staging_request();
                let answered = self.oldest == number && self.started > 0 && !unfinished;
                let work = self.requests.front().filter(|_| answered).ok_or(Failure::Protocol)?;
                let destination = work.local.filter(|_| matches!(work.op, Op::Read(_)));
                let expected = destination.map_or(0, |destination| destination.len);
                if len == expected { Ok(destination) } else { Err(Failure::Protocol) }
            }
            Frame::Refusal { .. } => Ok(None),
        }
    }

    fn is_staging_request(&self) -> bool {
        self.payload.is_some() && self.payload_is_ours
    }

    /// Completes the requests before `number` that need no answer of their own.
    fn complete_before(&mut self, number: u64, host: &mut Host<'_>) {
        while self.oldest < number
            && self.started > usize::from(self.is_staging_request())
            && !self.requests[0].op.fetches()
        {
            self.complete_oldest(host);
        }
    }

    /// Acts on a frame whose payload has landed.
    fn finish(&mut self, frame: Frame, host: &mut Host<'_>) -> Result<(), Failure> {
        match frame {
            Frame::Request { op, len, signaled } => return self.execute(op, len, signaled, host),
            Frame::Answer { old, .. } => {
                let work = self.requests[0];
                if let Some(local) = work.local.filter(|_| work.op.is_atomic()) {
                    let memory = host.keys.memory(local, Access::LOCAL_WRITE);
                    memory.ok_or(Failure::Device)?.write(local.offset, &old.to_ne_bytes());
                }
                self.complete_oldest(host);
            }
            Frame::Refusal { number, cause } => {
                self.complete_before(number, host);
                self.fail(cause, host);
            }
        }
        Ok(())
    }

    fn execute(
        &mut self,
        op: Op,
        len: usize,
        signaled: bool,
        host: &mut Host<'_>,
    ) -> Result<(), Failure> {
        let (keys, refused) = (host.keys, Failure::RemoteAccess);
        let mut answer =
            Answer { number: self.incoming.number, data: None, old: 0, bare: !op.fetches() };
        match op {
            Op::Read(at) if len > 0 => {
                answer.data = Some(keys.resolve(at, len, Access::REMOTE_READ).ok_or(refused)?);
            }
            Op::Read(_) | Op::Write(_) => {}
            Op::FetchAdd(at, add) => {
                answer.old = keys.atomic(at, |old| old.wrapping_add(add)).ok_or(refused)?;
            }
            Op::CompareSwap { at, expect, swap } => {
                let update = |old| if old == expect { swap } else { old };
                answer.old = keys.atomic(at, update).ok_or(refused)?;
            }
            Op::WriteImmediate(..) | Op::Send | Op::SendImmediate(_) => {
                let (_, token) = self.receives.pop_front().ok_or(Failure::ReceiverNotReady)?;
                let immediate = op.immediate();
                host.events.push_back(Event::Received { queue: self.id, token, len, immediate });
            }
        }
        self.incoming.number += 1;
        if signaled || op.fetches() {
            self.answers.pop_back_if(|earlier| earlier.bare);
            // No honest peer has more requests outstanding.
            if self.answers.len() == MAX_DEPTH {
                return Err(Failure::Protocol);
            }
            self.answers.push_back(answer);
        }
        Ok(())
    }
}
