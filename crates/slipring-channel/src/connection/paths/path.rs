//! One place for a queue pair, and the steps that get one: the first, and another after each failure.
//!
//! ```text
//! client                          server
//! Offer ───────── socket ───────>
//!       <──────── socket ──────── Offer, and once it has posted receives, Ready
//! Proof ─────── queue pair ─────>
//!       <────── queue pair ────── Proof
//! ```
//!
//! Either end can stop at any point with `Down`. The client then tries again later. Whatever can block runs on another
//! thread, and its result is dropped if its generation has passed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use slipring_fabric::Capabilities;
use slipring_link::QueueMaker;
use slipring_proto::Backoff;
use slipring_proto::wire::frame::{Frame, Hints, PairId};

use super::scope::Scope;
use crate::host::{Mail, Urgency};
use crate::lane::{LanePermit, NewQueuePair, PortRequest, RETRY, RailEnd, RdmaLane, SetupStep};
use crate::memory::Need;

/// A lane has really worked if it has carried data and lasted this long.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);

/// A step of an attempt fails with the reason for giving that up.
pub(super) type Step<T = ()> = Result<T, String>;

/// What the peer's offer held.
#[derive(Debug, Default)]
pub(super) struct Offer {
    pub(super) token: [u8; 16],
    pub(super) hints: Hints,
    pub(super) address: Vec<u8>,
}

#[derive(Debug)]
enum Stage {
    /// The client may try again from this time.
    Resting(Instant),
    /// The host's ports are not yet known.
    AwaitingPorts,
    /// The adapter is being opened, or the rail made.
    AwaitingRail,
    /// Another thread has the queue pair.
    InSetup(LanePermit),
    /// The client waits for the server's offer.
    Offered(LanePermit, NewQueuePair),
    /// The queue pair is connected, and its buffers are being registered.
    AwaitingMemory(LanePermit, NewQueuePair),
    Proving,
    Up {
        since: Instant,
        bytes_moved_then: u64,
    },
}

/// How much a connection needs the memory of another lane.
fn need(scope: &Scope<'_>) -> Need {
    if scope.has_fast_lane() { Need::Spare } else { Need::Essential }
}

/// Both ends know a path by its index.
#[derive(Debug)]
pub(super) struct Path {
    id: PairId,
    stage: Stage,
    /// When the attempt that is under way is given up.
    deadline: Instant,
    /// A client's stays on one port. A server chooses anew for each offer.
    end: Option<RailEnd>,
    /// What the peer's first packet must show.
    token: [u8; 16],
    offer: Option<Offer>,
    peer_is_ready: bool,
    /// Another thread has a job for it, perhaps of an older generation. It never has two.
    has_job: bool,
    /// The port where it last worked, and how much its failures since then speak against each.
    last_good_port: Option<usize>,
    penalties: BTreeMap<usize, u32>,
    backoff: Backoff,
    /// Why it first failed, since it last really worked.
    first_cause: Option<String>,
    /// It is the first, or has worked, so its loss is worth a warning.
    is_expected: bool,
    pub(super) lane: Option<Box<RdmaLane>>,
    /// Those of its latest lane's adapter.
    capabilities: Option<Capabilities>,
    /// The stripes that it has delivered, in bytes, from us and to us.
    pub(super) sent_bytes: u64,
    pub(super) received_bytes: u64,
}

impl Path {
    pub(super) fn new(index: usize, end: Option<RailEnd>, is_expected: bool, now: Instant) -> Self {
        Self {
            id: PairId { path: index, generation: 0 },
            stage: Stage::Resting(now),
            deadline: now,
            end,
            token: [0; 16],
            offer: None,
            peer_is_ready: false,
            has_job: false,
            last_good_port: None,
            penalties: BTreeMap::new(),
            backoff: RETRY,
            first_cause: None,
            is_expected,
            lane: None,
            capabilities: None,
            sent_bytes: 0,
            received_bytes: 0,
        }
    }

    pub(super) fn id(&self) -> PairId {
        self.id
    }

    pub(super) fn end(&self) -> Option<RailEnd> {
        self.end
    }

    pub(super) fn port(&self) -> Option<usize> {
        self.end.map(|end| end.port)
    }

    /// Its port, if an attempt or a lane is there now.
    pub(super) fn port_in_use(&self) -> Option<usize> {
        self.port().filter(|_| !matches!(self.stage, Stage::Resting(_) | Stage::AwaitingPorts))
    }

    pub(super) fn is_expected(&self) -> bool {
        self.is_expected
    }

    pub(super) fn first_cause(&self) -> Option<&str> {
        self.first_cause.as_deref()
    }

    pub(super) fn failures(&self) -> u32 {
        self.backoff.failures
    }

    /// Its lane, if that has proved itself.
    #[inline]
    pub(super) fn working_lane(&self) -> Option<&RdmaLane> {
        self.lane.as_deref().filter(|_| matches!(self.stage, Stage::Up { .. }))
    }

    /// Whether all data that its lane has taken lies in the peer's memory.
    pub(super) fn has_delivered(&self) -> bool {
        self.lane
            .as_ref()
            .zip(self.capabilities.as_ref())
            .is_none_or(|(lane, adapter)| lane.has_delivered(adapter))
    }

    /// When the attempt is given up, if one is under way.
    pub(super) fn deadline(&self) -> Option<Instant> {
        (!matches!(self.stage, Stage::Resting(_) | Stage::Up { .. })).then_some(self.deadline)
    }

    /// When it may next be tried, unless it is in use.
    pub(super) fn rests_until(&self) -> Option<Instant> {
        if let Stage::Resting(time) = self.stage { Some(time) } else { None }
    }

    /// Ends its attempt, if it has one, and has it tried again from `time`.
    pub(super) fn rest_until(&mut self, time: Instant) {
        self.stage = Stage::Resting(time);
    }

    /// What it waits for: with `None` the host's ports, and otherwise an adapter at that end.
    pub(super) fn awaited(&self) -> Option<Option<RailEnd>> {
        match self.stage {
            Stage::AwaitingPorts => Some(None),
            Stage::AwaitingRail => Some(self.end),
            _ => None,
        }
    }

    /// Starts a client's next attempt, at `end` if that is given.
    pub(super) fn begin_next(&mut self, end: Option<RailEnd>, scope: &Scope<'_>) -> Step {
        self.end = end.or(self.end);
        self.begin(self.id.generation + 1, None, scope)
    }

    pub(super) fn begin(
        &mut self,
        generation: u32,
        offer: Option<Offer>,
        scope: &Scope<'_>,
    ) -> Step {
        (self.id.generation, self.offer, self.peer_is_ready) = (generation, offer, false);
        (self.stage, self.deadline) =
            (Stage::AwaitingPorts, scope.now() + scope.resources.config.setup_timeout());
        self.token = slipring_link::random().map_err(|error| error.to_string())?;
        Ok(())
    }

    /// Has a queue pair made, once there is a port and a rail for it. The channel's other paths are on `other_ports`.
    pub(super) fn seek_rail(&mut self, other_ports: Vec<usize>, scope: &mut Scope<'_>) -> Step {
        if matches!(self.stage, Stage::AwaitingPorts) {
            if scope.resources.rdma.ports.is_empty() {
                if let Some(cause) = scope.resources.rdma.recent_survey_failure(scope.now()) {
                    return Err(cause.into());
                }
                scope.resources.survey(Some(scope.identity.channel));
                return Ok(());
            }
            (self.end, self.stage) = (self.choose_end(other_ports, scope)?, Stage::AwaitingRail);
        }
        let Some(end) =
            self.end.filter(|_| matches!(self.stage, Stage::AwaitingRail) && !self.has_job)
        else {
            return Ok(());
        };
        if let Some(permit) = scope
            .resources
            .permit(scope.identity.channel, end)
            .map_err(|error| error.to_string())?
        {
            let need = need(scope);
            let rail = &mut scope.resources.rdma.rails.rail(permit.rail);
            // This has its buffers registered while the queue pair is made.
            RdmaLane::buffers(scope.identity.channel, need, rail)
                .map_err(|error| error.to_string())?;
            let step = SetupStep::Prepare {
                maker: rail.maker(),
                depths: permit.depths,
                answering: self.offer.as_ref().map(|offer| offer.address.clone()),
                refresh: self.first_cause.is_some(),
            };
            self.start_setup(permit, step, scope);
        }
        Ok(())
    }

    fn choose_end(&self, other_ports: Vec<usize>, scope: &Scope<'_>) -> Step<Option<RailEnd>> {
        let (ports, local_ip) = (&scope.resources.rdma.ports, scope.local_ip());
        let Some(offer) = &self.offer else {
            return Ok(self.end.or_else(|| ports.ranked(local_ip).first().copied()));
        };
        let origin = QueueMaker::origin(&offer.address).map_err(|error| error.to_string())?;
        let request = PortRequest {
            origin,
            hints: offer.hints,
            local_ip,
            in_use: other_ports,
            strikes: &self.penalties,
        };
        ports.answer(&request).map(Some)
    }

    fn start_setup(&mut self, permit: LanePermit, step: SetupStep, scope: &Scope<'_>) {
        let urgency = if scope.has_fast_lane() { Urgency::Spare } else { Urgency::Needed };
        let (channel, is_companion, id) =
            (scope.identity.channel, scope.protocol.role().is_companion, self.id);
        (self.stage, self.has_job) = (Stage::InSetup(permit), true);
        scope.resources.start_setup(step, self.deadline, urgency, move |result| Mail::Prepared {
            channel,
            is_companion,
            id,
            result,
        });
    }

    /// Notes that another thread's job has ended. Returns whether that was for the attempt that is under way.
    pub(super) fn end_job(&mut self, id: PairId) -> bool {
        self.has_job = false;
        id == self.id && matches!(self.stage, Stage::InSetup(_))
    }

    /// Takes its queue pair back from another thread. The channel's first path is on `first_port`.
    pub(super) fn handle_prepared(
        &mut self,
        prepared: NewQueuePair,
        first_port: Option<usize>,
        scope: &mut Scope<'_>,
    ) -> Step {
        let Stage::InSetup(permit) = &self.stage else { return Ok(()) };
        let permit = permit.clone();
        if scope.resources.rdma.rails.rail(permit.rail).has_failed() {
            return Err("the local device failed".into());
        } else if prepared.is_connected() {
            self.stage = Stage::AwaitingMemory(permit, prepared);
            return self.open_lane(scope);
        }
        let insists = !scope.has_fast_lane() || self.is_expected || self.port() == first_port;
        let hints = Hints { insists, ordinal: self.port().unwrap_or(0) as u8 };
        scope.protocol.send_frame(Frame::Offer {
            id: self.id,
            hints,
            token: self.token,
            offer: prepared.offer(),
        });
        match self.offer.as_ref().map(|offer| offer.address.clone()) {
            Some(theirs) => self.start_setup(permit, SetupStep::join(prepared, theirs), scope),
            None => self.stage = Stage::Offered(permit, prepared),
        }
        Ok(())
    }

    /// Takes the server's answer to our offer.
    pub(super) fn handle_answer(&mut self, answer: Offer, scope: &Scope<'_>) {
        if matches!(self.stage, Stage::Offered(..))
            && let Stage::Offered(permit, prepared) =
                std::mem::replace(&mut self.stage, Stage::Proving)
        {
            self.start_setup(permit, SetupStep::join(prepared, answer.address.clone()), scope);
            self.offer = Some(answer);
        }
    }

    /// Makes a lane of its connected queue pair, if it has one and the buffers for that. The lane then proves itself.
    pub(super) fn open_lane(&mut self, scope: &mut Scope<'_>) -> Step {
        let Stage::AwaitingMemory(permit, _) = &self.stage else { return Ok(()) };
        let (channel, need) = (scope.identity.channel, need(scope));
        let rail = &mut scope.resources.rdma.rails.rail(permit.rail);
        let Some(buffers) =
            RdmaLane::buffers(channel, need, rail).map_err(|error| error.to_string())?
        else {
            return Ok(());
        };
        let Stage::AwaitingMemory(permit, prepared) =
            std::mem::replace(&mut self.stage, Stage::Proving)
        else {
            unreachable!("that has just been checked")
        };
        let proofs = [self.offer.take().unwrap_or_default().token, self.token];
        let lane = RdmaLane::new(channel, (permit, buffers), rail, prepared, proofs);
        self.lane = Some(Box::new(lane.map_err(|error| error.to_string())?));
        self.capabilities = Some(rail.capabilities().clone());
        if !scope.protocol.role().is_client {
            scope.protocol.send_frame(Frame::Ready(self.id));
        } else if self.peer_is_ready {
            self.handle_ready();
            scope.protocol.request_transmit();
        }
        Ok(())
    }

    /// Notes that the server has posted its receives.
    pub(super) fn handle_ready(&mut self) {
        self.peer_is_ready = true;
        if let Some(lane) = &mut self.lane {
            lane.start();
        }
    }

    /// Notes that its lane has proved itself, when the path had moved so many bytes.
    pub(super) fn note_up(&mut self, now: Instant, bytes_moved: u64) {
        self.stage = Stage::Up { since: now, bytes_moved_then: bytes_moved };
        (self.last_good_port, self.penalties) = (self.port(), BTreeMap::new());
        if !std::mem::replace(&mut self.is_expected, true) {
            (self.backoff, self.first_cause) = (RETRY, None);
        }
    }

    /// Counts the failure of its attempt or its lane. Returns whether it begins an outage.
    pub(super) fn note_failure(&mut self, cause: &str, now: Instant, bytes_moved: u64) -> bool {
        if let Stage::Up { since, bytes_moved_then } = self.stage {
            if bytes_moved != bytes_moved_then && now >= since + HEALTHY_AFTER {
                (self.backoff, self.first_cause) = (RETRY, None);
            }
        } else if let Some(port) = self.port_in_use() {
            // The port where it has worked gets most of the next attempts.
            let penalty = self.penalties.entry(port).or_default();
            *penalty =
                penalty.saturating_add(if self.last_good_port == Some(port) { 1 } else { 8 });
        }
        let is_first = self.first_cause.is_none();
        self.first_cause.get_or_insert_with(|| cause.into());
        is_first
    }

    /// How long to rest after a failure.
    pub(super) fn next_rest(&mut self, random: &mut fastrand::Rng) -> Duration {
        self.backoff.fail(random)
    }
}
