//! Making one queue pair for remote memory. The borrower offers, and the owner answers.

use std::time::Instant;

use slipring_fabric::{Local, Op, QueueId, Remote, Work};
use slipring_link::Prepared;

use super::desk::{Desk, Note};
use crate::lane::RailEnd;
use crate::lane::{LanePermit, ONE_SIDED_DEPTHS, RailId, SetupStep, TOO_SLOW};
use crate::memory::Block;
use crate::remote::Environment;
use crate::remote::wire::{LaneId, Message, WITNESS_BYTES};

/// Whose end of a queue pair it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Owner,
    Borrower,
}

/// A rail that has failed, or a site where none could be opened.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Loss {
    Rail(RailId),
    RailEnd(RailEnd),
}

#[derive(Debug)]
enum Stage {
    Idle,
    AwaitingRail,
    /// Another thread has the queue pair.
    Away(LanePermit),
    Offered(LanePermit, Box<Prepared>),
    Up(LanePermit, QueueId),
}

#[derive(Debug)]
pub(super) struct Line {
    pub(super) id: LaneId,
    role: Role,
    /// The companion's path that it is beside, and our end of that.
    pub(super) path: usize,
    pub(super) site: Option<RailEnd>,
    stage: Stage,
    deadline: Option<Instant>,
    /// The peer's, until it has been used.
    offer: Option<Vec<u8>>,
    /// Our offer for this generation has been queued.
    offered: bool,
    /// What a witness READs at the owner, and where that lies or lands at this end.
    witness: Option<Remote>,
    scratch: Option<(Block, Local)>,
    /// Another thread has a job for it, perhaps of an older generation. It never has two.
    job_out: Option<LaneId>,
    /// Reviews since its work last made progress.
    stuck_reviews: u32,
}

impl Line {
    pub(super) fn new(role: Role, index: usize) -> Self {
        let id = LaneId { index, generation: 0 };
        Self {
            id,
            role,
            path: 0,
            site: None,
            stage: Stage::Idle,
            deadline: None,
            offer: None,
            offered: false,
            witness: None,
            scratch: None,
            job_out: None,
            stuck_reviews: 0,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle)
    }

    /// Its queue pair, if that is connected.
    #[inline]
    pub(super) fn place(&self) -> Option<(RailId, QueueId)> {
        if let Stage::Up(permit, queue) = &self.stage { Some((permit.rail, *queue)) } else { None }
    }

    pub(super) fn depends_on(&self, loss: Loss) -> bool {
        match loss {
            Loss::Rail(rail) => self.place().is_some_and(|place| place.0 == rail),
            Loss::RailEnd(site) => {
                matches!(self.stage, Stage::AwaitingRail) && self.site == Some(site)
            }
        }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.deadline
    }

    /// Starts an idle line beside a path. The owner gives the peer's offer.
    pub(super) fn begin(
        &mut self,
        generation: u64,
        path: usize,
        offer: Option<Vec<u8>>,
        desk: &Desk,
        env: &impl Environment,
    ) {
        (self.path, self.site) = (path, desk.paths.get(path).and_then(|beside| beside.site));
        (self.id.generation, self.offer, self.stage) = (generation, offer, Stage::AwaitingRail);
        self.deadline = Some(env.read_clock() + env.setup_timeout());
    }

    /// Goes on connecting. The error is a cause to close it.
    pub(super) fn tend(&mut self, desk: &Desk, env: &mut impl Environment) -> Result<(), String> {
        if self.deadline.is_some_and(|deadline| deadline <= env.now()) {
            return Err(TOO_SLOW.into());
        }
        if matches!(self.stage, Stage::AwaitingRail)
            && self.job_out.is_none()
            && let Some(permit) = env
                .permit(desk.channel, self.site.ok_or("the channel has no such path")?)
                .map_err(|error| error.to_string())?
        {
            let (maker, answering) =
                (env.rails_mut().rail(permit.rail).maker(), self.offer.clone());
            let step = SetupStep::Prepare {
                maker,
                depths: ONE_SIDED_DEPTHS,
                answering,
                refresh: self.id.generation > 1,
            };
            self.send_away(permit, step, desk, env);
        }
        Ok(())
    }

    fn send_away(
        &mut self,
        permit: LanePermit,
        step: SetupStep,
        desk: &Desk,
        env: &mut impl Environment,
    ) {
        (self.stage, self.job_out) = (Stage::Away(permit), Some(self.id));
        let deadline = self.deadline.unwrap_or(env.now());
        env.start_setup(desk.channel, 2 * self.id.index as u64 + self.role as u64, step, deadline);
    }

    /// Takes a queue pair back from another thread. Returns whether it is now connected.
    pub(super) fn handle_prepared(
        &mut self,
        result: slipring_fabric::Result<Box<Prepared>>,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) -> Result<bool, String> {
        let Some(id) = self.job_out.take() else { return Ok(false) };
        let (Stage::Away(permit), true) = (&self.stage, id == self.id) else { return Ok(false) };
        let (permit, prepared) = (permit.clone(), result.map_err(|error| error.to_string())?);
        if prepared.is_connected() {
            let added = env.rails_mut().rail(permit.rail).add_one_sided(*prepared, desk.channel);
            let queue = added.map_err(|error| error.to_string())?;
            (self.stage, self.deadline, self.stuck_reviews) = (Stage::Up(permit, queue), None, 0);
            return Ok(true);
        }
        let rail = &mut env.rails_mut().rail(permit.rail);
        let scratch = rail.scratch().map_err(|error| error.to_string())?;
        // The peer reads these, and the block has held other things.
        scratch.write(0, &[0; WITNESS_BYTES]);
        let (local, remote) = rail.name(&scratch, 0, WITNESS_BYTES);
        self.scratch = Some((scratch, local));
        match self.offer.take() {
            Some(theirs) => {
                let readable = rail.capabilities().remote_reads;
                let witness = readable.then_some(remote);
                desk.push(Note::text(Message::Answer(id, witness), prepared.offer()));
                self.send_away(permit, SetupStep::Join(prepared, theirs), desk, env);
            }
            None => {
                desk.push(Note::text(Message::Offer(id, self.path), prepared.offer()));
                (self.stage, self.offered) = (Stage::Offered(permit, prepared), true);
            }
        }
        Ok(false)
    }

    /// Tells the owner that our end is destroyed, unless it has not heard of it.
    pub(super) fn say_down(&mut self, desk: &mut Desk) {
        if std::mem::take(&mut self.offered)
            && !desk.withdraw(|message| matches!(message, Message::Offer(id, _) if id == self.id))
        {
            desk.say(Message::Down(self.id));
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        id: LaneId,
        witness: Option<Remote>,
        theirs: Vec<u8>,
        desk: &Desk,
        env: &mut impl Environment,
    ) {
        if id == self.id
            && matches!(self.stage, Stage::Offered(..))
            && let Stage::Offered(permit, prepared) =
                std::mem::replace(&mut self.stage, Stage::Idle)
        {
            self.witness = witness;
            self.send_away(permit, SetupStep::Join(prepared, theirs), desk, env);
        }
    }

    /// A READ that completes only when the WRITEs before it are in the owner's memory. It fetches real bytes,
    /// since an adapter can answer an empty one without going to memory.
    pub(super) fn witness(&self) -> Work {
        match self.witness.zip(self.scratch.as_ref()) {
            Some((at, (_, scratch))) => Work::new(Op::Read(at), *scratch),
            None => Work::new(Op::Read(Remote::default()), None),
        }
    }

    pub(super) fn note_progress(&mut self) {
        self.stuck_reviews = 0;
    }

    /// Counts a review. Returns whether its work has gone too long with neither a completion nor an error.
    pub(super) fn is_stuck(&mut self, working: bool, env: &impl Environment) -> bool {
        let Some(timeout) = env.stall_timeout() else { return false };
        self.stuck_reviews = if working { self.stuck_reviews + 1 } else { 0 };
        super::REVIEW * self.stuck_reviews > timeout
    }

    /// Destroys the queue pair. Nothing can then pass through it, in either direction.
    pub(super) fn close(&mut self, env: &mut impl Environment) {
        self.place()
            .into_iter()
            .for_each(|(rail, queue)| env.rails_mut().rail(rail).close_one_sided(queue));
        (self.stage, self.deadline, self.offer, self.scratch) = (Stage::Idle, None, None, None);
    }
}
