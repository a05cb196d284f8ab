//! The keys by which a peer's adapter reaches our grants, and our ends of the queue pairs that it uses.
//!
//! Where the adapter has sound memory windows, a grant's store is registered once and each key is a window. Otherwise
//! the grant is registered by itself.

use std::collections::VecDeque;
use std::time::Duration;

use slipring_fabric::{Access, Error, Event as Completion, Failure, Region, Remote};
use slipring_link::Prepared;

use super::desk::{Desk, Note};
use super::line::{Line, Loss, Role};
use super::owner::{Lent, Owner, Stage};
use crate::lane::RailId;
use crate::remote::Environment;
use crate::remote::posting::MAX_LANES;
use crate::remote::wire::{LaneId, Message, PIECE_BYTES};
use crate::remote::{News, Rights};

/// mlx5 refuses to bind more.
const MAX_WINDOW_BYTES: usize = 1 << 31;
/// How soon to try again when the completion queue had no room.
pub(super) const CROWDED_PAUSE: Duration = Duration::from_millis(1);

/// A grant's key on one queue pair.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Key {
    #[default]
    None,
    Wanted,
    Binding(Remote),
    /// The peer has been told of these two.
    Window(u32),
    Registered,
    Unbinding,
}

#[derive(Debug, Default)]
pub(super) struct Keys {
    lanes: [Key; MAX_LANES],
    registrations: Vec<(RailId, Region)>,
    /// The ports whose adapters have refused it, and until the peer has been told, why.
    refused: Vec<usize>,
    refusal: Option<String>,
}

impl Keys {
    /// The queue pairs on which the peer has a key.
    pub(super) fn told(&self) -> impl Iterator<Item = usize> {
        (0..MAX_LANES)
            .filter(|&index| matches!(self.lanes[index], Key::Window(_) | Key::Registered))
    }

    /// Starts to invalidate the windows of grant `id`. Returns whether they are all gone.
    pub(super) fn take_back(&mut self, id: u64, gates: &mut [Gate]) -> bool {
        for (key, gate) in self.lanes.iter_mut().zip(gates) {
            match *key {
                Key::Wanted | Key::Registered => *key = Key::None,
                Key::Window(window) => {
                    gate.chores.push_back((id, Some(window)));
                    *key = Key::Unbinding;
                }
                Key::None | Key::Binding(_) | Key::Unbinding => {}
            }
        }
        self.lanes == [Key::None; MAX_LANES]
    }
}

#[derive(Debug)]
pub(super) struct Gate {
    pub(super) line: Line,
    /// Grants that need a key here, or to have this one invalidated.
    chores: VecDeque<(u64, Option<u32>)>,
    posted: usize,
}

fn access(rights: Rights) -> Access {
    let pairs = [
        (Rights::READ, Access::REMOTE_READ),
        (Rights::WRITE, Access::REMOTE_WRITE),
        (Rights::ADAPTER_ATOMIC, Access::REMOTE_ATOMIC),
    ];
    pairs
        .into_iter()
        .filter(|(right, _)| rights.contains(*right))
        .map(|(_, access)| access)
        .collect()
}

/// An adapter's atomics are not atomic against another's, and a peer cannot be kept to one.
fn has_atomics(line: &Line, env: &impl Environment) -> bool {
    env.has_one_adapter()
        && line.place().is_some_and(|(rail, _)| env.rails().capabilities(rail).atomics)
}

impl Lent {
    /// Lets go of the memory, whose windows are gone. If a device will not deregister it, it is leaked.
    pub(super) fn release(self, desk: &mut Desk, env: &mut impl Environment) {
        for (rail, region) in &self.keys.registrations {
            // A rail that is gone has taken its registrations with it.
            if let Some(Err(error)) =
                env.rails_mut().get(*rail).map(|mut rail| rail.domain().deregister(region))
            {
                tracing::error!(%error, "cannot take a grant back from the adapter; leaking its memory");
                std::mem::forget(self.memory.clone());
            }
        }
        desk.tell(News::Revoked(self.grant));
    }

    /// Makes a key for the connected queue pair of `line`.
    fn make_key(
        &mut self,
        line: &Line,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) -> Result<Key, Error> {
        let (id, queue) = line.place().ok_or(Failure::Flushed)?;
        let atomics = has_atomics(line, env);
        let (rail, (store, offset), len) =
            (&mut env.rails_mut().rail(id), self.memory.place(), self.memory.len());
        let (mut access, caps) = (access(self.grant.rights()), rail.capabilities());
        if !atomics {
            access.remove(Access::REMOTE_ATOMIC);
        }
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            self.memory.expose_to_adapter();
        }
        let known = self.keys.registrations.iter().find(|(rail, _)| *rail == id);
        let by_window = caps.memory_windows
            && (!caps.windows_overreach || len == store.memory.len())
            && len <= MAX_WINDOW_BYTES
            && !store.is_on_device()
            && known.is_none();
        if by_window && let Ok(range) = rail.name_in_store(store, offset, len) {
            match rail.domain().bind(queue, range, access, self.grant.id) {
                result @ (Ok(_) | Err(Error::Full | Error::Broken(_))) => {
                    return result.map(Key::Binding);
                }
                Err(error) => {
                    tracing::debug!(%error, "no memory window; registering the grant instead")
                }
            }
        }
        let remote = if let Some((_, region)) = known {
            region.remote()
        } else {
            let region = rail.register(store.memory.slice(offset, len), access)?;
            self.keys.registrations.push_mut((id, region)).1.remote()
        };
        self.tell_key(line, remote, desk, env);
        Ok(Key::Registered)
    }

    fn tell_key(
        &self,
        line: &Line,
        Remote { key, address }: Remote,
        desk: &mut Desk,
        env: &impl Environment,
    ) {
        let atomics =
            self.grant.rights().contains(Rights::ADAPTER_ATOMIC) && has_atomics(line, env);
        desk.say(Message::Key { id: self.grant.id, lane: line.id, key, address, atomics });
    }
}

impl Owner {
    /// Sees to it that an open grant has a key on some queue pair, and a long one on all, or else tells the peer.
    pub(super) fn give_keys(&mut self, id: u64, desk: &mut Desk) {
        let Some(Lent { keys, memory, .. }) =
            self.lent.get_mut(&id).filter(|lent| lent.stage == Stage::Open)
        else {
            return;
        };
        let count = self.gates.len();
        for index in (0..count).map(|step| (id as usize + step) % count) {
            let gate = &mut self.gates[index];
            let willing = gate.line.site.is_some_and(|site| !keys.refused.contains(&site.port));
            let wanted = memory.len() > PIECE_BYTES || keys.lanes == [Key::None; MAX_LANES];
            if wanted && willing && keys.lanes[index] == Key::None && gate.line.place().is_some() {
                keys.lanes[index] = Key::Wanted;
                gate.chores.push_back((id, None));
            }
        }
        if let Some(reason) = keys.refusal.take_if(|_| keys.lanes == [Key::None; MAX_LANES]) {
            desk.push(Note::text(Message::NoKey { id }, reason.as_bytes()));
        }
    }

    fn give_all_keys(&mut self, desk: &mut Desk, env: &mut impl Environment) {
        for id in Vec::from_iter(self.lent.keys().copied()) {
            self.give_keys(id, desk);
            self.settle(id, desk, env);
        }
    }

    pub(super) fn tend_gate(&mut self, index: usize, desk: &mut Desk, env: &mut impl Environment) {
        if let Err(cause) =
            self.gates[index].line.tend(desk, env).and_then(|()| self.do_chores(index, desk, env))
        {
            self.close_gate(index, &cause, desk, env);
            // Its grants' new keys may be for queue pairs that have had their turn.
            desk.run_again(env.now());
        }
    }

    fn do_chores(
        &mut self,
        index: usize,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) -> Result<(), String> {
        let (gate, mut refused) = (&mut self.gates[index], Vec::new());
        while let (Some(&(id, window)), Some((rail, queue))) =
            (gate.chores.front(), gate.line.place())
        {
            let lent = self.lent.get_mut(&id).filter(|lent| lent.keys.lanes[index] == Key::Wanted);
            let done = match (window, lent) {
                (Some(key), _) => {
                    env.rails_mut().rail(rail).domain().unbind(queue, key, id).map(|()| true)
                }
                (None, None) => Ok(false),
                (None, Some(lent)) => match lent.make_key(&gate.line, desk, env) {
                    Err(error @ (Error::Full | Error::Broken(_))) => Err(error),
                    Err(error) => {
                        (lent.keys.lanes[index], lent.keys.refusal) =
                            (Key::None, Some(error.to_string()));
                        lent.keys.refused.extend(gate.line.site.map(|site| site.port));
                        refused.push(id);
                        Ok(false)
                    }
                    Ok(key) => {
                        lent.keys.lanes[index] = key;
                        Ok(key != Key::Registered)
                    }
                },
            };
            match done {
                Ok(posted) => gate.posted += usize::from(posted),
                Err(Error::Full) => {
                    desk.run_again(env.now() + CROWDED_PAUSE);
                    break;
                }
                Err(error) => return Err(error.to_string()),
            }
            gate.chores.pop_front();
        }
        for id in refused {
            self.give_keys(id, desk);
            desk.run_again(env.now());
        }
        Ok(())
    }

    pub(super) fn handle_completion(
        &mut self,
        rail: RailId,
        completion: Completion,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        let place = Some((rail, completion.queue()));
        let Some(index) = self.gates.iter().position(|gate| gate.line.place() == place) else {
            return;
        };
        let (gate, id) = match completion {
            Completion::Completed { token, .. } => (&mut self.gates[index], token),
            Completion::Failed { cause, .. } | Completion::Broken { cause, .. } => {
                return self.close_gate(index, &cause.to_string(), desk, env);
            }
            Completion::Received { .. } => return,
        };
        gate.posted -= 1;
        gate.line.note_progress();
        let Some(lent) = self.lent.get_mut(&id) else { return };
        lent.keys.lanes[index] = match lent.keys.lanes[index] {
            Key::Binding(remote) if lent.stage == Stage::Open => {
                lent.tell_key(&gate.line, remote, desk, env);
                Key::Window(remote.key)
            }
            Key::Binding(remote) => {
                gate.chores.push_back((id, Some(remote.key)));
                Key::Unbinding
            }
            _ => Key::None,
        };
        self.settle(id, desk, env);
    }

    /// Destroys a queue pair, and tells the peer. An empty `cause` means that nothing is wrong with it.
    pub(super) fn close_gate(
        &mut self,
        index: usize,
        cause: &str,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        let gate = &mut self.gates[index];
        let was_up = gate.line.place().is_some();
        gate.line.close(env);
        (gate.chores, gate.posted) = (VecDeque::new(), 0);
        desk.withdraw(|message| match message {
            Message::Answer(lane, _) | Message::Gone(lane) | Message::Key { lane, .. } => {
                lane.index == index
            }
            _ => false,
        });
        desk.push(Note::text(Message::Gone(gate.line.id), cause.as_bytes()));
        if was_up {
            self.lent.values_mut().for_each(|lent| lent.keys.lanes[index] = Key::None);
            self.give_all_keys(desk, env);
        }
    }

    pub(super) fn handle_offer(
        &mut self,
        id: LaneId,
        path: usize,
        offer: Vec<u8>,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        while self.gates.len() <= id.index {
            let line = Line::new(Role::Owner, self.gates.len());
            self.gates.push(Gate { line, chores: VecDeque::new(), posted: 0 });
        }
        if !self.gates[id.index].line.is_idle() {
            self.close_gate(id.index, "", desk, env);
        }
        self.gates[id.index].line.begin(id.generation, path, Some(offer), desk, env);
    }

    pub(super) fn handle_down(&mut self, id: LaneId, desk: &mut Desk, env: &mut impl Environment) {
        if self.gates.get(id.index).is_some_and(|gate| gate.line.id == id && !gate.line.is_idle()) {
            self.close_gate(id.index, "", desk, env);
        }
    }

    pub(super) fn handle_prepared(
        &mut self,
        index: usize,
        result: slipring_fabric::Result<Box<Prepared>>,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        match self.gates.get_mut(index).map(|gate| gate.line.handle_prepared(result, desk, env)) {
            Some(Ok(true)) => self.give_all_keys(desk, env),
            Some(Err(cause)) => self.close_gate(index, &cause, desk, env),
            _ => {}
        }
    }

    pub(super) fn lose_rail(
        &mut self,
        loss: Loss,
        cause: &str,
        desk: &mut Desk,
        env: &mut impl Environment,
    ) {
        for index in 0..self.gates.len() {
            if self.gates[index].line.depends_on(loss) {
                self.close_gate(index, cause, desk, env);
            }
        }
    }

    pub(super) fn is_working(&self) -> bool {
        self.gates.iter().any(|gate| gate.posted > 0)
    }

    /// Gives up queue pairs that are stuck.
    pub(super) fn review(&mut self, desk: &mut Desk, env: &mut impl Environment) {
        for index in 0..self.gates.len() {
            let gate = &mut self.gates[index];
            if gate.line.is_stuck(gate.posted > 0, env) {
                self.close_gate(index, &Failure::Device.to_string(), desk, env);
            }
        }
    }
}
