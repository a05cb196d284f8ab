//! Explores every schedule of small rings in shared memory, one store or load at a time.
//!
//! The ends use the core as the channel's lane, the pipe and the broker's logs do: they store their
//! pointers as they are, pad only when the message then fits, and wake each other with a doorbell.
//! The sender picks each message's size and may flush at any point. Either end may sleep whenever it
//! is blocked. Each state must read only what was sent, and from each the finish must be reachable.
//!
//! `slipring-ring` explores the same core on a model of a network.

use std::collections::HashMap;

use crate::{ReceiveCore, SendCore, Shape, WakeRequests};

const MESSAGES: u8 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Slot {
    Stale,
    Padding,
    Message { number: u8, count: u64 },
}

/// What an end does next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Work,
    /// It has stored its pointer, and has yet to load the peer's request.
    LoadRequest,
    /// It was blocked with the peer's pointer at this value, and has yet to store its request.
    StoreRequest(u64),
    /// It has stored the request, and has yet to load that pointer again.
    LoadPointer(u64),
    Sleep,
}

/// One end's words in shared memory, and its doorbell.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct End {
    pointer: u64,
    request: u64,
    rung: bool,
    requests: WakeRequests,
    step: Step,
}

impl End {
    fn store_pointer(&mut self, pointer: u64) {
        if std::mem::replace(&mut self.pointer, pointer) != pointer {
            self.step = Step::LoadRequest;
        }
    }

    /// Takes one step of waking the peer or of sleeping.
    fn signal(&mut self, peer: &mut Self) {
        self.step = match self.step {
            Step::LoadRequest => {
                peer.rung |= self.requests.answer(peer.request);
                Step::Work
            }
            Step::StoreRequest(seen) => {
                self.request = self.requests.request();
                Step::LoadPointer(seen)
            }
            Step::LoadPointer(seen) if seen == peer.pointer => Step::Sleep,
            Step::LoadPointer(_) => {
                self.request = self.requests.withdraw();
                Step::Work
            }
            Step::Sleep if std::mem::take(&mut self.rung) => Step::Work,
            step => step,
        };
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct State {
    sender: SendCore,
    receiver: ReceiveCore,
    slots: Vec<Slot>,
    /// The sender's, and the receiver's.
    ends: [End; 2],
    /// The length of the message that the sender is blocked on.
    blocked: Option<u64>,
    sent: u8,
    received: u8,
}

impl State {
    fn new(shape: Shape) -> Self {
        let requests = WakeRequests::default();
        let end = End { pointer: shape.start, request: 0, rung: false, requests, step: Step::Work };
        Self {
            sender: SendCore::new(shape),
            receiver: ReceiveCore::new(shape),
            slots: vec![Slot::Stale; shape.slots as usize],
            ends: [end.clone(), end],
            blocked: None,
            sent: 0,
            received: 0,
        }
    }

    fn send(&mut self, count: u64) {
        let ([ours, theirs], core) = (&mut self.ends, &mut self.sender);
        core.set_head(theirs.pointer).unwrap();
        if core.find_room() < count && core.room_after_wrap(count).is_some_and(|room| room >= count)
        {
            self.slots[core.index() as usize] = Slot::Padding;
            core.wrap();
        }
        self.blocked = (core.find_room() < count).then_some(count);
        if self.blocked.is_some() {
            // The receiver can free only what it has been shown.
            ours.step = Step::StoreRequest(theirs.pointer);
            return ours.store_pointer(core.flush());
        }
        let message = Slot::Message { number: self.sent, count };
        self.slots[core.index() as usize..][..count as usize].fill(message);
        self.sent += 1;
        if core.commit(count) {
            ours.store_pointer(core.advance(core.published()));
        }
    }

    fn receive(&mut self) {
        let ([theirs, ours], core) = (&mut self.ends, &mut self.receiver);
        core.set_tail(theirs.pointer).unwrap();
        let readable = core.find_readable() as usize;
        let slots = &self.slots[core.index() as usize..][..readable];
        let count = match slots.first() {
            None => return ours.step = Step::StoreRequest(theirs.pointer),
            Some(Slot::Padding) => core.padding().unwrap(),
            Some(&first @ Slot::Message { number, count }) if number == self.received => {
                assert!(slots[..count as usize].iter().all(|&rest| rest == first), "it is torn");
                self.received += 1;
                count
            }
            Some(slot) => panic!("read {slot:?} in place of message {}", self.received),
        };
        if core.release(count) {
            ours.store_pointer(core.push());
        }
    }

    fn successors(&self) -> Vec<Self> {
        let mut next = Vec::new();
        let mut branch = |change: &dyn Fn(&mut Self)| {
            let mut state = self.clone();
            change(&mut state);
            next.push(state);
        };
        for index in [0, 1] {
            branch(&|state| {
                let [ours, theirs] = state.ends.get_disjoint_mut([index, 1 - index]).unwrap();
                ours.signal(theirs);
            });
        }
        if self.ends[0].step == Step::Work {
            branch(&|state| state.ends[0].store_pointer(state.sender.flush()));
            for count in 1..=self.sender.shape().longest {
                if self.sent < MESSAGES && self.blocked.is_none_or(|blocked| blocked == count) {
                    branch(&|state| state.send(count));
                }
            }
        }
        if self.ends[1].step == Step::Work {
            branch(&Self::receive);
        }
        next
    }
}

/// Returns the number of states.
fn explore(shape: Shape) -> usize {
    let mut numbers = HashMap::from([(State::new(shape), 0)]);
    let mut predecessors = vec![Vec::new()];
    let (mut unexplored, mut can_finish) = (vec![(0, State::new(shape))], Vec::new());
    while let Some((number, state)) = unexplored.pop() {
        if state.received == MESSAGES {
            can_finish.push(number);
            continue;
        }
        for next in state.successors() {
            let next_number = *numbers.entry(next).or_insert_with_key(|next| {
                unexplored.push((predecessors.len(), next.clone()));
                predecessors.push(Vec::new());
                predecessors.len() - 1
            });
            predecessors[next_number].push(number);
        }
    }

    let mut stuck = vec![true; predecessors.len()];
    while let Some(number) = can_finish.pop() {
        if std::mem::take(&mut stuck[number]) {
            can_finish.extend(&predecessors[number]);
        }
    }
    assert!(!stuck.contains(&true), "{shape:?} can stall for ever");
    stuck.len()
}

#[test]
fn shared_memory_with_a_doorbell() {
    // N, the longest message, α and γ. A message that waits to pad until it fits needs room for the
    // padding too, so the longer ones leave γ small.
    for [slots, longest, publish_every, release_every] in
        [[1, 1, 1, 1], [2, 1, 2, 2], [3, 1, 2, 3], [3, 2, 2, 1], [4, 2, 3, 2]]
    {
        let transmit_every = publish_every;
        let batched = Shape { publish_every, transmit_every, release_every, ..Shape::new(slots) };
        let shape = Shape { longest, start: 5, ..batched };
        println!("{} states in {shape:?}", explore(shape));
    }
}
