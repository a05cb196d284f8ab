//! One end of a channel's remote memory: an [`Owner`] for our grants, and a [`Borrower`] for the peer's.
//!
//! The two ends talk on the channel's companion, so their messages arrive once and in order through any
//! failover, and never wait behind the user's. A request takes one of three paths:
//!
//! - **An adapter**, on queue pairs that carry nothing else and are simply replaced when they break.
//! - **A mapping**, on shared memory. A reader copies out of a mirror of the grant, which the owner keeps current.
//! - **Messages**, which the owner carries out. That always works, except for a dma-buf.

mod allowance;
mod borrower;
mod desk;
mod direct;
mod dispatch;
mod keys;
mod line;
mod mapping;
mod owner;
#[cfg(test)]
mod tests;
mod toll;

use std::time::{Duration, Instant};

use borrower::Borrower;
use desk::{Desk, Note};
pub(crate) use line::Loss;
use line::Role;
use owner::Owner;
use slipring_fabric::{Checkpoint, Event as Completion};
use slipring_link::Prepared;
use toll::Toll;

use super::Stats;
use super::wire::{HEADER, Message, Part};
use super::{
    AdapterUse, Admission, Companion, Failed, Grant, News, Outcome, Posting, Request, Rights,
    Shared, Ticket,
};
use crate::lane::RailId;
use crate::remote::Environment;
use crate::{Channel, Error, Result, View};
use slipring_proto::wire::FRAGMENT_BYTES;

/// How often stuck queue pairs are looked for.
const REVIEW: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct RemoteMemory {
    companion: Channel,
    desk: Desk,
    owner: Owner,
    borrower: Borrower,
    /// It is among the hub's errands.
    stirred: bool,
    /// The channel waits only for what has already been said, so nothing new is taken on.
    closing: bool,
    review_at: Option<Instant>,
}

impl RemoteMemory {
    pub(crate) fn new(
        channel: Channel,
        companion: Channel,
        incarnation: u64,
        checkpoint: Checkpoint,
    ) -> Self {
        let mut desk = Desk::new(channel, Toll::new(checkpoint));
        desk.say(Message::Hello { incarnation });
        let (owner, borrower) = (Owner::new(incarnation), Borrower::default());
        Self { companion, desk, owner, borrower, stirred: false, closing: false, review_at: None }
    }

    pub(crate) fn companion(&self) -> Channel {
        self.companion
    }

    /// Notes whether the context has it queued to run. Returns whether it had before.
    pub(crate) fn set_scheduled(&mut self, scheduled: bool) -> bool {
        std::mem::replace(&mut self.stirred, scheduled)
    }

    pub(crate) fn set_closing(&mut self, closing: bool) {
        self.closing = closing;
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.desk.unsent() > 0
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.desk.fate.is_some()
    }

    pub(crate) fn grant(&mut self, memory: &Shared, rights: Rights) -> Result<Grant> {
        self.owner.grant(memory, rights, &mut self.desk)
    }

    pub(crate) fn revoke(
        &mut self,
        grant: Grant,
        patience: Duration,
        env: &mut impl Environment,
    ) -> Result<()> {
        self.owner.revoke(grant, patience, &mut self.desk, env)
    }

    pub(crate) fn check_revoked(&self, grant: Grant) -> Result<()> {
        self.owner.check_revoked(grant)
    }

    pub(crate) fn next_notice(&mut self, grant: Grant) -> Result<u64> {
        self.owner.next_notice(grant, &self.desk)
    }

    pub(crate) fn submit(&mut self, request: Request) -> Result<Ticket, Failed> {
        self.borrower.submit(request, &mut self.desk)
    }

    pub(crate) fn complete(&mut self, ticket: Ticket) -> Result<Result<Outcome, Failed>> {
        self.borrower.complete(ticket)
    }

    pub(crate) fn abandon(&mut self, ticket: Ticket) {
        self.borrower.abandon(ticket, &mut self.desk);
    }

    pub(crate) fn is_starved(&self) -> bool {
        self.borrower.is_starved()
    }

    pub(crate) fn set_posting(&mut self, posting: Posting) -> Result<()> {
        self.borrower.set_posting(posting)
    }

    pub(crate) fn set_admission(&mut self, admission: Box<dyn Admission>) {
        self.borrower.set_admission(Some(admission));
    }

    pub(crate) fn report_news(&mut self) {
        self.desk.reports_news = true;
    }

    pub(crate) fn next_news(&mut self) -> Option<News> {
        self.desk.news.pop_front()
    }

    /// Does all that can be done now.
    pub(crate) fn run<E: Environment>(
        &mut self,
        companion: &mut impl Companion<E>,
        env: &mut E,
    ) -> Result<()> {
        self.desk.paths.clear();
        self.desk.paths.extend(companion.paths());
        self.desk.striped = companion.is_striped();
        self.receive(companion, env)?;
        if self.review_at.take_if(|time| *time <= env.now()).is_some() {
            self.owner.review(&mut self.desk, env);
            self.borrower.review(&mut self.desk, env);
        }
        self.owner.tend(&mut self.desk, env);
        let adapter = if self.closing { AdapterUse::Unwanted } else { companion.adapter_use() };
        self.borrower.tend_lanes(adapter, &mut self.desk, env);
        if !self.closing {
            self.borrower.dispatch(&mut self.desk, env);
            self.desk.say_closed(self.borrower.finished_closes());
            self.desk.toll.take_hold()?.into_iter().for_each(|time| self.desk.run_again(time));
        }
        if std::mem::take(&mut self.desk.doubts) {
            companion.doubt_paths(env);
        }
        self.pass_mirror(companion.has_shared_memory(), env);
        self.send(companion, env)?;
        self.desk.account(env.budget());
        self.owner.account(env.budget());
        self.borrower.account(env.budget());

        if self.owner.is_working() || self.borrower.is_working() {
            self.review_at.get_or_insert(env.now() + REVIEW);
        }
        let due =
            [self.review_at, self.owner.due(), self.borrower.due(), self.desk.again_at.take()];
        due.into_iter()
            .flatten()
            .min()
            .into_iter()
            .for_each(|time| companion.run_again_at(time, env));
        Ok(())
    }

    /// Acts on the messages that have arrived.
    pub(crate) fn receive<E: Environment>(
        &mut self,
        companion: &mut impl Companion<E>,
        env: &mut E,
    ) -> Result<()> {
        loop {
            let len = match companion.next_message(env) {
                Err(Error::WouldBlock) => return Ok(()),
                next => next?.ok_or(Error::Protocol("it ended the companion's stream"))?,
            };
            let (message, rest) = Message::decode(companion.take_message(len, env))?;
            if self.closing {
                continue;
            } else if let Message::Map(part) = message {
                self.handle_map(part, env);
            } else {
                self.handle(message, rest, env)?;
            }
            self.desk.check_backlog()?;
        }
    }

    fn pass_mirror(&mut self, has_shm: bool, env: &mut impl Environment) {
        match self.desk.exports.pass_next(self.desk.channel, has_shm, env) {
            Ok(None) => {}
            Ok(Some(message)) => self.desk.say(message),
            Err(error) => self.desk.explain(&error.to_string()),
        }
    }

    fn handle_map(&mut self, part: Part, env: &mut impl Environment) {
        let result = self.desk.imports.map(part, self.desk.channel, env);

        if let Err(error) = &result {
            self.desk.explain(&error.to_string());
        }
        self.desk.say(Message::MapAnswer { mapped: result.is_ok() });
    }

    fn handle(
        &mut self,
        message: Message,
        rest: View<'_>,
        env: &mut impl Environment,
    ) -> Result<()> {
        let Self { desk, owner, borrower, .. } = self;
        let text = || slipring_proto::wire::frame::text(&rest.to_vec());
        match message {
            Message::Hello { incarnation } => borrower.handle_hello(incarnation),
            Message::Open(grant) => borrower.handle_open(grant, desk, env.budget())?,
            Message::Close { id } => borrower.handle_close(id, desk)?,
            Message::Synced => borrower.handle_synced(desk)?,
            Message::Done(result) => borrower.handle_done(result, rest, desk)?,
            Message::Answer(lane, witness) => {
                borrower.handle_answer(lane, witness, rest.to_vec(), desk, env)
            }
            Message::Gone(lane) => borrower.handle_gone(lane, &text(), desk, env),
            Message::Key { id, lane, key, address, atomics } => borrower.handle_key(
                id,
                lane,
                (slipring_fabric::Remote { key, address }, atomics),
                desk,
            ),
            Message::NoKey { id } => borrower.handle_no_key(id, &text(), desk),
            Message::Closed { count } => owner.handle_closed(count, desk, env),
            Message::Sync => desk.say(Message::Synced),
            Message::Order(order) => owner.serve(order, rest, desk, env.budget())?,
            Message::Offer(lane, path) => owner.handle_offer(lane, path, rest.to_vec(), desk, env),
            Message::Down(lane) => owner.handle_down(lane, desk, env),
            Message::MapAnswer { mapped } => desk.exports.handle_answer(mapped),
            Message::Map(_) => {}
        }
        Ok(())
    }

    /// Gives the companion as many notes as it has room for.
    fn send<E: Environment>(
        &mut self,
        companion: &mut impl Companion<E>,
        env: &mut E,
    ) -> Result<()> {
        while let Some(note) = self.desk.next_note() {
            let (message, text, data) = match note {
                Note::Say(message) => (*message, &[][..], None),
                Note::Text(message, text) => (*message, &text[..], None),
                Note::Order(order, piece) => {
                    (Message::Order(*order), &[][..], self.borrower.payload(piece))
                }
                Note::Closed => (self.desk.closed_message(), &[][..], None),
                Note::Read(order) => {
                    let bytes = self.owner.read(order);
                    (Message::Done(bytes.map(|_| 0)), &[][..], bytes.ok())
                }
            };
            let len = HEADER + data.map_or(text.len(), View::len);
            let mut slot = match companion.reserve(len, env) {
                Err(Error::WouldBlock) => break,
                slot => slot?,
            };
            slot[..HEADER].copy_from_slice(&message.encode());
            match data {
                Some(data) => data.copy_to(&mut slot[HEADER..]),
                None => slot[HEADER..].copy_from_slice(text),
            }
            slot.commit();
            self.desk.pop_note();
            // A peer that sleeps must be woken now, to copy this out while we copy the next in.
            if len > FRAGMENT_BYTES {
                companion.send_now(env);
            }
        }
        Ok(())
    }

    pub(crate) fn handle_completion(
        &mut self,
        rail: RailId,
        completion: Completion,
        env: &mut impl Environment,
    ) {
        let Self { desk, owner, borrower, .. } = self;
        borrower.handle_completion(rail, completion, desk, env);
        owner.handle_completion(rail, completion, desk, env);
    }

    pub(crate) fn handle_prepared(
        &mut self,
        setup_id: u64,
        result: slipring_fabric::Result<Box<Prepared>>,
        env: &mut impl Environment,
    ) {
        let index = setup_id as usize / 2;
        if setup_id % 2 == Role::Owner as u64 {
            self.owner.handle_prepared(index, result, &mut self.desk, env)
        } else {
            self.borrower.handle_prepared(index, result, &mut self.desk, env)
        }
    }

    pub(crate) fn lose_rail(&mut self, loss: Loss, cause: &str, env: &mut impl Environment) {
        self.borrower.lose_rail(loss, cause, &mut self.desk, env);
        self.owner.lose_rail(loss, cause, &mut self.desk, env);
    }

    /// Destroys every queue pair, and only then lets go of all memory.
    pub(crate) fn end(&mut self, cause: Error, env: &mut impl Environment) {
        if self.desk.fate.is_none() {
            self.desk.close(cause.clone());
            self.owner.end(&mut self.desk, env);
            self.borrower.end(&cause, &mut self.desk, env);
        }
    }

    /// Whether there is news that the user has not been told of.
    pub(crate) fn take_fresh_news(&mut self) -> bool {
        std::mem::take(&mut self.desk.has_fresh_news)
    }

    pub(crate) fn stats(&self) -> Stats {
        let (grants, revoking_bytes) = self.owner.holdings();
        Stats {
            grants,
            revoking_bytes,
            queue_pairs: self.borrower.queue_pairs(),
            ..self.desk.stats.clone()
        }
    }
}
