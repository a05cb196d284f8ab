//! The borrower's queue pairs: opening them, spreading work over them, and replacing them.
//!
//! When one breaks, its pieces are suspended until the owner says that its end is gone too, since until then they
//! may still land, and it is not opened again before that. Each uses the ports of one of the companion's paths, so that rails are found, paired and probed only
//! there. After a failure none is opened until its path has answered again.

use std::time::Instant;

use slipring_fabric::{Checkpoint, QueueId};
use slipring_proto::Backoff;
use slipring_proto::remote::{Action, GrantKeys, Key, Message, Piece, QueuePairId, Rights};

use super::io::{AdapterUse, CompanionPath, Environment};
use super::output::Output;
use super::posting::Posting;
use super::queue_pair::{QueuePair, Role};
use super::request::Borrower;
use super::work_queue::{SlotCosts, Staged, WorkQueue};
use crate::Channel;
use crate::lane::{RETRY, RailEnd, RailId};

#[derive(Debug)]
struct End {
    pair: QueuePair,
    work: WorkQueue,
    /// It takes no more work, and is closed when it has none.
    is_draining: bool,
    /// It drains so that it can be opened on another path.
    is_moving: bool,
    backoff: Backoff,
    reopen_at: Option<Instant>,
    owners_end: OwnersEnd,
}

/// What is known of the other end of a queue pair, once either end has begun to close it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum OwnersEnd {
    /// Neither has, or both ends are gone.
    Settled,
    /// It is gone, and ours is not yet.
    Gone,
    /// Ours is gone, and the owner has been asked to follow.
    Awaited,
}

impl End {
    /// If the queue pair has just been closed, suspends its pieces and forgets its keys.
    fn handle_closure(
        &mut self,
        borrower: &mut Borrower,
        doubts_paths: &mut bool,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        let Some(cause) = self.pair.take_close_cause() else { return };
        self.work.suspend();
        if self.pair.withdraw_offer(&mut out.messages) && self.owners_end != OwnersEnd::Gone {
            out.messages.push(Message::Down(self.pair.id()));
            self.owners_end = OwnersEnd::Awaited;
        } else {
            self.settle(borrower);
        }
        self.is_moving = false;
        borrower.grants.forget_keys(self.pair.id().index);
        if !cause.is_empty() {
            self.reopen_at = Some(env.now() + self.backoff.fail(env.random()));
            *doubts_paths = true;
            out.explain(&cause);
        }
    }

    /// Notes that both ends are gone.
    fn settle(&mut self, borrower: &mut Borrower) {
        self.owners_end = OwnersEnd::Settled;
        self.work.resume(borrower);
    }

    fn takes_work(&self) -> bool {
        !self.is_draining && self.pair.queue().is_some()
    }

    /// Whether keys for it are worth waiting for: it works, or is being set up and has not failed.
    fn is_promising(&self) -> bool {
        self.takes_work()
            || !self.is_draining && self.backoff.failures == 0 && !self.pair.is_closed()
    }
}

/// How many queue pairs share a path's port, and how many the path. The fields compare in their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PathLoad {
    on_port: usize,
    on_path: usize,
    port: usize,
    path: usize,
}

/// Whether an adapter should carry a piece.
#[derive(Debug, Clone, Copy)]
pub(super) enum Choice {
    /// On the queue pair at this index, with this key.
    QueuePair(usize, Key),
    /// Later, when a key has come or a rate has been measured.
    Wait,
    NoAdapter,
}

#[derive(Debug)]
pub(super) struct Requester {
    channel: Channel,
    ends: Vec<End>,
    paths: Vec<CompanionPath>,
    /// The most of those that have been sound at once.
    most_sound: usize,
    is_striped: bool,
    /// A queue pair has failed, so the companion must show again which paths work.
    doubts_paths: bool,
}

impl Requester {
    pub(super) fn new(channel: Channel) -> Self {
        Self {
            channel,
            ends: Vec::new(),
            paths: Vec::new(),
            most_sound: 0,
            is_striped: false,
            doubts_paths: false,
        }
    }

    /// Learns the companion's paths, and whether its messages can take any of them.
    pub(super) fn set_paths(
        &mut self,
        paths: impl Iterator<Item = CompanionPath>,
        is_striped: bool,
    ) {
        self.paths.clear();
        self.paths.extend(paths);
        self.most_sound = self.most_sound.max(self.paths.iter().filter(|path| path.sound).count());
        self.is_striped = is_striped;
    }

    /// Our end of one of the companion's paths.
    pub(super) fn site(&self, path: usize) -> Option<RailEnd> {
        self.paths.get(path)?.site
    }

    pub(super) fn pairs(&mut self) -> impl Iterator<Item = &mut QueuePair> {
        self.ends.iter_mut().map(|end| &mut end.pair)
    }

    pub(super) fn take_doubt(&mut self) -> bool {
        std::mem::take(&mut self.doubts_paths)
    }

    /// Opens as many queue pairs as are wanted, and closes the others.
    pub(super) fn run(
        &mut self,
        (adapter, posting): (AdapterUse, &Posting),
        borrower: &mut Borrower,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        let wanted = if adapter == AdapterUse::Unwanted {
            0
        } else {
            posting.queue_pairs_for(self.most_sound)
        };
        let may_open = adapter == AdapterUse::Working && !borrower.grants.is_empty();
        while may_open && self.ends.len() < wanted {
            self.ends.push(End {
                pair: QueuePair::new(self.channel, Role::Borrower, self.ends.len()),
                work: WorkQueue::default(),
                is_draining: false,
                is_moving: false,
                backoff: RETRY,
                reopen_at: None,
                owners_end: OwnersEnd::Settled,
            });
        }
        if may_open && self.paths.len() > 1 {
            self.rebalance();
        }
        for index in 0..self.ends.len() {
            let end = &mut self.ends[index];
            end.is_draining = index >= wanted || end.is_moving;
            end.reopen_at.take_if(|time| *time <= env.now());
            let is_ready = end.pair.is_closed()
                && end.reopen_at.is_none()
                && end.owners_end == OwnersEnd::Settled;
            if may_open
                && is_ready
                && !end.is_draining
                && let Some(PathLoad { path, .. }) = self.path_loads().min()
            {
                let pair = &mut self.ends[index].pair;
                pair.open(pair.id().generation + 1, (path, self.paths[path].site), None, env);
            }
            let end = &mut self.ends[index];
            let was_closed = end.pair.is_closed();
            end.pair.poll(env);
            if end.is_draining && !end.pair.has_work() {
                end.pair.close("", env);
            }
            if end.pair.is_closed() && !was_closed {
                // The next run may open it again.
                out.retry_at(env.now());
            }
            end.handle_closure(borrower, &mut self.doubts_paths, out, env);
        }
    }

    /// The load of each path that is sound.
    fn path_loads(&self) -> impl Iterator<Item = PathLoad> {
        let sound =
            self.paths.iter().enumerate().filter(|(_, path)| path.sound && !self.doubts_paths);
        sound.filter_map(|(path, CompanionPath { site, .. })| {
            let port = site.as_ref()?.port;
            let mut load = PathLoad { on_port: 0, on_path: 0, port, path };
            for used in self.ends.iter().filter_map(|end| end.pair.port_and_path()) {
                load.on_port += usize::from(used.0 == port);
                load.on_path += usize::from(used.1 == path);
            }
            Some(load)
        })
    }

    /// Moves one queue pair at a time from the fullest path to the emptiest, such as one that has returned.
    fn rebalance(&mut self) {
        let is_settled =
            |end: &End| if end.pair.is_closed() { end.is_draining } else { !end.is_moving };
        if !self.ends.iter().all(is_settled) {
            return;
        }
        let Some((least, most)) = self.path_loads().min().zip(self.path_loads().max()) else {
            return;
        };
        let is_uneven = if least.port == most.port {
            most.on_path > least.on_path + 1
        } else {
            most.on_port > least.on_port + 1
        };
        let fullest = Some((most.port, most.path));
        if is_uneven
            && let Some(end) = self.ends.iter_mut().rfind(|end| end.pair.port_and_path() == fullest)
        {
            end.is_moving = true;
        }
    }

    /// Chooses among the queue pairs on which the grant of `piece` has a key.
    ///
    /// On one path that is the least loaded, and a full one comes last. Across paths it is the one that would finish first.
    pub(super) fn choose(
        &self,
        piece: &Piece,
        borrower: &mut Borrower,
        env: &impl Environment,
    ) -> Choice {
        let wants_adapter = piece.action.is_transfer()
            || piece.action.is_atomic() && allows_adapter_atomics(piece.grant, borrower);
        let backlog = borrower.window.bytes() as u64;
        if !wants_adapter || self.ends.is_empty() {
            return Choice::NoAdapter;
        }
        let Some(GrantKeys { keys, is_final, .. }) = borrower.grants.keys(piece.grant) else {
            return Choice::NoAdapter;
        };
        let now = self.is_striped.then(|| env.read_clock());
        let cost = |End { work, pair, .. }: &End| match now {
            None => (work.free_slots(pair, env) < 2, work.estimator().queued()),
            Some(now) => (false, (1e9 * work.estimator().finish(piece.len, backlog, now)) as u64),
        };
        let usable = self.ends.iter().zip(keys).filter(|(end, _)| end.takes_work());
        let keyed = usable.filter_map(|(end, key)| Some((end, (*key)?)));
        match keyed.min_by_key(|(end, _)| cost(end)) {
            Some((end, _)) if self.is_striped && end.work.estimator().is_beyond_its_reading() => {
                Choice::Wait
            }
            Some((end, key)) if self.can_carry(end.pair.id().index, key, piece.action, env) => {
                Choice::QueuePair(end.pair.id().index, key)
            }
            None if !*is_final && self.ends.iter().any(End::is_promising) => Choice::Wait,
            _ => Choice::NoAdapter,
        }
    }

    pub(super) fn can_carry(
        &self,
        index: usize,
        key: Key,
        action: Action,
        env: &impl Environment,
    ) -> bool {
        let has_atomics = |rail| env.rails().capabilities(rail).atomics;
        action.is_transfer()
            || action.is_atomic() && key.atomics && self.rail(index).is_some_and(has_atomics)
    }

    /// The rail of the queue pair at `index`, if that is connected.
    pub(super) fn rail(&self, index: usize) -> Option<RailId> {
        self.ends[index].pair.queue().map(|(rail, _)| rail)
    }

    pub(super) fn is_striped(&self) -> bool {
        self.is_striped
    }

    pub(super) fn free_slots(&self, index: usize, env: &impl Environment) -> usize {
        self.ends[index].work.free_slots(&self.ends[index].pair, env)
    }

    /// Gives a work request to the queue pair at `index`, for its next [`post`](Self::post).
    pub(super) fn push(
        &mut self,
        index: usize,
        staged: Staged,
        pieces: impl Iterator<Item = Piece>,
        (costs, now): (SlotCosts, Instant),
        borrower: &mut Borrower,
    ) {
        let End { pair, work, .. } = &mut self.ends[index];
        let Piece { grant, action, .. } = staged.run.whole;
        work.push(pair, staged, pieces, costs, now);
        // A WRITE that has a flush of its own completes only when it is in memory.
        if action != Action::Read
            && !costs.flushes_writes()
            && let Some(keys) = borrower.grants.keys(grant)
        {
            keys.latest_write[index] = work.count();
        }
    }

    /// Whether all that adapters have written to grant `id` is in the owner's memory. If not, it sets about finding out.
    ///
    /// An adapter can acknowledge bytes that it has yet to place. A message could pass them, since any message may end
    /// up on TCP. So whatever the owner's processor is to do waits for a flush behind them.
    pub(super) fn flush_writes(
        &mut self,
        id: u64,
        borrower: &mut Borrower,
        env: &impl Environment,
    ) -> bool {
        let mut is_flushed = true;
        if !self.ends.is_empty()
            && let Some(keys) = borrower.grants.keys(id)
        {
            for (end, &count) in self.ends.iter_mut().zip(&keys.latest_write) {
                is_flushed &= end.work.flush(count, &mut end.pair, env);
            }
        }
        is_flushed
    }

    /// Rings the doorbell of each queue pair that has new work.
    pub(super) fn post(
        &mut self,
        checkpoint: &mut Checkpoint,
        borrower: &mut Borrower,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        for end in &mut self.ends {
            if let Err(error) = end.work.post(&end.pair, checkpoint, out, env) {
                end.pair.close(&error.to_string(), env);
                end.handle_closure(borrower, &mut self.doubts_paths, out, env);
                out.retry_at(env.now());
            }
        }
    }

    /// Follows the queue pairs that have been closed.
    pub(super) fn handle_closures(
        &mut self,
        borrower: &mut Borrower,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        for end in &mut self.ends {
            end.handle_closure(borrower, &mut self.doubts_paths, out, env);
        }
    }

    /// The queue pair that a message names, unless that has since been closed.
    pub(super) fn current(&mut self, id: QueuePairId) -> Option<&mut QueuePair> {
        self.ends.get_mut(id.index).map(|end| &mut end.pair).filter(|pair| pair.is_current(id))
    }

    pub(super) fn handle_gone(
        &mut self,
        id: QueuePairId,
        reason: &str,
        borrower: &mut Borrower,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        let Some(end) = self.ends.get_mut(id.index).filter(|end| end.pair.id() == id) else {
            return;
        };
        if end.pair.is_closed() {
            return end.settle(borrower);
        }
        end.owners_end = OwnersEnd::Gone;
        end.pair.close(
            &if reason.is_empty() { String::new() } else { format!("at the peer, {reason}") },
            env,
        );
        end.handle_closure(borrower, &mut self.doubts_paths, out, env);
    }

    /// The work requests up to the one with `token` have succeeded, if `queue` is one of ours.
    pub(super) fn handle_completion(
        &mut self,
        queue: (RailId, QueueId),
        token: u64,
        checkpoint: &mut Checkpoint,
        borrower: &mut Borrower,
        env: &impl Environment,
    ) {
        if let Some(end) = self.ends.iter_mut().find(|end| end.pair.queue() == Some(queue)) {
            checkpoint.completed((end.pair.id().index as u64, token), || env.read_clock());
            end.backoff = RETRY;
            let clock = || self.is_striped.then(|| env.read_clock());
            end.work.complete(token, &mut end.pair, borrower, clock);
        }
    }

    /// Whether it waits for a completion.
    pub(super) fn has_work(&self) -> bool {
        self.ends.iter().any(|end| end.pair.has_work())
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.ends.iter().filter_map(|end| end.reopen_at).min()
    }

    pub(super) fn working_queue_pairs(&self) -> usize {
        self.ends.iter().filter(|end| end.takes_work()).count()
    }
}

pub(super) fn allows_adapter_atomics(id: u64, borrower: &Borrower) -> bool {
    borrower
        .grants
        .open_grant(id)
        .is_some_and(|grant| grant.rights().contains(Rights::ADAPTER_ATOMIC))
}
