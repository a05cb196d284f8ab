//! A channel's places for queue pairs, and the client's choice of which to fill.
//!
//! The first path is tried alone, so that connecting takes no longer with many rails. From then on the client keeps
//! as many ports in use as its settings allow, and tries again those that fail, ever more slowly.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use super::attempt::{Attempt, Stage};
use super::{Connection, Route};
use crate::hub::Hub;
use crate::lane::RailEnd;
use crate::lane::{RETRY, RailId, RdmaLane};
use crate::memory::Scheduler;
use crate::remote::CompanionPath;
use crate::{Error, PathStatus};
use slipring_proto::Backoff;
use slipring_proto::wire::frame::MAX_PATHS;

/// Between attempts on a further port that has never worked, since it may well have no partner.
pub(super) const SEEK: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));

/// How long other channels leave such a port to the one that is trying it.
const SEEK_TURN: Duration = Duration::from_secs(3);

/// A place for one queue pair. Both ends know it by its index.
#[derive(Debug)]
pub(super) struct Path {
    /// A client's stays on one port. A server chooses anew for each offer.
    pub(super) site: Option<RailEnd>,
    /// The port where it last worked, and how much its failures since then speak against each.
    home: Option<usize>,
    pub(super) strikes: BTreeMap<usize, u32>,
    pub(super) attempt: Attempt,
    pub(super) lane: Option<Box<RdmaLane>>,
    pub(super) backoff: Backoff,
    /// Why it first failed, since it last really worked.
    pub(super) first_cause: Option<String>,
    /// It is the first, or has worked, so its loss is worth a warning.
    pub(super) expected: bool,
    /// The stripes that it has delivered, in bytes, from us and to us.
    pub(super) sent_bytes: u64,
    pub(super) received_bytes: u64,
}

impl Path {
    pub(super) fn new(site: Option<RailEnd>, expected: bool, now: Instant) -> Self {
        let (attempt, backoff) = (Attempt::new(now), RETRY);
        let (home, strikes, lane, first_cause, sent_bytes, received_bytes) = Default::default();
        Self {
            site,
            home,
            strikes,
            attempt,
            lane,
            backoff,
            first_cause,
            expected,
            sent_bytes,
            received_bytes,
        }
    }

    pub(super) fn port(&self) -> Option<usize> {
        self.site.map(|site| site.port)
    }

    /// Counts a failed attempt. The port where it has worked then gets most of the next ones.
    pub(super) fn strike(&mut self, port: usize) {
        let strikes = self.strikes.entry(port).or_default();
        *strikes = strikes.saturating_add(if self.home == Some(port) { 1 } else { 8 });
    }

    #[inline]
    pub(super) fn proven(&self) -> Option<&RdmaLane> {
        self.lane.as_deref().filter(|_| matches!(self.attempt.stage, Stage::Up(..)))
    }

    /// Ends its rest by `time`.
    pub(super) fn hasten(&mut self, time: Instant) {
        if let Stage::Resting(until) = &mut self.attempt.stage {
            *until = time.min(*until);
        }
    }

    /// When it may next be tried, unless it is in use.
    pub(super) fn rests_until(&self) -> Option<Instant> {
        if let Stage::Resting(time) = self.attempt.stage { Some(time) } else { None }
    }
}

/// What a channel that may use RDMA knows beyond its paths.
#[derive(Debug, Default)]
pub(super) struct Upgrade {
    /// Until then, a new channel tries further ports before it settles for TCP.
    pub(super) hopes_until: Option<Instant>,
    /// When the client next looks for paths to fill.
    staff_at: Option<Instant>,
    /// When a channel that may not use TCP gives up.
    pub(super) gives_up_at: Option<Instant>,
    /// The end of a round of watching its lanes.
    pub(super) watch_at: Option<Instant>,
    /// How many paths have a lane, and how many of those are proven.
    pub(super) lanes: usize,
    pub(super) proven: usize,
    /// The lane that transmits first next time, so that none starves of the cap.
    pub(super) first_in_turn: usize,
}

impl Connection {
    pub(super) fn local_ip(&self) -> IpAddr {
        self.tie.local_addr.map_or(Ipv4Addr::UNSPECIFIED.into(), |address| address.ip())
    }

    pub(super) fn lanes(&self) -> impl Iterator<Item = &RdmaLane> {
        self.paths.iter().filter_map(|path| path.lane.as_deref())
    }

    pub(super) fn lanes_mut(&mut self) -> impl Iterator<Item = &mut RdmaLane> {
        self.paths.iter_mut().filter_map(|path| path.lane.as_deref_mut())
    }

    fn is_stalled(&self, index: usize) -> bool {
        self.scheduler
            .as_ref()
            .and_then(|scheduler| scheduler.queue(index))
            .is_some_and(|queue| queue.stalled)
    }

    pub(crate) fn besides(&self) -> impl Iterator<Item = CompanionPath> {
        self.paths.iter().enumerate().map(|(index, path)| {
            let sound = path.proven().is_some_and(|lane| !lane.doubted) && !self.is_stalled(index);
            CompanionPath { site: path.site, sound }
        })
    }

    pub(crate) fn is_striped(&self) -> bool {
        self.scheduler.is_some()
    }

    /// Counts no path as sound until it has answered again.
    pub(crate) fn doubt(&mut self, hub: &mut Hub) {
        self.lanes_mut().for_each(|lane| lane.doubted = true);
        self.probe(hub);
    }

    pub(super) fn note_path(&mut self, index: usize, what: std::fmt::Arguments<'_>, hub: &Hub) {
        let port = self.paths[index].port().map_or("no port", |port| hub.ports.name(port));
        self.note(format!("path {index} on {port} {what}"), hub);
    }

    pub(super) fn paths_down(&self) -> usize {
        let is_down = |(index, path): &(usize, &Path)| {
            path.expected && path.proven().is_none() && path.first_cause.is_some()
                || self.is_stalled(*index)
        };
        self.paths.iter().enumerate().filter(is_down).count()
    }

    /// Why RDMA first failed.
    pub(super) fn first_cause(&self) -> Option<&str> {
        self.paths.iter().find_map(|path| path.first_cause.as_deref())
    }

    pub(super) fn path_statuses(&self, hub: &Hub) -> Vec<PathStatus> {
        let statuses = self.paths.iter().enumerate().map(|(index, path)| {
            let queue = self.scheduler.as_ref().and_then(|scheduler| scheduler.queue(index));
            let trouble = match path.proven() {
                Some(_) => self.is_stalled(index).then(|| "it does not answer".into()),
                None => {
                    Some(path.first_cause.clone().unwrap_or_else(|| "it is not connected".into()))
                }
            };
            PathStatus {
                port: path.site.map_or("", |site| hub.ports.name(site.port)).into(),
                trouble,
                sent_bytes: path.sent_bytes,
                received_bytes: path.received_bytes,
                bytes_per_sec: queue.map_or(0.0, |queue| queue.estimator.bytes_per_second()),
            }
        });
        statuses.collect()
    }

    /// Has a client look for paths to fill.
    pub(crate) fn plan_staffing(&mut self, hub: &mut Hub) {
        if let Some(upgrade) =
            self.upgrade.as_mut().filter(|_| self.tie.is_client && self.life.fate.is_none())
        {
            upgrade.staff_at = Some(hub.now);
            self.schedule(hub.now, hub);
        }
    }

    fn on_port(&self, port: usize) -> impl Iterator<Item = &Path> {
        self.paths.iter().filter(move |path| path.port() == Some(port))
    }

    /// Starts the attempts that are due. Returns when the next one is.
    fn staff(&mut self, hub: &mut Hub) -> Option<Instant> {
        let (now, spread, first) = (hub.now, hub.ports.spread, self.paths.first()?);
        if first.attempt.is_trying() && !first.attempt.has_ended_once() {
            return None;
        } else if first.site.is_none() {
            let due = first.rests_until()?;
            (due <= now).then(|| self.begin_attempt(0, hub));
            return Some(due).filter(|&due| due > now);
        }
        let in_use =
            |this: &Self, port| this.on_port(port).any(|path| path.rests_until().is_none());
        let due = |this: &Self, port, hub: &Hub| {
            let optional = this.has_fast_lane() && this.on_port(port).all(|path| !path.expected);
            let unreachable = hub
                .peers
                .get(this.peer)
                .and_then(|peer| peer.unreachable_ports.get(&port))
                .filter(|_| optional);
            this.on_port(port)
                .filter_map(Path::rests_until)
                .min()
                .max(unreachable.map(|unreachable| unreachable.1))
        };
        let mut sites = hub.ports.ranked(self.local_ip());
        sites.retain(|site| {
            self.paths.len() < MAX_PATHS || self.on_port(site.port).next().is_some()
        });
        sites.sort_by_key(|site| {
            (
                !in_use(self, site.port),
                self.on_port(site.port).map(|path| path.backoff.failures).min(),
            )
        });
        let mut room = spread.rails;
        for &site in &sites {
            if !in_use(self, site.port) && (room == 0 || due(self, site.port, hub) > Some(now)) {
                continue;
            }
            // One channel tries an unreachable port for all.
            let unreachable = hub
                .peers
                .get_mut(self.peer)
                .and_then(|peer| peer.unreachable_ports.get_mut(&site.port));
            unreachable.into_iter().for_each(|(_, until)| *until = (now + SEEK_TURN).max(*until));
            room = room.saturating_sub(1);
            while self.on_port(site.port).count() < spread.queue_pairs
                && self.paths.len() < MAX_PATHS
            {
                self.paths.push(Path::new(Some(site), spread.named, now));
            }
            for index in 0..self.paths.len() {
                let path = &mut self.paths[index];
                let rested = path.rests_until().is_some_and(|time| time <= now);
                if rested && path.port() == Some(site.port) {
                    path.site = Some(site);
                    self.begin_attempt(index, hub);
                }
            }
        }
        let wanted = sites.iter().filter(|site| room > 0 || in_use(self, site.port));
        wanted.filter_map(|site| due(self, site.port, hub).filter(|&time| time > now)).min()
    }

    /// Starts to use a lane that has just been proven.
    pub(super) fn prove_rdma(&mut self, index: usize, hub: &mut Hub) {
        let progress = self.bytes_moved(index);
        let (Some(upgrade), path) = (&mut self.upgrade, &mut self.paths[index]) else { return };
        (upgrade.proven, upgrade.gives_up_at) = (upgrade.proven + 1, None);
        path.attempt.stage = Stage::Up(hub.now, progress);
        (path.home, path.strikes) = (path.port(), BTreeMap::new());
        hub.peers
            .get_mut(self.peer)
            .zip(path.port())
            .into_iter()
            .for_each(|(peer, port)| _ = peer.unreachable_ports.remove(&port));
        if !std::mem::replace(&mut path.expected, true) {
            (path.backoff, path.first_cause) = (RETRY, None);
        }
        if index > 0 && self.scheduler.is_none() {
            let scheduler = self.scheduler.insert(Box::new(Scheduler::default()));
            if self.paths[0].proven().is_some() {
                scheduler.add_lane(0);
            } else if self.route == Route::Fast {
                self.route = self.wanted_route();
            }
        }
        self.scheduler.iter_mut().for_each(|scheduler| scheduler.add_lane(index));
        self.note_path(index, format_args!("works"), hub);
        self.announce(hub);
        self.note_transport(hub);
        self.plan_staffing(hub);
        self.stir(hub);
    }

    /// A count that grows while a path carries data.
    pub(super) fn bytes_moved(&self, index: usize) -> u64 {
        let path = &self.paths[index];
        let plain = index == 0
            && (self.scheduler.is_none()
                || self.reassembler.is_none() && self.route == Route::Fast);
        let streams = self.inbox.landed() + self.outbox.acks().landed.get();
        path.sent_bytes + path.received_bytes + if plain { streams } else { 0 }
    }

    /// Gives up the lanes on a rail that has failed.
    pub(crate) fn lose_rail(&mut self, rail: RailId, cause: &str, hub: &mut Hub) {
        for index in 0..self.paths.len() {
            if self.paths[index].lane.as_ref().is_some_and(|lane| lane.permit.rail == rail) {
                self.lose_rdma(index, cause, hub);
            }
        }
    }

    /// Lets a new channel that has no hope of a lane start on TCP, if it may. If not the client fails it, but a
    /// companion is as patient as its principal.
    pub(super) fn settle_without_rdma(&mut self, hub: &mut Hub) {
        let untried = || {
            hub.ports.ranked(self.local_ip()).iter().any(|s| self.on_port(s.port).next().is_none())
        };
        let fresh = |path: &Path| path.first_cause.is_none();
        let in_time =
            self.upgrade.as_ref().is_some_and(|upgrade| upgrade.hopes_until > Some(hub.now));
        if self.life.announced
            || self.life.fate.is_some()
            || in_time && (self.paths.iter().any(fresh) || untried())
        {
            return;
        }
        if self.tcp_allowed {
            self.announce(hub)
        } else if self.tie.is_client && !self.is_companion() {
            self.give_up_rdma(hub)
        }
    }

    /// Drops the attempts of a channel that has ended. Its lanes stay until the peer has said goodbye.
    pub(super) fn stop_upgrading(&mut self, hub: &Hub) {
        let unmade = self.paths.iter_mut().filter(|path| path.lane.is_none());
        unmade.for_each(|path| path.attempt.stage = Stage::Resting(hub.now));
    }

    fn give_up_rdma(&mut self, hub: &mut Hub) {
        self.fail(
            Error::Transport(format!("verbs: {}", self.first_cause().unwrap_or_default())),
            hub,
        );
    }

    pub(super) fn upgrade_due(&self) -> Option<Instant> {
        let upgrade = self.upgrade.as_ref().filter(|_| self.life.fate.is_none())?;
        let hopes_until = upgrade.hopes_until.filter(|_| !self.life.announced);
        let times = [
            upgrade.staff_at.filter(|_| self.resume.is_none()),
            upgrade.gives_up_at,
            upgrade.watch_at,
            hopes_until,
        ];
        self.paths.iter().map(|path| path.attempt.due()).chain(times).flatten().min()
    }

    pub(super) fn handle_upgrade_time(&mut self, hub: &mut Hub) {
        let now = hub.now;
        let is_due = |time: &mut Instant| *time <= now;
        self.expire_attempts(hub);
        let Some(upgrade) = &mut self.upgrade else { return };
        let staffs = self.resume.is_none() && upgrade.staff_at.take_if(is_due).is_some();
        let [gives_up, settles, watches] =
            [&mut upgrade.gives_up_at, &mut upgrade.hopes_until, &mut upgrade.watch_at]
                .map(|time| time.take_if(is_due).is_some());
        if gives_up {
            return self.give_up_rdma(hub);
        } else if settles {
            self.settle_without_rdma(hub);
        }
        if watches {
            self.watch_lanes(hub);
        }
        if staffs && self.life.fate.is_none() {
            let next = self.staff(hub);
            self.upgrade
                .iter_mut()
                .for_each(|upgrade| upgrade.staff_at = upgrade.staff_at.or(next));
        }
    }
}
