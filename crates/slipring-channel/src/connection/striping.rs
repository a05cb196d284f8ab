//! Sending on queue pairs, one or many, and putting stripes back in order.

use super::{Connection, Route};
use crate::Result;
use crate::hub::Hub;
use crate::lane::{Outgoing, RdmaLane, Source};
use slipring_proto::stripe::{Activity, NEVER_SENT};

impl Connection {
    /// How far behind the sender's knowledge of its stripes is, on the lane where that is worst.
    #[inline]
    pub(super) fn untold_bytes(&self) -> u64 {
        if self.reassembler.is_none() {
            0
        } else {
            self.lanes().map(RdmaLane::untold_bytes).max().unwrap_or(0)
        }
    }

    /// Starts all that the lanes have room for. `sends` says whether the route may take new bytes.
    pub(super) fn transmit_rdma(&mut self, sends: bool, acks_due: bool, hub: &mut Hub) {
        if let Some(scheduler) = self.scheduler.as_mut().filter(|_| self.route == Route::Striped) {
            let now = hub.host.now();
            scheduler.reassign_lost(&self.outbox, now);
            if sends {
                scheduler.assign(&mut self.outbox, hub.config.tuning.window_bytes as u64, now);
            }
        }
        // A lane that has just brought stripes is alive, and must answer anyway. Otherwise any might be dead,
        // so all speak but those that soon will.
        let has_answer = self.reassembler.is_some()
            && self.lanes().any(|lane| lane.untold_bytes() > 0 && lane.may_speak());
        let (count, ack_bytes) = (self.paths.len(), self.ack_bytes(hub));
        let Some(upgrade) = &mut self.upgrade else { return };
        upgrade.first_in_turn =
            if upgrade.first_in_turn + 1 < count { upgrade.first_in_turn + 1 } else { 0 };
        for index in (upgrade.first_in_turn..count).chain(0..upgrade.first_in_turn) {
            let Some(lane) = &mut self.paths[index].lane else { continue };
            let (untold, acks) = (lane.untold_bytes(), self.outbox.acks());
            lane.acks_due |= match untold {
                0 => acks_due && !has_answer && lane.is_proven() && !lane.awaits_stripes(),
                _ => acks_due || self.marks.acks_due || untold >= ack_bytes,
            };
            let source = if self.route == Route::Fast {
                (sends && index == 0 && lane.is_proven())
                    .then_some(Source::Stream(&mut self.outbox))
            } else {
                self.scheduler
                    .as_mut()
                    .and_then(|scheduler| scheduler.queue_mut(index))
                    .map(Source::Stripes)
            };
            let load = Outgoing {
                source,
                acks,
                inbox: &mut self.inbox,
                window_bytes: hub.window_bytes(),
                is_stream: hub.config.carries_streams,
            };
            let rail = &mut hub.rails.rail(lane.permit.rail);
            let launched = lane.launched();
            let throttle = hub.throttles.of(rail.port());
            if let Err(error) = lane.transmit(load, rail, throttle) {
                self.lose_rdma(index, &error.to_string(), hub);
                continue;
            }
            if lane.launched() > launched {
                self.checkpoint.posted((index as u64, lane.launched() - 1), || hub.host.now());
            }
            if lane.is_backlogged() && !std::mem::replace(&mut self.marks.backlogged, true) {
                hub.backlogged.push(self.id);
            }
            if lane.is_working() {
                self.plan_review(hub);
            }
        }
        if self.scheduler.is_some() {
            self.plan_watch(hub);
        }
    }

    fn plan_watch(&mut self, hub: &mut Hub) {
        if let (Some(upgrade), Some(scheduler)) = (&mut self.upgrade, &mut self.scheduler)
            && upgrade.watch_at.is_none()
            && upgrade.proven > 1
            && let Some(round) = scheduler.begin_round(|index| activity(&self.paths, index))
        {
            let time = *upgrade.watch_at.insert(hub.host.now() + round);
            self.schedule(time, hub);
        }
    }

    /// Looks for a lane that has fallen silent.
    pub(super) fn watch_lanes(&mut self, hub: &mut Hub) {
        if self
            .scheduler
            .as_mut()
            .is_some_and(|scheduler| scheduler.end_round(|index| activity(&self.paths, index)))
        {
            // They may have been lost with its packets.
            self.inbox.repeat_acks();
            self.probe(hub);
        }
        self.mark_dirty(hub);
    }

    /// Takes the peer's count of the stripes that a lane has delivered.
    pub(super) fn handle_taken(&mut self, index: usize, count: u64, hub: &Hub) -> Result<()> {
        let scheduler = self.scheduler.as_mut().ok_or(NEVER_SENT)?;
        self.paths[index].sent_bytes += scheduler.handle_taken(index, count, hub.host.now())?;
        Ok(())
    }

    /// Tells the reorderer of the stripes that have landed on a lane. Returns whether there were any.
    #[inline]
    pub(super) fn collect_stripes(&mut self, index: usize, hub: &mut Hub) -> bool {
        let (Some(reassembler), path, mut any) =
            (&mut self.reassembler, &mut self.paths[index], false)
        else {
            return false;
        };
        while let Some((number, len)) = path.lane.as_mut().and_then(|lane| lane.next_stripe()) {
            let turn = *reassembler.flow.get_or_insert_with(|| hub.reorderers.open());
            hub.reorderers.receive(turn, number);
            (path.received_bytes, any) = (path.received_bytes + len as u64, true);
        }
        if any {
            self.scheduler.iter_mut().for_each(|scheduler| scheduler.preferred_lane = index);
            if !std::mem::replace(&mut self.marks.sorting, true) {
                hub.sorting.push(self.id);
            }
        }
        any
    }

    /// Moves the stripes whose turn has come into the inbox. The reorderer must have been flushed, and no lane may
    /// say what it has taken before this, or the peer's next numbers would seem to lie beyond the window.
    pub(crate) fn sort(&mut self, hub: &mut Hub) {
        self.marks.sorting = false;
        let Some((turn, reassembler)) = self
            .reassembler
            .as_mut()
            .and_then(|reassembler| Some((reassembler.flow?, reassembler)))
        else {
            return;
        };
        let released =
            reassembler.release(hub.reorderers.expected(turn), &mut self.inbox, &mut hub.pool);
        self.note_input(hub);
        self.mark_dirty(hub);
        if let Err(error) = released {
            self.fail(error.into(), hub);
        }
    }

    /// Lets go of all that striping holds. The lanes must be gone.
    pub(super) fn stop_striping(&mut self, hub: &mut Hub) {
        self.scheduler = None;
        self.reassembler
            .take()
            .and_then(|reassembler| reassembler.flow)
            .into_iter()
            .for_each(|turn| hub.reorderers.close(turn));
    }
}

fn activity(paths: &[super::Path], index: usize) -> Activity {
    paths[index].lane.as_ref().map_or((0, false), |lane| (lane.events(), lane.is_working()))
}
