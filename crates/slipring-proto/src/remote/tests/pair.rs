//! An owner and a borrower in one thread, on a virtual clock, with memory on the heap.

use std::time::Instant;

use crate::Result;
use crate::memory::{Block, Budget, HeapBlock, Meters};
use crate::remote::*;

/// The longest piece, so that a short request has several.
pub(super) const LONGEST: usize = 16;

pub(super) struct Pair {
    pub(super) now: Instant,
    pub(super) budget: Budget,
    pub(super) window_bytes: usize,
    pub(super) owner: Owner<HeapBlock>,
    pub(super) borrower: Borrower<HeapBlock>,
    pub(super) from_owner: SendQueue,
    pub(super) from_borrower: SendQueue,
}

fn location(memory: &HeapBlock) -> Location {
    Location { len: memory.capacity(), ..Location::default() }
}

impl Pair {
    pub(super) fn new() -> Self {
        let mut from_owner = SendQueue::default();
        Self {
            now: Instant::now(),
            budget: Budget::new(Meters::default(), 1 << 30, None),
            window_bytes: usize::MAX,
            owner: Owner::new(77, &mut from_owner),
            borrower: Borrower::default(),
            from_owner,
            from_borrower: SendQueue::default(),
        }
    }

    pub(super) fn grant(&mut self, bytes: &[u8], rights: Rights) -> (Grant, HeapBlock) {
        let memory = HeapBlock::new(bytes.into());
        let grant =
            self.owner.grant(memory.clone(), location(&memory), rights, &mut self.from_owner);
        (grant.unwrap(), memory)
    }

    /// Submits a request whose buffer holds `bytes`.
    pub(super) fn submit(
        &mut self,
        grant: Grant,
        action: Action,
        remote: u64,
        bytes: &[u8],
    ) -> Result<Ticket, Refusal> {
        let len = if action.is_atomic() { 8 } else { bytes.len() };
        let (spans, buffer) = ([Span { local: 0, remote, len }], HeapBlock::new(bytes.into()));
        let location = location(&buffer);
        self.borrower
            .submit(grant, action, &spans, (buffer, location), &mut self.from_borrower)
            .map_err(|(refusal, _)| refusal)
    }

    /// The result of a request that must have finished.
    pub(super) fn result(&mut self, ticket: Ticket) -> Result<u64, Failure> {
        self.borrower.requests.take_finished(ticket).expect("it has finished").result
    }

    /// Runs a round. Returns the pieces on grants with a key, which an adapter would carry, and sends the others.
    pub(super) fn dispatch(&mut self) -> Vec<Piece> {
        let (borrower, mut posted) = (&mut self.borrower, Vec::new());
        while let Some(id) = borrower.next_turn() {
            let piece = borrower.next_piece(id, LONGEST);
            let piece =
                piece.filter(|piece| borrower.window.has_room(piece.len, self.window_bytes));
            if let Some(piece) = piece {
                borrower.start(&piece);
                if borrower.grants.keys(id).unwrap().keys[0].is_some() {
                    posted.push(piece);
                } else {
                    borrower.send_operation(piece, &mut self.from_borrower);
                }
            }
            borrower.end_turn(id, piece.is_some());
        }
        borrower.end_round(&mut self.from_borrower);
        posted
    }

    /// Carries the oldest message of the borrower, if it has one.
    pub(super) fn step_borrower(&mut self) -> bool {
        let (message, payload) = match self.from_borrower.front() {
            None => return false,
            Some(Unsent::Message(message, text)) => (*message, text.to_vec()),
            Some(Unsent::Operation(piece)) => {
                let len = if piece.action == Action::Write { piece.len } else { 0 };
                let payload = self.borrower.buffer(piece).to_vec(piece.local, len);
                (Message::Operation(piece.into()), payload)
            }
            Some(Unsent::ReadAnswer(_)) => panic!("only an owner answers reads"),
        };
        self.from_borrower.pop();
        self.receive(message, &payload).unwrap();
        true
    }

    /// Carries the oldest message of the owner, if it has one.
    pub(super) fn step_owner(&mut self) -> bool {
        let (message, payload) = match self.from_owner.front() {
            None => return false,
            Some(Unsent::Message(message, text)) => (*message, text.to_vec()),
            Some(Unsent::ReadAnswer(read)) => match self.owner.target(read) {
                Ok((memory, offset)) => (Message::Done(Ok(0)), memory.to_vec(offset, read.len)),
                Err(refusal) => (Message::Done(Err(refusal)), Vec::new()),
            },
            Some(Unsent::Operation(_)) => panic!("only a borrower sends operations"),
        };
        self.from_owner.pop();
        self.receive(message, &payload).unwrap();
        true
    }

    /// Runs both ends until neither has anything to say. Returns what an adapter would carry.
    pub(super) fn settle(&mut self) -> Vec<Piece> {
        let mut posted = self.dispatch();
        while self.step_borrower() | self.step_owner() {
            posted.extend(self.dispatch());
        }
        posted
    }

    /// Passes a message through its wire form, to the end that it is for.
    pub(super) fn receive(&mut self, message: Message, payload: &[u8]) -> Result<()> {
        let Self { owner, borrower, from_owner, from_borrower, budget, .. } = self;
        match Message::decode(message.encode(), payload.len())? {
            Message::Hello { incarnation } => borrower.grants.handle_hello(incarnation),
            Message::Open(grant) => _ = borrower.grants.handle_open(grant, budget)?,
            Message::Close(id) => borrower.grants.handle_close(id)?,
            Message::Closed { count } => owner.handle_closed(count),
            Message::Sync => from_owner.push(Message::Synced),
            Message::Synced => borrower.grants.handle_synced(from_borrower)?,
            Message::Operation(operation) => {
                let access = |memory: &HeapBlock, offset| {
                    if !operation.action.is_atomic() {
                        memory.write(offset, payload);
                        return 0;
                    }
                    let old = u64::from_ne_bytes(memory.to_vec(offset, 8).try_into().unwrap());
                    memory.write(offset, &operation.action.apply(old).to_ne_bytes());
                    old
                };
                owner.handle_operation(operation, payload.len(), from_owner, budget, access)?;
            }
            Message::Done(result) => {
                let deliver = |buffer: &HeapBlock, offset| buffer.write(offset, payload);
                borrower.handle_done(result, payload.len(), from_borrower, deliver)?;
            }
            Message::Key(id, pair, key) => {
                if let Some(keys) = borrower.grants.keys(id) {
                    keys.keys[pair.index] = Some(key);
                }
            }
            Message::NoKey(id) => borrower.grants.keys(id).unwrap().is_final = true,
            Message::Gone(pair) => borrower.grants.forget_keys(pair.index),
            other => panic!("these tests send no {other:?}"),
        }
        from_owner.check_backlog()
    }
}
