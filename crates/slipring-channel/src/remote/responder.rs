//! The owner's ends of the queue pairs that the peer's requests arrive on, and the keys that it makes there.
//!
//! Where the adapter has sound memory windows, a grant's store is registered once and each key is a window. Otherwise
//! the grant is registered by itself.

use std::collections::BTreeMap;
use std::time::Instant;

use slipring_fabric::{Access, Error, Event as Completion, Failure, QueueId, Region, Remote};
use slipring_proto::remote::{Grant, Key, KeyOutcome, KeyTask, QueuePairId, Rights};

use super::io::Environment;
use super::output::{FULL_QUEUE_PAUSE, Output};
use super::queue_pair::{Loss, QueuePair, Role, SetupResult};
use crate::Channel;
use crate::lane::{RailEnd, RailId};
use crate::region::Shared;

pub(super) type Owner = slipring_proto::remote::Owner<Shared>;

/// mlx5 refuses to bind more.
const MAX_WINDOW_BYTES: usize = 1 << 31;

#[derive(Debug)]
struct End {
    pair: QueuePair,
    /// Bindings and invalidations that have not completed.
    posted: usize,
}

#[derive(Debug)]
pub(super) struct Responder {
    channel: Channel,
    ends: Vec<End>,
    /// The grants that are registered by themselves, by their id.
    registrations: BTreeMap<u64, Vec<(RailId, Region)>>,
}

impl Responder {
    pub(super) fn new(channel: Channel) -> Self {
        Self { channel, ends: Vec::new(), registrations: BTreeMap::new() }
    }

    /// Does all that `owner` wants of adapters, and takes set-ups further.
    pub(super) fn run(&mut self, owner: &mut Owner, out: &mut Output, env: &mut impl Environment) {
        self.close_overdue(owner, out, env);
        for index in 0..self.ends.len() {
            let result = self.ends[index].pair.poll_setup(env).and_then(|()| {
                self.do_key_tasks(index, owner, out, env).map_err(|error| error.to_string())
            });
            if let Err(cause) = result {
                self.close(index, &cause, owner, out, env);
                // Its grants' new keys may be for queue pairs that have had their turn.
                out.retry_at(env.now());
            }
        }
        self.release(owner, env);
    }

    /// Destroys the queue pairs of a peer that has not answered a revocation in time.
    pub(super) fn close_overdue(
        &mut self,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        while let Some(index) = owner.overdue_queue_pair(env.now()) {
            self.close(index, "", owner, out, env);
        }
    }

    /// Lets go of the memory of revoked grants. If a device will not deregister one, it is leaked.
    pub(super) fn release(&mut self, owner: &mut Owner, env: &mut impl Environment) {
        while let Some((grant, memory)) = owner.poll_released() {
            for (rail, region) in self.registrations.remove(&grant.id()).unwrap_or_default() {
                // A rail that is gone has taken its registrations with it.
                if let Some(mut rail) = env.rails_mut().get(rail)
                    && let Err(error) = rail.domain().deregister(&region)
                {
                    tracing::error!(%error, "cannot take a grant back from the adapter; leaking its memory");
                    std::mem::forget(memory.clone());
                }
            }
        }
    }

    /// An error is one of the queue pair.
    fn do_key_tasks(
        &mut self,
        index: usize,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut impl Environment,
    ) -> Result<(), Error> {
        let Some((rail, queue)) = self.ends[index].pair.queue() else { return Ok(()) };
        while let Some(task) = owner.poll_key_task(index) {
            let result = match task {
                KeyTask::Invalidate { grant, rkey } => {
                    let posted = env.rails_mut().rail(rail).domain().unbind(queue, rkey, grant);
                    posted.map(|()| KeyOutcome::Invalidating)
                }
                KeyTask::Make(grant, memory) => {
                    match self.make_key(grant, memory, (rail, queue), env) {
                        result @ (Ok(_) | Err(Error::Full | Error::Broken(_))) => result,
                        Err(refusal) => Ok(KeyOutcome::Refused(refusal.to_string())),
                    }
                }
            };
            match result {
                Ok(KeyOutcome::Binding(_) | KeyOutcome::Invalidating) => {
                    self.ends[index].posted += 1;
                }
                Ok(KeyOutcome::Registered(_)) => {}
                // The grant is tried next on another queue pair, which may have had its turn.
                Ok(KeyOutcome::Refused(_)) => out.retry_at(env.now()),
                Err(Error::Full) => {
                    out.retry_at(env.now() + FULL_QUEUE_PAUSE);
                    break;
                }
                Err(error) => return Err(error),
            }
            owner.handle_key_outcome(index, result?, &mut out.messages);
        }
        Ok(())
    }

    fn make_key(
        &mut self,
        grant: Grant,
        memory: &Shared,
        (rail_id, queue): (RailId, QueueId),
        env: &mut impl Environment,
    ) -> Result<KeyOutcome, Error> {
        // An adapter's atomics are not atomic against another's, and a peer cannot be kept to one.
        let atomics = grant.rights().contains(Rights::ADAPTER_ATOMIC)
            && env.has_one_adapter()
            && env.rails().capabilities(rail_id).atomics;
        let key = |remote: Remote| Key { address: remote.address, rkey: remote.key, atomics };
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, grant.rights().contains(Rights::READ));
        access.set(Access::REMOTE_WRITE, grant.rights().contains(Rights::WRITE));
        access.set(Access::REMOTE_ATOMIC, atomics);
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            memory.expose_to_adapter();
        }
        let mut registered = self.registrations.get(&grant.id()).into_iter().flatten();
        if let Some((_, region)) = registered.find(|(rail, _)| *rail == rail_id) {
            return Ok(KeyOutcome::Registered(key(region.remote())));
        }

        let mut rail = env.rails_mut().rail(rail_id);
        let ((store, offset), len, caps) = (memory.place(), memory.len(), rail.capabilities());
        let fits_a_window = caps.memory_windows
            && (!caps.windows_overreach || len == store.memory.len())
            && len <= MAX_WINDOW_BYTES
            && !store.is_on_device();
        if fits_a_window && let Ok(range) = rail.name_in_store(store, offset, len) {
            match rail.domain().bind(queue, range, access, grant.id()) {
                Ok(remote) => return Ok(KeyOutcome::Binding(key(remote))),
                Err(error @ (Error::Full | Error::Broken(_))) => return Err(error),
                Err(error) => {
                    tracing::debug!(%error, "no memory window; registering the grant instead")
                }
            }
        }
        let region = rail.register(store.memory.slice(offset, len), access)?;
        let outcome = KeyOutcome::Registered(key(region.remote()));
        self.registrations.entry(grant.id()).or_default().push((rail_id, region));
        Ok(outcome)
    }

    /// Destroys a queue pair, and tells the peer. An empty `cause` means that nothing is wrong with it.
    fn close(
        &mut self,
        index: usize,
        cause: &str,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        let end = &mut self.ends[index];
        end.pair.close(&mut out.messages, env);
        end.posted = 0;
        owner.handle_destroyed(end.pair.id(), cause, &mut out.messages);
    }

    /// Destroys each queue pair that is `doomed`.
    fn close_if<E: Environment>(
        &mut self,
        doomed: impl Fn(&mut End, &E) -> bool,
        cause: &str,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut E,
    ) {
        for index in 0..self.ends.len() {
            if doomed(&mut self.ends[index], env) {
                self.close(index, cause, owner, out, env);
            }
        }
    }

    /// The peer offers a queue pair, on a path of the companion and our end of that.
    pub(super) fn handle_offer(
        &mut self,
        (id, offer): (QueuePairId, Vec<u8>),
        path: (usize, Option<RailEnd>),
        owner: &mut Owner,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        for index in self.ends.len()..=id.index {
            self.ends
                .push(End { pair: QueuePair::new(self.channel, Role::Owner, index), posted: 0 });
        }
        if !self.ends[id.index].pair.is_closed() {
            self.close(id.index, "", owner, out, env);
        }
        self.ends[id.index].pair.open(id.generation, path, Some(offer), env);
    }

    pub(super) fn handle_down(
        &mut self,
        id: QueuePairId,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        self.close_if(|end, _| end.pair.is_current(id), "", owner, out, env);
    }

    pub(super) fn handle_prepared(
        &mut self,
        index: usize,
        result: SetupResult,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        let Some(End { pair, .. }) = self.ends.get_mut(index) else { return };
        match pair.handle_prepared(result, &mut out.messages, env) {
            Ok(None) => {}
            Ok(Some(port)) => owner.handle_connected(pair.id(), port, &mut out.messages),
            Err(error) => self.close(index, &error.to_string(), owner, out, env),
        }
    }

    pub(super) fn handle_completion(
        &mut self,
        rail: RailId,
        completion: Completion,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        let queue = Some((rail, completion.queue()));
        let Some(index) = self.ends.iter().position(|end| end.pair.queue() == queue) else {
            return;
        };
        match completion {
            Completion::Completed { token: grant, .. } => {
                self.ends[index].posted -= 1;
                self.ends[index].pair.note_progress();
                owner.handle_key_completion(index, grant, &mut out.messages);
            }
            Completion::Failed { cause, .. } | Completion::Broken { cause, .. } => {
                self.close(index, &cause.to_string(), owner, out, env);
            }
            Completion::Received { .. } => {}
        }
    }

    pub(super) fn lose_rail(
        &mut self,
        loss: Loss,
        cause: &str,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut impl Environment,
    ) {
        self.close_if(|end, _| end.pair.depends_on(loss), cause, owner, out, env);
    }

    pub(super) fn close_stalled<E: Environment>(
        &mut self,
        owner: &mut Owner,
        out: &mut Output,
        env: &mut E,
    ) {
        let is_stalled = |end: &mut End, env: &E| end.pair.check_stalled(end.posted > 0, env);
        self.close_if(is_stalled, &Failure::Device.to_string(), owner, out, env);
    }

    /// Destroys every queue pair, and only then lets go of every grant's memory.
    pub(super) fn end(&mut self, owner: &mut Owner, out: &mut Output, env: &mut impl Environment) {
        for mut end in self.ends.drain(..) {
            end.pair.close(&mut out.messages, env);
        }
        owner.end();
        self.release(owner, env);
    }

    /// Whether it waits for a completion.
    pub(super) fn has_work(&self) -> bool {
        self.ends.iter().any(|end| end.posted > 0)
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.ends.iter().filter_map(|end| end.pair.setup_deadline()).min()
    }
}
