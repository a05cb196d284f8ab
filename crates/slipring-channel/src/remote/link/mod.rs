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
pub(crate) use line::{Loss, Role};
use owner::Owner;
use slipring_fabric::{Checkpoint, Event as Completion};
use slipring_link::Prepared;
use toll::Toll;

use super::Stats;
use super::wire::{HEADER, LaneId, Message, Part};
use crate::connection::{AdapterUse, Connection};
use crate::hub::Hub;
use crate::lane::RailId;
use crate::{Channel, Error, Result, Slot, View};
use slipring_proto::wire::FRAGMENT_BYTES;

/// How often stuck queue pairs are looked for.
const REVIEW: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) companion: Channel,
    pub(crate) desk: Desk,
    pub(crate) owner: Owner,
    pub(crate) borrower: Borrower,
    /// It is among the hub's errands.
    pub(crate) stirred: bool,
    /// The channel waits only for what has already been said, so nothing new is taken on.
    pub(crate) closing: bool,
    review_at: Option<Instant>,
}

impl Link {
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

    /// Does all that can be done now.
    pub(crate) fn run(&mut self, companion: &mut Connection, hub: &mut Hub) -> Result<()> {
        self.desk.paths.clear();
        self.desk.paths.extend(companion.besides());
        self.desk.striped = companion.is_striped();
        self.receive(companion, hub)?;
        if self.review_at.take_if(|time| *time <= hub.now).is_some() {
            self.owner.review(&mut self.desk, hub);
            self.borrower.review(&mut self.desk, hub);
        }
        self.owner.tend(&mut self.desk, hub);
        let adapter = if self.closing { AdapterUse::Unwanted } else { companion.adapter_use() };
        self.borrower.tend_lanes(adapter, &mut self.desk, hub);
        if !self.closing {
            self.borrower.dispatch(&mut self.desk, hub);
            self.desk.say_closed(self.borrower.finished_closes());
            self.desk.toll.take_hold()?.into_iter().for_each(|time| self.desk.run_again(time));
        }
        if std::mem::take(&mut self.desk.doubts) {
            companion.doubt(hub);
        }
        self.pass_mirror(companion, hub);
        self.send(companion, hub)?;
        self.desk.account(&hub.budget);
        self.owner.account(&hub.budget);
        self.borrower.account(&hub.budget);

        if self.owner.is_working() || self.borrower.is_working() {
            self.review_at.get_or_insert(hub.now + REVIEW);
        }
        let due =
            [self.review_at, self.owner.due(), self.borrower.due(), self.desk.again_at.take()];
        due.into_iter().flatten().min().into_iter().for_each(|time| companion.stir_at(time, hub));
        Ok(())
    }

    /// Acts on the messages that have arrived.
    pub(crate) fn receive(&mut self, companion: &mut Connection, hub: &mut Hub) -> Result<()> {
        loop {
            let len = match companion.next_message(hub) {
                Err(Error::WouldBlock) => return Ok(()),
                next => next?.ok_or(Error::Protocol("it ended the companion's stream"))?,
            };
            let (message, rest) = Message::decode(companion.take_message(len, hub))?;
            if self.closing {
                continue;
            } else if let Message::Map(part) = message {
                self.handle_map(part, companion, hub);
            } else {
                self.handle(message, rest, hub)?;
            }
            self.desk.check_backlog()?;
        }
    }

    fn pass_mirror(&mut self, companion: &Connection, hub: &Hub) {
        match self.desk.exports.pass_next(companion, hub) {
            Ok(None) => {}
            Ok(Some(message)) => self.desk.say(message),
            Err(error) => self.desk.explain(&error.to_string()),
        }
    }

    fn handle_map(&mut self, part: Part, companion: &Connection, hub: &mut Hub) {
        let result = self.desk.imports.map(part, companion, hub);

        if let Err(error) = &result {
            self.desk.explain(&error.to_string());
        }
        self.desk.say(Message::MapAnswer { mapped: result.is_ok() });
    }

    fn handle(&mut self, message: Message, rest: View<'_>, hub: &mut Hub) -> Result<()> {
        let Self { desk, owner, borrower, .. } = self;
        let text = || slipring_proto::wire::frame::text(&rest.to_vec());
        match message {
            Message::Hello { incarnation } => borrower.handle_hello(incarnation),
            Message::Open(grant) => borrower.handle_open(grant, desk, &hub.budget)?,
            Message::Close { id } => borrower.handle_close(id, desk)?,
            Message::Synced => borrower.handle_synced(desk)?,
            Message::Done(result) => borrower.handle_done(result, rest, desk)?,
            Message::Answer(lane, witness) => {
                borrower.handle_answer(lane, witness, rest.to_vec(), desk, hub)
            }
            Message::Gone(lane) => borrower.handle_gone(lane, &text(), desk, hub),
            Message::Key { id, lane, key, address, atomics } => borrower.handle_key(
                id,
                lane,
                (slipring_fabric::Remote { key, address }, atomics),
                desk,
            ),
            Message::NoKey { id } => borrower.handle_no_key(id, &text(), desk),
            Message::Closed { count } => owner.handle_closed(count, desk, hub),
            Message::Sync => desk.say(Message::Synced),
            Message::Order(order) => owner.serve(order, rest, desk, &hub.budget)?,
            Message::Offer(lane, path) => owner.handle_offer(lane, path, rest.to_vec(), desk, hub),
            Message::Down(lane) => owner.handle_down(lane, desk, hub),
            Message::MapAnswer { mapped } => desk.exports.handle_answer(mapped),
            Message::Map(_) => {}
        }
        Ok(())
    }

    /// Gives the companion as many notes as it has room for.
    fn send(&mut self, companion: &mut Connection, hub: &mut Hub) -> Result<()> {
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
            if !companion.draft.fits(len) {
                match companion.open(len, hub) {
                    Err(Error::WouldBlock) => break,
                    opened => opened?,
                }
            }
            let mut slot = Slot::new(companion.draft_for_writing(hub), len);
            slot[..HEADER].copy_from_slice(&message.encode());
            match data {
                Some(data) => data.copy_to(&mut slot[HEADER..]),
                None => slot[HEADER..].copy_from_slice(text),
            }
            slot.commit();
            self.desk.pop_note();
            // A peer that sleeps must be woken now, to copy this out while we copy the next in.
            if len > FRAGMENT_BYTES {
                companion.service(hub);
            }
        }
        Ok(())
    }

    pub(crate) fn handle_completion(
        &mut self,
        rail: RailId,
        completion: Completion,
        hub: &mut Hub,
    ) {
        let Self { desk, owner, borrower, .. } = self;
        borrower.handle_completion(rail, completion, desk, hub);
        owner.handle_completion(rail, completion, desk, hub);
    }

    pub(crate) fn handle_prepared(
        &mut self,
        (role, lane): (Role, LaneId),
        result: slipring_fabric::Result<Box<Prepared>>,
        hub: &mut Hub,
    ) {
        match role {
            Role::Owner => self.owner.handle_prepared(lane, result, &mut self.desk, hub),
            Role::Borrower => self.borrower.handle_prepared(lane, result, &mut self.desk, hub),
        }
    }

    pub(crate) fn lose_rail(&mut self, loss: Loss, cause: &str, hub: &mut Hub) {
        self.borrower.lose_rail(loss, cause, &mut self.desk, hub);
        self.owner.lose_rail(loss, cause, &mut self.desk, hub);
    }

    /// Destroys every queue pair, and only then lets go of all memory.
    pub(crate) fn end(&mut self, cause: Error, hub: &mut Hub) {
        if self.desk.fate.is_none() {
            self.desk.close(cause.clone());
            self.owner.end(&mut self.desk, hub);
            self.borrower.end(&cause, &mut self.desk, hub);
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
