//! Getting a queue pair for one path: the first one, and another after each failure.
//!
//! ```text
//! client                          server
//! Offer ───────── socket ───────>
//!       <──────── socket ──────── Offer, and once it has posted receives, Ready
//! Proof ─────── queue pair ─────>
//!       <────── queue pair ────── Proof
//! ```
//!
//! Either end can stop at any point with `Down`. The client then tries again later. Whatever can block
//! runs on another thread, and its result is dropped if its generation has passed.

use std::time::{Duration, Instant};

use slipring_link::{Prepared, QueueMaker};

use super::paths::{Path, SEEK};
use super::{Connection, Route};
use crate::control::meters;
use crate::host::{Mail, Urgency};
use crate::hub::Hub;
use crate::lane::{Ending, LanePermit, RETRY, RdmaLane, SetupStep, TOO_SLOW};
use crate::lane::{PortRequest, RailEnd};
use crate::memory::Need;
use crate::{Error, Result};
use slipring_proto::wire::frame::Hints;
use slipring_proto::wire::frame::{Frame, PairId};

/// A lane has really worked if it has carried data and lasted this long.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);

/// What the peer's offer held.
#[derive(Debug, Default)]
struct Offer {
    token: [u8; 16],
    hints: Hints,
    address: Vec<u8>,
}

#[derive(Debug)]
pub(super) enum Stage {
    /// The client may try again from this time.
    Resting(Instant),
    /// The host's ports are not yet known.
    AwaitingPorts,
    AwaitingRail,
    /// Another thread has the queue pair.
    Away(LanePermit),
    /// The client waits for the server's offer.
    Offered(LanePermit, Box<Prepared>),
    Proving,
    /// Since then, when the path had moved this much.
    Up(Instant, u64),
}

#[derive(Debug)]
pub(super) struct Attempt {
    generation: u32,
    pub(super) stage: Stage,
    deadline: Instant,
    /// What the peer must show.
    token: [u8; 16],
    offer: Option<Offer>,
    peer_ready: bool,
    /// Another thread has a job for it, perhaps of an older generation. It never has two.
    job_out: bool,
}

impl Attempt {
    pub(super) fn new(now: Instant) -> Self {
        let (generation, token, offer, peer_ready, job_out) = Default::default();
        Self {
            generation,
            stage: Stage::Resting(now),
            deadline: now,
            token,
            offer,
            peer_ready,
            job_out,
        }
    }

    pub(super) fn is_trying(&self) -> bool {
        !matches!(self.stage, Stage::Resting(_) | Stage::Up(..))
    }

    pub(super) fn has_ended_once(&self) -> bool {
        self.generation > 1
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.is_trying().then_some(self.deadline)
    }
}

impl Connection {
    fn pair_id(&self, path: usize) -> PairId {
        PairId { path, generation: self.paths[path].attempt.generation }
    }

    /// Goes on now that there is a socket.
    pub(super) fn continue_upgrade(&mut self, hub: &mut Hub) {
        if let Some(upgrade) =
            self.upgrade.as_mut().filter(|_| self.paths.is_empty() && self.tie.is_client)
        {
            // Half the time, so that enough is left to settle for TCP.
            upgrade.hopes_until = Some(hub.now + hub.config.options.time_limit() / 2);
            self.paths.push(Path::new(None, true, hub.now));
            return self.begin_attempt(0, hub);
        }
        for index in 0..self.paths.len() {
            if self.paths[index].rests_until().is_some() {
                let reason = self.paths[index].first_cause.clone().unwrap_or_default();
                self.say(Frame::Down { id: self.pair_id(index), reason: reason.as_bytes() }, hub);
            }
        }
        self.plan_staffing(hub);
    }

    /// Gives up the attempts whose frames may have been lost with the socket.
    pub(super) fn interrupt_upgrade(&mut self, hub: &mut Hub) {
        for index in 0..self.paths.len() {
            if self.paths[index].attempt.is_trying() {
                self.lose_rdma(
                    index,
                    "the socket broke while the queue pair was being connected",
                    hub,
                );
            }
        }
    }

    pub(super) fn expire_attempts(&mut self, hub: &mut Hub) {
        for index in 0..self.paths.len() {
            if self.paths[index].attempt.due().is_some_and(|time| time <= hub.now) {
                self.lose_rdma(index, TOO_SLOW, hub);
            }
        }
    }

    /// Starts the client's next attempt on a path.
    pub(super) fn begin_attempt(&mut self, index: usize, hub: &mut Hub) {
        let id = self.pair_id(index);
        self.begin(PairId { generation: id.generation + 1, ..id }, None, hub);
    }

    fn begin(&mut self, id: PairId, offer: Option<Offer>, hub: &mut Hub) {
        let (attempt, deadline) =
            (&mut self.paths[id.path].attempt, hub.now + hub.config.options.time_limit() / 2);
        (attempt.generation, attempt.offer, attempt.peer_ready) = (id.generation, offer, false);
        (attempt.stage, attempt.deadline) = (Stage::AwaitingPorts, deadline);
        match slipring_link::random() {
            Ok(token) => attempt.token = token,
            Err(error) => return self.lose_rdma(id.path, &error.to_string(), hub),
        }
        self.schedule(deadline, hub);
        self.seek_rail(id.path, hub);
    }

    /// Goes on with the attempts that waited for a survey or a rail. `failure` is why there is none, at a site or at all.
    pub(crate) fn handle_rail(&mut self, failure: Option<(Option<RailEnd>, &str)>, hub: &mut Hub) {
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            let awaited = match path.attempt.stage {
                Stage::AwaitingPorts => None,
                Stage::AwaitingRail => path.site,
                _ => continue,
            };
            match failure.filter(|failure| failure.0 == awaited) {
                Some((_, why)) => self.lose_rdma(index, why, hub),
                None => self.seek_rail(index, hub),
            }
        }
    }

    fn choose_site(&self, index: usize, hub: &Hub) -> Result<Option<RailEnd>, String> {
        let (path, local_ip) = (&self.paths[index], self.local_ip());
        let Some(Offer { address, hints, .. }) = &path.attempt.offer else {
            return Ok(path.site.or_else(|| hub.ports.ranked(local_ip).first().copied()));
        };
        let others = self.paths.iter().enumerate().filter(|(other, path)| {
            *other != index
                && !matches!(path.attempt.stage, Stage::Resting(_) | Stage::AwaitingPorts)
        });
        let request = PortRequest {
            origin: QueueMaker::origin(address).map_err(|error| error.to_string())?,
            hints: *hints,
            local_ip,
            in_use: others.filter_map(|(_, path)| Some(path.site?.port)).collect(),
            strikes: &path.strikes,
        };
        hub.ports.answer(&request).map(Some)
    }

    /// Has a queue pair made, once there is a port and a rail for it.
    fn seek_rail(&mut self, index: usize, hub: &mut Hub) {
        if self.life.fate.is_some() {
            return;
        } else if matches!(self.paths[index].attempt.stage, Stage::AwaitingPorts) {
            if hub.ports.is_empty() {
                return hub.survey(Some(self.id));
            }
            match self.choose_site(index, hub) {
                Ok(site) => {
                    (self.paths[index].site, self.paths[index].attempt.stage) =
                        (site, Stage::AwaitingRail)
                }
                Err(why) => return self.lose_rdma(index, &why, hub),
            }
        }
        let Path { site, attempt, first_cause, .. } = &self.paths[index];
        let Some(site) =
            site.filter(|_| matches!(attempt.stage, Stage::AwaitingRail) && !attempt.job_out)
        else {
            return;
        };
        let permit = match hub.permit(self.id, site) {
            Ok(permit) => permit,
            Err(error) => return self.lose_rdma(index, &error.to_string(), hub),
        };
        if let Some(permit) = permit {
            let rail = hub.rails.rail(permit.rail);
            let (maker, depths) = (rail.maker(), rail.depths());
            let answering = attempt.offer.as_ref().map(|offer| offer.address.clone());
            let step =
                SetupStep::Prepare { maker, depths, answering, refresh: first_cause.is_some() };
            self.send_away(index, permit, step, hub);
        }
    }

    fn send_away(&mut self, index: usize, permit: LanePermit, step: SetupStep, hub: &Hub) {
        let urgency = if self.has_fast_lane() { Urgency::Spare } else { Urgency::Needed };
        let (channel, id, attempt) = (self.id, self.pair_id(index), &mut self.paths[index].attempt);
        (attempt.stage, attempt.job_out) = (Stage::Away(permit), true);
        step.start((attempt.deadline, urgency), hub, move |result| {
            Mail::Prepared(channel, id, result)
        });
    }

    /// Takes a queue pair back from another thread.
    pub(crate) fn handle_prepared(
        &mut self,
        id: PairId,
        result: slipring_fabric::Result<Box<Prepared>>,
        hub: &mut Hub,
    ) {
        let (stranded, first_port) =
            (!self.has_fast_lane(), self.paths.first().and_then(Path::port));
        let Some(Path { attempt, site, expected, .. }) = self.paths.get_mut(id.path) else {
            return;
        };
        attempt.job_out = false;
        let (Stage::Away(permit), true) = (&attempt.stage, attempt.generation == id.generation)
        else {
            return self.seek_rail(id.path, hub);
        };
        let (permit, token) = (permit.clone(), attempt.token);
        let prepared = match result {
            Ok(_) if hub.rails.rail(permit.rail).has_failed() => {
                return self.lose_rdma(id.path, "the local device failed", hub);
            }
            Ok(prepared) => prepared,
            Err(error) => return self.lose_rdma(id.path, &error.to_string(), hub),
        };
        if prepared.is_connected() {
            return self.install(id, permit, *prepared, hub);
        }
        let port = site.map(|site| site.port);
        let insists = stranded || *expected || port == first_port;
        let hints = Hints { insists, ordinal: port.unwrap_or(0) as u8 };
        let ours = prepared.offer().to_vec();
        match attempt.offer.as_ref().map(|offer| offer.address.clone()) {
            Some(theirs) => self.send_away(id.path, permit, SetupStep::Join(prepared, theirs), hub),
            None => attempt.stage = Stage::Offered(permit, prepared),
        }
        self.say(Frame::Offer { id, hints, token, offer: &ours }, hub);
    }

    /// Makes a lane of a connected queue pair, which then proves itself.
    fn install(&mut self, id: PairId, permit: LanePermit, prepared: Prepared, hub: &mut Hub) {
        let need = if self.has_fast_lane() { Need::Spare } else { Need::Essential };
        let (Some(upgrade), Path { attempt, lane, .. }) =
            (&mut self.upgrade, &mut self.paths[id.path])
        else {
            return;
        };
        let (proofs, rail) = (
            [attempt.offer.take().unwrap_or_default().token, attempt.token],
            &mut hub.rails.rail(permit.rail),
        );
        match RdmaLane::new(self.id, (permit, need), rail, prepared, proofs) {
            Ok(made) => *lane = Some(Box::new(made)),
            Err(error) => return self.lose_rdma(id.path, &error.to_string(), hub),
        }
        hub.channels_on_rails += usize::from(upgrade.lanes == 0);
        (attempt.stage, upgrade.lanes) = (Stage::Proving, upgrade.lanes + 1);
        if !self.tie.is_client {
            self.say(Frame::Ready(id), hub);
        } else if attempt.peer_ready {
            self.handle_ready(id);
            self.mark_dirty(hub);
        }
    }

    /// Whether a frame is about an attempt that the server has not yet heard of. If so, it has a path.
    fn is_news(&mut self, id: PairId, hub: &Hub) -> bool {
        while !self.tie.is_client && self.upgrade.is_some() && self.paths.len() <= id.path {
            self.paths.push(Path::new(None, self.paths.is_empty(), hub.now));
        }
        !self.tie.is_client
            && self.paths.get(id.path).is_some_and(|path| id.generation > path.attempt.generation)
    }

    /// The path that a frame is about, unless that has gone on to a later attempt.
    fn current(&mut self, id: PairId) -> Option<&mut Path> {
        self.paths.get_mut(id.path).filter(|path| path.attempt.generation == id.generation)
    }

    pub(super) fn handle_offer(
        &mut self,
        id: PairId,
        (hints, token): (Hints, [u8; 16]),
        address: &[u8],
        hub: &mut Hub,
    ) -> Result<()> {
        if self.upgrade.is_none() {
            return Err(Error::Protocol("it offered a queue pair that was ruled out"));
        } else if self.is_news(id, hub) {
            if self.paths[id.path].rests_until().is_none() {
                self.drop_rdma(id.path, "the peer has replaced its queue pair", hub);
            }
            self.begin(id, Some(Offer { token, hints, address: address.into() }), hub);
        } else if let Some(Path { attempt, .. }) = self.current(id)
            && matches!(attempt.stage, Stage::Offered(..))
            && let Stage::Offered(permit, prepared) =
                std::mem::replace(&mut attempt.stage, Stage::Proving)
        {
            attempt.offer = Some(Offer { token, ..Offer::default() });
            self.send_away(id.path, permit, SetupStep::Join(prepared, address.into()), hub);
        }
        Ok(())
    }

    pub(super) fn handle_ready(&mut self, id: PairId) {
        if let Some(path) = self.current(id) {
            path.attempt.peer_ready = true;
            path.lane.iter_mut().for_each(|lane| lane.start());
        }
    }

    pub(super) fn handle_down(&mut self, id: PairId, reason: &str, hub: &mut Hub) {
        // The client's attempt can fail before it has made an offer.
        if self.is_news(id, hub)
            || self.current(id).is_some_and(|path| path.rests_until().is_none())
        {
            // After its socket is resumed, the peer repeats what it has heard from us.
            let ours = reason.strip_prefix("at the peer, ");
            self.drop_rdma(id.path, ours.unwrap_or(&format!("at the peer, {reason}")), hub);
            self.settle_without_rdma(hub);
        }
    }

    /// Gives up a queue pair, or the attempt at one, and tells the peer.
    pub(super) fn lose_rdma(&mut self, index: usize, cause: &str, hub: &mut Hub) {
        self.drop_rdma(index, cause, hub);
        if self.life.fate.is_none() {
            self.say(Frame::Down { id: self.pair_id(index), reason: cause.as_bytes() }, hub);
            self.settle_without_rdma(hub);
        }
    }

    /// Ends a path's queue pair, and has the other lanes carry what it did not deliver.
    pub(super) fn close_rdma(&mut self, index: usize, clean: bool, hub: &mut Hub) {
        let path = &mut self.paths[index];
        let was_up = matches!(
            std::mem::replace(&mut path.attempt.stage, Stage::Resting(hub.now)),
            Stage::Up(..)
        );
        let Some(lane) = path.lane.take() else { return };
        let quiet =
            clean && (!self.life.leaving || self.life.peer_finished) && self.reassembler.is_none();
        let rail = &mut hub.rails.rail(lane.permit.rail);
        let throttle = hub.throttles.of(rail.port());
        lane.close(rail, throttle, Ending { clean, quiet });
        self.scheduler.iter_mut().for_each(|scheduler| scheduler.remove_lane(index));
        if index == 0 {
            self.inbox.rewind()
        } else {
            self.inbox.repeat_acks()
        }
        if let Some(upgrade) = &mut self.upgrade {
            (upgrade.lanes, upgrade.proven) =
                (upgrade.lanes - 1, upgrade.proven - usize::from(was_up));
            hub.channels_on_rails -= usize::from(upgrade.lanes == 0);
        }
    }

    fn drop_rdma(&mut self, index: usize, cause: &str, hub: &mut Hub) {
        let (progress, path) = (self.bytes_moved(index), &mut self.paths[index]);
        if let Stage::Up(since, before) = path.attempt.stage {
            if progress != before && hub.now >= since + HEALTHY_AFTER {
                (path.backoff, path.first_cause) = (RETRY, None);
            }
            hub.peers.get_mut(self.peer).into_iter().for_each(|peer| peer.note_failed_queue_pair());
            meters::PATH_FAILURES.add(self.life.fate.is_none().into());
        } else if let Some(port) = path
            .port()
            .filter(|_| !matches!(path.attempt.stage, Stage::Resting(_) | Stage::AwaitingPorts))
        {
            path.strike(port);
        }
        self.close_rdma(index, false, hub);
        if self.paths[index].expected {
            self.note_path(index, format_args!("failed: {cause}"), hub);
        }
        let Some(upgrade) = self.upgrade.as_mut().filter(|_| self.life.fate.is_none()) else {
            return;
        };
        let path = &mut self.paths[index];
        // One line for each outage, however long it lasts.
        if path.first_cause.is_none() {
            let (peer, port) =
                (self.tie.peer_addr, path.site.map(|site| hub.ports.name(site.port)));
            match (path.expected, upgrade.proven) {
                (false, _) => {
                    tracing::debug!(?peer, port, cause, "a further rail is not available")
                }
                (true, 0) => tracing::warn!(?peer, port, cause, "RDMA is not available"),
                (true, _) => tracing::warn!(?peer, port, cause, "a rail is not available"),
            }
            path.first_cause = Some(cause.into());
        }
        hub.ports_in_doubt |= path.expected;
        if let Some((port, peer)) =
            path.port().filter(|_| !path.expected).zip(hub.peers.get_mut(self.peer))
        {
            let (backoff, until) = peer.unreachable_ports.entry(port).or_insert((SEEK, hub.now));
            *until = hub.now + backoff.fail(&mut hub.random);
        }
        let mut wait = path.backoff.fail(&mut hub.random);
        if !self.tcp_allowed && upgrade.proven == 0 {
            let patience = hub.config.tuning.peer_timeout;
            upgrade.gives_up_at.get_or_insert(hub.now + patience);
            wait = wait.min(patience / 8);
            // Each path gets its chance within that time.
            self.paths.iter_mut().for_each(|path| path.hasten(hub.now + patience / 8));
        }
        self.paths[index].attempt.stage = Stage::Resting(hub.now + wait);
        let wanted = self.wanted_route();
        let stranded = match self.route {
            Route::Fast => index == 0,
            Route::Striped => wanted == Route::Socket && !self.has_fast_lane(),
            Route::Socket => false,
        };
        if stranded {
            self.rewind();
            self.route = wanted;
        }
        self.plan_staffing(hub);
        self.upgrade_due().into_iter().for_each(|time| self.schedule(time, hub));
        self.note_transport(hub);
        self.plan_review(hub);
        self.mark_dirty(hub);
    }
}
