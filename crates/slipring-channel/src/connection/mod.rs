//! Joins one protocol state machine to its lanes.
//!
//! A connection always has a socket, or is replacing one. Beside that it may have a *fast* lane: a ring in shared memory,
//! or a queue pair on each of its paths.
//!
//! A method that takes no [`Resources`] touches nothing that other channels share, so a task can call it under the
//! channel's own lock. What it cannot finish makes [`Connection::needs_attention`] true.

mod filter;
mod history;
mod identity;
mod lanes;
mod paths;
mod policy;
mod read;
mod report;
mod ring;
mod setup;
mod socket;
mod transmit;
mod write;

use std::sync::Arc;
use std::time::{Duration, Instant};

use filter::Filter;
use history::History;
pub(crate) use identity::Identity;
use lanes::Lanes;
pub(crate) use paths::Paths;
use paths::Scope;
use policy::PolicyGate;
use slipring_proto::connection::{Action, Role};
pub(crate) use socket::{READ_BYTES, ReadOutcome};
use write::Writer;

use crate::error::{Error, Result};
use crate::host::Host;
use crate::lane::SocketInput;
use crate::memory::{Cache, Protocol};
use crate::resources::{PolledRing, Resources};

pub(crate) const NO_COMPANION: Error =
    Error::Protocol("it sent a frame for a companion that there is not");

#[derive(Debug)]
pub(crate) struct Connection {
    protocol: Protocol,
    writer: Writer,
    lanes: Lanes,
    /// Memory for what arrives.
    cache: Cache,
    policy: PolicyGate,
    filter: Option<Box<Filter>>,
    identity: Identity,
    history: History,
    /// A reader is looking at a message where it lies, and holds no lock.
    message_is_lent: bool,
    /// Something waits for [`run_deferred_work`](Self::run_deferred_work).
    has_pending_work: bool,
}

impl Connection {
    fn new(
        role: Role,
        identity: Identity,
        max_message_bytes: usize,
        resources: &mut Resources,
    ) -> Self {
        let cache = || Cache::new(resources.pool.clone(), resources.budget.clone());
        let (settings, budget) = (resources.config.protocol_settings(), resources.budget.clone());
        Self {
            writer: Writer::new(cache()),
            cache: cache(),
            protocol: Protocol::new(
                role,
                settings,
                budget,
                max_message_bytes,
                resources.random.u64(..),
            ),
            lanes: Lanes::new(Arc::<dyn Host>::clone(&resources.host)),
            policy: PolicyGate::default(),
            filter: None,
            identity,
            history: History::default(),
            message_is_lent: false,
            has_pending_work: false,
        }
    }

    #[inline]
    pub(crate) fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    #[inline]
    pub(crate) fn protocol_mut(&mut self) -> &mut Protocol {
        &mut self.protocol
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn paths(&self) -> Option<&Paths> {
        self.lanes.paths.as_deref()
    }

    /// Acts on its paths, if it could ever have a queue pair.
    #[inline]
    pub(crate) fn with_paths<T>(
        &mut self,
        resources: &mut Resources,
        act: impl FnOnce(&mut Paths, &mut Scope<'_>) -> T,
    ) -> Option<T> {
        let Self { protocol, identity, history, lanes, .. } = self;
        Some(act(lanes.paths.as_mut()?, &mut Scope { protocol, identity, history, resources }))
    }

    /// Gives the first cause of its end, if it has ended.
    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        Ok(self.protocol.lifecycle().check_alive()?)
    }

    /// Fails with [`Error::WouldBlock`] while it connects, and with the cause once it has ended.
    pub(crate) fn check_connected(&self) -> Result<()> {
        self.check_alive()?;
        if self.protocol.lifecycle().is_connected() { Ok(()) } else { Err(Error::WouldBlock) }
    }

    /// Ends it, and tells the peer why.
    #[cold]
    pub(crate) fn fail(&mut self, cause: Error) {
        self.seal();
        self.protocol.fail(cause.into());
    }

    /// Adds a line to its log.
    pub(crate) fn note(&mut self, text: impl Into<String>) {
        self.history.note(&self.identity, self.lanes.host.now(), text.into());
    }

    /// Whether it has actions to be performed, timers to be set, or something else for [`run_deferred_work`](Self::run_deferred_work).
    #[inline]
    pub(crate) fn needs_attention(&self) -> bool {
        self.has_pending_work || self.protocol.needs_attention()
    }

    /// Does what its own methods have had to leave to the context, other than the protocol's actions.
    pub(crate) fn run_deferred_work(&mut self, resources: &mut Resources) {
        self.has_pending_work = false;
        let (channel, is_companion) = (self.identity.channel, self.protocol.role().is_companion);
        if self.lanes.ring.as_ref().is_some_and(|ring| ring.must_negotiate)
            && !self.writer.is_lent()
        {
            self.seal();
            if let Some(ring) = &mut self.lanes.ring {
                ring.negotiate(|kind| resources.doorbells.take_file(channel, kind));
            }
            self.protocol.request_transmit();
            self.protocol.note_room();
        }
        resources.queues.rings_are_awake |= self.ring_is_awake();
        if let Some(watch) = self.lanes.ring.as_mut().and_then(|ring| ring.take_listing()) {
            resources.queues.polled_rings.push(PolledRing { channel, is_companion, watch });
        }
        if self.socket_input().is_some_and(SocketInput::take_listing) {
            resources.queues.readers_sockets.push(channel);
        }
        if let Some(socket) = &mut self.lanes.socket
            && let Some(wanted) = socket.update_watch()
            && let Err(error) = resources.poller.watch_socket(&*socket, channel, wanted)
        {
            self.fail(error);
        }
    }

    /// Does what the protocol has asked for.
    pub(crate) fn perform(&mut self, action: &Action, resources: &mut Resources) {
        match *action {
            Action::Send(ref frames) => self.send_frames(frames, resources),
            Action::Redial(introduction) => self.redial(introduction, resources),
            Action::SocketOpened { resumed } => {
                if resumed {
                    self.note("resumed on a new socket");
                    self.disarm_doorbell();
                }
                self.with_paths(resources, Paths::handle_socket_opened);
            }
            Action::CloseSocket { is_lost } => {
                self.lanes.close_socket(self.identity.channel, resources);
                self.with_paths(resources, Paths::handle_socket_closed);
                if is_lost && !self.end_if_unreachable(resources) {
                    self.note("the socket broke");
                }
            }
            // `ChannelState` does this, on the connection that owns the socket.
            Action::CheckSocket => {}
            Action::ProbeQueuePairs => _ = self.with_paths(resources, Paths::probe),
            Action::DropQueuePairs => {
                let cause = "the peer does not run, and only its kernel takes data";
                self.with_paths(resources, |paths, scope| paths.lose_lanes(None, cause, scope));
            }
            Action::Connected => {
                self.note_transport("connected on");
                self.take_filter_rules(resources);
            }
            Action::Moved => self.note_transport("moved to"),
            Action::Review { is_idle } => self.review(is_idle, resources),
            Action::Ended { lost_messages } => {
                resources.undelivered += u64::from(lost_messages);
                // What is still in the draft counts among the messages that were sent and never arrived.
                self.seal();
                self.writer.shrink();
                self.with_paths(resources, |paths, scope| paths.stop_trying(scope.resources.now));
                self.note_end(resources);
            }
            Action::CloseLanes { clean, peer_may_be_sending } => {
                self.with_paths(resources, |paths, scope| {
                    paths.close(clean, peer_may_be_sending, scope)
                });
                self.lanes.close(&self.identity, self.protocol.role(), clean, resources);
                self.protocol.free_buffers();
                self.writer.shrink();
                self.cache.forget_regions();
            }
        }
    }

    /// Looks for stuck work, and gives back what a quiet connection does not need.
    fn review(&mut self, is_idle: bool, resources: &mut Resources) {
        self.with_paths(resources, |paths, scope| paths.review(is_idle, scope));
        self.share_doorbell(resources);
        self.cache.forget_regions();
        self.writer.forget_regions();
        if let Some(ring) = &mut self.lanes.ring {
            ring.lane.forget_refusal();
        }
        if self.writer.is_lent() {
            self.protocol.plan_review();
        } else if is_idle {
            self.seal();
            self.writer.shrink();
            if !self.lanes.shrink(self.protocol.outbox().acks()) {
                self.protocol.plan_review();
            }
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub(crate) fn poll_timeout(&mut self, now: Instant) -> Option<Instant> {
        let protocol = self.protocol.poll_timeout(now);
        if self.protocol.lifecycle().has_ended() {
            return protocol;
        }
        let paths = self.paths().and_then(|paths| paths.poll_timeout(&self.protocol));
        let filter = self.filter.as_ref().and_then(|filter| filter.poll_timeout());
        [protocol, paths, filter, self.policy.poll_timeout()].into_iter().flatten().min()
    }

    /// Does all that is due.
    pub(crate) fn handle_timeout(&mut self, resources: &mut Resources) {
        // A poll may not have come to its ring yet, and no timer may fire while its answer waits there.
        self.catch_up_with_ring();
        let (now, peer_is_silent) = (resources.now, self.peer_silent_for(resources).is_some());
        self.protocol.handle_timeout(
            now,
            &self
                .lanes
                .status()
                .with_silent_peer(peer_is_silent)
                .with_filter(self.filter.is_some()),
        );
        if !self.protocol.lifecycle().has_ended() {
            self.with_paths(resources, Paths::handle_timeout);
        }
        let filter_is_due = self.filter.as_mut().is_some_and(|filter| filter.handle_timeout(now));
        if self.policy.handle_timeout(now) || filter_is_due {
            self.protocol.request_transmit();
        }
    }

    /// For how long the peer's process has said nothing, if that is longer than chance explains.
    fn peer_silent_for(&self, resources: &Resources) -> Option<Duration> {
        resources.peers.get(self.identity.peer)?.silent_for()
    }

    /// Is called each second while the peer is silent.
    pub(crate) fn handle_silence(&mut self, silence: Duration, resources: &mut Resources) {
        // Only the time after a peer's pause counts against a required transport.
        let gives_up_at = resources.now + self.protocol.settings().outage_timeout;
        self.with_paths(resources, |paths, _| paths.postpone_giving_up(|_| gives_up_at));
        if !self.protocol.role().is_companion {
            self.protocol.handle_silence(silence, &self.lanes.status().with_silent_peer(true));
        }
    }

    /// Replaces a socket that carries nothing although its peer is heard on others.
    pub(crate) fn check_socket(&mut self, resources: &Resources) {
        if self.peer_silent_for(resources).is_none() {
            self.protocol.check_socket(&self.lanes.status());
        }
    }

    /// Moves the deadlines that depend on the peer by a time for which this context did not run.
    pub(crate) fn forgive_pause(&mut self, pause: Duration, resources: &mut Resources) {
        self.protocol.forgive_pause(pause);
        self.with_paths(resources, |paths, _| paths.postpone_giving_up(|time| time + pause));
    }

    /// Ends it if its policy has come to deny its peer.
    pub(crate) fn check_policy(&mut self) {
        if !self.protocol.lifecycle().has_ended()
            && let Err(error) = self.policy.check(self.lanes.virtual_time())
        {
            self.fail(error);
        }
    }

    /// Ends our stream and stops reading.
    pub(crate) fn close(&mut self) {
        self.seal();
        self.protocol.close(&mut self.cache);
    }

    /// Closes with nobody waiting.
    pub(crate) fn release(&mut self) {
        self.seal();
        self.protocol.release(&mut self.cache);
    }

    pub(crate) fn abort(&mut self, reason: &str) {
        self.seal();
        self.protocol.abort(reason);
    }

    /// Moves it to TCP, or lets it go back.
    pub(crate) fn hold_on_tcp(&mut self, held: bool) -> Result<()> {
        self.check_alive()?;
        if held && !self.protocol.router().tcp_allowed() {
            let why = "one end requires another transport, so the channel cannot move to TCP";
            return Err(slipring_fabric::Error::Unavailable(why.into()).into());
        }
        self.seal();
        if self.protocol.router().holds().here != held {
            self.note(if held { "held on TCP" } else { "no longer held on TCP" });
        }
        self.protocol.hold_on_tcp(held);
        Ok(())
    }
}
