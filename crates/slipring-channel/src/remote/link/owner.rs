//! Our grants: opening them, carrying out orders on them, and taking them back.
//!
//! From the moment that revocation begins, orders are refused. If the peer has been given no key, that is all.
//! Otherwise it is asked to finish, and its keys are then invalidated. If it does not answer in time, the queue
//! pairs on which it has keys are destroyed, because a key that is merely invalid could be given out again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::allowance::Allowance;
use super::desk::{Desk, Note};
use super::keys::{Gate, Keys};
use crate::memory::Budget;
use crate::remote::Environment;
use crate::remote::request::Action;
use crate::remote::wire::{MALFORMED, Message, Order};
use crate::remote::{Grant, News, Refusal, Rights, Shared};
use crate::{Error, Result, View};

pub(super) const MAX_GRANTS: usize = 1 << 16;
const MAX_NOTICES: usize = 1024;
/// What a notice may take in a queue that doubles as it grows.
const NOTICE_BYTES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Open,
    /// The peer has until then, or for ever, to say that it has finished.
    Asked(Option<Instant>),
    /// The keys are being taken back.
    Fencing,
}

/// A grant that holds its memory.
#[derive(Debug)]
pub(super) struct Lent {
    pub(super) grant: Grant,
    pub(super) memory: Shared,
    pub(super) stage: Stage,
    pub(super) keys: Keys,
    /// Its place among the grants that have been closed, from one.
    close_number: u64,
}

#[derive(Debug)]
pub(crate) struct Owner {
    incarnation: u64,
    latest: u64,
    pub(super) lent: BTreeMap<u64, Lent>,
    /// Those that the user has not taken. They outlast the channel, but not a revocation.
    notices: BTreeMap<u64, VecDeque<u64>>,
    notice_count: usize,
    allowance: Allowance,
    /// How many grants have been closed, and by that number those whose peer has been asked to finish.
    closes: u64,
    asked: BTreeMap<u64, u64>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// Our ends of the peer's queue pairs.
    pub(super) gates: Vec<Gate>,
}

impl Owner {
    pub(super) fn new(incarnation: u64) -> Self {
        let (lent, notices, allowance, asked, deadlines, gates) = Default::default();
        Self {
            incarnation,
            latest: 0,
            lent,
            notices,
            notice_count: 0,
            allowance,
            closes: 0,
            asked,
            deadlines,
            gates,
        }
    }

    pub(crate) fn grant(
        &mut self,
        memory: &Shared,
        rights: Rights,
        desk: &mut Desk,
    ) -> Result<Grant> {
        desk.check_alive()?;
        let (store, offset) = memory.place();
        if memory.is_empty() {
            return Err(Refusal::OutOfRange.into());
        } else if rights.contains(Rights::ATOMIC)
            && !store.memory.pointer_to(offset, 0).addr().is_multiple_of(8)
        {
            return Err(Refusal::Misaligned.into());
        } else if self.lent.len() >= MAX_GRANTS || desk.unsent() >= 2 * MAX_GRANTS {
            return Err(Refusal::TooMany.into());
        }
        self.latest += 1;
        let grant = Grant {
            incarnation: self.incarnation,
            id: self.latest,
            len: memory.len() as u64,
            rights: rights.bits(),
        };
        desk.say(Message::Open(grant));
        self.lent.insert(
            grant.id,
            Lent {
                grant,
                memory: memory.clone(),
                stage: Stage::Open,
                keys: Keys::default(),
                close_number: 0,
            },
        );
        self.give_keys(grant.id, desk);
        Ok(grant)
    }

    fn check_ours(&self, grant: Grant) -> Result<()> {
        let ours = grant.incarnation == self.incarnation && (1..=self.latest).contains(&grant.id);
        ours.then_some(()).ok_or(Refusal::Stale.into())
    }

    /// Gives [`Error::WouldBlock`] until the grant has let go of its memory.
    pub(crate) fn revoke(
        &mut self,
        grant: Grant,
        patience: Duration,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) -> Result<()> {
        self.check_ours(grant)?;
        self.notice_count -= self.notices.remove(&grant.id).map_or(0, |notices| notices.len());
        let Some(lent) = self.lent.get_mut(&grant.id) else { return Ok(()) };
        if lent.stage == Stage::Open {
            desk.exports.close(grant.id);
            desk.say(Message::Close { id: grant.id });
            self.closes += 1;
            self.asked.insert(self.closes, grant.id);
            (lent.stage, lent.close_number) = (Stage::Asked(None), self.closes);
        }
        if let (Stage::Asked(old), Some(new)) = (lent.stage, env.now().checked_add(patience))
            && old.is_none_or(|old| new < old)
        {
            old.into_iter().for_each(|old| _ = self.deadlines.remove(&(old, grant.id)));
            self.deadlines.insert((new, grant.id));
            lent.stage = Stage::Asked(Some(new));
        }
        self.settle(grant.id, desk, env);
        self.force_overdue(desk, env);
        self.check_revoked(grant)
    }

    pub(crate) fn check_revoked(&self, grant: Grant) -> Result<()> {
        if self.lent.contains_key(&grant.id) { Err(Error::WouldBlock) } else { Ok(()) }
    }

    pub(super) fn handle_closed(
        &mut self,
        count: u64,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        while let Some(first) = self.asked.first_entry().filter(|first| *first.key() <= count) {
            let id = first.remove();
            self.stop_asking(id);
            self.settle(id, desk, env);
        }
    }

    fn stop_asking(&mut self, id: u64) {
        if let Some(lent) = self.lent.get_mut(&id)
            && let Stage::Asked(deadline) = lent.stage
        {
            deadline.into_iter().for_each(|time| _ = self.deadlines.remove(&(time, id)));
            self.asked.remove(&lent.close_number);
            lent.stage = Stage::Fencing;
        }
    }

    /// Takes a revocation as far as it can go.
    pub(super) fn settle(&mut self, id: u64, desk: &mut Desk, env: &mut impl Environment) {
        if self.lent.get(&id).is_some_and(|lent| lent.keys.told().next().is_none()) {
            self.stop_asking(id);
        }
        if let Some(lent) = self.lent.get_mut(&id).filter(|lent| lent.stage == Stage::Fencing)
            && lent.keys.take_back(id, &mut self.gates)
            && let Some(lent) = self.lent.remove(&id)
        {
            lent.release(desk, env);
        }
    }

    fn force_overdue(&mut self, desk: &mut Desk, env: &mut impl Environment) {
        while let Some(&(time, id)) = self.deadlines.first()
            && time <= env.now()
        {
            self.deadlines.pop_first();
            for index in
                Vec::from_iter(self.lent.get(&id).into_iter().flat_map(|lent| lent.keys.told()))
            {
                self.close_gate(index, "", desk, env);
            }
        }
    }

    pub(crate) fn next_notice(&mut self, grant: Grant, desk: &Desk) -> Result<u64> {
        self.check_ours(grant)?;
        if let Some(notices) = self.notices.get_mut(&grant.id)
            && let Some(value) = notices.pop_front()
        {
            self.notice_count -= 1;
            if notices.len() < notices.capacity() / 4 {
                notices.shrink_to(2 * notices.len() + 4);
            }
            return Ok(value);
        }
        desk.check_alive()?;
        Err(self.open(grant.id).map_or_else(Error::from, |_| Error::WouldBlock))
    }

    fn open(&self, id: u64) -> Result<&Lent, Refusal> {
        self.lent.get(&id).filter(|lent| lent.stage == Stage::Open).ok_or(Refusal::Revoked)
    }

    /// The memory of an order's grant and the offset there, if it may use them.
    fn target(&self, order: &Order) -> Result<(&Shared, usize), Refusal> {
        let lent = self.open(order.id)?;
        lent.grant.check(order.action.needs(), order.offset, order.len as u64)?;
        if lent.memory.place().0.is_on_device() {
            return Err(Refusal::Unreachable);
        }
        Ok((&lent.memory, order.offset as usize))
    }

    pub(super) fn read(&self, order: &Order) -> Result<View<'_>, Refusal> {
        let (memory, offset) = self.target(order)?;
        memory.view().get(offset, order.len).ok_or(Refusal::OutOfRange)
    }

    /// Carries out an order. `data` is what followed it.
    pub(super) fn serve(
        &mut self,
        order: Order,
        data: View<'_>,
        desk: &mut Desk,
        budget: &Budget,
    ) -> Result<()> {
        let update = |change: &dyn Fn(u64) -> u64| {
            self.target(&order).map(|(memory, at)| memory.update(at, change))
        };
        let result = match order.action {
            Action::Read => {
                if let Ok((memory, offset)) = self.target(&order) {
                    desk.exports.note_read(order.id, memory, offset, order.len);
                }
                None
            }
            Action::Write => Some(self.write(&order, data)?),
            Action::FetchAdd(add) => Some(update(&|old| old.wrapping_add(add))),
            Action::CompareSwap(expect, swap) => {
                Some(update(&|old| if old == expect { swap } else { old }))
            }
            Action::Notify(value) => Some(self.take_notice(order.id, value, desk, budget)),
        };
        desk.push(result.map_or(Note::Read(order), |result| Note::Say(Message::Done(result))));
        desk.tell(News::Served);
        Ok(())
    }

    fn write(&self, order: &Order, bytes: View<'_>) -> Result<Result<u64, Refusal>> {
        if bytes.len() != order.len {
            return Err(MALFORMED);
        }
        Ok(self.target(order).map(|(memory, offset)| memory.write_view(offset, bytes)).map(|()| 0))
    }

    fn take_notice(
        &mut self,
        id: u64,
        value: u64,
        desk: &mut Desk,
        budget: &Budget,
    ) -> Result<u64, Refusal> {
        let (grant, notices) = (self.open(id)?.grant, self.notices.entry(id).or_default());
        let affordable = self.allowance.covers((self.notice_count + 1) * NOTICE_BYTES, budget);
        // A grant's first notice is always taken, so that its owner is sure to be woken.
        if notices.len() == MAX_NOTICES || !affordable && !notices.is_empty() {
            return Err(Refusal::TooMany);
        }
        notices.push_back(value);
        self.notice_count += 1;
        desk.tell(News::Notified(grant));
        Ok(0)
    }

    /// Gives back the budget of notices that have been taken.
    pub(super) fn account(&mut self, budget: &Budget) {
        self.allowance.covers(self.notice_count * NOTICE_BYTES, budget);
    }

    pub(super) fn tend(&mut self, desk: &mut Desk, env: &mut impl Environment) {
        self.force_overdue(desk, env);
        (0..self.gates.len()).for_each(|index| self.tend_gate(index, desk, env));
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.gates
            .iter()
            .filter_map(|gate| gate.line.due())
            .chain(self.deadlines.first().map(|first| first.0))
            .min()
    }

    pub(super) fn end(&mut self, desk: &mut Desk, env: &mut impl Environment) {
        self.gates.drain(..).for_each(|mut gate| gate.line.close(env));
        self.deadlines.clear();
        self.asked.clear();
        for lent in std::mem::take(&mut self.lent).into_values() {
            desk.tell(News::Notified(lent.grant));
            lent.release(desk, env);
        }
    }

    /// How many grants hold memory, and the bytes of those that are being revoked.
    pub(super) fn holdings(&self) -> (usize, u64) {
        let revoking = self.lent.values().filter(|lent| lent.stage != Stage::Open);
        (self.lent.len(), revoking.map(|lent| lent.grant.len).sum())
    }
}
