//! Our grants: opening them, checking operations on them, and taking them back.
//!
//! From the moment that revocation begins, operations are refused. If the peer has been given no key, that is all.
//! Otherwise it is asked to finish, and its keys are then invalidated. If it does not answer in time, the queue
//! pairs on which it has keys are destroyed, because a key that is merely invalid could be given out again.

mod keys;
mod notices;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

pub use keys::{KeyOutcome, KeyTask};
use keys::{Keys, QueuePairs};
use notices::Notices;

use super::grant::{Grant, Rights};
use super::news::{News, NewsQueue};
use super::refusal::Refusal;
use super::request::{Action, Location};
use super::send_queue::{SendQueue, Unsent};
use super::wire::{MALFORMED, MAX_GRANTS, Message, Operation, QueuePairId};
use crate::Result;
use crate::memory::Budget;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// The peer has been asked to finish, by our `number`th close. With no deadline it has for ever.
    Closing {
        number: u64,
        deadline: Option<Instant>,
    },
    /// The peer has finished, and the keys are being taken back.
    Invalidating,
}

#[derive(Debug)]
struct Entry<M> {
    grant: Grant,
    memory: M,
    on_device: bool,
    stage: Stage,
    keys: Keys,
}

/// The grants of one end of a channel. `M` is the caller's handle to the memory of one.
///
/// After giving it any event, the caller destroys the [overdue](Self::overdue_queue_pairs) queue pairs, does the
/// [key tasks](Self::poll_key_task), takes the [released](Self::poll_released) memory, and notes the
/// [timeout](Self::poll_timeout).
#[derive(Debug)]
pub struct Owner<M> {
    incarnation: u64,
    latest_id: u64,
    grants: BTreeMap<u64, Entry<M>>,
    queue_pairs: QueuePairs,
    notices: Notices,
    close_count: u64,
    /// The grants that are [`Stage::Closing`], by their number and by their deadline.
    closing: BTreeMap<u64, u64>,
    deadlines: BTreeSet<(Instant, u64)>,
    released: VecDeque<(Grant, M)>,
    /// The ids of those, and of those that the caller is still deregistering.
    releasing: BTreeSet<u64>,
    lent_bytes: u64,
    news: NewsQueue,
}

impl<M> Owner<M> {
    /// One with no grants, which says hello. `incarnation` must be random.
    pub fn new(incarnation: u64, queue: &mut SendQueue) -> Self {
        queue.push(Message::Hello { incarnation });
        Self {
            incarnation,
            latest_id: 0,
            grants: BTreeMap::new(),
            queue_pairs: QueuePairs::default(),
            notices: Notices::default(),
            close_count: 0,
            closing: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            released: VecDeque::new(),
            releasing: BTreeSet::new(),
            lent_bytes: 0,
            news: NewsQueue::default(),
        }
    }

    /// Lends `memory`, which lies at `location`.
    pub fn grant(
        &mut self,
        memory: M,
        location: Location,
        rights: Rights,
        queue: &mut SendQueue,
    ) -> Result<Grant, Refusal> {
        if location.len == 0 {
            return Err(Refusal::OutOfRange);
        } else if self.grants.len() >= MAX_GRANTS || queue.len() >= 2 * MAX_GRANTS {
            return Err(Refusal::TooMany);
        }
        self.latest_id += 1;
        self.lent_bytes += location.len as u64;
        let grant = Grant {
            incarnation: self.incarnation,
            id: self.latest_id,
            len: location.len as u64,
            rights: rights.bits(),
        };
        queue.push(Message::Open(grant));
        if location.is_scattered {
            queue.push(Message::NoKey(grant.id));
        }
        let on_device = location.on_device;
        let mut keys = if location.is_scattered { Keys::impossible() } else { Keys::default() };
        keys.replenish(grant, &mut self.queue_pairs, queue);
        self.grants.insert(grant.id, Entry { grant, memory, on_device, stage: Stage::Open, keys });
        Ok(grant)
    }

    /// Begins to take a grant back, and gives the peer until `deadline` to finish. A further call can shorten that.
    pub fn revoke(
        &mut self,
        grant: Grant,
        deadline: Option<Instant>,
        queue: &mut SendQueue,
    ) -> Result<(), Refusal> {
        self.check_ours(grant)?;
        self.notices.discard(grant.id);
        let Some(entry) = self.grants.get_mut(&grant.id) else { return Ok(()) };
        if entry.stage == Stage::Open {
            queue.push(Message::Close(grant.id));
            self.close_count += 1;
            self.closing.insert(self.close_count, grant.id);
            entry.stage = Stage::Closing { number: self.close_count, deadline: None };
        }
        if let (Stage::Closing { deadline: current, .. }, Some(new)) = (&mut entry.stage, deadline)
            && current.is_none_or(|current| new < current)
        {
            if let Some(old) = current.replace(new) {
                self.deadlines.remove(&(old, grant.id));
            }
            self.deadlines.insert((new, grant.id));
        }
        self.advance(grant.id, false);
        Ok(())
    }

    /// Whether the peer may still reach a grant's memory.
    pub fn holds(&self, grant: Grant) -> bool {
        self.grants.contains_key(&grant.id) || self.releasing.contains(&grant.id)
    }

    /// The value of a grant's oldest notice, or `None` if one may still come.
    pub fn next_notice(&mut self, grant: Grant) -> Result<Option<u64>, Refusal> {
        self.check_ours(grant)?;
        match self.notices.pop(grant.id) {
            None => self.open_entry(grant.id).map(|_| None),
            notice => Ok(notice),
        }
    }

    /// The memory that an operation names and the offset there, if it may use them now.
    pub fn target(&self, operation: &Operation) -> Result<(&M, usize), Refusal> {
        let entry = self.open_entry(operation.grant)?;
        entry.grant.check(operation.action.needs(), operation.offset, operation.len as u64)?;
        if entry.on_device {
            return Err(Refusal::Unreachable);
        }
        Ok((&entry.memory, operation.offset as usize))
    }

    /// Checks an operation that `payload_len` bytes follow, and queues its answer.
    ///
    /// If it is allowed and is no notice, `access` is given its [target](Self::target). That carries out a write, or an
    /// atomic, for which it returns what the word held. A read's bytes are not wanted until its answer is sent.
    pub fn handle_operation(
        &mut self,
        operation: Operation,
        payload_len: usize,
        queue: &mut SendQueue,
        budget: &Budget,
        access: impl FnOnce(&M, usize) -> u64,
    ) -> Result<()> {
        let result = match operation.action {
            Action::Write if payload_len != operation.len => return Err(MALFORMED),
            Action::Notify(value) => self.add_notice(operation.grant, value, budget).map(|()| 0),
            _ => self.target(&operation).map(|(memory, offset)| access(memory, offset)),
        };
        if operation.action == Action::Read {
            queue.push_unsent(Unsent::ReadAnswer(operation));
        } else {
            queue.push(Message::Done(result));
        }
        self.news.push(News::Served);
        Ok(())
    }

    /// The peer has finished with the first `count` grants that we closed.
    pub fn handle_closed(&mut self, count: u64) {
        while let Some(first) = self.closing.first_entry().filter(|first| *first.key() <= count) {
            let id = first.remove();
            self.advance(id, true);
        }
    }

    /// Our end of a queue pair is connected, on the caller's `port`.
    pub fn handle_connected(&mut self, id: QueuePairId, port: usize, queue: &mut SendQueue) {
        self.queue_pairs.insert(id, port);
        self.advance_all(queue);
    }

    /// Our end of a queue pair has been destroyed, or given up before it connected. An empty `cause` means that nothing
    /// was wrong with it.
    pub fn handle_destroyed(&mut self, id: QueuePairId, cause: &str, queue: &mut SendQueue) {
        queue.withdraw(|message| match message {
            Message::Answer(pair, _) | Message::Gone(pair) | Message::Key(_, pair, _) => {
                pair.index == id.index
            }
            _ => false,
        });
        queue.push_with_text(Message::Gone(id), cause.as_bytes());
        if self.queue_pairs.remove(id.index) {
            self.grants.values_mut().for_each(|entry| entry.keys.forget(id.index));
            self.advance_all(queue);
        }
    }

    /// The oldest task for the queue pair at `index`. It is given again until it has an
    /// [outcome](Self::handle_key_outcome).
    pub fn poll_key_task(&mut self, index: usize) -> Option<KeyTask<'_, M>> {
        loop {
            let (id, window) = self.queue_pairs.next_task(index)?;
            if let Some(rkey) = window {
                return Some(KeyTask::Invalidate { grant: id, rkey });
            }
            if let Some(entry) = self.grants.get(&id).filter(|entry| entry.keys.is_wanted(index)) {
                return Some(KeyTask::Make(entry.grant, &entry.memory));
            }
            // Its grant has been revoked in the meantime.
            self.queue_pairs.pop_task(index);
        }
    }

    /// Ends the task that [`poll_key_task`](Self::poll_key_task) has just given.
    pub fn handle_key_outcome(&mut self, index: usize, outcome: KeyOutcome, queue: &mut SendQueue) {
        let id = self.queue_pairs.pop_task(index).expect("a task has just been given");
        let entry = self.grants.get_mut(&id).expect("a grant stays while it has a key");
        let refused = matches!(outcome, KeyOutcome::Refused(_));
        entry.keys.handle_outcome(id, index, outcome, &mut self.queue_pairs, queue);
        if refused && entry.stage == Stage::Open {
            entry.keys.replenish(entry.grant, &mut self.queue_pairs, queue);
        }
    }

    /// The binding or invalidation that was posted for grant `id` has completed, on the queue pair at `index`.
    pub fn handle_key_completion(&mut self, index: usize, id: u64, queue: &mut SendQueue) {
        let Some(entry) = self.grants.get_mut(&id) else { return };
        let is_open = entry.stage == Stage::Open;
        entry.keys.handle_completion(id, index, is_open, &mut self.queue_pairs, queue);
        self.advance(id, false);
    }

    /// The indices of the queue pairs that must be destroyed, since the peer has a key there and has missed its deadline.
    pub fn overdue_queue_pairs(&self, now: Instant) -> impl Iterator<Item = usize> {
        let overdue = self.deadlines.first().filter(|(deadline, _)| *deadline <= now);
        overdue.into_iter().flat_map(|(_, id)| self.grants[id].keys.held_by_peer())
    }

    /// When a queue pair may next become overdue.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Gives back the memory of a revoked grant. The caller must deregister what it has
    /// [registered](KeyOutcome::Registered) for the grant, and then [say so](Self::handle_released).
    pub fn poll_released(&mut self) -> Option<(Grant, M)> {
        self.released.pop_front()
    }

    /// The peer has no way to reach a released grant any more.
    pub fn handle_released(&mut self, grant: Grant) {
        self.releasing.remove(&grant.id);
        self.lent_bytes -= grant.len;
        self.news.push(News::Revoked(grant));
    }

    /// Releases every grant. The channel has ended, and the caller has destroyed every queue pair.
    pub fn end(&mut self) {
        self.queue_pairs = QueuePairs::default();
        self.closing.clear();
        self.deadlines.clear();
        for entry in std::mem::take(&mut self.grants).into_values() {
            self.news.push(News::Notified(entry.grant));
            self.releasing.insert(entry.grant.id);
            self.released.push_back((entry.grant, entry.memory));
        }
    }

    /// Gives back the budget of notices that have been taken.
    pub fn account(&mut self, budget: &Budget) {
        self.notices.account(budget);
    }

    /// What has happened to its grants.
    pub fn news(&mut self) -> &mut NewsQueue {
        &mut self.news
    }

    /// How many grants hold memory.
    pub fn grant_count(&self) -> usize {
        self.grants.len() + self.releasing.len()
    }

    /// The bytes of those grants.
    pub fn lent_bytes(&self) -> u64 {
        self.lent_bytes
    }

    /// The bytes of the grants that are being revoked.
    pub fn revoking_bytes(&self) -> u64 {
        let revoking = self.grants.values().filter(|entry| entry.stage != Stage::Open);
        revoking.map(|entry| entry.grant.len).sum()
    }

    fn check_ours(&self, grant: Grant) -> Result<(), Refusal> {
        if grant.incarnation != self.incarnation || !(1..=self.latest_id).contains(&grant.id) {
            return Err(Refusal::Stale);
        }
        Ok(())
    }

    fn open_entry(&self, id: u64) -> Result<&Entry<M>, Refusal> {
        self.grants.get(&id).filter(|entry| entry.stage == Stage::Open).ok_or(Refusal::Revoked)
    }

    fn add_notice(&mut self, id: u64, value: u64, budget: &Budget) -> Result<(), Refusal> {
        let grant = self.open_entry(id)?.grant;
        self.notices.push(id, value, budget)?;
        self.news.push(News::Notified(grant));
        Ok(())
    }

    /// Takes the revocation of a grant as far as it can go.
    fn advance(&mut self, id: u64, peer_has_finished: bool) {
        let Some(entry) = self.grants.get_mut(&id) else { return };
        if let Stage::Closing { number, deadline } = entry.stage
            && (peer_has_finished || entry.keys.held_by_peer().next().is_none())
        {
            self.closing.remove(&number);
            if let Some(deadline) = deadline {
                self.deadlines.remove(&(deadline, id));
            }
            entry.stage = Stage::Invalidating;
        }
        if entry.stage == Stage::Invalidating {
            entry.keys.take_back(id, &mut self.queue_pairs);
            if entry.keys.is_empty()
                && let Some(entry) = self.grants.remove(&id)
            {
                self.releasing.insert(id);
                self.released.push_back((entry.grant, entry.memory));
            }
        }
    }

    /// Follows a change in the queue pairs: open grants may need keys, and the others may have lost their last.
    fn advance_all(&mut self, queue: &mut SendQueue) {
        let mut revoking = Vec::new();
        for entry in self.grants.values_mut() {
            if entry.stage == Stage::Open {
                entry.keys.replenish(entry.grant, &mut self.queue_pairs, queue);
            } else {
                revoking.push(entry.grant.id);
            }
        }
        for id in revoking {
            self.advance(id, false);
        }
    }
}
