//! The life of a grant's keys. The caller makes and invalidates them, one task at a time.

use std::collections::VecDeque;

use crate::remote::grant::Grant;
use crate::remote::send_queue::SendQueue;
use crate::remote::wire::{Key, MAX_QUEUE_PAIRS, Message, PIECE_BYTES, QueuePairId};

/// What the caller must do on our end of a queue pair.
#[derive(Debug)]
pub enum KeyTask<'a, M> {
    /// Make a key with the rights of this grant, for its memory.
    Make(Grant, &'a M),
    /// Invalidate a memory window.
    Invalidate {
        /// The id of its grant.
        grant: u64,
        /// Its key.
        rkey: u32,
    },
}

/// What the caller has done about a [`KeyTask`].
#[derive(Debug)]
pub enum KeyOutcome {
    /// It has posted the binding of a memory window. A completion follows.
    Binding(Key),
    /// It has registered the grant by itself, and will deregister it when it gets the memory back.
    Registered(Key),
    /// The adapter can give no key, for this reason.
    Refused(String),
    /// It has posted the invalidation. A completion follows.
    Invalidating,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    None,
    /// A task to make it is queued.
    Wanted,
    Binding(Key),
    /// The peer has been given the key of this memory window.
    Window(u32),
    /// The peer has been given the key of a registration.
    Registered,
    Invalidating,
}

/// Our end of a connected queue pair.
#[derive(Debug)]
struct Connected {
    id: QueuePairId,
    port: usize,
    /// Grants that need a key here, or with `Some` need that memory window invalidated.
    tasks: VecDeque<(u64, Option<u32>)>,
}

/// The connected queue pairs, by their index.
#[derive(Debug, Default)]
pub(super) struct QueuePairs(Vec<Option<Connected>>);

impl QueuePairs {
    pub(super) fn insert(&mut self, id: QueuePairId, port: usize) {
        self.0.resize_with(self.0.len().max(id.index + 1), || None);
        self.0[id.index] = Some(Connected { id, port, tasks: VecDeque::new() });
    }

    /// Returns whether it was connected.
    pub(super) fn remove(&mut self, index: usize) -> bool {
        self.0.get_mut(index).and_then(Option::take).is_some()
    }

    /// The grant of the oldest task, and the memory window if that is to be invalidated.
    pub(super) fn next_task(&self, index: usize) -> Option<(u64, Option<u32>)> {
        self.0.get(index)?.as_ref()?.tasks.front().copied()
    }

    /// Removes the oldest task, and returns its grant.
    pub(super) fn pop_task(&mut self, index: usize) -> Option<u64> {
        self.get(index).tasks.pop_front().map(|(grant, _)| grant)
    }

    fn get(&mut self, index: usize) -> &mut Connected {
        self.0[index].as_mut().expect("only a connected queue pair has keys and tasks")
    }
}

/// One grant's key on each queue pair.
#[derive(Debug, Default)]
pub(super) struct Keys {
    states: [State; MAX_QUEUE_PAIRS],
    /// The ports whose adapters have refused the grant, and until the peer has been told, why.
    refusing_ports: Vec<usize>,
    refusal: Option<String>,
    is_impossible: bool,
}

impl Keys {
    /// For scattered pages. A key opens one range, so it would open what lies between them too.
    pub(super) fn impossible() -> Self {
        Self { is_impossible: true, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.states == [State::None; MAX_QUEUE_PAIRS]
    }

    pub(super) fn is_wanted(&self, index: usize) -> bool {
        self.states[index] == State::Wanted
    }

    /// The queue pairs on which the peer has been given a key.
    pub(super) fn held_by_peer(&self) -> impl Iterator<Item = usize> {
        (0..MAX_QUEUE_PAIRS)
            .filter(|&index| matches!(self.states[index], State::Window(_) | State::Registered))
    }

    /// Sees to it that a short grant has a key on one queue pair and a long one on all, or else tells the peer why not.
    pub(super) fn replenish(
        &mut self,
        grant: Grant,
        pairs: &mut QueuePairs,
        queue: &mut SendQueue,
    ) {
        if self.is_impossible {
            return;
        }
        let count = pairs.0.len();
        // Each grant starts at another queue pair, which spreads the short ones.
        for index in (0..count).map(|step| (grant.id as usize + step) % count) {
            if let Some(pair) = &mut pairs.0[index]
                && self.states[index] == State::None
                && !self.refusing_ports.contains(&pair.port)
                && (grant.len > PIECE_BYTES as u64 || self.is_empty())
            {
                self.states[index] = State::Wanted;
                pair.tasks.push_back((grant.id, None));
            }
        }
        if self.is_empty()
            && let Some(reason) = self.refusal.take()
        {
            queue.push_with_text(Message::NoKey(grant.id), reason.as_bytes());
        }
    }

    pub(super) fn handle_outcome(
        &mut self,
        grant: u64,
        index: usize,
        outcome: KeyOutcome,
        pairs: &mut QueuePairs,
        queue: &mut SendQueue,
    ) {
        self.states[index] = match outcome {
            KeyOutcome::Binding(key) => State::Binding(key),
            KeyOutcome::Registered(key) => {
                queue.push(Message::Key(grant, pairs.get(index).id, key));
                State::Registered
            }
            KeyOutcome::Refused(reason) => {
                self.refusing_ports.push(pairs.get(index).port);
                self.refusal = Some(reason);
                State::None
            }
            KeyOutcome::Invalidating => State::Invalidating,
        };
    }

    /// A binding or an invalidation has completed. The peer is given a new window only if the grant `is_open`.
    pub(super) fn handle_completion(
        &mut self,
        grant: u64,
        index: usize,
        is_open: bool,
        pairs: &mut QueuePairs,
        queue: &mut SendQueue,
    ) {
        self.states[index] = match self.states[index] {
            State::Binding(key) if is_open => {
                queue.push(Message::Key(grant, pairs.get(index).id, key));
                State::Window(key.rkey)
            }
            State::Binding(key) => {
                pairs.get(index).tasks.push_back((grant, Some(key.rkey)));
                State::Invalidating
            }
            _ => State::None,
        };
    }

    /// Forgets the key on a queue pair that has been destroyed.
    pub(super) fn forget(&mut self, index: usize) {
        self.states[index] = State::None;
    }

    /// Starts to invalidate the memory windows, and gives up all other keys.
    pub(super) fn take_back(&mut self, grant: u64, pairs: &mut QueuePairs) {
        for (index, state) in self.states.iter_mut().enumerate() {
            match *state {
                State::Wanted | State::Registered => *state = State::None,
                State::Window(rkey) => {
                    pairs.get(index).tasks.push_back((grant, Some(rkey)));
                    *state = State::Invalidating;
                }
                State::None | State::Binding(_) | State::Invalidating => {}
            }
        }
    }
}
