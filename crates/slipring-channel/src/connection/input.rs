//! Taking the peer's acknowledgements, and what it has sent on a queue pair.

use slipring_fabric::Event as Completion;

use super::Connection;
use crate::hub::Hub;
use crate::lane::{RailId, Sink};
use crate::{Error, Event, Result};
use slipring_proto::wire::Acks;
use slipring_proto::wire::packet::PACKET_BYTES;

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
        let (rail, was_proven, was_doubted) =
            (&mut hub.rails.rail(id), lane.is_proven(), lane.doubted);
        let (inbox, mut words) = (&mut self.inbox, None);
        let result = match completion {
            Completion::Completed { token, .. } => {
                let plain = index == 0 && self.reassembler.is_none();
                lane.complete(token, plain.then_some(inbox), hub.throttles.of(rail.port()));
                lane.doubted = false;
                self.checkpoint.completed((index as u64, token), || hub.host.now());
                Ok(())
            }
            Completion::Received { .. } if self.life.fate.is_some() => Ok(()),
            Completion::Received { token, len, .. } => {
                let packet = &mut buffer[..len.min(PACKET_BYTES)];
                let sink = Sink {
                    inbox,
                    reassembler: &mut self.reassembler,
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
                let queue = self
                    .scheduler
                    .as_mut()
                    .filter(|_| answered)
                    .and_then(|scheduler| scheduler.queue_mut(index));
                if queue.is_some_and(|queue| std::mem::take(&mut queue.stalled)) || trusted {
                    self.stir(hub);
                }
            }
            Err(error @ Error::Protocol(_)) => self.fail(error, hub),
            Err(error) => self.lose_rdma(index, &error.to_string(), hub),
        }
    }
}
