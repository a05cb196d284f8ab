//! One end of a channel's remote memory. It joins the protocol's [`Owner`] and [`Borrower`] to memory and adapters.
//!
//! The two ends talk on the channel's companion, so their messages arrive once and in order through any
//! failover, and never wait behind the user's. A request takes one of three paths:
//!
//! - **An adapter**, on queue pairs that carry nothing else and are simply replaced when they break.
//! - **A mirror**, on shared memory. A reader copies out of a copy of the grant, which the owner keeps current.
//! - **Messages**, which the owner carries out. That always works, except for a dma-buf.
//!
//! After a call that gives it work or an event, the context must [run](RemoteMemory::run) it.

use std::time::{Duration, Instant};

use slipring_fabric::Error::Invalid;
use slipring_fabric::{Checkpoint, DeferDrops, Event as Completion};
use slipring_proto::remote::{
    Action, Admission, Batch, Failure, Finished, Grant, HEADER_BYTES, Location, MALFORMED, Message,
    News, Operation, Piece, Refusal, Rights, SendQueue, Ticket, Unsent,
};
use slipring_proto::wire::{FRAGMENT_BYTES, frame};

use super::dispatch::Round;
use super::io::{AdapterUse, Companion, Environment};
use super::mirrors::{Exports, Imports};
use super::output::Output;
use super::policy::PolicyCheck;
use super::posting::{Posting, Stats};
use super::queue_pair::{Loss, QueuePair, Role, STALL_CHECK, SetupResult};
use super::request::{Borrower, Failed, Local, Outcome, Request, location};
use super::requester::{Requester, allows_adapter_atomics};
use super::responder::{Owner, Responder};
use crate::lane::RailId;
use crate::region::Pages;
use crate::{Channel, Error, Result, View};

#[derive(Debug)]
pub(crate) struct RemoteMemory {
    channel: Channel,
    out: Output,

    owner: Owner,
    responder: Responder,
    exports: Exports,

    borrower: Borrower,
    requester: Requester,
    imports: Imports,
    policy: PolicyCheck,
    posting: Posting,
    batch: Batch,

    /// The channel waits only for what has already been said, so nothing new is taken on.
    is_closing: bool,
    ended_by: Option<Error>,
    /// It has ended, and an adapter can still touch some of its memory.
    awaits_teardown: bool,
    stall_check_at: Option<Instant>,
}

/// The user's calls, which [`Context`](crate::Context) describes. Each gives [`Error::WouldBlock`] rather than wait.
impl RemoteMemory {
    pub(crate) fn grant(&mut self, pages: Pages, rights: Rights) -> Result<Grant> {
        self.check_alive()?;
        let (store, is_scattered) = (pages.store(), pages.to_contiguous().is_none());
        let has_atomics = rights.contains(Rights::ATOMIC);
        if is_scattered && has_atomics {
            return Err(Invalid("atomics need pages that lie together").into());
        } else if is_scattered && store.is_on_device() {
            return Err(Invalid("pages of a dma-buf can be lent only if they lie together").into());
        } else if !store.memory.is_writable() && rights != Rights::READ {
            return Err(Refusal::Forbidden.into());
        } else if has_atomics
            && !store.memory.pointer_to(pages.run_from(0).start, 0).addr().is_multiple_of(8)
            && !pages.is_empty()
        {
            return Err(Refusal::Misaligned.into());
        }
        let location = Location { is_scattered, ..location(store, pages.len()) };
        Ok(self.owner.grant(pages, location, rights, &mut self.out.messages)?)
    }

    pub(crate) fn revoke(
        &mut self,
        grant: Grant,
        patience: Duration,
        env: &mut impl Environment,
    ) -> Result<()> {
        self.owner.revoke(grant, env.now().checked_add(patience), &mut self.out.messages)?;
        self.exports.close(grant.id());
        self.responder.close_overdue(&self.owner, env);
        self.responder.release(&mut self.owner, env);
        self.check_revoked(grant)
    }

    pub(crate) fn check_revoked(&self, grant: Grant) -> Result<()> {
        if self.owner.holds(grant) { Err(Error::WouldBlock) } else { Ok(()) }
    }

    pub(crate) fn next_notice(&mut self, grant: Grant) -> Result<u64> {
        match self.owner.next_notice(grant) {
            Ok(notice) => notice.ok_or(Error::WouldBlock),
            // The end of the channel revokes every grant, and says more about why.
            Err(Refusal::Revoked) => self.check_alive().and(Err(Refusal::Revoked.into())),
            Err(refusal) => Err(refusal.into()),
        }
    }

    pub(crate) fn submit(&mut self, request: Request) -> Result<Ticket, Failed> {
        if let Err(error) = self.check_alive() {
            return Err(request.refuse(error));
        }
        let ticket = request.submit(&mut self.borrower, &mut self.out.messages)?;
        self.out.stats.requests += 1;
        Ok(ticket)
    }

    pub(crate) fn complete(&mut self, ticket: Ticket) -> Result<Result<Outcome, Failed>> {
        if !self.borrower.requests.contains(ticket) {
            return Err(Invalid("the channel has no such request").into());
        }
        let Some(Finished { buffer, result, started }) =
            self.borrower.requests.take_finished(ticket)
        else {
            return Err(Error::WouldBlock);
        };
        let region = buffer.and_then(Local::into_region);
        let error = match result {
            Ok(previous) => return Ok(Ok(Outcome { region, previous })),
            Err(Failure::Refused(refusal)) => refusal.into(),
            Err(Failure::Ended) => {
                self.ended_by.clone().expect("the borrower ends with the channel")
            }
        };
        Ok(Err(Failed { error, started, region }))
    }

    pub(crate) fn abandon(&mut self, ticket: Ticket) {
        self.borrower.requests.abandon(ticket);
    }

    /// Whether the requests that wait would gain nothing by waiting for more.
    pub(crate) fn is_starved(&self) -> bool {
        !self.posting.merging && !self.posting.chaining || self.borrower.is_starved()
    }

    pub(crate) fn set_posting(&mut self, posting: Posting) -> Result<()> {
        posting.check()?;
        self.posting = posting;
        Ok(())
    }

    pub(crate) fn set_admission(&mut self, admission: Box<dyn Admission>) {
        DeferDrops::drop_outside(self.borrower.window.replace_admission(Some(admission)));
    }

    pub(crate) fn report_news(&mut self) {
        self.owner.news().keep();
        self.borrower.requests.news().keep();
    }

    pub(crate) fn next_news(&mut self) -> Option<News> {
        self.borrower.requests.news().pop().or_else(|| self.owner.news().pop())
    }

    pub(crate) fn lent_bytes(&self) -> u64 {
        self.owner.lent_bytes()
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            grants: self.owner.grant_count(),
            lent_bytes: self.lent_bytes(),
            revoking_bytes: self.owner.revoking_bytes(),
            in_flight_bytes: self.borrower.window.bytes(),
            quarantined_bytes: self.borrower.requests.quarantined_bytes(),
            queue_pairs: self.requester.working_queue_pairs(),
            ..self.out.stats.clone()
        }
    }

    fn check_alive(&self) -> Result<()> {
        self.ended_by.clone().map_or(Ok(()), Err)
    }
}

/// The context's calls.
impl RemoteMemory {
    pub(crate) fn new(channel: Channel, incarnation: u64, checkpoint: Checkpoint) -> Self {
        let mut out = Output::default();
        Self {
            channel,
            owner: Owner::new(incarnation, &mut out.messages),
            out,
            responder: Responder::new(channel),
            exports: Exports::default(),
            borrower: Borrower::default(),
            requester: Requester::new(channel),
            imports: Imports::default(),
            policy: PolicyCheck::new(checkpoint),
            posting: Posting::default(),
            batch: Batch::default(),
            is_closing: false,
            ended_by: None,
            awaits_teardown: false,
            stall_check_at: None,
        }
    }

    pub(crate) fn set_closing(&mut self, is_closing: bool) {
        self.is_closing = is_closing;
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.out.messages.is_empty()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended_by.is_some()
    }

    /// Whether it has ended, and still waits for other threads. It must then be kept, and [wound down](Self::wind_down).
    pub(crate) fn awaits_teardown(&self) -> bool {
        self.awaits_teardown
    }

    /// Whether there is news that the user has not been told of.
    pub(crate) fn take_fresh_news(&mut self) -> bool {
        self.owner.news().take_fresh() | self.borrower.requests.news().take_fresh()
    }

    /// Does all that can be done now. After an error it must be [ended](Self::end).
    pub(crate) fn run<E: Environment>(
        &mut self,
        companion: &mut impl Companion<E>,
        env: &mut E,
    ) -> Result<()> {
        self.receive(companion, env)?;
        if self.stall_check_at.take_if(|time| *time <= env.now()).is_some() {
            self.queue_pairs().for_each(|pair| pair.check_progress(env));
            self.handle_closures(env);
        }
        let Self { out, owner, responder, borrower, requester, imports, policy, .. } = self;
        responder.run(owner, out, env);
        let adapter = if self.is_closing { AdapterUse::Unwanted } else { companion.adapter_use() };
        requester.run((adapter, &self.posting), borrower, out, env);
        if !self.is_closing {
            let (channel, posting) = (self.channel, self.posting);
            let window_bytes = posting.window_for(companion.bdp_bytes());
            Round {
                channel,
                borrower,
                requester,
                imports,
                policy,
                posting,
                window_bytes,
                out,
                env,
            }
            .run(&mut self.batch);
            if let Some(time) = policy.end_round()? {
                out.retry_at(time);
            }
        }
        if requester.take_doubt() {
            companion.doubt_paths(env);
        }
        match self.exports.pass_next(self.channel, companion.has_shared_memory(), env) {
            Ok(None) => {}
            Ok(Some(offer)) => out.messages.push(Message::Map(offer)),
            Err(error) => out.explain(&error.to_string()),
        }
        self.send(companion, env)?;
        self.out.messages.account(env.budget());
        self.owner.account(env.budget());
        self.borrower.grants.account(env.budget());
        if let Some(time) = self.poll_timeout(env.now()) {
            companion.run_again_at(time, env);
        }
        Ok(())
    }

    fn poll_timeout(&mut self, now: Instant) -> Option<Instant> {
        if self.queue_pairs().any(|pair| pair.has_work()) {
            self.stall_check_at.get_or_insert(now + STALL_CHECK);
        }
        let times = [
            self.stall_check_at,
            // A deadline that has passed waits for its queue pairs to be destroyed.
            self.owner
                .poll_timeout()
                .filter(|&time| time > now || !self.responder.has_closing_queue_pair()),
            self.queue_pairs().filter_map(|pair| pair.setup_deadline()).min(),
            self.requester.poll_timeout(),
            self.out.take_retry(),
        ];
        times.into_iter().flatten().min()
    }

    /// Acts on the messages that have arrived.
    pub(crate) fn receive<E: Environment>(
        &mut self,
        companion: &mut impl Companion<E>,
        env: &mut E,
    ) -> Result<()> {
        self.requester.set_paths(companion.paths(), companion.is_striped());
        loop {
            let len = match companion.next_message(env) {
                Err(Error::WouldBlock) => return Ok(()),
                next => next?.ok_or(Error::Protocol("it ended the companion's stream"))?,
            };
            let bytes = companion.take_message(len, env);
            // The peer can still change these bytes, so the header is copied before it is looked at.
            let header: [u64; 6] = bytes.read(0).ok_or(MALFORMED)?;
            let payload = bytes.get(HEADER_BYTES, len - HEADER_BYTES).ok_or(MALFORMED)?;
            let message = Message::decode(zerocopy::transmute!(header), payload.len())?;
            if !self.is_closing {
                self.handle_message(message, payload, env)?;
                self.out.messages.check_backlog()?;
            }
        }
    }

    fn handle_message(
        &mut self,
        message: Message,
        payload: View<'_>,
        env: &mut impl Environment,
    ) -> Result<()> {
        let Self { out, owner, responder, exports, borrower, requester, imports, .. } = self;
        let text = || frame::text(&payload.to_vec());
        match message {
            // For the owner.
            Message::Operation(operation) => {
                let access =
                    |memory: &Pages, offset| carry_out(operation, payload, memory, offset, exports);
                let queue = &mut out.messages;
                owner.handle_operation(operation, payload.len(), queue, env.budget(), access)?;
            }
            Message::Closed { count } => owner.handle_closed(count),
            Message::Sync => out.messages.push(Message::Synced),
            Message::MapAnswer { mapped } => exports.handle_answer(mapped),
            Message::Offer(id, path) => {
                let path = (path, requester.site(path));
                responder.handle_offer((id, payload.to_vec()), path, env)?;
            }
            Message::Down(id) => {
                if let Some(pair) = responder.pairs().iter_mut().find(|pair| pair.is_current(id)) {
                    pair.close("", env);
                    responder.handle_closures(owner, out);
                }
            }

            // For the borrower.
            Message::Hello { incarnation } => borrower.grants.handle_hello(incarnation),
            Message::Open(grant) => {
                if !borrower.grants.handle_open(grant, env.budget())? {
                    out.explain(
                        "memory_budget has no room for the keys of more of the peer's grants",
                    );
                }
            }
            Message::Close(id) => {
                borrower.grants.handle_close(id)?;
                imports.close(id);
            }
            Message::Synced => borrower.grants.handle_synced(&mut out.messages)?,
            Message::Done(result) => {
                borrower.handle_done(result, payload.len(), &out.messages, |buffer, offset| {
                    buffer.iter().for_each(|buffer| buffer.write_view(offset, payload));
                })?;
            }
            Message::Map(offer) => {
                let result = imports.map(offer, self.channel, env);
                let mapped = result.inspect_err(|error| out.explain(&error.to_string())).is_ok();
                out.messages.push(Message::MapAnswer { mapped });
            }
            Message::Answer(id, flush_key) => {
                if let Some(pair) = requester.current(id) {
                    pair.handle_answer(flush_key, payload.to_vec(), env);
                }
            }
            Message::Gone(id) => requester.handle_gone(id, &text(), borrower, out, env),
            Message::Key(id, pair, key) => {
                if requester.current(pair).is_some()
                    && let Some(keys) = borrower.grants.keys(id)
                {
                    keys.keys[pair.index] = Some(key);
                    if !key.atomics && allows_adapter_atomics(id, borrower) {
                        out.explain("the peer's processor does atomics, since it has several adapters or one without them");
                    }
                }
            }
            Message::NoKey(id) => {
                if let Some(keys) = borrower.grants.keys(id) {
                    keys.is_final = true;
                }
                if !payload.is_empty() {
                    out.explain(&format!("at the peer, {}", text()));
                } else if requester.working_queue_pairs() > 0 && out.stats.reason.is_empty() {
                    out.stats.reason =
                        "no key can cover pages that the peer has lent, since they lie apart"
                            .into();
                }
            }
        }
        Ok(())
    }

    /// Gives the companion as many messages as it has room for.
    fn send<E: Environment>(
        &mut self,
        companion: &mut impl Companion<E>,
        env: &mut E,
    ) -> Result<()> {
        while let Some(unsent) = self.out.messages.front() {
            let (message, payload) = match unsent {
                Unsent::Message(message, text) => (*message, Payload::Text(text)),
                Unsent::Operation(piece) => {
                    let payload = match self.borrower.buffer(piece) {
                        Some(buffer) if piece.action == Action::Write => {
                            Payload::Write(buffer, piece)
                        }
                        _ => Payload::Text(&[]),
                    };
                    (Message::Operation(piece.into()), payload)
                }
                Unsent::ReadAnswer(read) => match self.owner.target(read) {
                    Ok((pages, _)) => (Message::Done(Ok(0)), Payload::Read(pages, read)),
                    Err(refusal) => (Message::Done(Err(refusal)), Payload::Text(&[])),
                },
            };
            let len = HEADER_BYTES + payload.len();
            let mut slot = match companion.reserve(len, env) {
                Err(Error::WouldBlock) => break,
                slot => slot?,
            };
            slot[..HEADER_BYTES].copy_from_slice(&message.encode());
            payload.copy_to(&mut slot[HEADER_BYTES..]);
            slot.commit();
            self.out.messages.pop();
            // A peer that sleeps must be woken now, to copy this out while we copy the next in.
            if len > FRAGMENT_BYTES {
                companion.send_now(env);
            }
        }
        Ok(())
    }

    pub(crate) fn handle_completion(
        &mut self,
        rail: RailId,
        completion: Completion,
        env: &mut impl Environment,
    ) {
        let queue = (rail, completion.queue());
        let is_source = |pair: &QueuePair| pair.queue() == Some(queue);
        match completion {
            Completion::Completed { token, .. } => {
                if let Some(pair) = self.responder.pairs().iter_mut().find(|pair| is_source(pair)) {
                    pair.note_completion();
                    self.owner.handle_key_completion(
                        pair.id().index,
                        token,
                        &mut self.out.messages,
                    );
                } else {
                    let checkpoint = self.policy.checkpoint();
                    self.requester.handle_completion(
                        queue,
                        token,
                        checkpoint,
                        &mut self.borrower,
                        env,
                    );
                }
            }
            Completion::Failed { cause, .. } | Completion::Broken { cause, .. } => {
                self.close_queue_pairs(is_source, &cause.to_string(), env)
            }
            Completion::Received { .. } => {}
        }
    }

    /// Takes the result of [`Environment::start_setup`].
    pub(crate) fn handle_prepared(
        &mut self,
        setup_id: u64,
        result: SetupResult,
        env: &mut impl Environment,
    ) {
        let mut pairs = self.responder.pairs().iter_mut().chain(self.requester.pairs());
        if let Some(pair) = pairs.find(|pair| pair.setup_id() == setup_id) {
            match pair.handle_prepared(result, &mut self.out.messages, env) {
                Ok(Some(port)) if pair.role() == Role::Owner => {
                    self.owner.handle_connected(pair.id(), port, &mut self.out.messages);
                }
                Ok(_) => {}
                Err(error) => pair.close(&error.to_string(), env),
            }
        }
        drop(pairs);
        self.handle_closures(env);
    }

    pub(crate) fn lose_rail(&mut self, loss: Loss, cause: &str, env: &mut impl Environment) {
        self.close_queue_pairs(|pair| pair.depends_on(loss), cause, env);
    }

    /// Our ends of the queue pairs of both roles.
    fn queue_pairs(&mut self) -> impl Iterator<Item = &mut QueuePair> {
        self.responder.pairs().iter_mut().chain(self.requester.pairs())
    }

    fn close_queue_pairs(
        &mut self,
        which: impl Fn(&QueuePair) -> bool,
        cause: &str,
        env: &mut impl Environment,
    ) {
        self.queue_pairs().filter(|pair| which(pair)).for_each(|pair| pair.close(cause, env));
        self.handle_closures(env);
    }

    fn handle_closures(&mut self, env: &mut impl Environment) {
        if self.has_ended() {
            return;
        }
        self.requester.handle_closures(&mut self.borrower, &mut self.out, env);
        self.responder.handle_closures(&mut self.owner, &mut self.out);
    }

    /// Revokes every grant and fails every request, since the channel has ended.
    pub(crate) fn end(&mut self, cause: Error, env: &mut impl Environment) {
        if self.ended_by.is_none() {
            self.ended_by = Some(cause);
            (self.exports, self.imports) = Default::default();
            self.awaits_teardown = true;
            self.queue_pairs().for_each(|pair| pair.close("", env));
            self.wind_down(env);
        }
    }

    /// Takes its end further. No memory is let go before every queue pair is destroyed.
    pub(crate) fn wind_down(&mut self, env: &mut impl Environment) {
        self.queue_pairs().for_each(|pair| pair.poll(env));
        if self.awaits_teardown && self.queue_pairs().all(|pair| pair.is_closed()) {
            self.owner.end();
            self.responder.release(&mut self.owner, env);
            self.borrower.end();
            self.requester = Requester::new(self.channel);
            self.out.messages = SendQueue::default();
            self.awaits_teardown = self.responder.is_releasing();
        }
    }

    #[cfg(test)]
    pub(super) fn borrower(&mut self) -> &mut Borrower {
        &mut self.borrower
    }
}

impl Drop for RemoteMemory {
    fn drop(&mut self) {
        // The user's destructor must not run under a lock of ours.
        DeferDrops::drop_outside(self.borrower.window.replace_admission(None));
    }
}

/// What follows a message's header.
enum Payload<'a> {
    Text(&'a [u8]),
    /// The bytes of a piece that we write.
    Write(&'a Local, &'a Piece),
    /// Those that the peer reads.
    Read(&'a Pages, &'a Operation),
}

impl Payload<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Write(_, piece) => piece.len,
            Self::Read(_, read) => read.len,
        }
    }

    fn copy_to(&self, slot: &mut [u8]) {
        match self {
            Self::Text(text) => slot.copy_from_slice(text),
            Self::Write(buffer, piece) => buffer.copy_to(piece.local, slot),
            Self::Read(pages, read) => pages.copy_to(read.offset as usize, slot),
        }
    }
}

/// Does what an operation asks at `offset` of `memory`, both of which the owner has checked. Returns what the word of an
/// atomic held.
fn carry_out(
    operation: Operation,
    payload: View<'_>,
    memory: &Pages,
    offset: usize,
    exports: &mut Exports,
) -> u64 {
    match operation.action {
        Action::Read => exports.note_read(operation.grant, memory, offset, operation.len),
        Action::Write => memory.write_view(offset, payload),
        atomic => {
            let memory = memory.to_contiguous().expect("scattered pages allow no atomics");
            return memory.update(offset, |old| atomic.apply(old));
        }
    }
    0
}
