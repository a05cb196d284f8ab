//! Opening our queue pairs, and replacing them.
//!
//! When one breaks, its pieces are suspended until the owner says that its end is gone too, since until then they
//! may still land. Reads and writes are then repeated. An atomic never is.
//!
//! Each goes beside one of the companion's paths, so that rails are found, paired and probed only there. After a
//! failure none is opened until its path has answered again.

use slipring_fabric::{Failure, Remote};
use slipring_link::Prepared;

use super::Lane;
use crate::remote::AdapterUse;
use crate::remote::Environment;
use crate::remote::Refusal;
use crate::remote::link::borrower::Borrower;
use crate::remote::link::desk::Desk;
use crate::remote::link::line::Loss;
use crate::remote::wire::LaneId;
use slipring_proto::stripe::RateEstimator;

impl Borrower {
    /// Destroys a queue pair, and suspends its pieces. An empty `cause` means that nothing is wrong with it.
    pub(super) fn close_lane(
        &mut self,
        index: usize,
        cause: &str,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        let lane = &mut self.lanes[index];
        lane.line.close(env);
        lane.line.say_down(desk);
        lane.flights.clear();
        lane.unposted.clear();
        (lane.signaled, lane.slots, lane.estimator, lane.moving) =
            (true, 0, RateEstimator::default(), false);
        // The owner destroys its end before it takes our next message, which puts the WRITEs in memory.
        lane.witnessed_flights = lane.retired;
        for borrowed in self.grants.values_mut() {
            (borrowed.keys[index], borrowed.written[index]) = (None, 0);
        }
        if !cause.is_empty() {
            lane.retry_at = Some(env.now() + lane.backoff.fail(env.random()));
            desk.doubts = true;
            desk.explain(cause);
        }
    }

    pub(in crate::remote::link) fn handle_gone(
        &mut self,
        id: LaneId,
        reason: &str,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        let Some(lane) = self.lanes.get(id.index).filter(|lane| lane.line.id == id) else { return };
        if !lane.line.is_idle() {
            let cause =
                if reason.is_empty() { String::new() } else { format!("at the peer, {reason}") };
            self.close_lane(id.index, &cause, desk, env);
        }
        while let Some(piece) = self.lanes[id.index].pieces.pop_back() {
            if piece.action.is_atomic() {
                self.finish(&piece, Err(Refusal::OutcomeUnknown), desk);
            } else {
                self.repeat(piece, desk);
            }
        }
    }

    /// Opens the lanes that are wanted, and closes the others.
    pub(in crate::remote::link) fn tend_lanes(
        &mut self,
        adapter: AdapterUse,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        let wanted = if adapter == AdapterUse::Unwanted { 0 } else { self.posting.queue_pairs };
        let may_begin = adapter == AdapterUse::Working && !self.grants.is_empty();
        while may_begin && self.lanes.len() < wanted {
            self.lanes.push(Lane::new(self.lanes.len()));
        }
        if may_begin && desk.paths.len() > 1 {
            self.even_out(desk);
        }
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            lane.draining = index >= wanted || lane.moving;
            lane.retry_at.take_if(|time| *time <= env.now());
            let rested = lane.line.is_idle() && lane.retry_at.is_none() && lane.pieces.is_empty();
            if rested
                && may_begin
                && !lane.draining
                && let Some((_, (_, path))) = self.crowds(desk).min()
            {
                let line = &mut self.lanes[index].line;
                line.begin(line.id.generation + 1, path, None, desk, env);
            }
            let lane = &mut self.lanes[index];
            if let Err(cause) = lane.line.tend(desk, env) {
                self.close_lane(index, &cause, desk, env);
            } else if lane.draining && !lane.line.is_idle() && lane.flights.is_empty() {
                self.close_lane(index, "", desk, env);
                // One that moves is opened again.
                desk.run_again(env.now());
            }
        }
    }

    /// For each sound path: how many lanes are on its port and how many beside it, its port, and its index.
    fn crowds(&self, desk: &Desk) -> impl Iterator<Item = ([usize; 2], (usize, usize))> {
        let sound = desk.paths.iter().enumerate().filter(|(_, path)| path.sound && !desk.doubts);
        sound.filter_map(|(index, path)| {
            let (port, ways) = (path.site?.port, self.lanes.iter().filter_map(Lane::way));
            let counts = [
                ways.clone().filter(|way| way.0 == port).count(),
                ways.filter(|way| way.1 == index).count(),
            ];
            Some((counts, (port, index)))
        })
    }

    /// Moves a lane from the fullest path to the emptiest, such as one that has returned.
    fn even_out(&mut self, desk: &Desk) {
        let settled = |lane: &Lane| if lane.line.is_idle() { lane.draining } else { !lane.moving };
        if self.lanes.iter().all(settled)
            && let Some(((least, to), (most, from))) =
                self.crowds(desk).min().zip(self.crowds(desk).max())
            && let level = usize::from(to.0 == from.0)
            && most[level] > least[level] + 1
            && let Some(lane) = self.lanes.iter_mut().rfind(|lane| lane.way() == Some(from))
        {
            lane.moving = true;
        }
    }

    pub(in crate::remote::link) fn handle_prepared(
        &mut self,
        index: usize,
        result: slipring_fabric::Result<Box<Prepared>>,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        if let Some(Err(cause)) =
            self.lanes.get_mut(index).map(|lane| lane.line.handle_prepared(result, desk, env))
        {
            self.close_lane(index, &cause, desk, env);
        }
    }

    pub(in crate::remote::link) fn handle_answer(
        &mut self,
        id: LaneId,
        witness: Option<Remote>,
        offer: Vec<u8>,
        desk: &Desk,
        env: &mut impl Environment,
    ) {
        if let Some(lane) = self.lanes.get_mut(id.index) {
            lane.line.handle_answer(id, witness, offer, desk, env);
        }
    }

    pub(in crate::remote::link) fn lose_rail(
        &mut self,
        loss: Loss,
        cause: &str,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        for index in 0..self.lanes.len() {
            if self.lanes[index].line.depends_on(loss) {
                self.close_lane(index, cause, desk, env);
            }
        }
    }

    pub(in crate::remote::link) fn review(&mut self, desk: &mut Desk, env: &mut impl Environment) {
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            if lane.line.is_stuck(!lane.flights.is_empty(), env) {
                self.close_lane(index, &Failure::Unreachable.to_string(), desk, env);
            }
        }
    }
}
