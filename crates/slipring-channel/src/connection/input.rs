//! Taking what the peer has sent on a fast lane.

use slipring_fabric::Event as Completion;

use super::Connection;
use crate::hub::Hub;
use crate::lane::{RailId, Sink};
use crate::protocol::Acks;
use crate::protocol::packet::PACKET_BYTES;
use crate::{Error, Event, Result};

impl Connection {
    #[inline]
    pub(super) fn take_acks(&mut self, acks: Acks, hub: &mut Hub) -> Result<()> {
        if self.outbox.acknowledge(acks)? && self.reports_acks {
            self.report(Event::Acknowledged(self.id), hub);
        }
        if let Some(lane) = self.paths.first_mut().and_then(|path| path.lane.as_mut()) {
            lane.acknowledge(self.outbox.acks().landed.get());
        }
        self.note_room(hub);
        if self.outbox.acks().wanted.get() > self.inbox.landed() {
            self.mark_dirty(hub);
        }
        Ok(())
    }

    /// Follows up on anything from the peer.
    #[inline]
    pub(super) fn note_input(&mut self, hub: &mut Hub) {
        self.marks.warm = true;
        if let Some(peer) = hub.peers.get_mut(self.peer) {
            peer.note_heard();
        }
        if std::mem::replace(&mut self.noted, self.inbox.landed()) < self.inbox.landed() {
            self.touch(hub);
            self.inbox.grow_window(hub.config.tuning.window_bytes, &hub.budget);
            self.note_arrivals(hub);
        }
    }

    /// Has the context poll the shared-memory lane, so that the peer need not ring.
    #[inline]
    pub(crate) fn heat(&mut self, hub: &mut Hub) {
        self.marks.warm = true;
        if let Some(lane) = self.shm.as_mut().filter(|_| !self.marks.hot) {
            lane.wake();
            self.marks.hot = true;
            hub.hot.push(self.id);
        }
    }

    /// Stops polling the lane, unless it has news, or with `if_quiet` has had any since the last such
    /// call. Returns whether it stopped.
    pub(crate) fn cool(&mut self, if_quiet: bool) -> bool {
        let keep = std::mem::take(&mut self.marks.warm) && if_quiet;
        self.marks.hot = self.shm.as_mut().is_some_and(|lane| keep || !lane.doze());
        !self.marks.hot
    }

    #[inline]
    pub(crate) fn has_shm_news(&self) -> bool {
        self.shm.as_ref().is_some_and(|lane| lane.has_news())
    }

    #[inline]
    pub(crate) fn read_shm(&mut self, hub: &mut Hub) {
        let Some(lane) = &mut self.shm else { return };
        match lane.read_parts(&mut self.inbox, &mut hub.pool) {
            Ok(true) => self.note_arrivals(hub),
            Ok(false) => self.read_shm_words(hub),
            Err(error) => self.fail(error, hub),
        }
    }

    #[inline(never)]
    fn read_shm_words(&mut self, hub: &mut Hub) {
        let Some(lane) = &mut self.shm else { return };
        let (acks, negotiates) = lane.read_words();
        if negotiates {
            self.seal(hub);
            self.shm.iter_mut().for_each(|lane| lane.negotiate());
        }
        self.note_input(hub);
        // In a ping-pong the answer has left by now, and there is nothing more to do.
        let settled =
            !self.life.closing && self.outbox.unsent_bytes() == 0 && self.stays_on_fast_lane();
        if negotiates || !settled || self.inbox.owed_bytes() > 0 {
            self.mark_dirty(hub);
        }
        if let Err(error) = self.take_acks(acks, hub) {
            self.fail(error, hub);
        }
    }

    /// Takes all that the peer has put in shared memory.
    pub(super) fn drain_shm(&mut self, hub: &mut Hub) {
        let mut before = None;
        while before.replace(self.inbox.landed()) != Some(self.inbox.landed()) {
            self.read_shm(hub);
        }
    }

    pub(crate) fn handle_doorbell(&mut self, buffer: &mut [u8], hub: &mut Hub) {
        let Some(lane) = &mut self.shm else { return };
        let present = lane.answer_bell();
        self.heat(hub);
        self.read_shm(hub);
        if !present {
            // Its last messages, and its goodbye, come before the news that it has gone.
            self.drain_shm(hub);
            self.handle_socket(buffer, hub);
            self.end(Error::PeerGone, false, hub);
        }
    }

    /// Handles an event of a queue pair. For a shared receive, `buffer` already holds the packet.
    pub(crate) fn handle_completion(
        &mut self,
        id: RailId,
        completion: Completion,
        buffer: &mut [u8],
        hub: &mut Hub,
    ) {
        let lanes = self.paths.iter_mut().map(|path| path.lane.as_mut());
        let mut lanes = lanes.enumerate().filter_map(|(index, lane)| Some((index, lane?)));
        let Some((index, lane)) = lanes.find(|(_, lane)| lane.is_at(id, completion.queue())) else {
            return;
        };
        let (rail, was_proven, was_doubted) = (&mut hub.rails[id], lane.is_proven(), lane.doubted);
        let (inbox, mut words) = (&mut self.inbox, None);
        let result = match completion {
            Completion::Completed { token, .. } => {
                let plain = index == 0 && self.sorter.is_none();
                lane.complete(token, plain.then_some(inbox), hub.throttles.of(rail.site.port));
                lane.doubted = false;
                self.checkpoint.completed((index as u64, token), || hub.host.now());
                Ok(())
            }
            Completion::Received { .. } if self.life.fate.is_some() => Ok(()),
            Completion::Received { token, len, .. } => {
                let packet = &mut buffer[..len.min(PACKET_BYTES)];
                let sink = Sink {
                    inbox,
                    sorter: &mut self.sorter,
                    pool: &mut hub.pool,
                    is_first: index == 0,
                };
                let received = lane
                    .collect(token, packet, rail)
                    .and_then(|()| lane.receive(packet, sink, rail));
                received.map(|received| words = Some(received))
            }
            Completion::Failed { cause, .. } | Completion::Broken { cause, .. } => {
                Err(slipring_fabric::Error::from(cause).into())
            }
        };
        let (proven, trusted) = (!was_proven && lane.is_proven(), was_doubted && !lane.doubted);
        let result = result.and_then(|()| {
            let Some((acks, taken)) = words else { return Ok(()) };
            self.take_acks(acks, hub)?;
            taken.map_or(Ok(()), |count| self.handle_taken(index, count, hub))
        });
        let landed = result.is_ok() && self.collect_stripes(index, hub);
        // A completion shows only that the peer's adapter answers.
        if matches!(completion, Completion::Received { .. })
            || landed
            || self.inbox.landed() > self.noted
        {
            self.note_input(hub);
        }
        self.mark_dirty(hub);
        match result {
            Ok(()) if proven && self.life.fate.is_none() => self.prove_rdma(index, hub),
            Ok(()) => {
                // A mere packet does not show that ours arrive.
                let answered = words.is_none_or(|(_, taken)| taken.is_some());
                let hand = self
                    .spray
                    .as_mut()
                    .filter(|_| answered)
                    .and_then(|spray| spray.hand_mut(index));
                if hand.is_some_and(|hand| std::mem::take(&mut hand.stalled)) || trusted {
                    self.stir(hub);
                }
            }
            Err(error @ Error::Protocol(_)) => self.fail(error, hub),
            Err(error) => self.lose_rdma(index, &error.to_string(), hub),
        }
    }
}
