//! One end of a queue pair for remote memory, from its set-up to its destruction. The borrower offers, and the owner
//! answers.
//!
//! Another thread destroys one that is connected, and it counts as closed only after that. Whatever closes one, its user learns
//! of that from [`QueuePair::take_close_cause`], and must do so before the next event.

use std::time::{Duration, Instant};

use slipring_fabric::{Failure, Local, Op, QueueId, Remote, Work};
use slipring_proto::remote::{FLUSH_BYTES, Key, Message, QueuePairId, SendQueue};

use super::io::Environment;
use crate::Channel;
use crate::lane::{LanePermit, NewQueuePair, RailEnd, RailId, Receipt, SetupStep, TOO_SLOW};
use crate::memory::Block;

/// How often queue pairs that have work are checked for progress.
pub(super) const STALL_CHECK: Duration = Duration::from_secs(1);

/// The result of a step of the set-up.
pub(super) type SetupResult = slipring_fabric::Result<NewQueuePair>;

/// Whose end of a queue pair it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Owner,
    Borrower,
}

/// A rail that has failed, or an end of one at which no adapter could be opened.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Loss {
    Rail(RailId),
    RailEnd(RailEnd),
}

#[derive(Debug)]
enum Stage {
    Closed,
    AwaitingRail,
    /// Another thread runs a step of the set-up.
    AwaitingStep(LanePermit),
    AwaitingAnswer(LanePermit, NewQueuePair),
    Connected(LanePermit, QueueId),
    /// Another thread destroys it, for this cause. Requests can still pass through it.
    Closing(Receipt, String),
}

#[derive(Debug)]
pub(super) struct QueuePair {
    channel: Channel,
    role: Role,
    id: QueuePairId,
    /// The companion's path whose ports it uses, and our end of that.
    path: usize,
    site: Option<RailEnd>,
    stage: Stage,
    setup_deadline: Option<Instant>,
    /// The generation for which another thread runs a step. There is never more than one such step.
    running_step: Option<u64>,
    /// The borrower's offer, until the owner has used it.
    peer_offer: Option<Vec<u8>>,
    /// Our offer for this generation has been queued.
    has_offered: bool,
    /// What a flush READs at the owner, and the bytes at this end that it comes from or lands in.
    flush_source: Option<Remote>,
    scratch: Option<(Block, Local)>,
    /// Work requests that have not completed, and how many checks have passed since one last did.
    outstanding: usize,
    stalled_checks: u32,
    /// Why it was closed, until its user has been told.
    close_cause: Option<String>,
}

impl QueuePair {
    pub(super) fn new(channel: Channel, role: Role, index: usize) -> Self {
        Self {
            channel,
            role,
            id: QueuePairId { index, generation: 0 },
            path: 0,
            site: None,
            stage: Stage::Closed,
            setup_deadline: None,
            running_step: None,
            peer_offer: None,
            has_offered: false,
            flush_source: None,
            scratch: None,
            outstanding: 0,
            stalled_checks: 0,
            close_cause: None,
        }
    }

    pub(super) fn id(&self) -> QueuePairId {
        self.id
    }

    /// Names it among the queue pairs of both roles.
    pub(super) fn setup_id(&self) -> u64 {
        2 * self.id.index as u64 + self.role as u64
    }

    pub(super) fn role(&self) -> Role {
        self.role
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.stage, Stage::Closed)
    }

    /// Whether it is being set up, or is connected.
    pub(super) fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Closed | Stage::Closing(..))
    }

    /// Whether `id` names this generation of it, and that is open.
    pub(super) fn is_current(&self, id: QueuePairId) -> bool {
        self.id == id && self.is_open()
    }

    /// The depth of its send queue, if it is connected.
    pub(super) fn send_depth(&self) -> usize {
        match &self.stage {
            Stage::Connected(permit, _) => permit.one_sided_depths().send,
            _ => 0,
        }
    }

    /// Where to post, if it is connected.
    #[inline]
    pub(super) fn queue(&self) -> Option<(RailId, QueueId)> {
        match &self.stage {
            Stage::Connected(permit, queue) => Some((permit.rail, *queue)),
            _ => None,
        }
    }

    /// Our port and the companion's path, unless it is closed.
    pub(super) fn port_and_path(&self) -> Option<(usize, usize)> {
        self.site.filter(|_| !self.is_closed()).map(|site| (site.port, self.path))
    }

    pub(super) fn depends_on(&self, loss: Loss) -> bool {
        match loss {
            Loss::Rail(lost) => self.queue().is_some_and(|(rail, _)| rail == lost),
            Loss::RailEnd(site) => {
                matches!(self.stage, Stage::AwaitingRail) && self.site == Some(site)
            }
        }
    }

    pub(super) fn setup_deadline(&self) -> Option<Instant> {
        self.setup_deadline
    }

    /// Begins to set up a closed one, on a path of the companion and our end of that. The owner gives the peer's offer.
    pub(super) fn open(
        &mut self,
        generation: u64,
        (path, site): (usize, Option<RailEnd>),
        peer_offer: Option<Vec<u8>>,
        env: &impl Environment,
    ) {
        self.id.generation = generation;
        (self.path, self.site) = (path, site);
        self.peer_offer = peer_offer;
        self.stage = Stage::AwaitingRail;
        self.setup_deadline = Some(env.read_clock() + env.setup_timeout());
    }

    /// Takes the set-up or the destruction further, if it can.
    pub(super) fn poll(&mut self, env: &mut impl Environment) {
        if let Stage::Closing(receipt, cause) = &mut self.stage
            && receipt.result().is_some()
        {
            let cause = std::mem::take(cause);
            return self.note_closed(cause);
        }
        if self.setup_deadline.is_some_and(|deadline| deadline <= env.now()) {
            return self.close(TOO_SLOW, env);
        }
        if !matches!(self.stage, Stage::AwaitingRail) || self.running_step.is_some() {
            return;
        }
        let Some(site) = self.site else { return self.close("the channel has no such path", env) };
        if let Err(error) = self.prepare(site, env) {
            self.close(&error.to_string(), env);
        }
    }

    /// Has the queue pair made, unless it must wait for its rail or for registered memory.
    fn prepare(&mut self, site: RailEnd, env: &mut impl Environment) -> crate::Result<()> {
        let Some(permit) = env.permit(self.channel, site)? else { return Ok(()) };
        let mut rail = env.rails_mut().rail(permit.rail);
        let Some(scratch) = rail.scratch(self.channel)? else { return Ok(()) };
        // The peer reads these, and the block has held other things.
        scratch.write(0, &[0; FLUSH_BYTES]);
        let local = rail.name(&scratch, 0, FLUSH_BYTES).0;
        self.scratch = Some((scratch, local));
        let step = SetupStep::Prepare {
            maker: rail.maker(),
            depths: permit.one_sided_depths(),
            answering: self.peer_offer.clone(),
            refresh: self.id.generation > 1,
        };
        self.start_step(permit, step, env);
        Ok(())
    }

    fn start_step(&mut self, permit: LanePermit, step: SetupStep, env: &mut impl Environment) {
        self.stage = Stage::AwaitingStep(permit);
        self.running_step = Some(self.id.generation);
        let deadline = self.setup_deadline.unwrap_or(env.now());
        env.start_setup(self.channel, self.setup_id(), step, deadline);
    }

    /// Takes the result of a step. Returns our port if that has connected it. After an error it must be closed.
    pub(super) fn handle_prepared(
        &mut self,
        result: SetupResult,
        messages: &mut SendQueue,
        env: &mut impl Environment,
    ) -> slipring_fabric::Result<Option<usize>> {
        let is_current = self.running_step.take() == Some(self.id.generation);
        let permit = match &self.stage {
            Stage::AwaitingStep(permit) if is_current => permit.clone(),
            _ => return Ok(None),
        };
        let (prepared, mut rail) = (result?, env.rails_mut().rail(permit.rail));
        if prepared.is_connected() {
            let queue = rail.add_one_sided(prepared, &permit, self.channel)?;
            self.stage = Stage::Connected(permit, queue);
            self.setup_deadline = None;
            return Ok(Some(rail.port()));
        }
        let (scratch, _) = self.scratch.as_ref().expect("it is taken before the first step");
        let Remote { key: rkey, address } = rail.name(scratch, 0, FLUSH_BYTES).1;
        if let Some(peer_offer) = self.peer_offer.take() {
            let key = Key { address, rkey, atomics: false };
            let key = rail.capabilities().remote_reads.then_some(key);
            messages.push_with_text(Message::Answer(self.id, key), prepared.offer());
            self.start_step(permit, SetupStep::join(prepared, peer_offer), env);
        } else {
            messages.push_with_text(Message::Offer(self.id, self.path), prepared.offer());
            self.has_offered = true;
            self.stage = Stage::AwaitingAnswer(permit, prepared);
        }
        Ok(None)
    }

    pub(super) fn handle_answer(
        &mut self,
        flush_key: Option<Key>,
        peer_offer: Vec<u8>,
        env: &mut impl Environment,
    ) {
        match std::mem::replace(&mut self.stage, Stage::Closed) {
            Stage::AwaitingAnswer(permit, prepared) => {
                self.flush_source =
                    flush_key.map(|key| Remote { key: key.rkey, address: key.address });
                self.start_step(permit, SetupStep::join(prepared, peer_offer), env);
            }
            other => self.stage = other,
        }
    }

    /// A READ that completes only when the WRITEs before it are in the owner's memory. It fetches real bytes,
    /// since an adapter can answer an empty one without going to memory.
    pub(super) fn flush(&self) -> Work {
        match self.flush_source.zip(self.scratch.as_ref()) {
            Some((source, (_, scratch))) => Work::new(Op::Read(source), *scratch),
            None => Work::new(Op::Read(Remote::default()), None),
        }
    }

    /// Whether it waits for a completion.
    pub(super) fn has_work(&self) -> bool {
        self.outstanding > 0
    }

    pub(super) fn note_work(&mut self) {
        self.outstanding += 1;
    }

    pub(super) fn note_completion(&mut self) {
        self.outstanding -= 1;
        self.stalled_checks = 0;
    }

    /// Counts a [check](STALL_CHECK), and closes it if its work has gone too long with neither a completion nor an error.
    pub(super) fn check_progress(&mut self, env: &mut impl Environment) {
        self.stalled_checks =
            if self.has_work() { self.stalled_checks.saturating_add(1) } else { 0 };
        if env.stall_timeout().is_some_and(|timeout| STALL_CHECK * self.stalled_checks > timeout) {
            // The owner's work needs only its own device.
            let cause =
                if self.role == Role::Owner { Failure::Device } else { Failure::Unreachable };
            self.close(&cause.to_string(), env);
        }
    }

    /// Has it destroyed, after which nothing can pass through it in either direction. An empty `cause` means that nothing is wrong.
    pub(super) fn close(&mut self, cause: &str, env: &mut impl Environment) {
        match std::mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Connected(permit, queue) => {
                let mut rail = env.rails_mut().rail(permit.rail);
                let receipt =
                    rail.close_one_sided(queue, self.channel, (permit, self.scratch.take()));
                self.stage = Stage::Closing(receipt, cause.into());
            }
            Stage::Closed => {}
            closing @ Stage::Closing(..) => self.stage = closing,
            _ => self.note_closed(cause.into()),
        }
    }

    fn note_closed(&mut self, cause: String) {
        (self.stage, self.close_cause) = (Stage::Closed, Some(cause));
        (self.setup_deadline, self.peer_offer, self.scratch) = (None, None, None);
        (self.outstanding, self.stalled_checks) = (0, 0);
    }

    /// The cause, if it has been closed since the last call.
    pub(super) fn take_close_cause(&mut self) -> Option<String> {
        self.close_cause.take()
    }

    /// Takes back a borrower's offer, now that it is closed. Returns whether that had left, so that the owner must be told.
    pub(super) fn withdraw_offer(&mut self, messages: &mut SendQueue) -> bool {
        let is_our_offer = |message| matches!(message, Message::Offer(id, _) if id == self.id);
        std::mem::take(&mut self.has_offered) && !messages.withdraw(is_our_offer)
    }
}
