//! Explores every schedule of small rings: the real cores and drivers, on a model of the wire.
//!
//! The sender picks each message's size, may flush at any point, and in the end either closes, or
//! flushes and is never called again. Either end may sleep whenever it is blocked. Pointers land in two
//! steps, and the send queue is short. Each state must keep the pointers in order and read only what
//! was sent, and from each the finish must still be reachable, so no wake-up is ever lost.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::*;

const SEND_DEPTH: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Cell {
    Stale,
    Message { number: u8, count: u64 },
    Pad,
    End,
}

/// One end's memory and queues.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Side {
    cells: Vec<Cell>,
    exposed: u64,
    peer_pointer: u64,
    peer_request: u64,
    outbox: VecDeque<Op>,
    in_flight: VecDeque<Op>,
    half_landed: bool,
    events: VecDeque<Event>,
    asleep: bool,
    done: bool,
}

impl Side {
    fn deliver(&mut self, event: Event) {
        self.events.push_back(event);
        self.asleep = false;
    }
}

struct ModelWire<'a> {
    ours: &'a mut Side,
    theirs: &'a mut Side,
    direct: bool,
}

impl Wire for ModelWire<'_> {
    fn queue(&mut self, op: Op) {
        match op {
            Op::Pad { index } => self.ours.cells[index as usize] = Cell::Pad,
            Op::Slots { .. } if self.direct => {}
            Op::Request { word } if self.direct => self.theirs.peer_request = word,
            op => self.ours.outbox.push_back(op),
        }
    }

    fn submit(&mut self) -> Result<bool> {
        let count = self.ours.outbox.len().min(SEND_DEPTH - self.ours.in_flight.len());
        self.ours.in_flight.extend(self.ours.outbox.drain(..count));
        Ok(self.ours.outbox.is_empty())
    }

    fn is_backlogged(&self) -> bool {
        !self.ours.outbox.is_empty()
    }

    fn has_unsent(&self) -> bool {
        false
    }

    fn next_event(&mut self) -> Result<Option<Event>> {
        Ok(self.ours.events.pop_front())
    }

    fn peer_word(&self) -> u64 {
        if self.direct { self.theirs.exposed } else { self.ours.peer_pointer }
    }

    fn expose(&mut self, word: u64) -> u64 {
        self.ours.exposed = word;
        self.ours.peer_request
    }
}

/// Carries out the oldest request of `ours`, or half of it.
fn land(ours: &mut Side, theirs: &mut Side, routes: Routes) {
    let op = ours.in_flight[0];
    if let Op::Pointer { word, .. } = op {
        ours.half_landed = !ours.half_landed;
        if ours.half_landed {
            return theirs.peer_pointer = theirs.peer_pointer & !0xff | word & 0xff;
        }
    }
    let mut settled = None;
    match op {
        Op::Slots { index, count } => {
            let range = index as usize..(index + count) as usize;
            theirs.cells[range.clone()].copy_from_slice(&ours.cells[range]);
        }
        Op::Pointer { word, settles } => (theirs.peer_pointer, settled) = (word, settles),
        Op::Request { word } => theirs.peer_request = word,
        Op::Notice { value, settles } => {
            theirs.deliver(Event::Notice(value));
            settled = settles;
        }
        Op::Farewell { value, settles } => {
            theirs.deliver(Event::Notice(value));
            settled = Some(settles);
        }
        Op::Fetch => ours.deliver(Event::Fetched(theirs.exposed)),
        Op::Pad { .. } => {}
    }
    if let Some(pointer) = settled {
        ours.deliver(Event::Settled(pointer));
    }
    ours.in_flight.pop_front();
    let notices = theirs.events.iter().filter(|event| matches!(event, Event::Notice(_))).count();
    assert!(notices <= usize::from(routes.window), "a notice found no receive");
    theirs.asleep &= !routes.polled;
    ours.asleep &= ours.outbox.is_empty();
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct State {
    sender: SendDriver,
    receiver: ReceiveDriver,
    /// The sender's side, and the receiver's.
    sides: [Side; 2],
    /// The call that the sender is blocked in.
    goal: Option<Goal>,
    messages: u8,
    sent: u8,
    received: u8,
    closing: bool,
}

impl State {
    fn new(shape: Shape, messages: u8, tail: Route, head: Route, polled: bool) -> Self {
        let routes = |outgoing, incoming| Routes { outgoing, incoming, polled, window: 4 };
        let side = Side {
            cells: vec![Cell::Stale; shape.slots as usize],
            exposed: seal(shape.start),
            peer_pointer: seal(shape.start),
            peer_request: seal(0),
            outbox: VecDeque::new(),
            in_flight: VecDeque::new(),
            half_landed: false,
            events: VecDeque::new(),
            asleep: false,
            done: false,
        };
        Self {
            sender: SendDriver::new(shape, routes(tail, head)),
            receiver: ReceiveDriver::new(shape, routes(head, tail)),
            sides: [side.clone(), side],
            goal: None,
            messages,
            sent: 0,
            received: 0,
            closing: false,
        }
    }

    fn is_finished(&self) -> bool {
        self.sides[0].done
            && self.received == self.messages
            && (self.sides[1].done || !self.closing)
    }

    fn run_sender(&mut self, goal: Goal, sleepy: bool) {
        let ([ours, theirs], driver) = (&mut self.sides, &mut self.sender);
        let wire = &mut ModelWire { ours, theirs, direct: driver.exchange.is_direct() };
        self.goal = Some(goal);
        if sleepy {
            return wire.ours.asleep = driver.may_sleep(goal, wire).unwrap();
        }
        let known = matches!(goal, Goal::Room(count) if count <= driver.core.room());
        if !known && !driver.attempt(goal, true, wire).unwrap() {
            return;
        }
        self.goal = None;
        let Goal::Room(count) = goal else { return wire.ours.done = self.sent == self.messages };
        let cells = &mut wire.ours.cells[driver.core.index() as usize..][..count as usize];
        if self.sent == self.messages {
            cells[0] = Cell::End;
            driver.core.commit(1);
            (self.closing, self.goal) = (true, Some(Goal::Farewell));
            return;
        }
        cells.fill(Cell::Message { number: self.sent, count });
        self.sent += 1;
        if driver.core.commit(count) {
            driver.advance(wire).unwrap();
        }
    }

    fn run_receiver(&mut self, sleepy: bool) {
        let ([theirs, ours], driver) = (&mut self.sides, &mut self.receiver);
        let wire = &mut ModelWire { ours, theirs, direct: driver.exchange.is_direct() };
        if sleepy {
            return wire.ours.asleep = driver.may_sleep(wire).unwrap();
        } else if driver.core.readable() == 0 && !driver.attempt(true, wire).unwrap() {
            return;
        } else if driver.has_ended() {
            return wire.ours.done = true;
        }
        let cells = if wire.direct { &wire.theirs.cells } else { &wire.ours.cells };
        let cells = &cells[driver.core.index() as usize..][..driver.core.readable() as usize];
        let count = match cells[0] {
            Cell::End if self.received == self.messages => return driver.end(),
            Cell::Pad => driver.core.padding().unwrap(),
            cell @ Cell::Message { number, count } if number == self.received => {
                assert!(cells[..count as usize].iter().all(|&rest| rest == cell), "a torn message");
                self.received += 1;
                count
            }
            cell => panic!("read {cell:?} in place of message {}", self.received),
        };
        if driver.core.release(count) {
            driver.push(wire).unwrap();
        }
    }

    fn successors(&self, shape: Shape) -> Vec<Self> {
        let mut next = Vec::new();
        let mut branch = |change: &dyn Fn(&mut Self)| {
            let mut state = self.clone();
            change(&mut state);
            next.push(state);
        };
        let runs = self.sides.each_ref().map(|side| !side.asleep && !side.done);
        match self.goal {
            _ if !runs[0] => {}
            Some(goal) => {
                [false, true].into_iter().for_each(|z| branch(&|s| s.run_sender(goal, z)))
            }
            None => {
                let longest = if self.sent < self.messages { shape.longest } else { 1 };
                for goal in (1..=longest).map(Goal::Room).chain([Goal::Flush]) {
                    branch(&|state| state.run_sender(goal, false));
                }
            }
        }
        for sleepy in [false, true].into_iter().filter(|_| runs[1]) {
            branch(&|state| state.run_receiver(sleepy));
        }
        for (index, side) in self.sides.iter().enumerate() {
            if !side.in_flight.is_empty() {
                branch(&|state| {
                    let [ours, theirs] = state.sides.get_disjoint_mut([index, 1 - index]).unwrap();
                    land(ours, theirs, self.sender.exchange.routes);
                });
            }
        }
        next
    }

    fn fingerprint(&self) -> u64 {
        FixedState::default().hash_one(self)
    }
}

/// Returns the number of states.
fn explore(shape: Shape, first: State) -> usize {
    let mut numbers = HashMap::from_iter([(first.fingerprint(), 0)]);
    let mut predecessors: Vec<Vec<u32>> = vec![Vec::new()];
    let (mut unexplored, mut can_finish) = (vec![(0, first)], Vec::new());
    while let Some((number, state)) = unexplored.pop() {
        super::assert_pointer_order(&state.sender, &state.receiver, shape.slots);
        if state.is_finished() {
            can_finish.push(number);
            continue;
        }
        for next in state.successors(shape) {
            let next_number = *numbers.entry(next.fingerprint()).or_insert_with(|| {
                predecessors.push(Vec::new());
                unexplored.push((predecessors.len() as u32 - 1, next));
                predecessors.len() as u32 - 1
            });
            predecessors[next_number as usize].push(number);
        }
    }

    let mut stuck = vec![true; predecessors.len()];
    while let Some(number) = can_finish.pop() {
        if std::mem::take(&mut stuck[number as usize]) {
            can_finish.extend(&predecessors[number as usize]);
        }
    }
    assert!(!stuck.contains(&true), "{shape:?} can stall for ever");
    stuck.len()
}

fn explore_shapes(tail: Route, head: Route, polled: bool) {
    // Sleeping behind a WRITE takes the most steps, and each message multiplies the states by twenty.
    let sleepers =
        [tail, head].iter().filter(|&&r| matches!(r, Route::Write | Route::Pull)).count();
    let messages = if polled { 4 } else { [3, 3, 2][sleepers] };
    // N, the longest message, α, β, γ.
    let shapes = [[2, 1, 1, 1, 1], [2, 2, 2, 1, 2], [3, 2, 2, 1, 3], [2, 1, 2, 2, 2]];
    for [slots, longest, publish_every, transmit_every, release_every] in shapes {
        let (elastic, start) = (true, u64::from(u32::MAX));
        let shape =
            Shape { slots, longest, publish_every, transmit_every, release_every, elastic, start };
        let states = explore(shape, State::new(shape, messages, tail, head, polled));
        println!("{states} states for {messages} messages in {shape:?}");
    }
}

#[test]
fn shared_memory() {
    explore_shapes(Route::Direct, Route::Direct, false);
}

#[test]
fn write_twice_and_push() {
    explore_shapes(Route::Write, Route::Write, false);
}

#[test]
fn write_twice_and_pull() {
    explore_shapes(Route::Write, Route::Pull, false);
}

#[test]
fn completion_and_push() {
    explore_shapes(Route::Notice, Route::Write, false);
}

#[test]
fn completion_and_pull() {
    explore_shapes(Route::Notice, Route::Pull, false);
}

#[test]
fn completions_both_ways() {
    explore_shapes(Route::Notice, Route::Notice, false);
}

#[test]
fn polled_target() {
    explore_shapes(Route::Write, Route::Write, true);
}
