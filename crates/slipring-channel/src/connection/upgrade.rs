//! Getting a queue pair: the first one, and another after each failure.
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

use slipring_link::Prepared;

use super::{Connection, Route};
use crate::host::Mail;
use crate::hub::Hub;
use crate::lane::{Ending, Making, RETRY, RdmaLane, Seat, TOO_SLOW};
use crate::protocol::Backoff;
use crate::protocol::frame::Frame;
use crate::{Error, Result};

/// A lane has really worked if it has carried data and lasted this long.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);

/// What the peer's offer held: a token, and its address.
type Offer = ([u8; 16], Vec<u8>);

#[derive(Debug)]
enum Stage {
    /// The client tries again at this time.
    Resting(Option<Instant>),
    AwaitingRail,
    /// Another thread has the queue pair.
    Away(Seat),
    /// The client waits for the server's offer.
    Offered(Seat, Box<Prepared>),
    Proving,
    /// Since then, when the streams had come this far.
    Up(Instant, u64),
}

#[derive(Debug)]
pub(super) struct Upgrade {
    generation: u32,
    stage: Stage,
    /// For the attempt under way.
    deadline: Instant,
    /// What the peer must show.
    token: [u8; 16],
    offer: Option<Offer>,
    peer_ready: bool,
    /// Another thread has a job for it, perhaps of an older generation. It never has two.
    job_out: bool,
    backoff: Backoff,
    /// Why it first failed, since it last really worked.
    pub(super) first_cause: Option<String>,
    /// When a channel that may not use TCP gives up.
    gives_up_at: Option<Instant>,
}

impl Upgrade {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            generation: 0,
            stage: Stage::Resting(None),
            deadline: now,
            token: [0; 16],
            offer: None,
            peer_ready: false,
            job_out: false,
            backoff: RETRY,
            first_cause: None,
            gives_up_at: None,
        }
    }

    fn is_trying(&self) -> bool {
        !matches!(self.stage, Stage::Resting(_) | Stage::Up(..))
    }
}

impl Connection {
    /// Goes on now that there is a socket.
    pub(super) fn continue_upgrade(&mut self, resumed: bool, hub: &mut Hub) {
        let Some(upgrade) =
            self.upgrade.as_ref().filter(|upgrade| matches!(upgrade.stage, Stage::Resting(_)))
        else {
            return;
        };
        if resumed {
            let (generation, reason) =
                (upgrade.generation, upgrade.first_cause.clone().unwrap_or_default());
            self.say(Frame::Down { generation, reason: reason.as_bytes() }, hub);
            self.upgrade_due().into_iter().for_each(|time| self.schedule(time, hub));
        } else if self.tie.is_client {
            self.begin_attempt(1, None, hub);
        }
    }

    /// Gives up an attempt whose frames may have been lost with the socket.
    pub(super) fn interrupt_upgrade(&mut self, hub: &mut Hub) {
        if self.upgrade.as_ref().is_some_and(|upgrade| upgrade.is_trying()) {
            self.lose_rdma("the socket broke while the queue pair was being connected", hub);
        }
    }

    fn begin_attempt(&mut self, generation: u32, offer: Option<Offer>, hub: &mut Hub) {
        let Some(upgrade) = &mut self.upgrade else { return };
        // Half the time, so that a first attempt leaves enough to settle for TCP.
        let deadline = hub.now + hub.config.options.time_limit() / 2;
        (upgrade.generation, upgrade.offer, upgrade.peer_ready) = (generation, offer, false);
        (upgrade.stage, upgrade.deadline) = (Stage::AwaitingRail, deadline);
        match slipring_link::random() {
            Ok(token) => upgrade.token = token,
            Err(error) => return self.lose_rdma(&error.to_string(), hub),
        }
        self.schedule(deadline, hub);
        self.handle_rail(None, hub);
    }

    /// Has a queue pair made, if there is a rail. `failure` is why one could not be opened for an address.
    pub(crate) fn handle_rail(&mut self, failure: Option<(std::net::IpAddr, &str)>, hub: &mut Hub) {
        let (Some(upgrade), Some(local_ip)) =
            (&mut self.upgrade, self.tie.local_addr.map(|local| local.ip()))
        else {
            return;
        };
        if !matches!(upgrade.stage, Stage::AwaitingRail) || upgrade.job_out {
            return;
        } else if let Some((_, why)) = failure.filter(|failure| failure.0 == local_ip) {
            return self.lose_rdma(why, hub);
        }
        let Some(seat) = hub.seat(self.id, local_ip) else { return };
        let (maker, depths) = (hub.rails[seat.rail].maker.clone(), hub.rails[seat.rail].depths());
        let answering = upgrade.offer.clone().map(|offer| offer.1);
        let making =
            Making::Prepare { maker, depths, answering, refresh: upgrade.first_cause.is_some() };
        self.send_away(seat, making, hub);
    }

    fn send_away(&mut self, seat: Seat, making: Making, hub: &Hub) {
        let Some(upgrade) = &mut self.upgrade else { return };
        let (channel, generation) = (self.id, upgrade.generation);
        (upgrade.stage, upgrade.job_out) = (Stage::Away(seat), true);
        making.start(upgrade.deadline, hub, move |result| {
            Mail::Prepared(channel, generation, result)
        });
    }

    /// Takes a queue pair back from another thread.
    pub(crate) fn handle_prepared(
        &mut self,
        generation: u32,
        result: slipring_fabric::Result<Box<Prepared>>,
        hub: &mut Hub,
    ) {
        let Some(upgrade) = &mut self.upgrade else { return };
        upgrade.job_out = false;
        let (Stage::Away(seat), true) = (&upgrade.stage, upgrade.generation == generation) else {
            return self.handle_rail(None, hub);
        };
        let (seat, token) = (seat.clone(), upgrade.token);
        let prepared = match result {
            Ok(_) if hub.rails[seat.rail].failed => {
                return self.lose_rdma("the local device failed", hub);
            }
            Ok(prepared) => prepared,
            Err(error) => return self.lose_rdma(&error.to_string(), hub),
        };
        if !prepared.is_connected() {
            let ours = prepared.offer().to_vec();
            match upgrade.offer.clone() {
                Some((_, theirs)) => self.send_away(seat, Making::Join(prepared, theirs), hub),
                None => upgrade.stage = Stage::Offered(seat, prepared),
            }
            return self.say(Frame::Offer { generation, token, offer: &ours }, hub);
        }

        let proofs = [upgrade.offer.take().unwrap_or_default().0, token];
        let rail = &mut hub.rails[seat.rail];
        match RdmaLane::new(self.id, seat, rail, *prepared, proofs) {
            Ok(lane) => self.rdma = Some(Box::new(lane)),
            Err(error) => return self.lose_rdma(&error.to_string(), hub),
        }
        upgrade.stage = Stage::Proving;
        if !self.tie.is_client {
            self.say(Frame::Ready { generation }, hub);
        } else if upgrade.peer_ready {
            self.handle_ready(generation);
            self.mark_dirty(hub);
        }
    }

    pub(super) fn handle_offer(
        &mut self,
        generation: u32,
        token: [u8; 16],
        offer: &[u8],
        hub: &mut Hub,
    ) -> Result<()> {
        let upgrade = self
            .upgrade
            .as_mut()
            .ok_or(Error::Protocol("it offered a queue pair that was ruled out"))?;
        if !self.tie.is_client && generation > upgrade.generation {
            if !matches!(upgrade.stage, Stage::Resting(_)) {
                self.drop_rdma("the peer has replaced its queue pair", hub);
            }
            self.begin_attempt(generation, Some((token, offer.to_vec())), hub);
        } else if generation == upgrade.generation
            && matches!(upgrade.stage, Stage::Offered(..))
            && let Stage::Offered(seat, prepared) =
                std::mem::replace(&mut upgrade.stage, Stage::Proving)
        {
            upgrade.offer = Some((token, Vec::new()));
            self.send_away(seat, Making::Join(prepared, offer.to_vec()), hub);
        }
        Ok(())
    }

    pub(super) fn handle_ready(&mut self, generation: u32) {
        if let Some(upgrade) =
            self.upgrade.as_mut().filter(|upgrade| upgrade.generation == generation)
        {
            upgrade.peer_ready = true;
            self.rdma.iter_mut().for_each(|lane| lane.start());
        }
    }

    pub(super) fn handle_down(&mut self, generation: u32, reason: &str, hub: &mut Hub) {
        let Some(upgrade) = &self.upgrade else { return };
        let current =
            generation == upgrade.generation && !matches!(upgrade.stage, Stage::Resting(_));
        // The client's first attempt can fail before it has made an offer.
        if current || generation > upgrade.generation && !self.tie.is_client {
            self.drop_rdma(&format!("at the peer, {reason}"), hub);
            self.settle_without_rdma(hub);
        }
    }

    fn bytes_moved(&self) -> u64 {
        self.inbox.landed() + self.outbox.acks().landed.get()
    }

    /// Starts to use a lane that has just been proven.
    pub(super) fn prove_rdma(&mut self, hub: &mut Hub) {
        let progress = self.bytes_moved();
        if let Some(upgrade) = &mut self.upgrade {
            (upgrade.stage, upgrade.gives_up_at) = (Stage::Up(hub.now, progress), None);
            self.announce(hub);
            self.note_transport(hub);
            self.stir(hub);
        }
    }

    /// Gives up the queue pair, or the attempt at one, and tells the peer.
    pub(crate) fn lose_rdma(&mut self, cause: &str, hub: &mut Hub) {
        self.drop_rdma(cause, hub);
        if let Some(generation) = self.upgrade.as_ref().map(|upgrade| upgrade.generation) {
            self.say(Frame::Down { generation, reason: cause.as_bytes() }, hub);
            self.settle_without_rdma(hub);
        }
    }

    pub(super) fn close_rdma(&mut self, clean: bool, hub: &mut Hub) {
        if let Some(lane) = self.rdma.take() {
            let rail = &mut hub.rails[lane.seat.rail];
            let quiet = clean && (!self.life.leaving || self.life.peer_finished);
            lane.close(rail, &mut hub.throttle, Ending { clean, quiet });
            self.inbox.rewind();
        }
    }

    fn drop_rdma(&mut self, cause: &str, hub: &mut Hub) {
        self.close_rdma(false, hub);
        let progress = self.bytes_moved();
        let Some(upgrade) = &mut self.upgrade else { return };
        if let Stage::Up(since, before) = upgrade.stage {
            if progress > before && hub.now >= since + HEALTHY_AFTER {
                (upgrade.backoff, upgrade.first_cause) = (RETRY, None);
            }
            hub.peers.get_mut(self.peer).into_iter().for_each(|peer| peer.suspect = true);
        }
        // One line for each outage, however long it lasts.
        if upgrade.first_cause.is_none() {
            tracing::warn!(peer = ?self.tie.peer_addr, cause, "RDMA is not available");
            upgrade.first_cause = Some(cause.into());
        }
        let mut wait = upgrade.backoff.fail(&mut hub.random);
        if !self.tcp_allowed {
            let patience = hub.config.tuning.peer_timeout;
            upgrade.gives_up_at.get_or_insert(hub.now + patience);
            wait = wait.min(patience / 8);
        }
        upgrade.stage = Stage::Resting(self.tie.is_client.then(|| hub.now + wait));
        if self.route == Route::Fast {
            self.outbox.rewind();
            self.route = self.wanted_route();
        }
        self.upgrade_due().into_iter().for_each(|time| self.schedule(time, hub));
        self.note_transport(hub);
        self.plan_review(hub);
        self.mark_dirty(hub);
    }

    /// Lets a new channel start on TCP, if it may. If not it fails, but a companion is as patient as its principal.
    fn settle_without_rdma(&mut self, hub: &mut Hub) {
        if self.tcp_allowed {
            self.announce(hub)
        } else if !self.life.announced && !self.is_companion() {
            self.give_up_rdma(hub)
        }
    }

    fn give_up_rdma(&mut self, hub: &mut Hub) {
        let cause = self.upgrade.as_ref().and_then(|upgrade| upgrade.first_cause.as_deref());
        self.fail(Error::Transport(format!("verbs: {}", cause.unwrap_or_default())), hub);
    }

    pub(super) fn upgrade_due(&self) -> Option<Instant> {
        let upgrade = self.upgrade.as_ref()?;
        let next = match upgrade.stage {
            Stage::Resting(time) => time.filter(|_| self.resume.is_none()),
            Stage::Up(..) => None,
            _ => Some(upgrade.deadline),
        };
        next.into_iter().chain(upgrade.gives_up_at).min()
    }

    pub(super) fn handle_upgrade_time(&mut self, hub: &mut Hub) {
        let Some(upgrade) = self
            .upgrade
            .as_ref()
            .filter(|_| self.upgrade_due().is_some_and(|time| time <= hub.now))
        else {
            return;
        };
        if upgrade.gives_up_at.is_some_and(|time| time <= hub.now) {
            self.give_up_rdma(hub);
        } else if upgrade.is_trying() {
            self.lose_rdma(TOO_SLOW, hub);
        } else {
            self.begin_attempt(upgrade.generation + 1, None, hub);
        }
    }
}
